import cv2
import numpy as np
import pytest
import shapely
import tifffile
from builders import DARK_PURPLE, GLASS, section, texture, write_geojson, write_slide
from PIL import Image

from pcmil.cohort.entry import Slide
from pcmil.errors import CohortError
from pcmil.workflows.extraction import choose_tiles

PALE = (238, 222, 233)
BLOCK = {(x, y) for x in (1, 2, 3, 4) for y in (1, 2)}


def cells_of(path, **fields):
    tiling = choose_tiles(Slide("s", path, None, "p", mpp=0.5, **fields), 128, 0.25)
    return set(map(tuple, (tiling.corners // 256).tolist()))


def found_in(tmp_path, pixels):
    return cells_of(write_slide(tmp_path / "a.tif", pixels))


@pytest.mark.parametrize(
    "glass", [(255, 255, 255), (215, 215, 215), (240, 238, 225), (228, 234, 243)]
)
def test_glass_of_any_tint_is_background(tmp_path, glass):
    pixels = np.full((1024, 1536, 3), glass, np.uint8)
    assert found_in(tmp_path, pixels) == set()
    pixels[256:768, 256:1280] = texture(512, 1024)
    assert found_in(tmp_path, pixels) == BLOCK


@pytest.mark.parametrize(
    "ink",
    [
        (30, 60, 170),
        (20, 20, 140),
        (35, 35, 110),
        (150, 180, 225),
        (110, 150, 215),
        (30, 120, 70),
        (120, 185, 160),
        (25, 22, 30),
    ],
)
def test_pen_strokes_are_not_tissue_and_dense_tumour_is(tmp_path, ink):
    pixels = np.full((2048, 2560, 3), GLASS, np.uint8)
    pixels[256:768, 256:1280] = texture(512, 1024, DARK_PURPLE, contrast=8)
    cv2.ellipse(pixels, (1300, 1450), (900, 330), 0, 0, 360, ink, 260)
    assert found_in(tmp_path, cv2.GaussianBlur(pixels, (0, 0), 6)) == BLOCK


def test_pale_tissue_beside_dark_tissue_is_found(tmp_path):
    pixels = section()
    pixels[256:768, 256:768] = texture(512, 512, PALE, contrast=3)
    pixels[256:768, 768:1280] = texture(512, 512, DARK_PURPLE, contrast=8)
    assert found_in(tmp_path, pixels) == BLOCK


@pytest.mark.parametrize(
    ("colour", "contrast"), [((222, 150, 190), 25), (PALE, 0), (DARK_PURPLE, 8)]
)
def test_a_slide_that_is_all_tissue_is_all_found(tmp_path, colour, contrast):
    assert len(found_in(tmp_path, texture(1024, 1536, colour, contrast=contrast))) == 24


@pytest.mark.parametrize("colour", [(90, 100, 170), (110, 125, 190)])
def test_bluish_haematoxylin_is_not_taken_for_ink(tmp_path, colour):
    assert len(found_in(tmp_path, texture(1024, 1536, colour, contrast=8))) == 24


def test_black_fill_is_background(tmp_path):
    pixels = np.pad(section(), ((0, 1024), (0, 1024), (0, 0)))
    assert found_in(tmp_path, pixels) == BLOCK


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_transparent_fill_is_background(tmp_path, name):
    alpha = np.zeros((1024, 1536, 1), np.uint8)
    alpha[256:768, 256:1280] = 255
    rgba = np.dstack([texture(1024, 1536), alpha])
    if name == "a.png":
        Image.fromarray(rgba).save(tmp_path / name)
    else:
        tifffile.imwrite(tmp_path / name, rgba, tile=(256, 256), extrasamples=["unassalpha"])
    assert cells_of(tmp_path / name) == BLOCK


def test_a_users_tissue_mask_replaces_ours(tmp_path):
    path = write_slide(tmp_path / "a.tif", section())
    mask = np.zeros((32, 48), np.uint8)
    mask[:8, :16] = 255
    Image.fromarray(mask).save(tmp_path / "m.png")
    outline = write_geojson(tmp_path / "m.geojson", ("anything", shapely.box(0, 0, 512, 256)))
    assert cells_of(path, tissue_mask=tmp_path / "m.png") == {(0, 0), (1, 0)}
    assert cells_of(path, tissue_mask=outline) == {(0, 0), (1, 0)}
    write_geojson(
        outline, ("x", shapely.box(0, 0, 512, 256)), ("Exclusion", shapely.box(0, 0, 256, 256))
    )
    assert cells_of(path, tissue_mask=outline) == {(1, 0)}
    with pytest.raises(CohortError, match="does not exist"):
        cells_of(path, tissue_mask=tmp_path / "absent.png")
