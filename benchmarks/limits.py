"""How near `pcmil extract` comes to what a CPU allows, Ray's start included.

python benchmarks/limits.py vit [--encoder kaiko-vitb16] [--tiles 1280]
python benchmarks/limits.py biopsies [--slides 1000] [--large-tiles 8192]

`vit` sets a ViT's arithmetic against the machine's rate on large matrices, with random weights.
`biopsies` sets many slides of 24 tiles against a few of 1,024, with ResNet-18.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from extraction import random_weights
from harness import machine, run_python
from made_slides import write_cohort
from torch.utils.flop_counter import FlopCounterMode

import pcmil
from pcmil.features.encoders import ENCODERS
from pcmil.features.networks import build_network


def extract(cohort, *options):
    """Its tiles, and its seconds."""
    store = pcmil.Store(cohort.with_name("store"))
    seconds = run_python("-m", "pcmil", "extract", cohort, store.path, *options).seconds
    return sum(store.info(name).tiles for name in store.slide_ids), seconds


def matrix_rate(side=3072):
    """FLOP/s on all the cores: the best that torch or NumPy reaches."""
    times = []
    for matrix in 8 * [torch.rand(side, side)] + 8 * [np.ones((side, side), np.float32)]:
        start = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


def vit(options, folder):
    encoder = ENCODERS[options.encoder]
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        build_network(encoder)(torch.zeros(1, 3, encoder.input_px, encoder.input_px))
    weights, flop = random_weights(encoder, folder / "random.bin"), counter.get_total_flops()
    limit, found = matrix_rate() / flop, []
    for name, rows in (("few", os.cpu_count()), ("many", options.tiles // 64)):
        cohort = write_cohort(folder / name, 1, 64, rows)
        found.append(extract(cohort, "--encoder", options.encoder, "--weights", weights))
    (few, brief), (tiles, seconds) = found
    print(f"{options.encoder}: {flop / 1e9:.1f} GFLOP a tile, at {limit * flop / 1e9:.0f} GFLOP/s")
    rows = {f"{tiles:,} tiles, from start to end": tiles / seconds}
    rows[f"Each tile after the first {few}"] = (tiles - few) / (seconds - brief)
    print("\n| | Tiles/s | Share of the matrix rate |\n|---|---|---|")
    print(
        *(f"| {name} | {rate:.2f} | {rate / limit:.0%} |" for name, rate in rows.items()), sep="\n"
    )


def biopsies(options, folder):
    shapes = {"large": (options.large_tiles // 1024, 32, 32), "small": (options.slides, 8, 3)}
    print("\n| Slides | Tiles | Seconds | Tiles/s |\n|---|---|---|---|")
    for name, shape in shapes.items():
        tiles, seconds = extract(write_cohort(folder / name, *shape), "--encoder", "resnet18")
        print(f"| {shape[0]:,} | {tiles:,} | {seconds:.0f} | {tiles / seconds:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["vit", "biopsies"])
    parser.add_argument("--encoder", default="kaiko-vitb16", choices=ENCODERS)
    parser.add_argument("--tiles", type=int, default=1280)
    parser.add_argument("--slides", type=int, default=1000)
    parser.add_argument("--large-tiles", type=int, default=8192)
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        {"vit": vit, "biopsies": biopsies}[arguments.part](arguments, Path(temporary))
