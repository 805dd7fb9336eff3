import copy
import math
import os
import sys
from functools import cache, partial

import huggingface_hub
import pytest
import safetensors.torch
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import pcmil
from pcmil.errors import PcmilError
from pcmil.mil.backbones import attention, base, nystrom, wikg
from pcmil.mil.backbones.base import Backbone, dropout
from pcmil.mil.backbones.feather import find_feather, start_from_feather
from pcmil.mil.backbones.registry import BUILT_IN, FEATHER, backbone_class, backbone_name, backbones

WIDTH = 16
NAMES = [name for name in BUILT_IN if name != FEATHER]  # which is the class of abmil
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
# Biases that add the same to every score of a softmax.
IDLE = ("position.bias", "last.attention.key.bias", "pool.attention.key.bias")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@cache
def _built(name, outputs):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        model = backbone_class(name)(WIDTH, outputs, 0.25)
        for values in model.parameters():
            if values.ndim == 1:  # a bias of zero would hide its own omission
                values += 0.1 * torch.randn_like(values)
    return model.eval()


def build(name, outputs=1):
    return copy.deepcopy(_built(name, outputs))


def squares(logits):
    return logits.float().square().sum()


# The contract

# At width 1536: the size of MIL-Lab's used layers with two logits, and how much one logit saves.
SIZES = {
    "abmil": (1_182_339, 513),
    "abmil-plain": (985_347, 513),
    "abmil-feather": (1_182_339, 513),
    "transmil": (2_934_026, 513),
    "dsmil": (1_250_692, 2_050),
    "wikg": (1_971_203, 513),
    "rrt": (2_959_618, 513),
    "rrt-nystrom": (2_955_410, 513),
    "transformer": (7_094_274, 513),
    "ilra": (4_244_226, 257),
    "clam": (1_184_391, 513),
    "mean": (1537 * 512 + 513 * 2, 513),
    "max": (1537 * 512 + 513 * 2, 513),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_backbone_has_its_published_size(name):
    with torch.device("meta"):
        two, one = (backbone_class(name)(1536, outputs, 0.25) for outputs in (2, 1))
    sizes = [sum(p.numel() for p in model.parameters()) for model in (two, one)]
    assert (sizes[0], sizes[0] - sizes[1]) == SIZES[name]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("tiles", "outputs"), [(1, 1), (2, 4), (3, 1), (70, 4)])
def test_a_backbone_keeps_the_contract(name, tiles, outputs, device):
    model, features = build(name, outputs).to(device), torch.randn(tiles, WIDTH, device=device)
    given = features.clone()
    with torch.device("meta"):
        loaded = backbone_class(name)(WIDTH, outputs, 0.25).eval()
    loaded.load_state_dict(model.state_dict(), assign=True)
    with torch.inference_mode():
        logits, weights = model(features)
        torch.testing.assert_close(loaded(features), (logits, weights))
    assert (logits.shape, weights.shape) == ((outputs,), (tiles,))
    assert weights.min() >= 0
    assert weights.sum().item() == pytest.approx(1, abs=1e-5)

    label = 1 if outputs == 1 else 3 if model.needs_classes else None
    model.train().training_loss(features, squares, label).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    assert torch.equal(features, given)
    if tiles > 64:
        idle = {key for key, p in model.named_parameters() if p.grad is None}
        assert all(key.startswith("tile_heads") or key.endswith(IDLE) for key in idle)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_a_bag_scores_the_same_alone_as_among_others(name, device, monkeypatch):
    monkeypatch.setattr(base, "BAGS_AT_ONCE", 2)
    sizes = {-1: 9, 0: 66, 1: 5, 2: 1, 3: 66, 4: 5, 5: 5}
    member = torch.cat([torch.full((size,), bag, dtype=torch.int32) for bag, size in sizes.items()])
    member = member[torch.randperm(len(member))]
    features = (torch.randn(len(member), WIDTH) * (member[:, None] + 2) / 3).to(device)
    groupings = [(member, 6), (torch.zeros_like(member), 1)]
    model = build(name, 3).to(device)
    # cuDNN would round a convolution to 10 bits, in a way that depends on the batch.
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        alone = [model(features[of == bag])[0] for of, count in groupings for bag in range(count)]
        together = torch.cat(model.score_bags(features, groupings))
    torch.testing.assert_close(together.float(), torch.stack(alone).cpu(), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["abmil", "dsmil"])
def test_one_pass_over_a_large_slide_agrees_with_scoring_bag_by_bag(name):
    model, features = build(name), 30 * torch.randn(5000, WIDTH)
    groupings = [(torch.zeros(5000, dtype=int), 1), (torch.randint(-1, 40, (5000,)), 40)]
    with torch.no_grad():
        fast = model.score_bags(features, groupings)
        plain = Backbone.score_bags(model, features, groupings)
    torch.testing.assert_close(torch.cat(fast).float(), torch.cat(plain), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_only_transmil_and_the_rrts_depend_on_the_order_of_tiles(name):
    model, features, order = build(name, 3), torch.randn(70, WIDTH), torch.randperm(70)
    with torch.no_grad():
        (logits, weights), (shuffled, moved) = model(features), model(features[order])
    same = logits.allclose(shuffled, atol=1e-4) and weights[order].allclose(moved, atol=1e-5)
    assert same == (name not in ("transmil", "rrt", "rrt-nystrom"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_a_backbone_runs_under_bfloat16_autocast(name, device):
    # A CPU may lack instructions for 16 bits, and is then slow on all but the smallest bag.
    tiles = 300 if device == "cuda" else 65 if name == "rrt" else 3
    model, features = build(name, 3).to(device), torch.randn(tiles, WIDTH, device=device)
    with torch.no_grad():
        expected = model(features)[0].cpu()
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        weights = model(features)[1]
        (logits,) = model.score_bags(features, [(torch.zeros(tiles, dtype=int), 1)])
    assert logits.numpy()[0] == pytest.approx(expected.numpy(), abs=0.15)
    assert weights.sum().item() == pytest.approx(1, abs=1e-4)
    with torch.autocast(device, torch.bfloat16):
        loss = model.train().training_loss(features, squares, 1)
    loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@needs_gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu_training_never_waits_and_100_000_tiles_fit_in_8_gb(name):
    model = backbone_class(name)(1536, 1, 0.25).cuda()
    features = torch.randn(100_000, 1536, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tiles in (64, 10_000):
            model.training_loss(features[:tiles], squares, 1).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.reset_peak_memory_stats()
    with torch.inference_mode():
        assert model.eval()(features)[1].sum().item() == pytest.approx(1, abs=1e-3)
    assert torch.cuda.max_memory_allocated() < 8e9


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor):
                self.size = max(self.size, each.numel())
        return result


@pytest.mark.parametrize("name", NAMES)
def test_100_000_tiles_need_no_square_matrix_and_training_reads_no_value(name):
    """Fake tensors have shapes and choose kernels, but hold no values and refuse to give one."""
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        model = backbone_class(name)(1536, 1, 0.25)
        with LargestTensor() as largest, torch.no_grad():
            assert model.eval()(torch.empty(100_000, 1536))[1].shape == (100_000,)
        assert model.train().training_loss(torch.empty(70, 1536), squares, 1).shape == ()
    assert 100_000 * 512 <= largest.size <= 100_001 * 2048


@pytest.mark.parametrize("name", NAMES)
def test_a_backbone_learns_a_planted_lesion(name):
    def bag(label):
        features = torch.randn(12, 128) / 4
        features[4:7, :32] += 0.6 * label
        return features

    model = backbone_class(name)(128, 1, 0.25)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    is_shallow = name in ("abmil", "abmil-plain", "clam", "dsmil", "mean", "max")
    for label in [0, 1] * (60 if is_shallow else 20):
        loss = partial(F.binary_cross_entropy_with_logits, target=torch.tensor([float(label)]))
        model.training_loss(bag(label), loss, label).backward()
        optimizer.step()
        optimizer.zero_grad()
    features = torch.cat([bag(label) for label in [0] * 12 + [1] * 12])
    with torch.no_grad():
        (logits,) = model.eval().score_bags(features, [(torch.arange(24 * 12) // 12, 24)])
        on_lesion = sum(model(bag(1))[1][4:7].sum() for _ in range(4)) / 4
    assert (logits[12:] > logits[:12].T).float().mean() > 0.9  # the AUC
    if is_shallow and name != "mean":
        assert on_lesion > 1.25 * 3 / 12


# Each shortcut against its paper's formulas, written out with every matrix


def heads_of(tokens, heads):
    return tokens.view(len(tokens), heads, -1).transpose(0, 1)


def joined(tokens):
    return tokens.transpose(0, 1).flatten(1)


def plain_attention(layer, queries, keys, values, on_scores=lambda scores: scores):
    projected = layer.query(queries), layer.key(keys), layer.value(values)
    q, k, v = (heads_of(x, layer.heads) for x in projected)
    return layer.out(joined(on_scores(q @ k.mT / q.shape[2] ** 0.5).softmax(-1) @ v))


def plain_nystrom(block, tokens):
    layer, x = block.attention, F.pad(block.norm(tokens), (0, 0, -len(tokens) % 256, 0))
    q, k, v = (heads_of(f(x), layer.heads) for f in (layer.query, layer.key, layer.value))
    q = q / q.shape[2] ** 0.5
    q_marks, k_marks = (x.unflatten(1, (256, -1)).mean(2) for x in (q, k))
    f, a, g = ((x @ y.mT).softmax(-1) for x, y in [(q, k_marks), (q_marks, k_marks), (q_marks, k)])
    z, eye = a.mT / (a.sum(1).max() * a.sum(2).max()), torch.eye(256)
    for _ in range(6):
        az = a @ z
        z = z @ (13 * eye - az @ (15 * eye - az @ (7 * eye - az))) / 4
    return tokens + layer.out(joined(f @ z @ (g @ v) + layer.nearby(v)))[-len(tokens) :]


def plain_abmil(model, x):
    h = model.embed(x).relu()
    gate = model.gate(h).sigmoid() if model.gate else 1
    return model.head(model.score(model.content(h).tanh() * gate)[:, 0].softmax(0) @ h)


def plain_transmil(model, x):
    h, side = model.embed(x).relu(), math.ceil(math.sqrt(len(x)))
    t = plain_nystrom(model.first, torch.cat([model.class_token[0], h, h[: side**2 - len(x)]]))
    grid = t[1:].T.reshape(512, side, side)
    grid = grid + sum(convolve(grid) for convolve in model.position.children())
    t = plain_nystrom(model.last, torch.cat([t[:1], grid.flatten(1).T]))
    return model.head(model.norm(t[0]))


def plain_dsmil(model, x):
    h = model.embed(x).relu()
    c, q = model.tile_head(h), model.query(h)
    vectors = model.norm((q @ q[c.argmax(0)].T / 384**0.5).softmax(0).T @ model.value(h))
    return (model.head(vectors.flatten()) + c.amax(0)) / 2


def plain_wikg(model, x):
    h = model.embed(x).relu()
    a, t = model.edge_head((h + h.mean(0)) / 2), model.edge_tail((h + h.mean(0)) / 2)
    affinity, j = (a @ t.T / 512**0.5).topk(4)
    g = (a[:, None] + affinity.softmax(1)[..., None] * t[j]).tanh()
    n = torch.einsum("ij,ijc->ic", torch.einsum("ijc,ijc->ij", g, t[j]).softmax(1), t[j])
    nodes = F.leaky_relu(model.of_sum(a + n)) + F.leaky_relu(model.of_product(a * n))
    return model.head(model.norm(model.score(nodes)[:, 0].softmax(0) @ nodes))


def plain_rrt(model, x):
    t, (within, across) = model.embed(x).relu(), model.blocks
    side = 8 * math.ceil(math.ceil(math.sqrt(len(x))) / 8)
    rows = torch.arange(side**2).view(side, side).chunk(8)
    cells = torch.stack([cell.flatten() for row in rows for cell in row.chunk(8, dim=1)])

    def windows(tokens):
        return F.pad(tokens, (0, 0, 0, side**2 - len(x)))[cells]

    def tiles(updates):
        return torch.cat(updates)[cells.flatten().argsort()][: len(x)]

    def local(w):
        return plain_attention(within.attention, w, w, w, lambda s: s + within.position(s))

    t = t + tiles([local(w) for w in windows(within.norm(t))])
    w, update = windows(across.norm(t)), 0
    logits = across.slots(w)
    for slot, share in zip(logits.unbind(2), logits.softmax(2).unbind(2), strict=True):
        s = (slot.softmax(1)[..., None] * w).sum(1)
        above = slot - slot.amin(1, keepdim=True)
        weight = above / (above.amax(1, keepdim=True) + 1e-8) * share
        update = update + weight[..., None] * plain_attention(across.attention, s, s, s)[:, None]
    return rrt_head(model, t + tiles(list(update)))


def plain_nystrom_rrt(model, x):
    first, last = model.blocks
    return rrt_head(model, plain_nystrom(last, plain_nystrom(first, model.embed(x).relu())))


def rrt_head(model, tokens):
    tokens = model.norm(tokens)
    return model.head(model.score(tokens)[:, 0].softmax(0) @ tokens)


def plain_transformer(model, x):
    t = torch.cat([model.class_token[0], model.embed(x).relu()])
    for block in (model.first, model.last):
        t = t + plain_attention(block.attention, *[block.attention_norm(t)] * 3)
        t = t + block.narrow(block.widen(block.mlp_norm(t)).relu()).relu()
    return model.head(model.norm(t[0]))


def plain_ilra(model, x):
    def unit(u, q, k, v):
        o = u.attention_norm(q + plain_attention(u.attention, q, k, v))
        return u.mlp_norm(o + u.mlp(o).relu())

    for block in (model.first, model.last):
        k, v, q, gate = block.of_tiles(x).chunk(4, 1)
        latent_q, latent_gate = block.of_latents(block.latents).chunk(2, 1)
        h = unit(block.gather, latent_q, k, v) * F.silu(latent_gate)
        x = unit(block.scatter, q, *block.of_summary(h).chunk(2, 1)) * F.silu(gate)
    return model.head(unit(model.pool, model.of_seed(model.seed), *model.of_tiles(x).chunk(2, 1)))[
        0
    ]


PLAIN = {
    "abmil": plain_abmil,
    "abmil-plain": plain_abmil,
    "transmil": plain_transmil,
    "dsmil": plain_dsmil,
    "wikg": plain_wikg,
    "rrt": plain_rrt,
    "rrt-nystrom": plain_nystrom_rrt,
    "transformer": plain_transformer,
    "ilra": plain_ilra,
    "clam": plain_abmil,
    "mean": lambda model, x: model.head(model.embed(x).relu().mean(0)),
    "max": lambda model, x: model.head(model.embed(x).relu().amax(0)),
}


@pytest.mark.parametrize(
    ("name", "tiles"), [*((name, 70) for name in NAMES), ("rrt", 64), ("rrt", 300)]
)
def test_logits_and_gradients_are_those_of_the_plain_formulas(name, tiles, monkeypatch):
    monkeypatch.setattr(wikg, "ROWS_AT_ONCE", 32)
    model, features = build(name, 3).double(), torch.randn(tiles, WIDTH).double().requires_grad_()
    model.requires_grad_(False)
    fast, plain = (
        (logits, torch.autograd.grad(logits.square().sum(), features))
        for logits in (model(features)[0], PLAIN[name](model, features))
    )
    torch.testing.assert_close(fast, plain)


@pytest.mark.parametrize("tiles", [1, 256, 301, 511])  # 255, 0, 105.5 and 0.5 landmarks of padding
@torch.no_grad()
def test_nystrom_attention_is_unchanged_by_merging_its_padding(tiles):
    block, tokens = nystrom.NystromBlock(2, 0), torch.randn(tiles, 512)
    expected = plain_nystrom(block, tokens)
    torch.testing.assert_close(block(tokens[None])[0], expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(block(tokens[None], True)[0], expected[:1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("runs", "run", "noise", "iterations", "error"),
    [
        (256, 1, 0, 30, 1e-6),  # each token is a landmark, and the inverse converges
        (256, 2, 0, 30, 1e-6),  # each token equals its landmark
        (16, 64, 0.1, 6, 0.1),  # as used, on 16 stretches of similar tissue
    ],
)
@torch.no_grad()
def test_nystrom_attention_approaches_exact_attention(
    runs, run, noise, iterations, error, monkeypatch
):
    monkeypatch.setattr(nystrom, "ITERATIONS", iterations)
    layer = nystrom.NystromAttention(2).double()
    layer.nearby.weight.zero_()
    tokens = torch.randn(runs, 512).double().repeat_interleave(run, dim=0)
    tokens += noise * torch.randn_like(tokens)
    exact = plain_attention(layer, tokens, tokens, tokens)
    assert (layer(tokens[None])[0] - exact).norm() < error * (exact - exact.mean(0)).norm()


def test_attention_with_dropout_keeps_no_weights_for_a_large_bag(monkeypatch):
    monkeypatch.setattr(attention, "WEIGHTS_AT_ONCE", 100 * 300)
    layer, tokens = attention.Attention(8, 2, 0.25), torch.randn(1, 300, 8, requires_grad=True)

    def step(most_kept):
        monkeypatch.setattr(attention, "MOST_WEIGHTS_KEPT", most_kept)
        torch.manual_seed(0)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            answer = layer(tokens, tokens, tokens)
        return (answer, torch.autograd.grad(squares(answer), tokens)), sum(map(torch.numel, kept))

    (recomputed, few), (stored, many) = step(0), step(10**9)
    torch.testing.assert_close(recomputed, stored)
    assert few < 300**2 < many
    exact = plain_attention(layer, *[tokens[0]] * 3)
    with torch.no_grad():
        mean = layer(*[tokens.expand(50, -1, -1)] * 3).mean(0)
    assert (mean - exact).norm() < 0.05 * exact.norm() < (stored[0] - exact).norm()


@pytest.mark.parametrize(("tiles", "extremes"), [(40, 8), (7, 3), (1, 0)])
def test_clam_adds_the_smooth_svm_loss_of_its_extreme_tiles(tiles, extremes):
    model, features = build("clam", 3), torch.randn(tiles, WIDTH)
    logits, weights = model(features)
    scores = model.tile_heads[2](model.embed(features).relu())[weights.argsort()]
    targets = [(i, 0) for i in range(extremes)] + [(-1 - i, 1) for i in range(extremes)]
    svm = [(scores[i] - scores[i, y] + (torch.arange(2) != y)).logsumexp(0) for i, y in targets]
    expected = 0.7 * squares(logits) + 0.3 * sum(svm) / max(len(svm), 1)
    torch.testing.assert_close(model.training_loss(features, squares, 2), expected)


@pytest.mark.parametrize("rate", [0.1, 0.4375])
def test_dropout_drops_its_rate_in_every_position_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropped = dropout(torch.ones(50_001, 4), rate, training=True)
    assert (dropped == 0).float().mean(dim=0).tolist() == pytest.approx([rate] * 4, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)
    assert (dropout(torch.ones(9), rate, training=False) == 1).all()


# FEATHER


def feather_state(width=WIDTH, prefix="model."):
    shapes = {
        "patch_embed.0": (512, width),
        "global_attn.attention_a.0": (384, 512),
        "global_attn.attention_b.0": (384, 512),
        "global_attn.attention_c": (1, 384),
        "classifier": (108, 512),
    }
    weights = {f"{prefix}{key}.weight": torch.randn(shape) / 20 for key, shape in shapes.items()}
    return weights | {f"{prefix}{key}.bias": torch.randn(shape[0]) for key, shape in shapes.items()}


def saved(state, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    return path


def refusal(function, *arguments):
    with pytest.raises(PcmilError) as caught:
        function(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty cache, and a hub that has only the files put in this dict. It records requests."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    class Absent(RemoteEntryNotFoundError):
        __init__ = Exception.__init__

    def download(repository, name):
        files["asked"].append(repository)
        if name not in files:
            raise Absent("404\nmore")
        return files[name]

    files = {"asked": []}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return files


@pytest.mark.parametrize(
    ("name", "prefix"), [("model.safetensors", "model."), ("pytorch_model.bin", "")]
)
def test_feather_gives_abmil_its_attention_and_leaves_the_head(name, prefix, tmp_path, hub):
    state, model, x = feather_state(prefix=prefix), build(FEATHER), torch.randn(9, WIDTH)
    path = saved(state, tmp_path / name)
    assert find_feather("resnet18", WIDTH, tmp_path) == find_feather("uni", WIDTH, path) == path
    start_from_feather(model, path)

    def layer(key, x):
        return F.linear(x, state[f"{prefix}{key}.weight"], state[f"{prefix}{key}.bias"])

    h = layer("patch_embed.0", x).relu()
    a, b = (layer(f"global_attn.attention_{branch}.0", h) for branch in "ab")
    weights = layer("global_attn.attention_c", a.tanh() * b.sigmoid())[:, 0].softmax(0)
    torch.testing.assert_close(model(x), (build(FEATHER).head(weights @ h), weights))
    assert "not PlainABMIL" in refusal(start_from_feather, build("abmil-plain"), path)
    assert hub["asked"] == []


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("global_attn.attention_c.bias", None, "lacks global_attn.attention_c.bias"),
        ("patch_embed.0.weight", torch.zeros(512, 1024), "(512, 1024), not (512, 16)"),
        ("patch_embed.3.weight", torch.zeros(512, 512), "more than FEATHER's layers"),
        ("patch_embed.0.bias", torch.full((512,), math.nan), "not finite"),
    ],
)
def test_feather_weights_that_do_not_fit_are_refused(key, value, reason, tmp_path):
    path = saved(feather_state(prefix="") | {key: value}, tmp_path / "weights.pt")
    assert reason in refusal(find_feather, "uni2-h", WIDTH, path)
    assert reason in refusal(start_from_feather, build(FEATHER), path)


def test_a_missing_file_or_a_pickle_that_would_run_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "no weights at" in refusal(find_feather, "uni", WIDTH, tmp_path)
    saved(feather_state() | {"extra": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    assert "cannot be read as plain tensors" in refusal(find_feather, "uni", WIDTH, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("encoder", "width", "repository"),
    [
        ("uni2-h", 1536, "uni_v2"),
        ("uni_v2", 1536, "uni_v2"),
        ("UNI", 1024, "uni"),
        ("uni_v1", 1024, "uni"),
        ("conch_v15", 768, "conch_v15"),
    ],
)
def test_feather_is_looked_for_in_the_cache_before_the_hub(
    encoder, width, repository, hub, tmp_path
):
    repository, state = f"MahmoodLab/abmil.base.{repository}.pc108-24k", feather_state(width)
    page = f"request access at https://huggingface.co/{repository} "
    assert page in refusal(find_feather, encoder, width, None)
    hub["pytorch_model.bin"] = saved(state, tmp_path / "downloaded.bin")
    assert find_feather(encoder, width, None) == tmp_path / "downloaded.bin"

    folder = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
    cached = saved(state, folder / "snapshots" / "abc" / "model.safetensors")
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("abc")
    hub["asked"].clear()
    assert (find_feather(encoder, width, None), hub["asked"]) == (cached, [])


def test_features_that_feather_never_saw_are_refused_without_the_network(hub):
    assert "not for resnet18" in refusal(find_feather, "resnet18", 1536, None)
    assert "width 1536, not 3072" in refusal(find_feather, "uni2-h", 3072, None)
    assert hub["asked"] == []


# Plugins

PLUGIN = """
import pcmil, torch

class Mine(pcmil.Backbone):
    def __init__(self, width, outputs, dropout_rate):
        super().__init__()
        self.head = torch.nn.Linear(width, outputs)

    def forward(self, features):
        return self.head(features[0]), features[:, 0].softmax(0)

class Batched(Mine):
    def forward(self, features):
        return tuple(each[None] for each in super().forward(features))

class Blind(Mine):
    def forward(self, features):
        return super().forward(features)[0]

class Raw(Mine):
    def forward(self, features):
        return super().forward(features)[0], features[:, 0]

class Flat(Mine):
    def score_bags(self, features, groupings):
        return [each[:, 0] for each in super().score_bags(features, groupings)]

class Fixed(Mine):
    def __init__(self): ...

class Empty(pcmil.Backbone): ...
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def package(name, entry):
        info = tmp_path / name / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[pcmil.backbones]\n{entry}\n")
        (info.parent / "my_mil.py").write_text(PLUGIN)
        monkeypatch.syspath_prepend(info.parent)
        backbones.cache_clear()

    yield package
    backbones.cache_clear()
    sys.modules.pop("my_mil", None)


def test_another_package_can_add_a_backbone(install):
    install("lab", "Mine = my_mil:Mine")
    model = copy.deepcopy(backbone_class(backbone_name("MINE"))(WIDTH, 3, 0.25)).eval()
    assert isinstance(model, pcmil.Backbone)
    features = torch.randn(5, WIDTH)
    (logits,) = model.score_bags(features, [(torch.tensor([-1, 1, 0, 1, 0]), 2)])
    torch.testing.assert_close(logits, model.head(features[[2, 1]]))
    assert model.training_loss(features, squares, None) == squares(model.head(features[0]))


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("absent_module:Mine", "cannot be imported (ModuleNotFoundError"),
        ("my_mil:Absent", "cannot be imported (AttributeError"),
        ("torch.nn:Linear", "is no Backbone"),
        ("math:sqrt", "is no Backbone"),
        ("my_mil:Empty", "has no forward"),
        ("my_mil:Fixed", "take (width, outputs, dropout_rate)"),
        ("my_mil:Batched", "[(3,), (5,)], not [(1, 3), (1, 5)]"),
        ("my_mil:Blind", "[(3,), (5,)], not [(3,)]"),
        ("my_mil:Raw", "sums to 5"),
        ("my_mil:Flat", "[(1, 3)], not [(1,)]"),
    ],
)
def test_a_broken_plugin_is_named_with_its_fault(install, target, reason):
    def use():
        model = backbone_class("mine")(WIDTH, 3, 0.25).eval()
        model.score_bags(torch.ones(5, WIDTH), [(torch.zeros(5, dtype=int), 1)])

    install("lab", f"mine = {target}")
    message = refusal(use)
    assert f"mine ({target}, from lab)" in message
    assert reason in message


def test_a_name_that_is_claimed_twice_is_refused_and_spoils_no_other(install):
    install("lab", "ABMIL = my_mil:Mine\nmine = my_mil:Mine")
    install("clinic", "mine = my_mil:Mine")
    assert "claimed by pcmil and lab" in refusal(backbone_class, "abmil")
    assert "claimed by clinic and lab" in refusal(backbone_class, "mine")
    assert "no backbone other" in refusal(backbone_class, "other")
    assert backbone_class("clam").needs_classes
