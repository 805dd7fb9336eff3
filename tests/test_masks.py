"""Painted annotations."""

import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from pcmil.cohort.annotations.coverage import read_annotations, tile_coverage
from pcmil.cohort.entry import AnnotationFile
from pcmil.errors import CohortError
from pcmil.grid import Frame

FRAME, CORNERS = Frame(0.5, (1024, 512)), np.array([[0, 0], [256, 0], [512, 0], [768, 256]])
MAPPING = {"3": "tumor", "2": "normal", "1": "stroma"}
EXPECTED = [[1, 0, 0], [0.5, 0.5, 0], [0, 0, 0], [0, 0, 1]]


def painted(downsample=1):
    pixels = np.zeros((512, 1024), np.uint8)
    pixels[:256, :384], pixels[:256, 384:512], pixels[256:, 768:] = 3, 2, 1
    return np.ascontiguousarray(pixels[::downsample, ::downsample])


def coverage(*files, mapping=MAPPING, frame=FRAME):
    return read_annotations(files, mapping, frame).coverage(CORNERS, 256).tolist()


def saved(path, pixels, class_name=None, rater=None, **options):
    tifffile.imwrite(path, pixels, **options)
    return AnnotationFile(path, class_name, rater)


@pytest.mark.parametrize("downsample", [1, 4, 128])
@pytest.mark.parametrize(
    "options",
    [{}, {"tile": (64, 64), "compression": "lzw"}, {"rowsperstrip": 3, "compression": "zlib"}],
)
def test_a_tiff_mask_gives_the_same_shares_at_any_scale(tmp_path, downsample, options):
    assert coverage(saved(tmp_path / "m.tif", painted(downsample), **options)) == EXPECTED


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_a_png_mask_is_read_by_value(tmp_path, mode):
    Image.fromarray(painted(4)).convert(mode).save(tmp_path / "m.png")
    assert coverage(AnnotationFile(tmp_path / "m.png")) == EXPECTED


def test_a_colour_mask_is_read_by_colour(tmp_path):
    colours = np.array([[0, 0, 0], [0, 0, 255], [0, 255, 0], [200, 10, 10]], np.uint8)
    mapping = {"#c80a0a": "tumor", "#00ff00": "normal", "#0000ff": "stroma"}
    assert coverage(saved(tmp_path / "m.tif", colours[painted(4)]), mapping=mapping) == EXPECTED


def test_red_is_told_from_white_and_transparent_is_unmarked(tmp_path):
    colours = np.array(
        [[255, 0, 0, 0], [0, 0, 255, 255], [255, 255, 255, 255], [255, 0, 0, 255]], "u1"
    )
    Image.fromarray(colours[painted(4)]).save(tmp_path / "m.png")
    mapping = {"#ff0000": "tumor", "255": "normal", "#0000ff": "stroma"}
    assert coverage(AnnotationFile(tmp_path / "m.png"), mapping=mapping) == EXPECTED


@pytest.mark.parametrize(
    ("pixels", "options", "message"),
    [
        (painted() / 4, {}, "fractions"),
        (painted(), {"compression": "jpeg"}, "JPEG"),
        (np.stack([painted()] * 2), {}, "several masks"),
    ],
)
def test_a_mask_whose_values_cannot_be_trusted_is_refused(tmp_path, pixels, options, message):
    with pytest.raises(CohortError, match=message):
        coverage(saved(tmp_path / "m.tif", pixels, "G3", **options))


def test_a_mask_that_misses_the_tissue_is_refused(tmp_path):
    masks = read_annotations([saved(tmp_path / "m.tif", painted())], MAPPING, FRAME)
    with pytest.raises(CohortError, match="miss the tissue"):
        tile_coverage(masks, tmp_path, CORNERS[2:3], 256)


def test_one_bit_files_for_each_class_combine_and_tumour_wins(tmp_path):
    masks = {"Normal": painted() >= 2, "G4": painted() == 3, "Stroma": painted() > 0}
    files = [saved(tmp_path / f"{name}.tif", pixels, name) for name, pixels in masks.items()]
    assert coverage(*files, mapping={}) == EXPECTED


@pytest.mark.parametrize(
    ("values", "expected"),
    [([3, 4, 2], [1, 0, 0]), ([3, 2, 2], [0, 1, 0]), ([2, 3], [1, 0, 0]), ([0, 0, 3], [0, 0, 0])],
)
def test_raters_vote_on_classes_and_not_on_raw_values(tmp_path, values, expected):
    files = [
        saved(tmp_path / f"{i}.tif", np.full((4, 8), value, np.uint8), rater=str(i))
        for i, value in enumerate(values)
    ]
    assert coverage(*files, mapping=MAPPING | {"4": "tumor"})[0] == expected


def test_a_mask_of_the_scanned_area_is_placed_on_it(tmp_path):
    frame = Frame(0.5, (1024, 512), (768, 0, 256, 512))
    shares = coverage(saved(tmp_path / "m.tif", np.full((32, 16), 3, np.uint8)), frame=frame)
    assert [row[0] for row in shares] == [0, 0, 0, 1]


def test_a_wrong_mask_is_refused_with_the_cause(tmp_path):
    with pytest.raises(CohortError, match='does not know: "1", "2"'):
        coverage(saved(tmp_path / "m.tif", painted()), mapping={"3": "tumor"})
    with pytest.raises(CohortError, match='does not know: "PIN"'):
        coverage(saved(tmp_path / "m.tif", painted(), "PIN"))
    with pytest.raises(CohortError, match="does not fit its slide"):
        coverage(saved(tmp_path / "m.tif", painted().T))
    (tmp_path / "m.tif").write_bytes((tmp_path / "m.tif").read_bytes()[:9999])
    with pytest.raises(CohortError, match="unreadable"):
        coverage(AnnotationFile(tmp_path / "m.tif"))


def test_a_gigapixel_mask_is_read_in_bounded_memory(tmp_path):
    side, tile = 32_768, np.full((1024, 1024), 3, np.uint8)
    options = {"shape": (side, side), "dtype": "u1", "tile": (1024, 1024), "compression": "zstd"}
    file = saved(tmp_path / "m.tif", (tile for _ in range(32 * 32)), **options)
    tracemalloc.start()
    areas = read_annotations([file], MAPPING, Frame(0.25, (side, side))).areas_px()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert areas.tolist() == [side**2, 0, 0]
    assert peak < side**2 / 8


def test_a_real_pyramidal_mask_gives_its_own_area(samples):
    path = samples / "annotations/test-mask.tif"
    masks = read_annotations(
        [AnnotationFile(path)], {"1": "tumor"}, Frame(0.5, (16 * 864, 16 * 800))
    )
    assert masks.areas_px()[0] == pytest.approx(256 * int(tifffile.imread(path).sum()), rel=0.005)


def test_a_real_mask_of_part_of_a_slide_is_refused(samples):
    (path,) = (samples / "annotations").glob("TCGA-A2-*.png")
    for size in ((131_472, 80_000), (100_000, 101_145)):  # the second has the mask's own shape
        with pytest.raises(CohortError, match="only a part"):
            read_annotations([AnnotationFile(path)], MAPPING, Frame(0.25, size))
