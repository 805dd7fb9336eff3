"""A ViT through `pcmil extract`, Ray included, against the CPU's rate on large matrices.

python benchmarks/vit.py [--encoder kaiko-vitb16] [--tiles 1280]

The weights are random. The arithmetic is that of the network as its library runs it.
"""

import argparse
import os
import tempfile
import timeit
from pathlib import Path
from statistics import harmonic_mean

import torch
from extraction import random_weights
from harness import machine, run_python
from made_slides import write_cohort
from torch.utils.flop_counter import FlopCounterMode

import pcmil
from pcmil.features.encoders import ENCODERS
from pcmil.features.networks import build_network
from pcmil.matrices import product


def extract(cohort, *options):
    """Its tiles, and its seconds."""
    store = pcmil.Store(cohort.with_name("store"))
    seconds = run_python("-m", "pcmil", "extract", cohort, store.path, *options).seconds
    return sum(store.info(name).tiles for name in store.slide_ids), seconds


def matrix_rates(side=3072, products=24):
    """FLOP/s of each product on all the cores, by the fastest of torch, NumPy and oneDNN."""
    runs, matrix = [], torch.rand(side, side)
    array = matrix.numpy()
    for multiply in (
        lambda: matrix @ matrix,
        lambda: array @ array,
        lambda: product(matrix, matrix),
    ):
        seconds = timeit.repeat(multiply, repeat=products, number=1)
        runs.append([2 * side**3 / each for each in seconds])
    return max(runs, key=harmonic_mean)


def main(options, folder):
    encoder = ENCODERS[options.encoder]
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        build_network(encoder)(torch.zeros(1, 3, encoder.input_px, encoder.input_px))
    weights, flop = random_weights(encoder, folder / "random.bin"), counter.get_total_flops()
    rates, found = [], []
    brief = os.cpu_count(), 1, 1  # a tile for each actor
    for name, shape in {"warm": brief, "few": brief, "many": (1, 64, options.tiles // 64)}.items():
        cohort = write_cohort(folder / name, *shape)
        found.append(extract(cohort, "--encoder", options.encoder, "--weights", weights))
        rates += matrix_rates()
    _, (few, start_up), (tiles, seconds) = found
    mean, best = harmonic_mean(rates), max(rates)
    print(f"{options.encoder}: {flop / 1e9:.1f} GFLOP a tile")
    print(f"Matrices: {mean / 1e9:.0f} GFLOP/s on average, and {best / 1e9:.0f} at best")
    rows = {
        f"{tiles:,} tiles, from start to end": tiles / seconds,
        f"Without the {start_up:.0f} s that {few} tiles take": (tiles - few) / (seconds - start_up),
    }
    print("\n| | Tiles/s | Share of the mean rate | Of the best |\n|---|---|---|---|")
    for name, rate in rows.items():
        print(f"| {name} | {rate:.2f} | {rate * flop / mean:.0%} | {rate * flop / best:.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="kaiko-vitb16", choices=ENCODERS)
    parser.add_argument("--tiles", type=int, default=1280)
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
