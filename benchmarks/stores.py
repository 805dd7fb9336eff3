"""Feature stores from arrays, for benchmarks that need no slides."""

import numpy as np

import pcmil
from pcmil.features.recipe import Recipe
from pcmil.features.shard import Shard, SlideSource


def write_store(folder, slides):
    """`slides` yields each id with its (tiles, width) features, which are laid out in a square."""
    store = pcmil.Store(folder)
    for name, features in slides:
        if not store.exists:
            width = features.shape[1]
            values = {"weights_sha256": None, "pooling": "none", "width": width, "input_px": None}
            store.adopt(Recipe(encoder="given", **values), None)
        side = int(np.ceil(np.sqrt(len(features))))
        corners = 256 * np.stack(np.divmod(np.arange(len(features)), side)[::-1], axis=1)
        source = SlideSource(
            slide_id=name,
            sha256=name,
            mpp=0.5,
            mpp_given=False,
            size=(256 * side,) * 2,
            bounds=None,
        )
        store.write(Shard.of(store.recipe, source, corners, features.astype(np.float16)))
    return store
