"""The report's time and memory at the paper's size, on made-up predictions.

python benchmarks/report.py [--patients 370] [--regions 20000] [--mixes 13] [--seeds 3]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from harness import machine, run_python

from pcmil.mil.model_files import FORMAT, RECORD_FILE, WEIGHTS_FILE
from pcmil.mil.predictions import Predictions
from pcmil.mil.tasks.binary import Binary
from pcmil.storage import sha256_of, write_bytes, write_json
from pcmil.workflows.run_folder import (
    PREDICTIONS_FILE,
    EpochRecord,
    RunFolder,
    RunRecord,
    Trial,
    TrialRecord,
    to_stored,
)
from pcmil.workflows.sweep_file import find_sweep, plan_sweep


def bags(rng, split, patients, regions):
    counts = {"slide": patients, "4mm": regions // 12, "2mm": regions // 4, "1mm": regions * 2 // 3}
    owners = np.concatenate([np.arange(count) % patients for count in counts.values()])
    return pd.DataFrame(
        {
            "patient": [f"{split}{owner}" for owner in owners],
            "dataset": [f"lab {owner % 5}" for owner in owners],
            "split": split,
            "context": np.repeat(list(counts), list(counts.values())),
            "label": rng.integers(2, size=len(owners)),
        }
    )


def save_trial(folder, trial, table):
    task, path = Binary(), folder.trials / trial.id
    calibration = Predictions(task, table).where("split", "val").fit_calibration()
    both = replace(Predictions(task, table), calibration=calibration)
    write_bytes(path / WEIGHTS_FILE, b"")
    model = {"format": FORMAT, "weights_sha256": sha256_of([path / WEIGHTS_FILE])}
    fits = {context: fit.model_dump() for context, fit in calibration.items()}
    write_json(path / RECORD_FILE, model | {"task": task.model_dump(), "calibration": fits})
    table.to_parquet(path / PREDICTIONS_FILE)
    scores = {split: to_stored(both.where("split", split).scores()) for split in ("val", "test")}
    record = TrialRecord(
        pruned=False,
        mix={context: {"slides": 1, "bags": 1} for context in task.contexts},
        scores=scores,
        scores_by_dataset={s: dict.fromkeys(both.datasets, own) for s, own in scores.items()},
        epochs=[EpochRecord(train_loss=0, val=scores["val"], best=1)],
    )
    folder.finish(trial, record)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"patients": 370, "regions": 20_000, "mixes": 13, "seeds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    size, rng = parser.parse_args(), np.random.default_rng(0)
    planned = plan_sweep(find_sweep("alpha"), {"seed": range(size.seeds)}).trials
    trials = [
        Trial(id=str(number), name=None, settings=each.settings)
        for number, each in enumerate(planned[: size.mixes * size.seeds])
    ]
    table = pd.concat(
        bags(rng, split, size.patients // share, size.regions // share)
        for split, share in (("val", 2), ("test", 1))
    )
    with tempfile.TemporaryDirectory() as path:
        folder, blank = RunFolder(path), {"held_out": [], "not_run": {}, "warnings": []}
        folder.plan(
            RunRecord(title="", data="", task=Binary(), encoders={"": ""}, trials=trials, **blank)
        )
        for number, trial in enumerate(trials):
            apart = (3 + number / len(trials)) * (table["label"] - 0.5)
            save_trial(folder, trial, table.assign(logit=apart + rng.normal(size=len(table))))
        print(f"{len(trials)} trials on {machine()}")
        for what in ("Building", "Current"):
            cost = run_python("-m", "pcmil", "report", path)
            print(f"{what}: {cost.seconds:.1f} s, {cost.peak_gb:.2f} GB")
        print(f"report.html: {Path(path, 'report.html').stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
