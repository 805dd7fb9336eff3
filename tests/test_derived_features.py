"""The teacher's summaries, and the stores that are derived from aligned ones."""

import numpy as np
import pytest
import shapely
import torch
from builders import GLASS, texture, write_geojson, write_slide
from distill_builders import FINE, recipe, shards
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn

from pcmil.cohort.entry import AnnotationFile, Slide
from pcmil.distillation import diagnostics, summaries
from pcmil.distillation.alignment import Aligned
from pcmil.distillation.derived import derive, derived_recipe
from pcmil.distillation.fitting import draw_slides
from pcmil.distillation.predictor import Predictor
from pcmil.errors import SettingsError, StoreError
from pcmil.features.inputs import spell_inputs
from pcmil.features.recipe import Derivation
from pcmil.grid import as_runs, children_of, from_runs, reading_order
from pcmil.mil.bags import make_bags, tiles_of
from pcmil.mil.regions import RegionRule
from pcmil.mil.settings import TrainSettings
from pcmil.mil.tasks.binary import Binary
from pcmil.workflows.extraction import choose_tiles

CHILDREN = np.random.default_rng(0).normal(1, 1, (50, 16, 24)).astype(np.float32)
cell_sets = st.sets(st.tuples(st.integers(0, 13), st.integers(0, 9)), max_size=140)


def slide_of(cells, width=6, name="s"):
    """Each 20x vector starts with its column and row."""
    rng, parents = np.random.default_rng(1), len(np.unique(cells // 4, axis=0))
    fine = np.hstack([cells, rng.normal(0, 1, (len(cells), width - 2))])
    teacher, native = shards(name, cells, fine, rng.normal(0, 1, (parents, width)), width)
    return {"teacher": teacher, "x": native}


def derived(inputs, slide, tissue="complete", cap=None, seed=0, predictors=None):
    sources = {role: shard.info.recipe for role, shard in slide.items()}
    how = Derivation(
        inputs=inputs, tissue=tissue, cap=cap, seed=seed, sources=sources, predictors={}
    )
    return derive(derived_recipe(how), Aligned(slide.get, tissue, cap), predictors or {})


def block(columns, rows):
    return FINE.cells_over(0, 0, 256 * columns, 256 * rows)


def test_the_constant_mode_is_the_mean_and_the_modes_keep_the_energy():
    modes = summaries.modes(CHILDREN)
    assert modes[:, 0] == pytest.approx(CHILDREN.mean(axis=1), abs=1e-5)
    energy = np.square(CHILDREN).sum(axis=2).mean(axis=1)
    assert np.square(modes).sum(axis=(1, 2)) == pytest.approx(energy, rel=1e-5)


def test_the_low_modes_are_the_upper_left_block_of_scipys_dct():
    whole = dctn(CHILDREN.reshape(50, 4, 4, 24), axes=(1, 2), norm="ortho") / 4
    assert summaries.low_modes(CHILDREN) == pytest.approx(
        whole[:, :2, :2].reshape(50, 4, 24), abs=1e-5
    )


def test_the_controls_keep_the_mean_and_the_norms_and_nothing_else():
    slide = slide_of(block(16, 16))
    real, random, permuted = (
        derived(f"m+{name}", slide).features.astype(float).reshape(16, 4, 6)
        for name in ("s", "s-random", "s-permuted")
    )
    assert np.array_equal(real[:, 0], random[:, 0])
    assert np.linalg.norm(random, axis=2) == pytest.approx(np.linalg.norm(real, axis=2), rel=2e-3)
    assert min(np.abs(each - real)[:, 1:].mean() for each in (random, permuted)) > 0.1
    shuffled = summaries.permuted(CHILDREN, np.random.default_rng(0))
    assert np.array_equal(np.sort(shuffled, axis=1), np.sort(CHILDREN, axis=1))


def test_a_control_is_fixed_by_its_seed_and_slide():
    def control(seed, name):
        return derived("s-random", slide_of(block(8, 8), name=name), seed=seed).features

    assert np.array_equal(control(0, "a"), control(0, "a"))
    assert not np.array_equal(control(0, "a"), control(1, "a"))
    assert not np.array_equal(control(0, "a"), control(0, "b"))


def test_permutation_spreads_a_gradients_energy_evenly_over_the_fifteen_varying_modes():
    across = np.tile(np.arange(4.0), 4)[None, :, None] * np.ones((4000, 1, 2))
    found = summaries.energy_by_mode([across], np.random.default_rng(0))
    assert found["varying_energy"][1] > 0.99
    assert found["varying_energy_permuted"][1:] == pytest.approx(1 / 15, abs=0.005)


def test_the_projection_keeps_lengths_on_average():
    vectors = np.random.default_rng(0).normal(0, 1, (200, 1536)).astype(np.float32)
    ratio = np.square(summaries.projected(vectors)).sum() / np.square(vectors).sum()
    assert ratio == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("inputs", "width"),
    [
        *[("x", 1536), ("m16", 1536), ("b", 2304), ("x+zero", 3072), ("zero+direct", 3072)],
        *[("b+4zero~", 3072), ("b+m~+3zero~", 3072), ("b+m~+s-random~", 3072)],
        *[("b+4zero", 8448), ("b+4m", 8448), ("b+m+s-permuted", 8448)],
        ("b+direct-spatial+direct-spatial.s", 8448),
    ],
)
def test_the_widths_are_the_papers(inputs, width):
    slide = slide_of(block(4, 4), 1536)
    slide["second"] = slide_of(block(4, 4), 768)["x"]
    predictors = {
        name: Predictor(name, 1536, 1536).predict
        for name in ("direct", "direct-spatial")
        if name in inputs
    }
    shard = derived(inputs, slide, predictors=predictors)
    assert shard.info.recipe.width == shard.features.shape[1] == width


def test_an_untrained_residual_predictor_returns_its_input_and_a_direct_one_zero():
    native = CHILDREN[:, 0]
    assert np.array_equal(Predictor("residual", 24, 24).predict(native)[:, 0], native)
    assert not Predictor("direct-spatial-corrected", 24, 24).predict(native).any()
    assert Predictor("direct-random", 24, 24).predict(native).all()


@pytest.mark.parametrize(
    ("name", "has_context"), [("direct-random", True), ("direct-random-mlp", False)]
)
def test_a_prediction_depends_on_the_slides_other_tiles_unless_it_is_an_mlps(name, has_context):
    torch.manual_seed(0)
    predictor, native = Predictor(name, 24, 24), CHILDREN[:, 0]
    change = np.abs(predictor.predict(native)[:5] - predictor.predict(native[:5])).max()
    assert (change > 1e-4) == has_context


@given(cell_sets, st.none() | st.integers(1, 3))
def test_every_input_covers_the_same_complete_tiles(holes, cap):
    kept = sorted(
        {*map(tuple, block(14, 10).tolist())} - set(list(holes)[:6]), key=lambda c: c[::-1]
    )
    slide = slide_of(np.array(kept))
    x, m, m16, h = (derived(name, slide, cap=cap) for name in ("x", "m", "m16", "h"))
    whole = [(c, r) for r in range(2) for c in range(3)]
    whole = [p for p in whole if {*map(tuple, children_of(np.array([p])).tolist())} <= set(kept)]
    assert len(x.corners) == len(whole[:cap])
    assert {*map(tuple, (x.corners // 1024).tolist())} <= set(whole)
    assert np.array_equal(x.corners, m.corners)
    assert np.array_equal(h.corners, m16.corners)
    assert np.array_equal(h.features[:, :2], h.corners // 256)
    assert np.array_equal(m.features[:, :2], x.corners // 256 + 1.5)
    assert np.array_equal(m16.features[:, :2], h.corners // 1024 * 4 + 1.5)
    assert len(h.corners) == 16 * len(x.corners)


@given(cell_sets)
def test_runs_give_back_their_cells(cells):
    cells = np.array(list(cells), int).reshape(-1, 2)
    assert np.array_equal(from_runs(as_runs(cells)), cells[reading_order(cells)])


def test_features_of_two_different_files_are_not_aligned():
    slide = slide_of(block(4, 4)) | {"teacher": slide_of(block(4, 4), name="other")["teacher"]}
    with pytest.raises(StoreError, match="different files"):
        derived("m", slide)


@pytest.mark.parametrize("mpp", [0.5, 0.263])
def test_5x_tiles_are_exactly_the_parents_of_the_20x_ones(tmp_path, mpp):
    pixels = np.full((2500, 4300, 3), GLASS, np.uint8)
    pixels[300:1900, 200:1500], pixels[2100:2450, 3700:4200] = (
        texture(1600, 1300),
        texture(350, 500),
    )
    slide = Slide("s", write_slide(tmp_path / "s.tif", pixels, mpp), None, "p")
    fine, coarse = (choose_tiles(slide, side, 0.25) for side in (128, 512))
    cells = fine.lattice.cells(fine.corners)
    parents = coarse.lattice.cells(coarse.corners)
    assert sorted(parents.tolist()) == np.unique(cells // 4, axis=0).tolist()
    assert coarse.fine_tiles == as_runs(cells)


def test_regions_at_5x_have_the_labels_of_the_fine_lattice(tmp_path):
    # A stripe that is under half of any 5x tile, and 28 of a 2 mm region's 20x ones.
    tumor = shapely.union(shapely.box(0, 0, 256, 3584), shapely.box(1024, 0, 1280, 3584))
    outlines = write_geojson(
        tmp_path / "s.geojson", ("Normal", shapely.box(0, 0, 9216, 4096)), ("Tumor", tumor)
    )
    slide = Slide("s", None, "cancer", "p", annotations=(AnnotationFile(outlines),))
    own = slide_of(block(35, 16))

    def bags(shard):
        return make_bags(
            tiles_of(slide, shard.info, shard.corners, Binary()), RegionRule(), Binary()
        ).bags["2mm"]

    fine, coarse, complete = bags(own["teacher"]), bags(own["x"]), bags(derived("x", own))
    assert fine.labels.tolist() == coarse.labels.tolist() == [1, 0, 0]
    assert np.bincount(coarse.member).tolist() == [16, 16, 4]
    assert complete.labels.tolist() == [1, 0]
    assert complete.dropped == {"without a complete 5x tile": 1}


@pytest.mark.parametrize(
    ("written", "meant"),
    [(" X + Direct_Spatial_Random.S~ ", "x+direct-random-spatial.s~"), ("1x+3ZERO", "x+3zero")],
)
def test_inputs_have_one_spelling(written, meant):
    assert spell_inputs(written) == meant


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        *[("x+q", "'q' is no term"), ("x+", "'' is no term"), ("direct-big", "is no student")],
        *[("x+h", "stand alone"), ("direct.s", "has no .s"), ("b~", "cannot be projected")],
        *[
            ("17x", "at most 16"),
            ("x+" * 10**5, "at most 16|no term"),
            ("m", "Set tissue=complete"),
        ],
    ],
    ids=lambda text: text[:20],
)
def test_unusable_inputs_are_refused_with_the_reason(inputs, message):
    with pytest.raises(SettingsError, match=message):
        TrainSettings.parse({"inputs": inputs}, "train")


def test_the_permuted_error_is_the_mean_over_all_wrong_pairings():
    predicted, target = CHILDREN[:7, :1], CHILDREN[:7, 1:2]
    wrong = [diagnostics.mse(np.roll(predicted, step, axis=0), target) for step in range(1, 7)]
    assert diagnostics.permuted_mse(predicted, target) == pytest.approx(np.mean(wrong), rel=1e-5)


def test_a_shrunken_copy_has_less_variance_and_the_same_geometry():
    target = CHILDREN[:, :1]
    assert diagnostics.variance_ratio(target / 2 + 7, target) == pytest.approx(0.25, rel=1e-4)
    assert diagnostics.distance_correlation(target / 2 + 7, target) == pytest.approx(1)
    assert abs(diagnostics.distance_correlation(CHILDREN[:, 1:2], target)) < 0.3
    assert np.isnan(diagnostics.distance_correlation(0 * target, target))


def test_a_small_dataset_teaches_as_often_as_a_large_one():
    slides = [Slide(str(i), None, None, str(i), dataset="ab"[i < 2]) for i in range(20)]
    drawn = draw_slides(slides, np.random.default_rng(0))
    assert (len(drawn), sum(index < 2 for index in drawn)) == (20, pytest.approx(10, abs=1))
    assert sorted(draw_slides(slides[2:], np.random.default_rng(0))) == list(range(18))


def test_a_5x_recipe_differs_from_its_derived_ones_by_name():
    mean = derived("m", slide_of(block(4, 4))).info.recipe
    assert recipe(2, 6).differences(mean) == "inputs None against m"
