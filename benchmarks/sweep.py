"""Table 1 at the paper's size, on synthetic features: pcmil against the usual training script.

python benchmarks/sweep.py [--slides 1476] [--tiles 10000] [--width 1536] [--epochs 20]
                           [--mixes 13] [--scratch DIR]

It uses a GPU if there is one, and needs 2 bytes of scratch space a feature: 45 GB by default.
pcmil's trials run whole, one after another, without Ray and without early stopping. The baseline,
and the decoding of Parquet shards, are timed on a sample of the slides and extrapolated.
"""

import argparse
import math
import os
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import torch
from harness import machine
from torch import nn
from usual_abmil import UsualABMIL

from pcmil.cohort.entry import Slide
from pcmil.cohort.folds import Fold
from pcmil.features.recipe import Recipe
from pcmil.features.shard import Shard, SlideSource
from pcmil.features.store import Store
from pcmil.grid import PAPER_TILE_UM, TILE_MPP, Lattice
from pcmil.mil.bags import SlideTiles, make_bags
from pcmil.mil.feature_bank import FeatureBank
from pcmil.mil.gpu import features_on
from pcmil.mil.tasks.binary import Binary
from pcmil.workflows.bag_counts import count_bags, describe_counts
from pcmil.workflows.experiment import Experiment, FeatureSet
from pcmil.workflows.job import Job
from pcmil.workflows.run_folder import RunFolder
from pcmil.workflows.sweep_file import find_sweep, plan_sweep
from pcmil.workflows.trial import run_trial

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LATTICE = Lattice(PAPER_TILE_UM, TILE_MPP)
SPLITS = ("train", "val", "train", "train", "test", "train", "train")
SIZE_SPREAD = 0.5  # the SD of a slide's log size
OUTLINES, OUTLINE_SIDE = 4, 12  # squares on an annotated slide, and their side in tiles
LESION_CHANNELS, LESION_SHIFT = 16, 1.0


class SyntheticStore:
    """Answers as a Store does, but makes a slide's features when they are read."""

    def __init__(self, options):
        self.recipe = Recipe(
            encoder="synthetic",
            weights_sha256="0",
            pooling="cls",
            width=options.width,
            input_px=224,
        )
        rng = np.random.default_rng(0)
        sizes = rng.lognormal(0, SIZE_SPREAD, options.slides)
        self.tiles, self._lesions = {}, {}
        for number, size in enumerate(np.ceil(sizes * options.tiles / sizes.mean()).astype(int)):
            self._add(number, size, rng)

    def _add(self, number, size, rng):
        """Half of the slides have cancer, in two of their squares. Half of each are annotated."""
        name, is_cancer, is_annotated = str(number), number % 2, number // 2 % 2
        cells = np.stack(np.divmod(np.arange(size), math.isqrt(size))[::-1], axis=1)
        coverage = np.zeros((size, 3))
        for outline in range(OUTLINES):
            offsets = cells - rng.integers(max(math.isqrt(size) - OUTLINE_SIDE, 1), size=2)
            inside = ((offsets >= 0) & (offsets < OUTLINE_SIDE)).all(axis=1)
            coverage[inside] = (1, 0, 0) if is_cancer and outline >= OUTLINES / 2 else (0, 1, 0)
        slide = Slide(name, None, str(is_cancer), name, SPLITS[number % len(SPLITS)])
        known = coverage if is_annotated else None
        self.tiles[name] = SlideTiles(slide, LATTICE, LATTICE.corners(cells), known)
        self._lesions[name] = torch.tensor(coverage[:, 0] > 0)

    def info(self, name):
        return SimpleNamespace(tiles=len(self._lesions[name]))

    def read(self, name):
        lesion = self._lesions[name].to(DEVICE)
        seeded = torch.Generator(DEVICE).manual_seed(int(name))
        features = torch.randn(len(lesion), self.recipe.width, generator=seeded, device=DEVICE)
        features[:, :LESION_CHANNELS] += LESION_SHIFT * lesion[:, None]
        return SimpleNamespace(features=features.half().cpu().numpy())


def plan(store, options, folder):
    overrides = {"seed": 0, "epochs": options.epochs, "min_epochs": options.epochs}
    planned = [each.settings for each in plan_sweep(find_sweep("alpha"), overrides).trials]
    chosen = np.linspace(0, len(planned) - 1, min(options.mixes, len(planned))).astype(int)
    slides = [make_bags(tiles, planned[0], Binary()) for tiles in store.tiles.values()]
    identities = {name: name for name in store.tiles}
    features = FeatureSet(
        recipe=store.recipe, slides=slides, identities=identities, digest="", encoder_weights=None
    )
    fold = Fold({each.slide.slide_id: each.slide.split for each in slides}, [])
    experiment = Experiment(RunFolder(folder), Binary(), {None: features}, {None: fold}, [])
    return experiment, [experiment.identify(planned[index]) for index in chosen]


@contextmanager
def stopwatch():
    watch, start = SimpleNamespace(), time.perf_counter()
    yield watch
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    watch.seconds = time.perf_counter() - start


class H5Bags(torch.utils.data.Dataset):
    def __init__(self, bags, folder):
        self.bags, self.folder = bags, folder

    def __len__(self):
        return len(self.bags)

    def __getitem__(self, index):
        each, context, bag = self.bags[index]
        rows = slice(None) if context == "slide" else each.bags[context].tiles_of(bag)
        with h5py.File(self.folder / f"{each.slide.slide_id}.h5") as file:
            features = torch.from_numpy(file["features"][rows])
        return features, torch.tensor([float(each.bags[context].labels[bag])])


def epoch_of(experiment, trial, epoch=0):
    """(slide, context, bag) for each step. Every epoch of a trial has as many."""
    bags = experiment.training_bags(trial.settings)
    drawn = bags.draw(trial.settings.balance, np.random.default_rng(epoch))
    pairs = zip(bags.slide[drawn], bags.bag[drawn], strict=True)
    return [(bags.slides[slide], bags.slide_contexts[slide], bag) for slide, bag in pairs]


def bags_in(experiment, trial, split):
    slides = experiment.split(trial.settings, split)
    return [(s, c, bag) for s in slides for c, bags in s.bags.items() for bag in range(len(bags))]


def time_baseline(store, sample, experiment, trials, options, folder):
    """Seconds for the whole sweep, from a random draw of its steps and of its scored bags."""
    folder.mkdir()
    for name in sample:
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"] = torch.from_numpy(store.read(name).features).float().numpy()
    model = UsualABMIL(options.width).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def train(features, label):
        loss = nn.functional.binary_cross_entropy_with_logits(model.train()(features), label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def score(features, label):
        return model.eval()(features).item()

    def seconds_a_bag(work, bags):
        held, workers = [bag for bag in bags if bag[0].slide.slide_id in sample], os.cpu_count()
        warm_up = 4 * workers  # which leaves the workers' start out of the time
        drawn = np.random.default_rng(0).choice(len(held), warm_up + options.baseline_bags)
        data = H5Bags([held[index] for index in drawn], folder)
        loader = torch.utils.data.DataLoader(
            data, batch_size=None, num_workers=workers, pin_memory=DEVICE == "cuda"
        )
        for number, bag in enumerate(loader, 1):
            work(*(each.to(DEVICE, non_blocking=True) for each in bag))
            if number == warm_up:
                start = time.perf_counter()
            end = time.perf_counter()
        seconds = (end - start) / options.baseline_bags
        print(
            f"Baseline, {work.__name__}: {1e3 * seconds:.2f} ms a bag."
            f" Mean tiles: {mean_tiles(data.bags[warm_up:]):,.0f} in those timed,"
            f" {mean_tiles(bags):,.0f} in all."
        )
        return seconds

    steps = [step for trial in trials for step in epoch_of(experiment, trial)]
    validation, test = (bags_in(experiment, trials[0], split) for split in ("val", "test"))
    scored = len(trials) * (options.epochs * len(validation) + len(test))
    seconds = options.epochs * len(steps) * seconds_a_bag(train, steps)
    seconds += scored * seconds_a_bag(score, validation + test)
    shutil.rmtree(folder)
    return seconds


def mean_tiles(bags):
    return np.mean([np.count_nonzero(each.bags[c].member == bag) for each, c, bag in bags])


def time_decoding(store, sample, folder):
    """Seconds to make the memory map from real shards, for a tile."""
    real = Store(folder / "store")
    real.adopt(store.recipe, None)
    for name in sample:
        source = SlideSource(
            slide_id=name, sha256=name, mpp=TILE_MPP, mpp_given=False, size=None, bounds=None
        )
        features = store.read(name).features
        real.write(Shard.of(store.recipe, source, store.tiles[name].corners, features))
    with stopwatch() as decoding:
        FeatureBank.build(real, sample, folder / "bank.f16")
    shutil.rmtree(folder)
    return decoding.seconds / sum(store.info(name).tiles for name in sample)


def time_trials(experiment, trials, bank, epochs):
    print("\n| α | Slides as allocated | Steps an epoch | Seconds | Test AUC: slide | 1 mm |")
    print("|---|---|---|---|---|---|")
    total = 0
    for trial in trials:
        with stopwatch() as watch:
            ran = sum(1 for _ in run_trial(experiment, {None: bank}, Job(trial), DEVICE))
        assert ran == epochs
        record, total = experiment.folder.finished(trial), total + watch.seconds
        mix = "/".join(str(counts["slides"]) for counts in record.mix.values())
        aucs = [record.scores["test"][context]["auc"] for context in ("slide", "1mm")]
        row = [trial.settings.alpha, mix, f"{len(epoch_of(experiment, trial)):,}"]
        row += [f"{watch.seconds:.1f}", *("n/a" if x is None else f"{x:.3f}" for x in aucs)]
        print(f"| {' | '.join(row)} |", flush=True)
    return total


def main(options, scratch):
    store = SyntheticStore(options)
    experiment, trials = plan(store, options, scratch / "run")
    names, sizes = list(store.tiles), [store.info(name).tiles for name in store.tiles]
    card = f"{torch.cuda.get_device_name()}, " if DEVICE == "cuda" else ""
    print(f"{card}{machine()}, torch {torch.__version__}")
    print(
        f"{len(sizes):,} slides of {min(sizes):,} to {max(sizes):,} tiles (mean "
        f"{np.mean(sizes):,.0f}), {2 * options.width * sum(sizes) / 1e9:.1f} GB in float16"
    )
    print(describe_counts(count_bags(experiment.features[None].slides, Binary())), flush=True)

    rows, sample = [], names[: options.sample]
    if sample:
        baseline = time_baseline(store, sample, experiment, trials, options, scratch / "h5")
        decoding = time_decoding(store, sample[:24], scratch / "shards") * sum(sizes)
        rows += [(f"Set-up: decode shards (extrapolated from {len(sample[:24])} slides)", decoding)]
    with stopwatch() as making:
        bank = FeatureBank.build(store, names, scratch / "bank.f16")
    with stopwatch() as upload:
        features_of = features_on(DEVICE, bank)
    kept = sum(isinstance(features_of(name), torch.Tensor) for name in names)
    print(f"Made the features in {making.seconds:.1f} s; uploaded in {upload.seconds:.1f} s.")
    seconds = time_trials(experiment, trials, bank, options.epochs)
    rows += [
        (f"Set-up: put {kept:,} slides on the GPU", upload.seconds),
        (f"{len(trials)} trials of {options.epochs} epochs, scored and saved", seconds),
    ]
    if sample:
        whole = sum(value for _, value in rows)
        ratios = f"{baseline / seconds:.1f}x the trials, {baseline / whole:.1f}x with set-up"
        rows += [(f"Baseline (extrapolated): {ratios}", baseline)]
    print("\n| | Seconds |\n|---|---|")
    print(*(f"| {name} | {value:,.1f} |" for name, value in rows), sep="\n")
    if DEVICE == "cuda":
        print(f"\nPeak GPU memory: {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--slides", type=int, default=1476)
    add("--tiles", type=int, default=10_000, help="the mean of a slide")
    add("--width", type=int, default=1536)
    add("--epochs", type=int, default=20)
    add("--mixes", type=int, default=13, help="spread evenly over the rows of Table 1")
    add("--sample", type=int, default=112, help="slides for the extrapolated rows; 0 omits them")
    add("--baseline-bags", type=int, default=1000, help="steps to time, and as many scored bags")
    add("--scratch", type=Path, help="by default, the system's temporary folder")
    arguments = parser.parse_args()
    if arguments.slides < 28 or 0 < arguments.sample < 28:
        parser.error("it takes 28 slides to have every kind in every split")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as temporary:
        main(arguments, Path(temporary))
