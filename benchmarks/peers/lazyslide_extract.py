"""LazySlide's way from slides to saved features. Its interpreter runs this file, without pcmil.

`python lazyslide_extract.py FOLDER` reads FOLDER/peer.json, and prints the number of tiles.
"""

import json
import sys
from pathlib import Path

import lazyslide
from lazyslide_models import TimmModel
from wsidata import open_wsi


def extract(folder, job):
    model = TimmModel(job["architecture"], pretrained_cfg_overlay={"file": job["weights"]})
    model.transform_kws = job["transform"]  # pcmil's, so that both embed the same pixels
    tiles = 0
    for number, (path, mpp) in enumerate(job["slides"]):
        slide = open_wsi(path, store=str(folder / f"peer-{number}.zarr"))
        lazyslide.pp.find_tissues(slide)
        lazyslide.pp.tile_tissues(
            slide,
            job["tile_px"],
            mpp=job["mpp"],
            slide_mpp=mpp,
            background_fraction=1 - job["min_tissue"],
        )
        features = lazyslide.tl.feature_extraction(
            slide, model, return_features=True, pbar=False, **job["loader"]
        )
        slide.write()
        tiles += len(features)
    return tiles


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print(extract(folder, json.loads((folder / "peer.json").read_text())))
