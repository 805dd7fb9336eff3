"""With a GPU, Ray runs another plan: CPU tasks decode, and actors only embed."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ray
from builders import TINY, damage_tile, section, texture, write_cohort, write_slide

import pcmil
from pcmil.cluster.session import ray_session
from pcmil.features.embedding import load_embedder
from pcmil.slides.slide import open_slide
from pcmil.slides.tiling import read_tiles


def test_the_gpu_plan_holds_the_gpu_and_gives_the_same_features(weights):
    write_slide("large.tif", texture(4096, 4352))
    damage_tile("large.tif", 20)
    write_slide("small.tif", section())
    cohort = write_cohort(
        "c.csv", [{"slide_id": n, "path": f"{n}.tif"} for n in ("large", "small")]
    )
    free_gpus, ended = set(), threading.Event()

    def watch():
        while not ended.wait(0.2):
            free_gpus.add(ray.available_resources().get("GPU", 0))

    with ray_session(gpus=1), ThreadPoolExecutor(1) as threads:
        threads.submit(watch)
        try:
            store = pcmil.extract(cohort, "store", weights=weights, **TINY)
        finally:
            ended.set()

    assert free_gpus == {0, 1}
    embed = load_embedder(store.recipe, weights)
    for name, count in (("large", 271), ("small", 8)):
        shard = store.read(name)
        level = open_slide(cohort.with_name(f"{name}.tif")).level_for(1)
        expected = embed(read_tiles(level, shard.corners, 256, 256)[0])
        assert len(expected) == count
        np.testing.assert_allclose(shard.features, expected, rtol=0.02, atol=0.01)
