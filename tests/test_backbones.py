import pytest
import torch

from pcmil.mil.backbones.abmil import ABMIL
from pcmil.mil.backbones.base import Backbone, dropout


def test_abmil_has_the_published_size():
    assert sum(p.numel() for p in ABMIL(1536, 1, 0.25).parameters()) == 1_182_339 - 513


@pytest.mark.parametrize("tiles", [1, 3, 5000])
def test_a_bag_of_any_size_gets_one_attention_value_a_tile(tiles):
    logit, attention = ABMIL(8, 1, 0.25)(torch.randn(tiles, 8))
    assert logit.isfinite()
    assert attention.shape == (tiles,)
    assert attention.sum().item() == pytest.approx(1, abs=1e-4)


def test_one_pass_over_a_slide_scores_bags_as_they_score_alone():
    torch.manual_seed(0)
    backbone, features = ABMIL(8, 1, 0.25).eval(), 30 * torch.randn(5000, 8)
    groupings = [(torch.zeros(5000, dtype=int), 1), (torch.randint(-1, 40, (5000,)), 40)]
    with torch.no_grad():
        fast, plain = (kind.score_bags(backbone, features, groupings) for kind in (ABMIL, Backbone))
    torch.testing.assert_close(torch.cat(fast).float(), torch.cat(plain), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("rate", [0.1, 0.4375])
def test_dropout_drops_its_rate_in_every_position_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropped = dropout(torch.ones(50_001, 4), rate, training=True)
    assert (dropped == 0).float().mean(dim=0).tolist() == pytest.approx([rate] * 4, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)
    assert (dropout(torch.ones(9), rate, training=False) == 1).all()
