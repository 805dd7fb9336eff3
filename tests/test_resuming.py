"""A trial that is interrupted, or runs out of GPU memory, ends as an unbroken one does."""

from itertools import islice

import pytest
import torch
from builders import planted_cohort
from test_gpu_training import NAMES, UNORDERED, Study, on_each_device, without_graphs

import pcmil
from pcmil.errors import DiskFullError, PcmilError
from pcmil.mil import gpu, training
from pcmil.mil.backbones.abmil import PlainABMIL
from pcmil.mil.learners import GraphedLearner, Learner
from pcmil.storage import location, remove_tree
from pcmil.workflows import resuming
from pcmil.workflows.job import Job
from pcmil.workflows.trial import run_trial


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    cohort = planted_cohort(folder, slides=8, signal=0)
    return Study(folder, *cohort, alpha="50/0/0/50", epochs=3, lr=1e-2)


@pytest.fixture(autouse=True)
def _save_every_epoch(monkeypatch, study):
    monkeypatch.setattr(resuming, "SECONDS_AT_STAKE", 0)
    monkeypatch.setattr(resuming, "MOST_TIME_SAVING", float("inf"))
    remove_tree(study.experiment.folder.interrupted)


def run(study, stop_after=None, device="cpu", **own):
    """The epochs that were trained, and the files that were saved."""
    trial = study.experiment.identify(study.settings(**own))
    remove_tree(folder := study.experiment.folder.trials / trial.id)
    epochs = run_trial(study.experiment, {None: study.bank}, Job(trial), device)
    numbers = [epoch.number for epoch in islice(epochs, stop_after)]
    return numbers, {path.name: path.read_bytes() for path in folder.glob("*")}


def saved(study):
    return list(study.experiment.folder.interrupted.glob("*"))


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("backbone", NAMES)
def test_every_backbone_goes_on_to_the_same_bytes(study, backbone, device):
    if device == "cuda" and backbone in UNORDERED:
        pytest.skip("it repeats only to rounding on a GPU")
    own = {"device": device, "backbone": backbone, "epochs": 2, "lr": 1e-4, "alpha": "0/0/0/100"}
    _, unbroken = run(study, **own)
    assert run(study, 1, **own) == ([1], {})
    assert run(study, **own) == ([2], unbroken)
    assert len(unbroken) == 4 and not saved(study)


@pytest.mark.parametrize("min_updates", [0, 20])
def test_the_best_epoch_and_early_stopping_outlast_every_interruption(study, min_updates):
    own = {"epochs": 30, "min_epochs": 0, "patience": 3, "min_updates": min_updates}
    numbers, unbroken = run(study, **own)
    assert 4 <= len(numbers) < 30
    for number in numbers[:-1]:
        assert run(study, 1, **own)[0] == [number]
    assert run(study, **own) == (numbers[-1:], unbroken)


def test_the_learner_for_cuda_graphs_goes_on_too(study, monkeypatch):
    without_graphs(monkeypatch)
    monkeypatch.setattr(GraphedLearner, "precision", torch.float32)
    monkeypatch.setattr(training, "learner_for", GraphedLearner)
    _, unbroken = run(study)
    run(study, 1)
    assert run(study) == ([2, 3], unbroken)


@pytest.mark.parametrize("fault", ["cut", "flipped", "format", "torch", "trial"])
def test_a_damaged_or_stale_file_means_starting_again(study, fault, monkeypatch):
    _, unbroken = run(study)
    run(study, 1, seed=int(fault == "trial"))
    (path,) = saved(study)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= fault == "flipped"
    path.write_bytes(content[:20] if fault == "cut" else content)
    path.rename(study.experiment.folder.resume_path(study.experiment.identify(study.settings())))
    monkeypatch.setattr(resuming, "FORMAT", resuming.FORMAT + (fault == "format"))
    monkeypatch.setattr(torch, "__version__", "3.0" if fault == "torch" else torch.__version__)
    assert run(study) == ([1, 2, 3], unbroken)


def test_a_backbone_whose_layers_were_edited_starts_again(study, monkeypatch):
    _, unbroken = run(study)
    with monkeypatch.context() as patch:
        patch.setattr("pcmil.mil.network.backbone_class", lambda _: PlainABMIL)
        run(study, 2)
    assert run(study) == ([1, 2, 3], unbroken)


def test_a_short_trial_saves_nothing(study, monkeypatch):
    monkeypatch.setattr(resuming, "SECONDS_AT_STAKE", 3600)
    assert run(study, 2)[0] == [1, 2]
    assert not saved(study)


def test_a_trial_finishes_where_only_its_model_has_room(study, monkeypatch):
    def full(path, _):
        raise DiskFullError.of(path.parent, path, "")

    _, unbroken = run(study)
    monkeypatch.setattr(resuming, "write_bytes", full)
    assert run(study) == ([1, 2, 3], unbroken)


@pytest.mark.slow
def test_a_trial_goes_on_in_a_run_folder_on_s3(study, bucket, monkeypatch):
    _, unbroken = run(study)
    for name in ("trials", "interrupted"):
        monkeypatch.setattr(study.experiment.folder, name, location(f"{bucket}/{name}"))
    run(study, 2)
    assert len(saved(study)) == 1
    assert run(study) == ([3], unbroken)
    assert not saved(study)


def fail_update(monkeypatch, error, when):
    """`when` gets the update's number, from 1. Return the list of updates that were asked for."""
    asked, update = [], Learner.update

    def failing(learner, rate):
        asked.append(rate)
        if when(len(asked)):
            raise error
        update(learner, rate)

    monkeypatch.setattr(Learner, "update", failing)
    return asked


def test_train_goes_on_after_ctrl_c_and_leaves_no_trace(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pcmil.cluster.train_job.Mirror", lambda _: None)
    cohort = planted_cohort(tmp_path, slides=8)
    asked = fail_update(monkeypatch, KeyboardInterrupt, lambda number: number == 10)
    with pytest.raises(KeyboardInterrupt):
        pcmil.train(*cohort, "out", epochs=3)
    pcmil.train(*cohort, "out", epochs=3)
    assert len(asked) == 10 + 4  # an epoch is four slides
    assert "was interrupted, and has a saved epoch" in capsys.readouterr().err
    assert not (tmp_path / "out/.interrupted").exists()


def test_out_of_gpu_memory_the_features_make_room_and_the_trial_goes_on(study, monkeypatch):
    _, unbroken = run(study, alpha="slide-only")
    monkeypatch.setattr(gpu, "_resident", {study.bank.token: {"s00": torch.zeros(1)}})
    fail_update(
        monkeypatch, torch.OutOfMemoryError, lambda n: n > 5 and gpu._resident[study.bank.token]
    )
    assert run(study, alpha="slide-only") == ([1, 2, 3], unbroken)
    assert gpu._resident == {}  # so the next trial uploads them again


def test_a_model_that_never_fits_is_explained(study, monkeypatch):
    fail_update(monkeypatch, torch.OutOfMemoryError, lambda _: True)
    with pytest.raises(PcmilError, match=r"out of memory for abmil.*--gpus-per-trial"):
        run(study)
