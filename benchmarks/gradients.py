"""Do sampled gradients train as well as exact ones? The same seeds, by each.

python benchmarks/gradients.py COHORT STORE [--seeds 5] [--alpha slide-only,balanced]
python benchmarks/gradients.py COHORT STORE --lesion 4 [--tiles 1000]

With --lesion it composes other slides from the cohort's annotated tiles, each split from its own:
all benign, or with that many tumour tiles.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import machine
from stores import write_store

import pcmil
from pcmil.mil.bags import read_tiles, require_shards
from pcmil.mil.tasks.binary import Binary

SLIDES = {"train": 48, "val": 16, "test": 64}


def with_tiny_lesions(cohort, store, options, folder):
    slides, rng = pcmil.Cohort.read(cohort).slides, np.random.default_rng(0)
    found, _ = read_tiles(slides, store, require_shards(slides, store), Binary())
    rows, made = [], []
    for split, count in SLIDES.items():
        own = [(t, store.read(t.slide.slide_id).features) for t in found if t.slide.split == split]
        own = [(t.coverage, features) for t, features in own if t.coverage is not None]
        tumor, normal = (np.concatenate([f[c[:, k] > 0.99] for c, f in own]) for k in (0, 1))
        for number in range(count):
            features = rng.choice(normal, options.tiles)
            if number % 2:
                features[: options.lesion] = rng.choice(tumor, options.lesion)
            rows.append({"slide_id": f"{split}{number}", "label": number % 2, "split": split})
            made.append((rows[-1]["slide_id"], features))
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv", write_store(folder / "store", made)


def main(options, folder):
    cohort, store = options.cohort, pcmil.Store(options.store)
    if options.lesion:
        cohort, store = with_tiny_lesions(cohort, store, options, folder)
    rows = []
    for alpha in ["slide-only"] if options.lesion else options.alpha.split(","):
        for seed in range(options.seeds):
            for gradient in ("exact", "sampled"):
                start = time.process_time()
                model = pcmil.train(cohort, store, alpha=alpha, seed=seed, gradient=gradient)
                row = {"α": alpha, "gradient": gradient, "seconds": time.process_time() - start}
                scores = model.evaluate(cohort, store).set_index("context")
                context = "slide" if options.lesion else "mean"
                rows.append(row | dict(100 * scores.loc[context, ["balanced_accuracy", "auc"]]))
    print(f"{machine()}\n\n| α | Gradient | CPU seconds | Balanced accuracy | AUC |\n{'|---' * 5}|")
    for names, own in pd.DataFrame(rows).groupby(["α", "gradient"], sort=False):
        cells = [f"{own[key].mean():.1f} ± {own[key].std():.1f}" for key in own.columns[2:]]
        print(f"| {' | '.join([*names, *cells])} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort")
    parser.add_argument("store")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--alpha", default="slide-only,balanced")
    parser.add_argument("--lesion", type=int, help="tumour tiles in a cancer slide")
    parser.add_argument("--tiles", type=int, default=1000, help="in a slide, with --lesion")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
