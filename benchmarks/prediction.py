"""`pcmil predict` on one large slide's features, from the command's start to its end.

python benchmarks/prediction.py --tiles 100000 --width 1536
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import machine, run_python
from stores import write_store

import pcmil

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiles", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=1536)
    parser.add_argument("--backbone", default="abmil")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    sizes = {f"s{index}": 64 for index in range(20)} | {"large": options.tiles}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        slides = ((s, rng.standard_normal((n, options.width), "f4")) for s, n in sizes.items())
        store = write_store(folder / "store", slides)
        cohort = pd.DataFrame({"slide_id": list(sizes)[:20], "label": [0, 1] * 10})
        cohort.to_csv(folder / "cohort.csv", index=False)
        model = pcmil.train(folder / "cohort.csv", store, backbone=options.backbone, epochs=1)
        model.save(folder / "model")
        arguments = folder / "model", store.shard_path("large"), "--out", folder / "maps"
        first, again = (run_python("-m", "pcmil", "predict", *arguments) for _ in range(2))
        page = (folder / "maps" / "large.html").stat().st_size
    print(f"{options.backbone}, {options.tiles:,} tiles of width {options.width}, {machine()}")
    print(f"{first.seconds:.1f} s, {first.peak_gb:.1f} GB, a page of {page / 1e6:.1f} MB")
    print(f"Again, with nothing to do: {again.seconds:.1f} s")
