"""Cross-validated accuracy on the classic MIL data sets, through `pcmil.train`.

    python benchmarks/classic_mil.py musk1.csv elephant.csv

Each file has no header, and a row an instance: its bag's label, its bag, then its features.
Columns are scaled by their spread over all instances, which uses no label.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from stores import write_store

import pcmil


def accuracy(path, folder, settings):
    table = pd.read_csv(path, header=None)
    values = table.iloc[:, 2:]
    values = (values - values.mean()) / values.std().replace(0, 1)
    bags = table.groupby(1)
    features = {f"bag{name}": values.loc[rows.index].to_numpy() for name, rows in bags}
    labels = pd.DataFrame({"slide_id": list(features), "label": (bags[0].max() > 0).to_numpy()})
    labels.to_csv(folder / "cohort.csv", index=False)
    store = write_store(folder / "store", features.items())
    pcmil.train(folder / "cohort.csv", store, folder / "run", **settings)
    scored = pd.concat(map(pd.read_parquet, folder.glob("run/trials/*/predictions.parquet")))
    tested = scored.query("split == 'test'")
    assert sorted(tested["slide_id"]) == sorted(features)
    return np.mean((tested["logit"] >= 0) == tested["label"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--backbone", default="abmil")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for path in [path.resolve() for path in options.files]:
        scores = []
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                settings = {"backbone": options.backbone, "folds": 10, "seed": seed}
                scores.append(accuracy(path, Path(scratch), settings))
        print(f"{path.stem}: {np.mean(scores):.3f}, by seed {np.round(scores, 3)}", flush=True)
