import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcmil.cohort.entry import Slide
from pcmil.grid import Lattice
from pcmil.mil.bags import SlideTiles, make_bags
from pcmil.mil.regions import RegionRule, Verdict, classify_tiles, judge_region, regional_bags
from pcmil.mil.tasks.binary import Binary

RULE, LATTICE = RegionRule(), Lattice(128, 0.5)


def block(columns, rows):
    return 256 * np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1).reshape(-1, 2)


@pytest.mark.parametrize(
    ("tumor", "normal", "stroma", "verdict"),
    [
        (26, 0, 0, Verdict.CANCER),
        (26, 500, 400, Verdict.CANCER),
        (25, 0, 0, Verdict.TOO_LITTLE_ANNOTATED),
        (25, 1, 0, Verdict.SMALL_FOCUS),
        (1, 255, 0, Verdict.SMALL_FOCUS),
        (0, 25, 0, Verdict.TOO_LITTLE_ANNOTATED),
        (0, 26, 0, Verdict.NON_CANCER),
        (0, 13, 13, Verdict.NON_CANCER),
        (0, 13, 14, Verdict.MOSTLY_STROMA),
        (0, 1, 60, Verdict.MOSTLY_STROMA),
        (0, 0, 26, Verdict.NON_CANCER),
    ],
)
def test_a_region_is_judged_as_in_the_paper(tumor, normal, stroma, verdict):
    assert judge_region(tumor, normal, stroma, 26, RULE) == verdict


@pytest.mark.parametrize(
    ("lattice", "tiles"),
    [
        (Lattice(128, 0.5), 26),
        (Lattice(128, 0.2325), 26),
        (Lattice(256 * 0.499, 0.499), 26),
        (Lattice(256, 0.5), 7),
        (Lattice(128, 0.5, overlap=0.5), 104),
    ],
)
def test_the_threshold_is_an_area(lattice, tiles):
    assert RULE.tiles_needed(lattice) == tiles


def test_a_tile_takes_its_largest_class_once_half_of_it_is_annotated():
    coverage = np.array(
        [[0.49, 0, 0], [0.5, 0, 0], [0.25, 0.25, 0], [0.2, 0.3, 0], [0.1, 0.1, 0.8]], "f4"
    )
    assert classify_tiles(coverage, RULE).tolist() == [-1, 0, 0, 1, 2]
    assert classify_tiles(coverage, RegionRule(min_tumor_coverage=0.2)).tolist() == [0, 0, 0, 0, 2]


def test_a_bag_holds_its_regions_unannotated_tiles_too():
    corners = block(20, 8)
    classes = np.select(
        [corners[:, 0] < 1024, corners[:, 0] == 2048, corners[:, 0] >= 4096], [0, 1, 1], -1
    )
    bags = regional_bags(corners, classes, LATTICE, "1mm", RULE)
    assert (bags.labels.tolist(), bags.regions.tolist()) == ([1, 0], [[0, 0], [2, 0]])
    assert [len(bags.tiles_of(bag)) for bag in (0, 1)] == [64, 32]
    assert bags.dropped == {"too little annotated": 1}


@given(seed=st.integers(0, 1000), context=st.sampled_from(["1mm", "2mm", "4mm"]))
def test_bags_agree_with_a_region_by_region_count(seed, context):
    rng = np.random.default_rng(seed)
    corners = block(40, 20)[rng.random(800) < 0.9]
    classes = np.where(corners[:, 0] < rng.integers(9000), 0, rng.integers(-1, 3, len(corners)))
    bags = regional_bags(corners, classes, LATTICE, context, RULE)
    side, expected = 2048 * int(context[0]), {}
    for region in {tuple(corner // side) for corner in corners}:
        inside = (corners // side == region).all(axis=1)
        tumor, normal, stroma = ((classes[inside] == c).sum() for c in range(3))
        if tumor >= 26 or (
            tumor == 0 and normal + stroma >= 26 and (normal >= stroma or not normal)
        ):
            expected[region] = (int(tumor >= 26), np.flatnonzero(inside).tolist())
    found = {
        tuple(r): (bags.labels[i], bags.tiles_of(i).tolist()) for i, r in enumerate(bags.regions)
    }
    assert found == expected


@pytest.mark.parametrize(
    ("label", "option", "bags"),
    [("benign", False, []), ("benign", True, [0, 0]), ("cancer", True, [])],
)
def test_an_unannotated_slide_gives_regions_only_if_benign_and_asked(label, option, bags):
    tiles = SlideTiles(Slide("s", None, label, "p"), LATTICE, block(16, 8), None)
    assert (
        make_bags(tiles, RegionRule(benign_is_normal=option), Binary()).bags["1mm"].labels.tolist()
        == bags
    )
