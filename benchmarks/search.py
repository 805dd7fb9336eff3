"""The adaptive search against the paper's 13 mixes and against random search, by epochs spent.

    python benchmarks/search.py COHORT STORE --repeats 5

Each repeat has one seed, for training and for the sampler. Every method may spend as many epochs as
the grid did. Its choice at half of that is then tested, without the search's confirmation on fresh
seeds. To be affordable, features are projected to 64 values at random, and ABMIL is 8 times
narrower with a learning rate 8 times higher.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import pcmil
from pcmil.cluster.proposals import propose
from pcmil.features.shard import Shard
from pcmil.mil.backbones import abmil
from pcmil.workflows.experiment import prepare
from pcmil.workflows.job import Job
from pcmil.workflows.run_folder import RunFolder
from pcmil.workflows.search import Search
from pcmil.workflows.sweep_file import find_sweep, plan_sweep
from pcmil.workflows.trial import build_banks, run_trial

WIDTH, LR = 64, 8e-4
METHODS = {
    "search, from presets": {},
    "search": {"presets": False},
    "random, from presets": {"sampler": "random", "prune": False},
    "random": {"sampler": "random", "prune": False, "presets": False},
}


def projected(store, folder):
    small = pcmil.Store(folder)
    small.adopt(store.recipe.model_copy(update={"width": WIDTH}), None)
    matrix = np.random.default_rng(0).normal(0, WIDTH**-0.5, (store.recipe.width, WIDTH))
    for shard in map(store.read, store.slide_ids):
        features = (shard.features @ matrix).astype(np.float16)
        small.write(Shard.of(small.recipe, shard.info.slide, shard.corners, features))
    return small


def repeat(cohort, store, folder, seed):
    grid = plan_sweep(find_sweep("alpha"), {"seed": seed, "lr": LR})
    experiment = prepare(grid.trials[0].settings, cohort, {None: store}, RunFolder(folder))
    banks = build_banks(experiment, {None: store})

    def run(job):
        epochs = len(list(run_trial(experiment, banks, job, "cpu")))
        record = experiment.folder.finished(job.trial)
        scores = record.scores["val"]["mean"]
        value = round(scores["balanced_accuracy"], 9)
        return job.trial, epochs, record.pruned, value, -scores["loss"]

    def table(rows):
        trials = pd.DataFrame(rows, columns=["trial", "epochs", "pruned", "val", "tie_break"])
        return trials.assign(spent=trials["epochs"].cumsum())

    def summary(method, trials, allowed):
        done = trials[~trials["pruned"]]
        within = done[done["spent"] <= allowed]
        chosen = within.sort_values(["val", "tie_break"]).iloc[-1]
        model = pcmil.Model.load(experiment.folder.trials / chosen["trial"].id)
        test = model.evaluate(cohort, store).set_index("context").loc["mean", "balanced_accuracy"]
        return {
            "method": method,
            "seed": seed,
            "alpha": chosen["trial"].settings.alpha,
            "trials": int((trials["spent"] <= allowed).sum()),
            "val": chosen["val"],
            "tied": int((within["val"] == chosen["val"]).sum()),
            "test": test,
            "to_match": done.loc[done["val"] >= target, "spent"].min() / total,
        }

    trials = table(run(Job(trial)) for trial in experiment.record(grid.trials).trials)
    total, target = trials["epochs"].sum(), trials["val"].max()
    yield summary("grid", trials, total) | {"to_match": 1, "epochs": total}
    for method, options in METHODS.items():
        plan = plan_sweep(find_sweep("search"), {"seed": seed, "lr": LR, "budget": 200, **options})
        search, rows = Search(plan, experiment, partial(propose, plan.search.sampler)), []
        while (spent := sum(row[1] for row in rows)) < total and (job := search.next()):
            if spent >= total / 2 and any(row[3] >= target and not row[2] for row in rows):
                break
            rows.append(run(job))
            search.ended(job.trial)
        yield summary(method, table(rows), total / 2)


def report(results):
    grid = results[results["method"] == "grid"].set_index("seed")
    gain = {c: results[c] - results["seed"].map(grid[c]) for c in ("val", "test")}
    results = results.assign(
        better=gain["val"] > 0, equal=gain["val"] == 0, test_no_worse=gain["test"] > -1e-9
    )
    results["to_match"] = results["to_match"].fillna(np.inf)
    means = dict.fromkeys(["trials", "val", "tied", "test"], "mean") | {"to_match": "median"}
    counts = dict.fromkeys(["better", "equal", "test_no_worse"], "sum")
    print(results.groupby("method", sort=False).agg(means | counts).round(3).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cohort")
    parser.add_argument("store")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    abmil.HIDDEN, abmil.ATTENTION = abmil.HIDDEN // 8, abmil.ATTENTION // 8
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        small = projected(pcmil.Store(options.store), Path(scratch, "store"))
        for seed in range(options.repeats):
            for row in repeat(pcmil.Cohort.read(options.cohort), small, f"{scratch}/{seed}", seed):
                print(row, flush=True)
                found.append(row)
    report(pd.DataFrame(found))
