"""The fast path on JPEG 2000, NDPI and OME-TIFF, against the plain one."""

import struct
import tracemalloc
from functools import partial

import cv2
import numpy as np
import pytest
import tifffile
from builders import section, write_slide
from scanner_formats import YCBCR_2000, shrunk, write_jpeg2000, write_ndpi, write_ome

from pcmil.slides.openslide_level import OpenSlideLevel
from pcmil.slides.overview import read_overview
from pcmil.slides.segments import SegmentedLevel
from pcmil.slides.slide import open_slide
from pcmil.slides.stored_tiles import stored_tiles
from pcmil.slides.tiling import read_tiles

ycbcr_2000 = partial(write_jpeg2000, kind=YCBCR_2000)
WRITERS = {
    "jpeg.svs": partial(write_slide, tile=240),
    "rgb-2000.svs": write_jpeg2000,
    "ycbcr-2000.svs": ycbcr_2000,
    "halved-chroma-2000.svs": partial(ycbcr_2000, halve_chroma=True),
    "a.ndpi": write_ndpi,
    "jpeg.ome.tif": partial(write_ome, tile=(256, 256), compression="jpeg"),
    "2000.ome.tif": partial(write_ome, tile=(256, 256), compression="jpeg2000"),
}


def blotches(height=512, width=768):
    """Fine enough to show a shift of a tenth of a pixel, and different in each channel."""
    noise = np.random.default_rng(0).normal(0, 20, (height // 16, width // 16, 4))
    noise = cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return ((190, 110, 150) + noise[..., :1] + noise[..., 1:] / 3).clip(0, 255).astype(np.uint8)


def whole(path, downsample, fast, mpp=None):
    slide = open_slide(path, mpp, fast=fast)
    level = slide.level_for(downsample)
    width, height = (round(side / level.downsample) for side in slide.size)
    return level, level.read(0, 0, width, height)


def shift_between(ours, theirs):
    """In pixels, down and across: the least-squares fit of their difference to the gradient."""
    ours, theirs = (pixels.mean(axis=-1) for pixels in (ours, theirs))
    slopes = np.stack([slope.ravel() for slope in np.gradient(theirs)], axis=1)
    return np.linalg.lstsq(slopes, (ours - theirs).ravel())[0]


def readable_tiles(path, shrink):
    """Which of `blotches`'s squares of 256 px can be read, row by row, and their pixels."""
    corners = 256 * np.array([(x, y) for y in range(2) for x in range(3)])
    level = open_slide(path).level_for(shrink)
    tiles, readable = read_tiles(level, corners, 256, 256 // shrink)
    return readable.tolist(), tiles.astype(int)


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_shrunk_in_the_decoder_without_a_shift(tmp_path, name):
    path = WRITERS[name](tmp_path / name, blotches(), 0.25)
    # The second level is at 4, so 8 and more are shrunk from it.
    for downsample, stored, tolerance in [(1, 1, 0.5), (2, 1, 1), (8, 4, 2.5), (16, 4, 6)]:
        level, ours = whole(path, downsample, fast=True)
        theirs = shrunk(whole(path, stored, fast=False)[1], downsample // stored)
        assert isinstance(level, SegmentedLevel)
        assert level.downsample == downsample
        # At 16 a blotch is one pixel, and only the filters' shapes tell the two apart.
        assert np.abs(ours.astype(int) - theirs).mean() < tolerance
        assert np.abs(shift_between(ours, theirs)).max() < (0.06 if downsample < 16 else 0.15)


@pytest.mark.parametrize("levels", [(1,), (1, 2), (1, 4), (1, 16)])
@pytest.mark.parametrize("name", ["jpeg.svs", "rgb-2000.svs", "a.ndpi"])
def test_5x_is_decoded_at_its_own_size_whichever_levels_there_are(tmp_path, name, levels):
    pixels = blotches(256, 512)
    path = WRITERS[name](tmp_path / name, pixels, 0.5, levels=levels)
    level, ours = whole(path, 4, fast=True)
    assert isinstance(level, SegmentedLevel)
    assert level.downsample == 4
    assert np.abs(shift_between(ours, shrunk(pixels, 4))).max() < 0.06


def test_a_pyramid_in_subifds_is_used(tmp_path):
    options = {"tile": (256, 256), "compression": "lzw", "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(blotches(), subifds=1, resolution=(2e4, 2e4), resolutionunit=3, **options)
        tiff.write(shrunk(blotches(), 4), subfiletype=1, **options)
    assert open_slide(tmp_path / "a.tif").mpp == 0.5
    assert np.array_equal(whole(tmp_path / "a.tif", 4, fast=True)[1], shrunk(blotches(), 4))


@pytest.mark.parametrize(
    ("name", "downsample", "stored", "tolerance"),
    [
        ("tcga-cr-7395-01a-01-ts1.svs", 1, 1, 0),
        ("tcga-cr-7395-01a-01-ts1.svs", 4, 2, 3),
        ("test3-DAPI-2-(387).ndpi", 1, 1, 0),
        ("test3-DAPI-2-(387).ndpi", 2, 2, 0),
    ],
)
def test_real_slides_give_openslides_pixels(samples, name, downsample, stored, tolerance):
    path, shrink = samples / "slides" / name, downsample // stored
    level = open_slide(path, 0.25).level_for(downsample)
    plain = open_slide(path, 0.25, fast=False).level_for(stored)
    box = np.array([0, 0, 2048, 1024])  # elsewhere, OpenSlide interpolates a level of 2.0005
    ours, theirs = level.read(*box // downsample), shrunk(plain.read(*box // stored), shrink)
    assert isinstance(level, SegmentedLevel)
    assert theirs.std() > 2
    assert np.abs(ours.astype(int) - theirs).mean() <= tolerance
    assert np.abs(shift_between(ours, theirs)).max() < 0.06


def test_an_ndpi_is_read_in_its_focal_plane_to_its_last_row(tmp_path):
    pixels = blotches()[:504]  # which leaves the last stack of intervals short
    path = write_ndpi(tmp_path / "a.ndpi", pixels, 0.5, levels=(1,), planes=(-900, 0, 900))
    level, ours = whole(path, 1, fast=True)
    assert isinstance(level, SegmentedLevel)
    assert np.array_equal(ours, whole(path, 1, fast=False)[1])
    assert np.abs(ours.astype(int) - pixels).mean() < 2


@pytest.mark.parametrize("fast", [True, False])
def test_an_ndpi_is_tiled_row_by_row(tmp_path, fast):
    path = write_ndpi(tmp_path / "a.ndpi", section(), 0.5, interval_px=512)
    assert read_overview(open_slide(path, fast=fast)).striped


def test_an_ndpi_interval_at_a_wrong_offset_is_not_decoded(tmp_path):
    path = write_ndpi(tmp_path / "a.ndpi", blotches(), 0.5)
    with tifffile.TiffFile(path) as tiff:
        tag = tiff.pages.first.tags[65426]
        starts, at = tag.value.astype("<u4"), tag.valueoffset
    starts[3:5] = starts[6:8]  # a whole interval, but that of the next row
    with path.open("r+b") as file:
        file.seek(at)
        file.write(starts.tobytes())
    with tifffile.TiffFile(path) as tiff, path.open("rb") as file:
        tiles = stored_tiles(tiff.pages.first)
        assert [tiles.decode(file, 0, row, 1) is None for row in (0, 1)] == [True, False]


@pytest.mark.parametrize("shrink", [1, 2])
@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("jpeg.ome.tif", np.s_[-900:]),
        ("a.ndpi", np.s_[20:-2]),
        ("rgb-2000.svs", np.s_[:200]),
        ("rgb-2000.svs", np.s_[-200:]),
    ],
    ids=str,
)
def test_a_stored_tile_that_was_partly_zeroed_is_left_out(tmp_path, name, lost, shrink):
    path = WRITERS[name](tmp_path / name, blotches(), 0.5)
    _, intact = readable_tiles(path, shrink)
    with tifffile.TiffFile(path) as tiff:
        start, length = tiff.pages.first.dataoffsets[1], tiff.pages.first.databytecounts[1]
    data = np.fromfile(path, np.uint8)
    data[start : start + length][lost] = 0
    data.tofile(path)
    readable, tiles = readable_tiles(path, shrink)
    assert readable == [True, False, True, True, True, True]
    assert np.array_equal(tiles, intact[readable])


def test_a_jpeg_2000_tile_that_claims_another_size_is_not_decoded(tmp_path, monkeypatch):
    path = write_jpeg2000(tmp_path / "a.svs", blotches(256, 256), 0.5, levels=(1,))
    sizes = [struct.pack(">4I", side, side, 0, 0) * 2 for side in (256, 60_000)]
    path.write_bytes(path.read_bytes().replace(*sizes))
    decoded = []
    monkeypatch.setattr("imagecodecs.jpeg2k_decode", decoded.append)
    with tifffile.TiffFile(path) as tiff, path.open("rb") as file:
        assert stored_tiles(tiff.pages.first).decode(file, 0, 0, 1) is None
    assert not decoded


def test_jpeg_2000_with_too_few_wavelets_is_decoded_larger(tmp_path):
    options = {"compression": 33005, "compressionargs": {"resolutions": 2, "codecformat": "j2k"}}
    level, ours = whole(
        write_slide(tmp_path / "a.svs", blotches(), levels=(1,), **options), 8, True
    )
    assert level.downsample == 2
    assert np.abs(ours.astype(int) - shrunk(blotches(), 2)).mean() < 1.5


def test_tiles_whose_colours_are_mislabelled_are_left_to_openslide(tmp_path):
    path = write_jpeg2000(tmp_path / "a.svs", blotches(), 0.5, kind=YCBCR_2000, halve_chroma=True)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(33005)
    assert isinstance(open_slide(path).level_for(1), OpenSlideLevel)


def test_an_ndpi_is_read_in_bounded_memory(tmp_path):
    pixels = np.full((2048, 16_384, 3), 200, np.uint8)
    path = write_ndpi(tmp_path / "a.ndpi", pixels, 0.5, levels=(1,), interval_px=4096)
    tracemalloc.start()
    level = open_slide(path).level_for(1)
    means = {
        level.read(x, y, 256, 256)[0, 0, 0]
        for y in range(0, 2048, 256)
        for x in range(0, 16_384, 256)
    }
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert means == {200}
    assert peak < pixels.nbytes / 4
