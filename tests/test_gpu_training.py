"""Training on a GPU. What needs no CUDA to be checked, such as padding, is checked on a CPU too."""

import copy
import gc
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from builders import featured_cohort, planted_cohort, split_of

from pcmil.cohort.cohort import Cohort
from pcmil.mil import gpu, scoring, training
from pcmil.mil.backbones.registry import BUILT_IN, FEATHER
from pcmil.mil.learners import GraphedLearner, Graphs, Learner, learner_for, padded
from pcmil.mil.model import Model
from pcmil.mil.network import Network
from pcmil.mil.settings import TrainSettings
from pcmil.workflows.experiment import prepare
from pcmil.workflows.job import Job
from pcmil.workflows.run_folder import PREDICTIONS_FILE, RunFolder
from pcmil.workflows.trial import build_banks, run_trial

NAMES = [name for name in BUILT_IN if name != FEATHER]  # which is the class of abmil
# torch's fused attention sums their gradients in no fixed order, so they repeat only to rounding.
UNORDERED = ("transmil", "rrt-nystrom", "transformer", "ilra")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
NO_CHANCE = {"dropout": 0, "input_dropout": 0, "gradient": "exact"}


class Study:
    """A cohort that is ready for trials, as a sweep's worker has it."""

    def __init__(self, folder, cohort, store, **shared):
        self.shared, stores = {"epochs": 2, "lr": 3e-4} | shared, {None: store}
        run = RunFolder(folder / "run")
        self.experiment = prepare(self.settings(), Cohort.read(cohort), stores, run)
        self.bank = build_banks(self.experiment, stores)[None]

    def settings(self, **own):
        return TrainSettings.parse(self.shared | own, "test")

    def run(self, device="cuda", **own):
        """The saved model, its saved logits, and each epoch's training loss."""
        trial = self.experiment.identify(self.settings(**own))
        epochs = run_trial(self.experiment, {None: self.bank}, Job(trial), device)
        losses = [epoch.train_loss for epoch in epochs]
        folder = self.experiment.folder.trials / trial.id
        return Model.load(folder), pd.read_parquet(folder / PREDICTIONS_FILE), losses

    def outcome(self, device="cuda", **own):
        """Every number that a trial saves."""
        model, table, losses = self.run(device, **own)
        weights = [each.flatten() for each in model.network.state_dict().values()]
        return np.concatenate([*weights, logits_of(table).ravel(), losses])

    def learner(self, device="cuda", **own):
        settings = self.settings(**own)
        bags = self.experiment.training_bags(settings)
        network = Network(self.bank.width, bags.task.outputs, settings).to(device)
        return learner_for(network, bags, gpu.features_on(device, self.bank), settings), bags


def logits_of(table):
    return table.filter(like="logit").to_numpy()


def task_study(folder, task, most_tiles=700):
    """Slides of many sizes, whose label follows the shift of their features."""
    rng, rows, features = np.random.default_rng(0), [], []
    for index in range(24):
        level = index % (2 if task == "binary" else 3)
        cells = {"time": 30 - 10 * level + index / 10, "event": int(index % 5 > 0)}
        rows.append(
            {"split": split_of(index)} | (cells if task == "survival" else {"label": level})
        )
        tiles = rng.integers(1, most_tiles)
        features.append(rng.normal(3, 2, (tiles, 16)) + 4 * np.eye(16)[level])
    return Study(folder, *featured_cohort(folder, rows, features), task=task)


@pytest.fixture(scope="module")
def regional(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regional")
    return Study(folder, *planted_cohort(folder), alpha="40/20/20/20")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Big enough for a GPU to split its sums among blocks."""
    return task_study(tmp_path_factory.mktemp("large"), "binary", most_tiles=4000)


@pytest.fixture(
    scope="module", params=["binary", "multiclass", "grading", "survival", "regression"]
)
def any_task(request, tmp_path_factory):
    return task_study(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def tf32_left_on():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def without_graphs(monkeypatch):
    monkeypatch.setattr(Graphs, "run", lambda graphs, key, work: work())


def assert_scores_the_same_on_a_cpu(study, model, table):
    slides = [s for split in ("val", "test") for s in study.experiment.split(model.settings, split)]
    on_cpu = scoring.score(model.network, model.task, slides, study.bank.__getitem__).table
    # TF32 would be off by about 1e-3, and bfloat16 by 1e-2.
    np.testing.assert_allclose(logits_of(table), logits_of(on_cpu), rtol=2e-5, atol=2e-5)


def assert_padding_changes_nothing(study, device, monkeypatch, **own):
    monkeypatch.setattr(GraphedLearner, "precision", torch.float32)
    if device == "cpu":
        without_graphs(monkeypatch)
    found = []
    for kind in (Learner, GraphedLearner):
        monkeypatch.setattr(training, "learner_for", kind)
        _, table, losses = study.run(device, **NO_CHANCE, **own)
        found.append([*losses, *logits_of(table).ravel()])
    np.testing.assert_allclose(*found, rtol=1e-3, atol=1e-3)


@needs_gpu
@pytest.mark.parametrize("backbone", NAMES)
def test_every_backbone_learns_and_then_scores_the_same_on_a_cpu(regional, backbone, tf32_left_on):
    model, table, losses = regional.run(backbone=backbone, epochs=6, lr=1e-4)
    assert losses[-1] < 0.9 * losses[0]
    assert_scores_the_same_on_a_cpu(regional, model, table)
    assert torch.backends.cuda.matmul.allow_tf32


@needs_gpu
@pytest.mark.parametrize("backbone", ["abmil", "dsmil"])
def test_every_task_learns_and_then_scores_the_same_on_a_cpu(any_task, backbone):
    model, table, losses = any_task.run(backbone=backbone, epochs=6)
    assert losses[-1] < 0.8 * losses[0]
    assert_scores_the_same_on_a_cpu(any_task, model, table)


@needs_gpu
@pytest.mark.parametrize("backbone", NAMES)
def test_a_trial_does_not_depend_on_what_ran_before_it(large, regional, backbone):
    first = large.outcome(backbone=backbone)
    regional.run(seed=1, accumulate=3, epochs=1)
    torch.manual_seed(123)
    state = torch.cuda.get_rng_state()
    rounding = 2e-3 if backbone in UNORDERED else 0
    np.testing.assert_allclose(large.outcome(backbone=backbone), first, rtol=0, atol=rounding)
    assert torch.equal(torch.cuda.get_rng_state(), state)


@on_each_device
def test_padded_steps_are_the_plain_steps_in_every_task(any_task, device, monkeypatch):
    assert_padding_changes_nothing(any_task, device, monkeypatch)


@on_each_device
@pytest.mark.parametrize(
    "own", [{"backbone": "abmil-plain"}, {"accumulate": 5, "clip_norm": 2, "warmup": 0.3}]
)
def test_padded_steps_follow_regions_accumulation_and_clipping(regional, own, device, monkeypatch):
    assert_padding_changes_nothing(regional, device, monkeypatch, **own)


@needs_gpu
@pytest.mark.parametrize("own", [{}, {"accumulate": 5, "clip_norm": 2}])
def test_replaying_graphs_changes_no_bit_even_of_dropout(large, own, monkeypatch):
    assert isinstance(large.learner(**own)[0], GraphedLearner)
    replayed = large.outcome(epochs=3, **own)
    without_graphs(monkeypatch)
    np.testing.assert_array_equal(large.outcome(epochs=3, **own), replayed)


@needs_gpu
def test_bfloat16_training_stays_close_to_a_cpus(regional):
    ours, plain = (regional.run(device, epochs=3, **NO_CHANCE) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(ours[2], plain[2], rtol=0.03)
    np.testing.assert_allclose(logits_of(ours[1]), logits_of(plain[1]), atol=0.1)


def test_padding_is_small_and_sizes_are_few():
    sizes = {tiles: padded(tiles) for tiles in range(1, 40_000)}
    assert all(tiles <= size <= max(1.125 * tiles, tiles + 255) for tiles, size in sizes.items())
    assert len(set(sizes.values())) < 50


@on_each_device
@pytest.mark.parametrize(("backbone", "outputs"), [("abmil", 1), ("clam", 3), ("mean", 2)])
def test_slides_score_together_as_they_do_alone(regional, backbone, outputs, device, monkeypatch):
    monkeypatch.setattr(scoring, "TILES_AT_ONCE", 100)
    settings = regional.settings(backbone=backbone)
    network, slides = Network(16, outputs, settings), regional.experiment.split(settings, "val")
    for index, kept in enumerate([["no"] * 3, [0, "no", 1]]):  # with no bag, and with a gap
        bags = slides[index].bags
        slides[index] = replace(slides[index], bags=bags | {"1mm": bags["1mm"].relabelled(kept)})
    features_of = gpu.features_on(device, regional.bank)
    together = scoring.score_together(copy.deepcopy(network).to(device), slides, features_of)
    for each, found in zip(slides, together, strict=True):
        alone = network.score_slide(regional.bank[each.slide.slide_id], each.bags)
        assert list(found) == list(alone)
        for context, logits in alone.items():
            np.testing.assert_allclose(found[context], logits, rtol=1e-4, atol=1e-4, strict=True)


@needs_gpu
@pytest.mark.parametrize("backbone", ["abmil", "clam", "transmil"])
def test_a_step_never_waits_for_the_gpu(regional, backbone):
    learner, bags = regional.learner(backbone=backbone, clip_norm=1)
    try:
        for mode in ("default", "error"):  # the first round captures the graphs
            torch.cuda.set_sync_debug_mode(mode)
            for index in range(len(bags.label)):
                learner.add_gradient(index, 1)
                learner.update(1e-4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.take_loss() > 0


def resident(bank):
    features_of = gpu.features_on("cuda", bank)
    return sum(isinstance(features_of(name), torch.Tensor) for name in bank.spans)


@needs_gpu
@pytest.mark.parametrize("backbone", ["abmil", "dsmil"])
@pytest.mark.parametrize("fitting", [0, 10])
def test_slides_that_do_not_fit_are_read_with_the_same_result(
    regional, backbone, fitting, monkeypatch
):
    expected = regional.outcome(backbone=backbone)
    assert resident(regional.bank) == 24
    free = iter([80e9] * fitting + [19e9])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (next(free), 80e9))
    monkeypatch.setattr(regional, "bank", replace(regional.bank, token="on a crowded card"))
    assert resident(regional.bank) == fitting
    np.testing.assert_array_equal(regional.outcome(backbone=backbone), expected)


@needs_gpu
def test_a_workers_trials_share_one_upload(regional):
    sent = pickle.dumps(replace(regional.bank, token="sent to a worker"))
    first = gpu.features_on("cuda", pickle.loads(sent))("s00")
    gc.collect()
    assert gpu.features_on("cuda", pickle.loads(sent))("s00") is first


@needs_gpu
def test_a_finished_run_leaves_nothing_on_the_gpu_for_the_next_at_its_path(tmp_path):
    def run(signal):
        study = Study(tmp_path, *planted_cohort(tmp_path, signal=signal))
        study.run()
        kept = gpu.features_on("cuda", study.bank)("s01")
        np.testing.assert_array_equal(kept.cpu(), study.bank["s01"])
        return torch.cuda.memory_allocated()

    during = run(signal=1)
    gc.collect()
    after = torch.cuda.memory_allocated()
    assert during - after >= 24 * 192 * 16 * 2
    run(signal=2)
    gc.collect()
    assert torch.cuda.memory_allocated() == after
