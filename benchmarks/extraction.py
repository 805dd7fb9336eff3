"""`pcmil extract` against a plain script, on the same tiles and weights, each in a new process.

    python benchmarks/extraction.py COHORT --slides 12
    python benchmarks/extraction.py COHORT --encoder uni2-h --random-weights --no-ray

The plain script makes one read_region call a tile, and uses torchvision's transforms and a
DataLoader with batches of 64. It is handed the tiles' positions, and writes one file at the end.
Without COHORT, the demo's synthetic slides are used. A GPU is used if there is one.
"""

import argparse
import csv
import os
import tempfile
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from harness import machine, run_python

import pcmil
from pcmil.features.encoders import ENCODERS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CORES = os.cpu_count()


class PlainTiles(torch.utils.data.Dataset):
    def __init__(self, tiles, transform):
        self.tiles, self.transform, self.slides = tiles, transform, {}

    def __len__(self):
        return len(self.tiles)

    def __getitem__(self, index):
        import openslide

        path, corner, side = self.tiles[index]
        if path not in self.slides:
            self.slides = {path: openslide.OpenSlide(path)}
        slide = self.slides[path]
        level = slide.get_best_level_for_downsample(1.05 * side / 256)
        size = round(side / slide.level_downsamples[level])
        return self.transform(slide.read_region(corner, level, (size, size)).convert("RGB"))


def plain(folder, name, weights):
    from torchvision import transforms

    from pcmil.features.networks import load_network, pooled
    from pcmil.features.shard import read_corners

    encoder, store = ENCODERS[name], pcmil.Store(folder / "store")
    tiles = [
        (slide.path, tuple(corner), pitch)
        for slide in pcmil.Cohort.read(folder / "cohort.csv")
        for pitch in [store.info(slide.slide_id).lattice.pitch]
        for corner in read_corners(store.shard_path(slide.slide_id)).tolist()
    ]
    method = transforms.InterpolationMode(encoder.interpolation)
    steps = [transforms.Resize(round(encoder.input_px / encoder.crop_share), method)]
    steps += [transforms.CenterCrop(encoder.input_px), transforms.ToTensor()]
    steps += [transforms.Normalize(encoder.mean, encoder.std)]
    loader = torch.utils.data.DataLoader(
        PlainTiles(tiles, transforms.Compose(steps)),
        batch_size=64,
        num_workers=min(CORES, 8),
        pin_memory=DEVICE == "cuda",
    )
    network = load_network(name, weights).to(DEVICE)
    precision = getattr(torch, encoder.gpu_precision if DEVICE == "cuda" else "float32")
    with torch.inference_mode(), torch.autocast(DEVICE, precision, precision != torch.float32):
        features = [pooled(encoder, network, batch.to(DEVICE)).float().cpu() for batch in loader]
    np.save(folder / "plain.npy", torch.cat(features).numpy())


def without_ray(folder, name, weights):
    """pcmil's own steps, with threads in place of Ray's decoding tasks and one embedder."""
    from pcmil.features.embedding import Embedder
    from pcmil.features.networks import load_network
    from pcmil.workflows.extraction import CHUNK_TILES, ChunkReader, Ledger, plan_slide
    from pcmil.workflows.recipes import ExtractOptions, resolve_recipe

    store, own = pcmil.Store(folder / "store"), threading.local()
    recipe, _ = resolve_recipe(ExtractOptions(encoder=name, weights=weights), store)
    store.adopt(recipe, weights)
    ledger, ahead = Ledger(store, print), deque()

    def read(stage, chunk):
        if getattr(own, "stage", None) != stage:
            own.stage, own.reader = stage, ChunkReader(stage)
        return stage, chunk, *own.reader.read(chunk)

    def embed_next():
        stage, chunk, tiles, readable = ahead.popleft().result()
        stage.write_chunk(chunk, readable, embed(tiles))
        ledger.chunk_done(stage, chunk)

    with ThreadPoolExecutor(CORES) as threads:
        slides = pcmil.Cohort.read(folder / "cohort.csv")
        stages = threads.map(lambda s: plan_slide(s, store, recipe, CHUNK_TILES[DEVICE]), slides)
        embed = Embedder(ENCODERS[name], load_network(name, weights), recipe.input_px, DEVICE)
        for stage in stages:
            ledger.planned(stage)
        for stage, chunk, _ in ledger.chunks_to_do():
            ahead.append(threads.submit(read, stage, chunk))
            if len(ahead) > CORES:
                embed_next()
        while ahead:
            embed_next()


def prepare(folder, options):
    """Write the cohort to time, and return the weights' path."""
    from pcmil.features.networks import build_network
    from pcmil.features.weights import find_weights
    from pcmil.workflows.demo import make_demo_cohort

    slides = pcmil.Cohort.read(options.cohort or make_demo_cohort(folder / "demo")).slides
    with (folder / "cohort.csv").open("w", newline="") as file:
        rows = [(slide.slide_id, slide.path, slide.mpp) for slide in slides[: options.slides]]
        csv.writer(file).writerows([("slide_id", "path", "mpp"), *rows])
    if not options.random_weights:
        return find_weights(options.encoder, options.weights)
    torch.save(build_network(ENCODERS[options.encoder]).state_dict(), folder / "random.bin")
    return folder / "random.bin"


def compare(folder, options):
    shared = ["--encoder", options.encoder, "--weights", prepare(folder, options)]
    if options.no_ray:
        ours = run_python(__file__, folder, "--step", "without_ray", *shared)
    else:
        ours = run_python(
            "-m", "pcmil", "extract", folder / "cohort.csv", folder / "store", *shared
        )
    theirs = run_python(__file__, folder, "--step", "plain", *shared)
    store, slides = pcmil.Store(folder / "store"), pcmil.Cohort.read(folder / "cohort.csv")
    features = torch.tensor(np.concatenate([store.read(s.slide_id).features for s in slides]))
    cosines = torch.cosine_similarity(features.float(), torch.tensor(np.load(folder / "plain.npy")))
    gpu = f", {torch.cuda.get_device_name()}" if DEVICE == "cuda" else ""
    print(f"{options.encoder}, {len(features):,} tiles of {len(slides)} slides, {machine()}{gpu}")
    for name, cost in (("plain", theirs), ("pcmil, no Ray" if options.no_ray else "pcmil", ours)):
        print(f"{name:14}{cost.seconds:8.1f} s{len(features) / cost.seconds:9.1f} tiles/s")
    print(f"{theirs.seconds / ours.seconds:.2f}x; median cosine {cosines.median():.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cohort", nargs="?", type=Path)
    parser.add_argument("--slides", type=int, help="use only the first so many")
    parser.add_argument("--encoder", default="resnet18", choices=ENCODERS)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        step = {"plain": plain, "without_ray": without_ray}[options.step]
        step(options.cohort, options.encoder, options.weights)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch), options)
