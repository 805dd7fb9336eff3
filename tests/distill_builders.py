"""Aligned 20x and 5x stores without images, whose relation is known."""

import numpy as np
import shapely
from builders import split_of, write_cohort, write_geojson

from pcmil.features.recipe import Recipe
from pcmil.features.shard import Shard, SlideSource
from pcmil.features.store import Store
from pcmil.grid import Lattice, as_runs

WIDTH = 12
MAP = np.random.default_rng(0).normal(0, WIDTH**-0.5, (WIDTH, WIDTH))
FINE = Lattice(128, 0.5)


def recipe(mpp, width=WIDTH):
    return Recipe(
        encoder="planted", weights_sha256="0", pooling="mean", width=width, input_px=32, mpp=mpp
    )


def shards(name, cells, fine_features, native_features, width=WIDTH):
    """The 20x shard of these cells, and the 5x shard of their parents, both row by row."""
    parents = np.unique(cells[:, ::-1] // 4, axis=0)[:, ::-1]
    size = tuple(256 * (cells.max(axis=0) + 1))
    source = SlideSource(
        slide_id=name, sha256=name, mpp=0.5, mpp_given=False, size=size, bounds=None
    )
    coarse = source.model_copy(update={"fine_tiles": as_runs(cells)})
    return (
        Shard.of(recipe(0.5, width), source, 256 * cells, fine_features.astype(np.float16)),
        Shard.of(recipe(2, width), coarse, 1024 * parents, native_features.astype(np.float16)),
    )


def aligned_cohort(folder, slides=32, splits=True, blurred=()):
    """Slides of 32 x 18 fine tiles, so that the last of five rows of parents is not complete.

    The mean of a tile's children is MAP of its native vector, plus 2. Odd slides have cancer in
    their first 2 mm region, which 5x shows as well, except in the `blurred` slides.
    """
    stores = Store(folder / "20x"), Store(folder / "5x")
    for store, mpp in zip(stores, (0.5, 2), strict=True):
        store.adopt(recipe(mpp), None)
    cells, rows = FINE.cells_over(0, 0, 32 * 256, 18 * 256), []
    for index in range(slides):
        rng, name, is_cancer = np.random.default_rng(index), f"s{index:02d}", index % 2
        native = rng.normal(0, 1, (5, 8, WIDTH))
        native[:4, :4, :4] += 3 * is_cancer
        fine = (native @ MAP + 2)[cells[:, 1] // 4, cells[:, 0] // 4]
        fine += rng.normal(0, 0.2, fine.shape)
        if index in blurred:
            native[:4, :4, :4] += 1.5 - 3 * is_cancer
        for store, shard in zip(
            stores, shards(name, cells, fine, native.reshape(-1, WIDTH)), strict=True
        ):
            store.write(shard)
        shapes = [("Normal", shapely.box(0, 0, 8192, 4608))]
        shapes += [("Tumor", shapely.box(0, 0, 4096, 4096))] * is_cancer
        write_geojson(folder / f"{name}.geojson", *shapes)
        row = {"slide_id": name, "label": is_cancer, "annotations": f"{name}.geojson"}
        row |= {"patient_id": f"p{index // 2}", "dataset": f"lab{index // 16}"}
        rows.append(row | ({"split": split_of(index)} if splits else {}))
    return write_cohort(folder / "cohort.csv", rows), *stores
