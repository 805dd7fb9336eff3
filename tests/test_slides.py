"""Opening slides and reading their pixels."""

import tracemalloc

import cv2
import numpy as np
import pytest
import tifffile
from builders import GLASS, damage_tile, section, texture, write_slide
from PIL import Image
from scanner_formats import write_ome

from pcmil.cohort.entry import Slide
from pcmil.errors import SlideError
from pcmil.slides.openslide_level import OpenSlideLevel
from pcmil.slides.segments import SegmentedLevel
from pcmil.slides.slide import open_slide
from pcmil.slides.tiling import read_tiles
from pcmil.workflows.extraction import choose_tiles


def tiles_of(path, mpp=None, fast=True, corners=None):
    if corners is None:
        corners = choose_tiles(Slide("s", path, None, "p", mpp=mpp), 128, 0.25).corners
    slide = open_slide(path, mpp, fast=fast)
    tiles, readable = read_tiles(slide.level_for(0.5 / slide.mpp), corners, 128 / slide.mpp, 256)
    return corners[readable], tiles.astype(int)


def crops(pixels, corners):
    return np.array([pixels[y : y + 256, x : x + 256] for x, y in corners], int)


@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
@pytest.mark.parametrize("colour_space", ["rgb", "ycbcr"])
@pytest.mark.parametrize(("mpp", "tolerance"), [(0.5, 0), (0.32, 0), (0.25, 1), (0.23, 2.5)])
def test_the_fast_path_gives_openslides_pixels(tmp_path, name, colour_space, mpp, tolerance):
    # At half scale a tile's corner is rounded to a pixel twice as large, hence the tolerance.
    options = {"compressionargs": {"outcolorspace": colour_space}, "tile": 240}
    path = write_slide(tmp_path / name, texture(1111, 1333), mpp, **options)
    assert isinstance(open_slide(path).level_for(0.5 / mpp), SegmentedLevel)
    assert isinstance(open_slide(path, fast=False).level_for(0.5 / mpp), OpenSlideLevel)
    assert np.abs(tiles_of(path)[1] - tiles_of(path, fast=False)[1]).mean() <= tolerance


@pytest.mark.parametrize(("mpp", "tolerance"), [(None, 0), (0.25, 3)])
def test_the_fast_path_reads_a_real_slide_with_shared_tables_in_rgb(samples, mpp, tolerance):
    path = samples / "slides/cmu-1-small-region.svs"
    assert isinstance(open_slide(path).level_for(1), SegmentedLevel)
    assert np.abs(tiles_of(path, mpp)[1] - tiles_of(path, mpp, fast=False)[1]).mean() <= tolerance


@pytest.mark.parametrize("mpp", [0.22, 0.25, 0.32, 0.499, 0.5, 1.0])
def test_the_same_tissue_gives_the_same_tiles_at_any_scan_resolution(tmp_path, mpp):
    pixels = section()
    scanned = cv2.resize(pixels, None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_CUBIC)
    corners, tiles = tiles_of(write_slide(tmp_path / "a.svs", scanned, mpp))
    cells = np.rint(corners * mpp / 128).astype(int)
    assert sorted(cells.tolist()) == [[x, y] for x in (1, 2, 3, 4) for y in (1, 2)]
    assert np.abs(tiles - crops(pixels, 256 * cells)).mean() < 3


def test_a_level_of_4_0004_counts_as_4(tmp_path):
    path = write_slide(tmp_path / "a.svs", texture(1026, 10_001), 0.25, levels=(1, 4, 16))
    slide = open_slide(path, fast=False)
    assert 4 < slide.level_for(4).downsample < 4.01
    assert slide.level_for(2).downsample == 1
    assert slide.level_for(8).downsample == pytest.approx(4, abs=0.01)


def write_flat(path, pixels, **options):
    write_slide(path, pixels, levels=(1,), **options)


def write_picture(path, pixels):
    Image.fromarray(pixels).save(path, dpi=(50_800, 50_800), quality=95)


WRITERS = {
    "tiled.ome.tif": lambda p, x: write_ome(p, x, tile=(128, 128), compression="jpeg"),
    "planar.ome.tif": lambda p, x: write_ome(p, x, axes="SYX", photometric="rgb", planarconfig=2),
    "channels.ome.tif": lambda p, x: write_ome(
        p, x, axes="CYX", photometric="minisblack", tile=(64, 64)
    ),
    "single-level.tif": write_flat,
    "lzw-tiles.tif": lambda p, x: write_flat(p, x, compression="lzw"),
    "jpeg2000.svs": lambda p, x: write_slide(p, x, compression=33005),
    "raw-strip.tif": lambda p, x: write_flat(p, x, tile=None, compression=None),
    "zip-strips.tif": lambda p, x: write_flat(p, x, tile=None, compression="zlib", rowsperstrip=7),
    "jpeg-strips.tif": lambda p, x: write_flat(p, x, tile=None, rowsperstrip=48),
    "core.jpg": write_picture,
    "core.png": write_picture,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_file_gives_the_tiles_that_were_painted(tmp_path, name):
    pixels = section()
    WRITERS[name](tmp_path / name, pixels)
    corners, tiles = tiles_of(tmp_path / name)
    assert open_slide(tmp_path / name).mpp == pytest.approx(0.5)
    assert sorted(corners.tolist()) == [[x, y] for x in (256, 512, 768, 1024) for y in (256, 512)]
    assert np.abs(tiles - crops(pixels, corners)).mean() < 1.5


def test_an_ome_pyramid_is_used_for_the_overview(tmp_path):
    WRITERS["tiled.ome.tif"](tmp_path / "a.ome.tif", section())
    assert open_slide(tmp_path / "a.ome.tif", fast=False).level_for(16).downsample == 4


def test_a_single_level_slide_is_tiled_in_bounded_memory(tmp_path):
    side, tile = 20_480, texture(512, 512)
    tiles = (tile for _ in range((side // 512) ** 2))
    options = {"shape": (side, side, 3), "dtype": "u1", "tile": (512, 512), "compression": "jpeg"}
    tifffile.imwrite(tmp_path / "a.tif", tiles, **options)
    tracemalloc.start()
    tiling = choose_tiles(Slide("s", tmp_path / "a.tif", None, "p", mpp=0.5), 128, 0.25)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(tiling.corners) == 80 * 80
    assert peak < 3 * side**2 / 10


def test_a_marker_in_the_far_corner_of_an_odd_sized_slide_is_in_the_last_tile(tmp_path):
    pixels = np.full((2933, 3461, 3), GLASS, np.uint8)
    pixels[2560:, 3072:] = texture(373, 389)
    corners, tiles = tiles_of(write_slide(tmp_path / "a.svs", pixels, 0.25))
    assert corners.tolist() == [[3072, 2560]]
    assert tiles[0, :180, :190, 1].mean() < 170
    assert (tiles[0, 190:] == 255).all()


@pytest.mark.parametrize("fast", [True, False])
def test_an_undecodable_tile_is_left_out_and_later_ones_still_read(tmp_path, fast):
    pixels = texture(512, 1024)
    path = write_slide(tmp_path / "a.tif", pixels)
    damage_tile(path, 1)
    corners, tiles = tiles_of(path, fast=fast)
    assert len(corners) == 7
    assert [256, 0] not in corners.tolist()
    assert np.abs(tiles - crops(pixels, corners)).mean() < 1.5


def test_an_undecodable_strip_is_not_passed_off_as_grey(tmp_path):
    write_flat(tmp_path / "a.tif", texture(1024, 512), tile=None, rowsperstrip=256)
    damage_tile(tmp_path / "a.tif", 1)
    assert sorted(set(tiles_of(tmp_path / "a.tif")[0][:, 1])) == [0, 512, 768]


def test_a_damaged_overview_loses_no_tissue(tmp_path):
    path = write_slide(tmp_path / "a.tif", section())
    damage_tile(path, 0, page=1)
    assert len(tiles_of(path)[0]) == 8


@pytest.mark.parametrize(
    ("mpp", "message"),
    [
        (None, "does not say its resolution"),
        (25_400 / 72, r"352\.8 µm/px \(72 dpi\)"),
        (0.05, r"0\.05 µm"),
    ],
)
def test_a_missing_or_absurd_resolution_is_refused_until_it_is_given(tmp_path, mpp, message):
    path = write_slide(tmp_path / "a.tif", section(), mpp)
    with pytest.raises(SlideError, match=f"{message}.*`mpp` column"):
        open_slide(path)
    assert len(tiles_of(path, mpp=0.5)[0]) == 8


def test_pixels_that_are_not_square_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", section(), resolution=(2e4, 4e4), resolutionunit=3)
    with pytest.raises(SlideError, match="square"):
        open_slide(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.svs", "a.tif", "strips.tif", "a.png", "a.jpg"])
def test_a_slide_cut_to_half_is_unreadable_rather_than_without_resolution(tmp_path, name):
    path = tmp_path / name
    if name.endswith("g"):
        write_picture(path, section())
    else:
        write_slide(path, section(), None, tile=None if "strips" in name else 256)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(SlideError, match="is unreadable"):
        tiles_of(path)


@pytest.mark.parametrize("pixels", [np.zeros((64, 64), "u1"), np.zeros((64, 64, 3), "u2")])
def test_grey_and_sixteen_bit_images_are_refused(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    with pytest.raises(SlideError, match="8-bit RGB"):
        open_slide(tmp_path / "a.tif", 0.5)


def test_a_picture_past_the_size_limit_is_refused_from_its_header(tmp_path):
    Image.new("1", (30_000, 20_000)).save(tmp_path / "a.png")
    with pytest.raises(SlideError, match="the limit is 512 MB"):
        open_slide(tmp_path / "a.png", 0.5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tcga-cr-7395-01a-01-ts1.svs", "does not say its resolution"),
        ("kidney-48-5.tif", "does not say its resolution"),
        ("boxes.tiff", "72 dpi"),
        ("test3-DAPI-2-(387).ndpi", "fluorescence"),
    ],
)
def test_real_slides_that_cannot_be_used_as_they_are_say_why(samples, name, message):
    with pytest.raises(SlideError, match=message):
        tiles_of(samples / "slides" / name)


def test_real_slides_read_once_their_resolution_is_given(samples):
    kidney = samples / "slides/kidney-48-5.tif"
    corners, tiles = tiles_of(kidney, 0.5, corners=np.array([[256, 512]]))
    assert (tiles == crops(np.asarray(Image.open(kidney)), corners)).all()
    # Tissue fills about half of this slide's 18 x 14 tiles.
    assert 110 < len(tiles_of(samples / "slides/tcga-cr-7395-01a-01-ts1.svs", 0.5)[0]) < 190
    # Its one grey-blue fragment is about 120 x 60 px: 0.35 mm² at 8 µm/px, or some 20 tiles.
    assert 15 < len(tiles_of(kidney, 8)[0]) < 35
    assert open_slide(samples / "slides/sm_image.dcm").mpp == 0.499
