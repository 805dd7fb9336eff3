"""`pcmil extract` against a plain script, on the same tiles and weights, each in a new process.

    python benchmarks/extraction.py COHORT --slides 12 [--lazyslide PYTHON]
    python benchmarks/extraction.py COHORT --encoder uni2-h --random-weights --no-ray

The plain script makes one read_region call a tile, and uses torchvision's transforms and a
DataLoader with batches of 64. It is handed the tiles' positions, and writes one file at the end.
Without COHORT, the demo's synthetic slides are used. A GPU is used if there is one.

LazySlide gets the same slides, weights, resolution and tile size, and all the cores. It finds its
own tissue, so compare its rate and not its seconds.

The steady rate leaves out the first tenth of the batches. Start-up is all the time that this rate
does not explain.
"""

import argparse
import csv
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import torch
from harness import machine, run_python

import pcmil
from pcmil.features.encoders import ENCODERS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CORES = os.cpu_count()
# On a CPU, torch's threads fill the cores, and small batches stay in their caches.
PEER_LOADER = {
    "cpu": {"batch_size": 8, "num_workers": 1},
    "cuda": {"batch_size": 64, "num_workers": min(CORES, 8)},
}


class Pace:
    def __init__(self):
        self.marks = []

    def count(self, tiles):
        self.marks.append((time.perf_counter(), tiles))

    def steady(self):
        """Tiles a second, or 0 if there were too few batches to tell."""
        (start, _), *rest = self.marks[len(self.marks) // 10 :]
        return sum(tiles for _, tiles in rest) / (rest[-1][0] - start) if len(rest) > 8 else 0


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

    from pcmil.features.checkpoints import load_network
    from pcmil.features.networks import pooled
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
    network, features, pace = load_network(encoder, weights).to(DEVICE), [], Pace()
    precision = getattr(torch, encoder.gpu_precision if DEVICE == "cuda" else "float32")
    with torch.inference_mode(), torch.autocast(DEVICE, precision, precision != torch.float32):
        for batch in loader:
            features.append(pooled(encoder, network, batch.to(DEVICE)).float().cpu())
            pace.count(len(batch))
    np.save(folder / "plain.npy", torch.cat(features).numpy())
    print(pace.steady())


def without_ray(folder, name, weights):
    """The steps of pcmil's Ray graph, with threads in place of its tasks and of one actor."""
    from pcmil.features.embedding import load_embedder
    from pcmil.workflows.extraction import Ledger
    from pcmil.workflows.local_extraction import extract_here
    from pcmil.workflows.recipes import ExtractOptions, resolve_recipe

    store, pace = pcmil.Store(folder / "store"), Pace()
    recipe, _ = resolve_recipe(ExtractOptions(encoder=name, weights=weights), store)
    store.adopt(recipe, weights)
    cv2.setNumThreads(1)
    if DEVICE == "cuda":
        torch.set_num_threads(1)

    def load(expected_tiles):
        embedder = load_embedder(recipe, weights, DEVICE, expected_tiles=expected_tiles)

        def embed(tiles):
            features = embedder(tiles)
            pace.count(len(tiles))
            return features

        return embed

    slides = pcmil.Cohort.read(folder / "cohort.csv").slides
    extract_here(slides, recipe, Ledger(store, print), DEVICE, load)
    print(pace.steady())


def lazyslide(python, folder, encoder, weights):
    """Its seconds, from the interpreter's start to its end, and its number of tiles."""
    slides = pcmil.Cohort.read(folder / "cohort.csv")
    recipe = pcmil.Store(folder / "store").info(slides.slides[0].slide_id).recipe
    transform = {name: getattr(encoder, name) for name in ("interpolation", "mean", "std")}
    job = {
        "slides": [(str(slide.path), slide.mpp) for slide in slides],
        "architecture": encoder.architecture,
        "weights": str(weights),
        "transform": transform | {"crop_pct": encoder.crop_share},
        "loader": PEER_LOADER[DEVICE],
        **{name: getattr(recipe, name) for name in ("tile_px", "mpp", "min_tissue")},
    }
    (folder / "peer.json").write_text(json.dumps(job))
    command = [python, Path(__file__).parent / "peers/lazyslide_extract.py", folder]
    start = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - start, int(output.split()[-1])


def random_weights(encoder, path):
    """In which every layer counts. As built, LayerScale would all but switch each block off."""
    from pcmil.features.networks import build_network

    torch.manual_seed(0)
    with torch.device(DEVICE):
        state = build_network(encoder).state_dict()
    for name, tensor in state.items():
        if name.endswith(("gamma", "lambda1")):
            tensor.uniform_(0.05, 0.5)
        elif name.endswith("mlp.fc1.weight"):  # SwiGLU starts with half of these at zero
            tensor.normal_(std=0.02)
    torch.save({name: tensor.cpu() for name, tensor in state.items()}, path)
    torch.cuda.empty_cache()
    return path


def prepare(folder, options):
    """Write the cohort to time, and return the weights' path."""
    from pcmil.features.weights import find_weights
    from pcmil.workflows.demo import make_demo_cohort

    slides = pcmil.Cohort.read(options.cohort or make_demo_cohort(folder / "demo")).slides
    with (folder / "cohort.csv").open("w", newline="") as file:
        rows = [(slide.slide_id, slide.path, slide.mpp) for slide in slides[: options.slides]]
        csv.writer(file).writerows([("slide_id", "path", "mpp"), *rows])
    if options.random_weights:
        return random_weights(ENCODERS[options.encoder], folder / "random.bin")
    return find_weights(options.encoder, options.weights)


def compare(folder, options):
    weights = prepare(folder, options)
    shared = ["--encoder", options.encoder, "--weights", weights]
    if options.no_ray:
        ours = run_python(__file__, folder, "--step", "without_ray", *shared)
    else:
        ours = run_python(
            "-m", "pcmil", "extract", folder / "cohort.csv", folder / "store", *shared
        )
    store, slides = pcmil.Store(folder / "store"), pcmil.Cohort.read(folder / "cohort.csv")
    features = torch.tensor(np.concatenate([store.read(s.slide_id).features for s in slides]))
    gpu = f", {torch.cuda.get_device_name()}" if DEVICE == "cuda" else ""
    print(f"{options.encoder}, {len(features):,} tiles of {len(slides)} slides, {machine()}{gpu}")
    show("pcmil, no Ray" if options.no_ray else "pcmil", ours, len(features))
    theirs = run_python(__file__, folder, "--step", "plain", *shared)
    show("plain", theirs, len(features))
    cosines = torch.cosine_similarity(features.float(), torch.tensor(np.load(folder / "plain.npy")))
    print(f"{theirs.seconds / ours.seconds:.2f}x; median cosine {cosines.median():.6f}")
    if options.lazyslide:
        seconds, tiles = lazyslide(options.lazyslide, folder, ENCODERS[options.encoder], weights)
        show("LazySlide", SimpleNamespace(seconds=seconds, output=""), tiles)
        ratio = len(features) / ours.seconds / (tiles / seconds)
        print(f"{ratio:.2f}x LazySlide's rate, on its {tiles:,} tiles")


def show(name, cost, tiles):
    line = f"{name:14}{cost.seconds:8.1f} s{tiles / cost.seconds:9.1f} tiles/s"
    if steady := float(cost.output or 0):
        line += f"; steady {steady:.1f} tiles/s, start-up {cost.seconds - tiles / steady:.1f} s"
    print(line, flush=True)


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
    parser.add_argument("--lazyslide", metavar="PYTHON", help="an interpreter that has LazySlide")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.lazyslide and options.encoder != "resnet18":
        parser.error("--lazyslide is set up for resnet18 only")
    if options.step:
        step = {"plain": plain, "without_ray": without_ray}[options.step]
        step(options.cohort, options.encoder, options.weights)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch), options)
