"""What pcmil spends on each slide and each trial, apart from the work itself. Linux only.

    python benchmarks/scale.py slides 1500 15000    one-tile slides, a tiny encoder, and a rerun
    python benchmarks/scale.py trials 100 1000      one-epoch trials on tiny bags, and a rerun
    python benchmarks/scale.py biopsies 1000        ResNet-18 on 16-tile slides, and on large ones

Each row is one whole command. The last column is what each further item cost, from the row of the
size before, so it leaves out the start-up.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import machine, run_python
from made_slides import write_cohort

from pcmil.features.recipe import Recipe
from pcmil.features.shard import Shard, SlideSource
from pcmil.features.store import Store

TINY_ENCODER = "timm:test_resnet"
BIOPSY, LARGE = (8, 2), (32, 32)  # columns and rows of tiles
RATES = 10  # the trials are so many learning rates, each with many seeds


def extract(encoder, *options):
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model(encoder.removeprefix("timm:"))
    safetensors.torch.save_file(network.state_dict(), "weights.safetensors")
    named = ["--encoder", encoder, "--weights", "weights.safetensors", *options]
    return run_python("-m", "pcmil", "extract", "cohort.csv", "store", *named)


def slides(count):
    write_cohort(Path(), count, 1, 1)
    yield "`extract`, slides", count, extract(TINY_ENCODER, "--input-px", 32)
    yield "The same again", count, run_python("-m", "pcmil", "extract", "cohort.csv", "store")


def biopsies(count):
    for shape, slides in (
        (BIOPSY, count),
        (LARGE, round(count * np.prod(BIOPSY) / np.prod(LARGE))),
    ):
        with scratch_folder():
            write_cohort(Path(), max(slides, 1), *shape)
            cost, store = extract("resnet18"), Store("store")
            embedded = sum(store.info(name).tiles for name in store.slide_ids)
            yield f"`extract`, tiles in slides of {np.prod(shape):,}", embedded, cost


def trials(count):
    recipe = Recipe(encoder="random", weights_sha256="0", pooling="mean", width=8, input_px=32)
    store, rng, rows = Store("store"), np.random.default_rng(0), []
    store.adopt(recipe, None)
    for number in range(12):
        name, corners = f"s{number}", 256 * np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
        source = SlideSource(
            slide_id=name, sha256=name, mpp=0.5, mpp_given=False, size=(512, 512), bounds=None
        )
        features = rng.normal(number % 2, 1, (len(corners), recipe.width)).astype(np.float16)
        store.write(Shard.of(recipe, source, corners, features))
        split = ("train", "val", "test")[number // 4]
        rows.append({"slide_id": name, "label": number % 2, "split": split})
    pd.DataFrame(rows).to_csv("cohort.csv", index=False)
    grid = {"lr": [n / 1000 for n in range(1, RATES + 1)], "seed": list(range(count // RATES))}
    Path("sweep.yaml").write_text(f"base: {{epochs: 1}}\ngrid: {grid}")
    for title in ("`sweep`, trials", "The same again"):
        cost = run_python("-m", "pcmil", "sweep", "sweep.yaml", "cohort.csv", "store", "out")
        yield title, RATES * len(grid["seed"]), cost


@contextlib.contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def main():
    works = {work.__name__: work for work in (slides, trials, biopsies)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("work", choices=works)
    parser.add_argument("sizes", type=int, nargs="+")
    arguments, before = parser.parse_args(), {}
    os.environ.pop("MLFLOW_TRACKING_URI", None)  # the runs go in the scratch folder
    print(f"{machine()}\n")
    print("| Work | Items | Seconds | CPU-seconds | Load | Driver's peak GB | CPU-ms an item |")
    print("|---|---|---|---|---|---|---|")
    for size in sorted(set(arguments.sizes)):
        with scratch_folder():
            for title, items, cost in works[arguments.work](size):
                fewer, cheaper = before.get(title, (items, 0))
                each = (cost.cpu_seconds - cheaper) / (items - fewer) if items > fewer else None
                before[title] = items, cost.cpu_seconds
                print(
                    f"| {title} | {items:,} | {cost.seconds:,.1f} | {cost.cpu_seconds:,.1f} "
                    f"| {cost.load:.1f} | {cost.own_peak_gb:.2f} "
                    f"| {'' if each is None else f'{1000 * each:,.1f}'} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
