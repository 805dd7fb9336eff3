"""`pcmil sweep alpha`, with Ray, MLflow and the report, against the usual training script.

python benchmarks/sweep_on_cpu.py COHORT STORE [--width 1536] [--epochs 20] [--baseline-mixes 3]

The store's features are widened by a fixed random matrix. Both sides run every epoch and use all
the cores. The baseline runs some of the 13 mixes whole, and its mean time stands for the others.
"""

import argparse
import copy
import os
import tempfile
from pathlib import Path
from statistics import fmean

import h5py
import numpy as np
import pandas as pd
import torch
from harness import machine, run_python
from sklearn.metrics import balanced_accuracy_score
from sweep import H5Bags, bags_in, epoch_of, stopwatch
from usual_abmil import UsualABMIL

import pcmil
from pcmil.features.shard import Shard
from pcmil.workflows.experiment import prepare
from pcmil.workflows.run_folder import RunFolder
from pcmil.workflows.sweep_file import find_sweep, plan_sweep


def widen(cohort, source, width, folder):
    """A store for pcmil, and standardised float32 files for the baseline."""
    store, recipe = pcmil.Store(folder / "store"), source.recipe.model_copy(update={"width": width})
    store.adopt(recipe, source.weights_path)
    matrix = np.random.default_rng(0).normal(0, width**-0.5, (source.recipe.width, width))
    sample = np.concatenate([source.read(s.slide_id).features[::20] for s in cohort]) @ matrix
    mean, sd = sample.mean(axis=0), (sample - sample.mean(axis=0)).std()
    for shard in (source.read(slide.slide_id) for slide in cohort):
        features = shard.features @ matrix
        store.write(Shard.of(recipe, shard.info.slide, shard.corners, features.astype(np.float16)))
        with h5py.File(folder / f"{shard.info.slide.slide_id}.h5", "w") as file:
            file["features"] = ((features - mean) / sd).astype(np.float32)
    return store


def usual_trial(experiment, trial, folder):
    """Return the test score of the best epoch on validation."""
    torch.manual_seed(0)
    model = UsualABMIL(experiment.features[None].recipe.width)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, trial.settings.epochs)

    def loader(bags):
        return torch.utils.data.DataLoader(H5Bags(bags, folder), batch_size=None)

    @torch.no_grad()
    def score(network, split):
        bags = bags_in(experiment, trial, split)
        calls = [(label.item(), network.eval()(x).item() > 0) for x, label in loader(bags)]
        by_context = pd.DataFrame(calls).groupby([context for _, context, _ in bags])
        return fmean(balanced_accuracy_score(own[0], own[1]) for _, own in by_context)

    best, kept = 0, model
    for epoch in range(trial.settings.epochs):
        for features, label in loader(epoch_of(experiment, trial, epoch)):
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                model.train()(features), label
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
        if (value := score(model, "val")) >= best:
            best, kept = value, copy.deepcopy(model)
    return score(kept, "test")


def main(options, folder):
    path, source = Path(options.cohort).resolve(), pcmil.Store(options.store)
    cohort = pcmil.Cohort.read(path)
    store = widen(cohort, source, options.width, folder)
    os.chdir(folder)  # where MLflow writes
    settings = {"seed": 0, "epochs": options.epochs, "min_epochs": options.epochs}
    planned = [each.settings for each in plan_sweep(find_sweep("alpha"), settings).trials]
    chosen = [
        planned[i] for i in np.linspace(0, len(planned) - 1, options.baseline_mixes, dtype=int)
    ]
    experiment = prepare(planned[0], cohort, {None: store}, RunFolder("baseline"))
    with stopwatch() as watch:
        scores = [usual_trial(experiment, experiment.identify(each), folder) for each in chosen]
    baseline = watch.seconds * len(planned) / len(chosen)
    rows = [(f"Baseline, extrapolated from {len(chosen)} mixes", baseline, scores)]
    for gradient in options.gradients.split(","):
        words = [f"{key}={value}" for key, value in (settings | {"gradient": gradient}).items()]
        cost = run_python("-m", "pcmil", "sweep", "alpha", path, store.path, gradient, *words)
        table = pd.read_csv(f"{gradient}/results.csv").set_index("alpha")
        table = table.query(
            "split == 'test' and context == 'mean' and metric == 'balanced_accuracy'"
        )
        scores = table["value"][[each.alpha for each in chosen]]
        rows.append((f"pcmil, gradient={gradient}", cost.seconds, scores))
    mixes = ", ".join(each.alpha for each in chosen)
    print(
        f"{machine()}\n\n| | Seconds | Speed-up | Test balanced accuracy: {mixes} |\n{'|---' * 4}|"
    )
    for name, seconds, scores in rows:
        shown = ", ".join(f"{100 * each:.1f}" for each in scores)
        print(f"| {name} | {seconds:.0f} | {baseline / seconds:.1f}x | {shown} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort")
    parser.add_argument("store")
    parser.add_argument("--width", type=int, default=1536)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--baseline-mixes", type=int, default=3)
    parser.add_argument("--gradients", default="exact,sampled")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
