"""The PNGs and the GeoJSON that `predict` writes."""

import io
import json
import subprocess
import sys
from dataclasses import replace

import imagecodecs
import matplotlib
import numpy as np
import pytest
import shapely
import tifffile
from builders import damage_tile, section, texture, write_slide
from PIL import Image

from pcmil.cohort.annotations.coverage import read_annotations, tile_coverage
from pcmil.cohort.entry import AnnotationFile
from pcmil.errors import SettingsError
from pcmil.grid import REGION_UM, Frame, Lattice
from pcmil.mil.regions import RegionRule, classify_tiles, regional_bags
from pcmil.reports.maps import files, geometry
from pcmil.reports.maps.backdrop import make_backdrop
from pcmil.reports.maps.figures import comparison_sheet, slide_sheet
from pcmil.reports.maps.files import write_comparison, write_maps
from pcmil.reports.maps.geojson import render_geojson
from pcmil.reports.maps.lettering import lettered
from pcmil.reports.maps.slide_map import MapSettings, RegionScores, SlideMap
from pcmil.slides.slide import open_slide

MPP, SIZE, SCAN_CORNER = 0.2527, (9001, 6003), (2048, 1536)
TILE = 128 / MPP
MARKER = shapely.box(8704, 5632, *SIZE)
MARKER_CENTRE = np.array(MARKER.centroid.coords[0])
PAPER = Lattice(128, 0.5)


def scored(corners, tumour, lattice=PAPER, frame=None, slide_id="a"):
    """A model that is sure of every region with a `tumour` tile, and looks at those tiles."""
    regions = {}
    for context in REGION_UM:
        cells, region = np.unique(lattice.regions(corners, context), axis=0, return_inverse=True)
        called = np.bincount(region, tumour) > 0
        regions[context] = RegionScores(cells, np.where(called, 0.97, 0.02), called)
    attention = (1 + 1000 * tumour) / (1 + 1000 * tumour).sum()
    frame = frame or Frame(lattice.slide_mpp)
    return SlideMap(
        slide_id, frame, lattice, corners, attention, regions, 0.97, "cancer", 1.5, "abmil"
    )


def strip(columns=48, rows=16, tumour_before=16, **options):
    """By default three 2 mm regions in a row, of which the first is cancer."""
    corners = PAPER.corners(PAPER.cells_over(0, 0, 256 * columns, 256 * rows))
    return scored(corners, corners[:, 0] < 256 * tumour_before, **options)


def without_tissue():
    nothing = np.empty((0, 2), int)
    return SlideMap("a", Frame(0.5), PAPER, nothing, np.empty(0), {}, None, "no tissue", None, "m")


def marked_slide(folder):
    """An odd-sized 40x slide with scan bounds, some tissue, and a blue marker in its far corner."""
    pink = bytes(imagecodecs.jpeg_encode(texture(256, 256)))
    blue = bytes(imagecodecs.jpeg_encode(np.full((256, 256, 3), (0, 0, 255), np.uint8)))
    stored = (
        blue if x >= 34 and y >= 22 else pink if 8 <= x < 20 and 6 <= y < 14 else b""
        for y, x in np.ndindex(24, 36)
    )
    options = {"shape": (*SIZE[::-1], 3), "dtype": "u1", "tile": (256, 256), "compression": "jpeg"}
    tifffile.imwrite(folder / "a.tif", stored, **options)
    slide, lattice = open_slide(folder / "a.tif", MPP), Lattice(128, MPP)
    assert slide.bounds[:2] == SCAN_CORNER
    cells = np.vstack([lattice.cells_over(*SCAN_CORNER, 3072, 2048), MARKER_CENTRE // TILE])
    is_marker = np.arange(len(cells)) == len(cells) - 1
    return scored(lattice.corners(cells), is_marker, lattice, slide.frame), slide


def decoded(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).astype(int)


def coloured(pixels, colour):
    """(x, y) of the pixels in which red, green or blue stands out."""
    wanted, others = "rgb".index(colour), [i for i in range(3) if "rgb"[i] != colour]
    lead = {"r": 80, "g": 15, "b": 120}[colour]
    return np.argwhere(pixels[..., wanted] > pixels[..., others].max(axis=-1) + lead)[:, ::-1]


def panels_of(sheet):
    """Each panel's pixels as they are in the PNG."""
    pixels, count = decoded(sheet.png()), sum(map(len, sheet.columns))
    boxes = [np.rint(axes.bbox.extents).astype(int) for axes in sheet.figure().axes[:count]]
    return [pixels[len(pixels) - y1 : len(pixels) - y0, x0:x1] for x0, y0, x1, y1 in boxes]


def sheet_of(slide_map, outlines=(), **settings):
    backdrop = make_backdrop(slide_map, outlines=outlines)
    return slide_sheet(slide_map, backdrop, MapSettings(**settings))


def words_on(sheet):
    return [text.get_text() for text in sheet.figure().texts]


def features_of(slide_map, kind, context="2mm"):
    features = json.loads(render_geojson(slide_map, context))["features"]
    return [feature for feature in features if feature["properties"]["objectType"] == kind]


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    return marked_slide(tmp_path_factory.mktemp("marked"))


def test_a_marker_in_the_far_corner_lies_under_its_maps_in_the_png(marked):
    slide_map, slide = marked
    sheet = slide_sheet(slide_map, make_backdrop(slide_map, slide), MapSettings())
    figure = sheet.figure()
    left, right, bottom, top = (*figure.axes[0].get_xlim(), *figure.axes[0].get_ylim())
    for panel, colour in zip(panels_of(sheet), "brg", strict=True):
        share = coloured(panel, colour) / panel.shape[1::-1]
        found = (left, top) + share * (right - left, bottom - top)
        assert np.abs(found - MARKER_CENTRE).max() < TILE
        assert np.abs(found.mean(axis=0) - MARKER_CENTRE).max() < TILE / 10


def test_in_the_geojson_the_marker_is_counted_from_the_scans_corner(marked):
    for kind in ("annotation", "tile"):
        (tumour,) = [
            shapely.geometry.shape(feature["geometry"])
            for feature in features_of(marked[0], kind)
            if feature["properties"]["classification"]["name"] == "Tumor"
        ]
        in_qupath = shapely.affinity.translate(MARKER, -SCAN_CORNER[0], -SCAN_CORNER[1])
        assert tumour.contains(in_qupath)
        assert tumour.area == pytest.approx(TILE**2, rel=0.01)


def test_the_top_tile_is_the_marker_at_the_slides_own_resolution(marked):
    slide_map, slide = marked
    index, pixels = next(iter(make_backdrop(slide_map, slide).tiles.items()))
    assert pixels.shape == (507, 507, 3)
    found = coloured(pixels.astype(int), "b") + slide_map.corners[index]
    assert found.min(axis=0) == pytest.approx(MARKER.bounds[:2], abs=2)


@pytest.mark.parametrize("context", REGION_UM)
@pytest.mark.parametrize(("shift", "overlap"), [(0, 0), (171, 0), (40, 0.5)])
def test_geojson_read_back_gives_the_same_regions(tmp_path, context, shift, overlap):
    rng, lattice = np.random.default_rng(0), Lattice(128, MPP, overlap)
    cells = np.argwhere(rng.random((70, 40)) < 0.9) + 20 / (1 - overlap)
    corners = lattice.corners(cells * (1 - overlap)) + shift
    frame = Frame(MPP, (60_001, 40_003), (9000, 7000, 51_001, 33_003))
    slide_map = scored(corners, np.zeros(len(corners)), lattice, frame)
    # Contexts that contradict each other, and calls that are not those at 0.5.
    regions = {
        name: replace(scores, called=np.arange(len(scores.cells)) % 3 == rank)
        for rank, (name, scores) in enumerate(slide_map.regions.items())
    }
    path = tmp_path / "a.geojson"
    path.write_bytes(render_geojson(replace(slide_map, regions=regions), context))

    outlines = read_annotations([AnnotationFile(path)], {}, frame)
    rule = RegionRule(min_tiles=1)
    classes = classify_tiles(tile_coverage(outlines, path, corners, lattice.pitch), rule)
    bags = regional_bags(corners, classes, lattice, context, rule)
    scores = regions[context]
    written = dict(zip(map(tuple, scores.cells), scores.called, strict=True))
    read = dict(zip(map(tuple, bags.regions), bags.labels, strict=True))
    assert set(read.values()) == {0, 1}
    assert read == written


def test_a_fractional_pitch_leaves_no_slivers_between_tiles():
    lattice = Lattice(128, MPP)
    corners = lattice.corners(np.argwhere(np.ones((16, 16))))
    (feature,) = features_of(scored(corners, np.ones(256), lattice), "annotation")
    (ring,) = feature["geometry"]["coordinates"]
    assert len(ring) == 5
    assert shapely.Polygon(ring).area * MPP**2 == pytest.approx(2048**2, rel=1e-3)


def test_qupaths_tiles_carry_the_scores_of_every_region_that_they_lie_in():
    slide_map = strip(columns=40, rows=8, tumour_before=8)
    names = np.array(["gleason4", "benign", "benign"])
    graded = {**slide_map.regions, "2mm": replace(slide_map.regions["2mm"], names=names)}
    slide_map = replace(slide_map, regions=graded)
    assert features_of(slide_map, "annotation")[0]["properties"] == {
        "objectType": "annotation",
        "name": "gleason4",
        "classification": {"name": "Tumor", "color": [200, 0, 0]},
        "isLocked": True,
        "measurements": {"Probability 2mm": 0.97, "Called 2mm": 1},
    }
    tiles = [tile["properties"]["measurements"] for tile in features_of(slide_map, "tile")]
    assert [tile["Called 4mm"] for tile in tiles] == [1, 1, 1, 1, 0]
    assert [tile["Probability 2mm"] for tile in tiles] == [0.97, 0.97, 0.02, 0.02, 0.02]
    assert [tile["Probability 1mm"] for tile in tiles] == [0.97, 0.02, 0.02, 0.02, 0.02]


def test_a_benign_slide_looks_benign_however_its_scores_and_attention_vary():
    slide_map = strip()
    low = replace(slide_map.regions["2mm"], probability=np.array([0.08, 0.001, 0.01]))
    _, regions, attention = panels_of(sheet_of(replace(slide_map, regions={"2mm": low})))
    assert (regions[..., 2] >= regions[..., 0]).all()
    assert regions.max(axis=-1).min() > 100  # so nothing is outlined
    assert not len(coloured(attention, "r"))


@pytest.mark.parametrize(("threshold", "regions"), [(0.9, 1), (0.97, 1), (0.02, 3), (0.98, 0)])
def test_one_line_goes_round_the_regions_at_or_above_the_threshold(threshold, regions):
    lines = geometry.Borders.of(strip(), "2mm").around(threshold).reshape(-1, 2, 2)
    enclosed = shapely.polygonize(shapely.linestrings(lines)).geoms
    assert [area.bounds for area in enclosed] == [(0, 0, 4096 * regions, 4096)][:regions]


def test_the_png_outlines_the_red_region_and_its_scale_bar_is_true():
    sheet = sheet_of(strip())
    panel = panels_of(sheet)[1]
    red, black = coloured(panel, "r"), np.argwhere(panel.max(axis=-1) < 30)[:, ::-1]
    assert black.min(axis=0) == pytest.approx(red.min(axis=0), abs=8)
    assert black.max(axis=0) == pytest.approx(red.max(axis=0), abs=8)
    (bar,) = [axes for axes in sheet.figure().axes if axes.get_label() == "scale bar"]
    assert "1 mm" in words_on(sheet)
    assert bar.bbox.width == pytest.approx(np.ptp(black[:, 0]) / 2.048, rel=0.02)


@pytest.mark.parametrize(("columns", "rows"), [(400, 4), (4, 400), (1, 1)])
def test_thin_or_tiny_tissue_fills_its_panels_undistorted(columns, rows):
    for axes in sheet_of(strip(columns, rows)).figure().axes[:3]:
        across, down = np.ptp(axes.get_xlim()), np.ptp(axes.get_ylim())
        assert axes.bbox.width / across == pytest.approx(axes.bbox.height / down, rel=0.01)
        assert max(256 * columns / across, 256 * rows / down) > 0.9
        assert max(axes.bbox.size) > 700


def test_no_tissue_and_no_regions_are_drawn_without_a_probability(tmp_path):
    survival = replace(strip(), regions={}, probability=None, cancer_mm2=None, decision="risk -2.1")
    for slide_map, panels in ((without_tissue(), 1), (survival, 2)):
        sheet = sheet_of(slide_map)
        words = " ".join(words_on(sheet))
        assert slide_map.decision in words and "Probability" not in words
        assert len(sheet.columns) == panels
        assert json.loads(render_geojson(slide_map, "2mm"))["features"] == []
    blank = open_slide(write_slide(tmp_path / "a.tif", np.full((512, 512, 3), 243, np.uint8)))
    paths = write_maps(tmp_path, without_tissue(), make_backdrop(without_tissue(), blank))
    assert [path.name for path in paths if path.stat().st_size] == ["a.png", "a.geojson", "a.html"]


def test_a_comparison_shows_each_model_beside_the_outlines(tmp_path):
    exact, broad = strip(rows=32), replace(strip(rows=32, tumour_before=48), model="slide only")
    doughnut = shapely.box(0, 0, 4096, 8192) - shapely.box(1024, 3000, 3072, 5000)
    backdrop = make_backdrop(exact, outlines=[doughnut, shapely.Polygon(), shapely.Polygon()])
    models = [(broad, 91 / 176), (exact, 164 / 176), (replace(exact, regions={}), None)]
    sheet = comparison_sheet(models, backdrop, MapSettings())
    captions = [words for words in words_on(sheet) if words.startswith(("Agree", "slide only"))]
    assert captions == ["Agreement 51.7%", "slide only", "Agreement 93.2%", "Agreement n/a"]
    panels = panels_of(sheet)
    red, green = ([len(coloured(panel, colour)) for panel in panels] for colour in "rg")
    assert red[1] == pytest.approx(3 * red[2], rel=0.3) and not red[3] and not any(red[4:])
    assert all(green[5:])
    yellow = panels[0][..., 0] - panels[0][..., 2] > 50
    height, width = yellow.shape
    assert yellow[height // 5, width // 6] and not yellow[height // 2, width // 6]
    write_comparison(tmp_path / "c.png", models[:1], backdrop)
    assert Image.open(tmp_path / "c.png").format == "PNG"


@pytest.mark.filterwarnings("error")  # which a missing glyph would raise
def test_users_text_stays_text_in_a_figure_whatever_their_matplotlibrc():
    slide_id = r"$x^2$ $\frac$ 前列腺"
    sheet = sheet_of(replace(strip(slide_id=slide_id), model="m" * 500))
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        assert decoded(sheet.png())[0, 0].tolist() == [255, 255, 255]
    title, subtitle, *_ = words_on(sheet)
    assert title in (slide_id, slide_id.replace("前列腺", r"\u524d\u5217\u817a"))
    assert "1.50 mm²" in subtitle and "…" in subtitle
    assert lettered("a\0\udcff\nb")[0] == r"a\x00\udcff\nb"


def test_an_intricate_outline_is_thinned_but_keeps_its_shape():
    angles = np.linspace(0, 2 * np.pi, 80_000, endpoint=False)
    radii = 200_000 + 3 * (-1) ** np.arange(len(angles))
    area = shapely.Polygon(radii[:, None] * np.c_[np.cos(angles), np.sin(angles)])
    (ring,) = geometry.outline_rings(area, 0.5)
    assert len(ring) <= geometry.MAX_OUTLINE_POINTS
    assert shapely.Polygon(ring).area == pytest.approx(area.area, rel=1e-3)


def test_a_top_tile_that_cannot_be_read_is_left_out(tmp_path):
    path = write_slide(tmp_path / "a.tif", section(box=(0, 0, 1536, 1024)))
    damage_tile(path, 1)
    backdrop = make_backdrop(strip(columns=3, rows=1), open_slide(path))
    assert list(backdrop.tiles) == [0, 2]


def test_nothing_is_written_if_one_output_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "render_viewer", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_maps(tmp_path, without_tissue(), make_backdrop(without_tissue()))
    assert not list(tmp_path.iterdir())


def test_scores_that_do_not_fit_the_tiles_are_refused():
    slide_map = strip()
    with pytest.raises(ValueError, match="attention"):
        replace(slide_map, attention=slide_map.attention[1:])
    with pytest.raises(ValueError, match="1mm region that holds tissue has no score"):
        replace(slide_map, regions={"1mm": slide_map.regions["2mm"]})
    with pytest.raises(ValueError, match="between 0 and 1"):
        replace(slide_map.regions["2mm"], probability=np.array([0.1, np.nan, 0.1]))
    with pytest.raises(SettingsError, match="4mm, 2mm, 1mm"):
        MapSettings.parse({"context": "slide"}, "predict")


def test_drawing_needs_no_torch():
    code = "import sys, pcmil.reports.maps.files; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
