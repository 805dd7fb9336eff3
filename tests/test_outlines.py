"""Drawn annotations, in every format."""

import json
import math
from contextlib import suppress
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import pytest
import shapely
import tifffile
from builders import texture, write_asap, write_geojson, write_text
from hypothesis import given
from hypothesis import strategies as st
from shapely import box

import pcmil
from pcmil.cohort.annotations.coverage import read_annotations, tile_coverage
from pcmil.cohort.annotations.outlines import Outlines, read_shapes
from pcmil.cohort.entry import AnnotationFile
from pcmil.errors import CohortError
from pcmil.grid import Frame
from pcmil.slides.slide import open_slide

ANYWHERE = Frame(0.5)
SQUARE, HOLE = [(0, 0), (100, 0), (100, 100), (0, 100)], [(10, 10), (30, 10), (30, 30), (10, 30)]


def outlines(path, frame=ANYWHERE, **mapping):
    return read_annotations([AnnotationFile(path)], mapping, frame)


def areas(path, **mapping):
    return outlines(path, **mapping).areas_px().tolist()


def write_aperio(path, *layers):
    """Each layer is (name, regions), and each region (attributes, points)."""
    body = "".join(
        f'<Annotation Id="{number}" Name="{name}"><Regions>'
        + "".join(
            f"<Region {attributes}><Vertices>"
            + "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
            + "</Vertices></Region>"
            for attributes, points in regions
        )
        + "</Regions></Annotation>"
        for number, (name, regions) in enumerate(layers, start=1)
    )
    return write_text(path, f"<Annotations>{body}</Annotations>")


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([("Tumor", shapely.Polygon(SQUARE, [HOLE]))], [9600, 0, 0]),
        ([("Tumor", box(0, 0, 10, 10) | box(20, 0, 30, 10))], [200, 0, 0]),
        ([("Tumor", shapely.Polygon([(0, 0), (100, 100), (100, 0), (0, 100)]))], [5000, 0, 0]),
        ([("Tumor", box(0, 0, 10, 10)), ("G4", box(5, 0, 15, 10))], [150, 0, 0]),
        ([("Tumor", box(10, 10, 30, 30)), ("Normal", box(0, 0, 100, 100))], [400, 9600, 0]),
        ([("Tumor", box(0, 0, 100, 100)), ("Normal", box(10, 10, 30, 30))], [9600, 400, 0]),
        ([("Normal", box(0, 0, 10, 10)), ("Tumor", box(0, 0, 10, 10))], [100, 0, 0]),
        (
            [
                ("Stroma", box(0, 0, 20, 10)),
                ("benign", box(10, 0, 30, 10)),
                ("TUMOUR", box(25, 0, 45, 10)),
            ],
            [200, 150, 100],
        ),
        (
            [
                ("Tumor", box(0, 0, 100, 100)),
                ("Exclusion", box(10, 10, 50, 50)),
                ("Tumor", box(20, 20, 30, 30)),
            ],
            [8500, 0, 0],
        ),
        ([("Tumor", box(0, 0, 10, 10)), ("Ignore*", box(20, 0, 30, 10))], [100, 0, 0]),
    ],
    ids=[
        "doughnut",
        "parts",
        "bow-tie",
        "overlap",
        "in normal",
        "in tumour",
        "tie",
        "chain",
        "island",
        "ignored",
    ],
)
def test_geojson_gives_the_area_that_the_annotator_saw(shapes, expected):
    assert areas(write_geojson("a.geojson", *shapes)) == pytest.approx(expected)


def test_every_qupath_version_is_read_and_only_drawn_areas_count():
    geometry = shapely.geometry.mapping(box(0, 0, 10, 10))
    old = {"type": "Feature", "id": "PathAnnotationObject", "geometry": geometry}
    old["properties"] = {"classification": {"name": "Tumor", "colorRGB": -1}}
    named = old | {"properties": {"name": "tumor"}}
    others = [old | {"id": "PathCellObject"}, old | {"properties": {"objectType": "detection"}}]
    others += [old | {"geometry": {"type": "Point", "coordinates": [1, 1]}, "properties": None}]
    for document in (old, [named], {"type": "FeatureCollection", "features": [old]}):
        assert areas(write_text("a.json", "\ufeff" + json.dumps(document))) == [100, 0, 0]
    found = outlines(write_text("a.json", json.dumps(others)))
    assert (found.areas_px().sum(), found.ignored) == (0, 3)


def test_asap_takes_cut_outs_rectangles_and_decimal_commas():
    shapes = [
        ("metastasis", "Polygon", SQUARE),
        ("negative", "Spline", HOLE),
        ("None", "Dot", [(1, 1)]),
    ]
    path = write_asap("a.xml", *shapes, ("Stroma", "Rectangle", [(200, 0), ("210,5", 10)]))
    assert (areas(path), outlines(path).ignored) == ([9600, 0, 105], 1)


def test_aperio_takes_two_corner_shapes_and_a_negative_pen_that_cuts_its_own_layer():
    tumor = [
        ('Type="0"', SQUARE),
        ('Type="0" NegativeROA="1"', HOLE),
        ('Type="4"', [(0, 0), (9, 9)]),
    ]
    others = [
        ('Type="1" Text="Normal"', [(10, 10), (20, 30)]),
        ('Type="2" Text="Stroma"', [(200, 0), (240, 20)]),
    ]
    path = write_aperio("a.xml", ("Tumor", tumor), ("", others))
    assert areas(path) == pytest.approx([9600, 200, math.pi * 20 * 10], rel=1e-3)


def test_ndpa_is_placed_from_the_centre_of_the_glass():
    circle = (
        '<annotation type="circle"><x>3000000</x><y>-500000</y><radius>50000</radius></annotation>'
    )
    path = write_text(
        "a.ndpi.ndpa",
        f"<annotations><ndpviewstate><title>Tumor</title>{circle}</ndpviewstate></annotations>",
    )
    frame = Frame(0.25, (20_000, 10_000), None, (2_000_000, -1_000_000))
    assert outlines(path, frame).areas[0].bounds == pytest.approx((13_800, 6800, 14_200, 7200))
    with pytest.raises(CohortError, match=r"own \.ndpi slide"):
        outlines(path, Frame(0.25, (20_000, 10_000)))


def test_with_scan_bounds_qupath_and_asap_outlines_both_land_on_the_tissue(tmp_path):
    scanned = bytes(imagecodecs.jpeg_encode(texture(256, 256)))
    tiles = [scanned if i % 12 >= 8 and i // 12 >= 6 else b"" for i in range(96)]
    options = {"shape": (2048, 3072, 3), "dtype": "u1", "tile": (256, 256), "compression": "jpeg"}
    tifffile.imwrite("a.tif", iter(tiles), resolution=(2e4, 2e4), resolutionunit=3, **options)
    frame = open_slide(tmp_path / "a.tif").frame
    assert frame.bounds == (2048, 1536, 1024, 512)
    qupath = write_geojson("a.geojson", ("Tumor", box(0, 0, 256, 256)))
    asap = write_asap("a.xml", ("Tumor", "Rectangle", [(2048, 1536), (2304, 1792)]))
    for path in (qupath, asap):
        assert outlines(path, frame).areas[0].bounds == (2048, 1536, 2304, 1792)
    findings = pcmil.check(write_text("c.csv", "slide_id,path,annotations\na,a.tif,a.geojson"))
    assert (findings.ok, findings.slides[0].tiles) == (True, 8)


def test_outlines_that_miss_the_slide_or_the_tissue_are_refused(tmp_path):
    frame, corners = Frame(0.5, (4000, 4000)), np.array([[0, 0], [256, 0]])
    with pytest.raises(CohortError, match=r"lie outside the slide.*another level"):
        outlines(write_geojson("a.geojson", ("Tumor", box(3900, 0, 9000, 900))), frame)
    found = outlines(write_geojson("a.geojson", ("Tumor", box(2000, 0, 3000, 900))), frame)
    with pytest.raises(CohortError, match=r"miss the tissue.*another slide"):
        tile_coverage(found, tmp_path, corners, 256)


def test_tumour_on_glass_is_refused_even_beside_a_good_normal_outline(tmp_path):
    shapes = [("Tumor", box(2000, 0, 2600, 600)), ("Normal", box(0, 0, 512, 256))]
    found = outlines(write_geojson("a.geojson", *shapes))
    with pytest.raises(CohortError, match=r"tumour annotations.*miss the tissue"):
        tile_coverage(found, tmp_path, np.array([[0, 0], [256, 0]]), 256)


def test_an_ignored_outline_leaves_a_hole_only_where_it_is_the_inner_one():
    shapes = [
        ("Tumor", box(0, 0, 10, 10)),
        ("Ignore*", box(2, 2, 4, 4)),
        ("Region*", box(0, 0, 99, 99)),
    ]
    assert areas(write_geojson("a.geojson", *shapes)) == [96, 0, 0]


def test_an_unknown_class_is_listed_with_the_mapping_to_write():
    path = write_geojson("a.geojson", ("CaP", box(0, 0, 10, 10)), ("PIN 3", box(20, 0, 30, 10)))
    with pytest.raises(CohortError, match=r'"CaP", "PIN 3".*classes: \{tumor: \['):
        outlines(path)
    assert areas(path, cap="tumor", pin_3="ignore") == [100, 0, 0]


@given(seed=st.integers(0, 10_000), pitch=st.floats(20, 300))
def test_coverage_is_each_tiles_plain_intersection(seed, pitch):
    rng = np.random.default_rng(seed)
    area = shapely.make_valid(shapely.Polygon(rng.uniform(0, 2000, (12, 2))), method="structure")
    corners = rng.integers(-100, 2000, (150, 2))
    plain = (
        shapely.area(shapely.intersection(area, box(*corners.T, *(corners.T + pitch)))) / pitch**2
    )
    np.testing.assert_allclose(
        Outlines((area,), 0).coverage(corners, pitch)[:, 0], plain, atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.geojson", "[" * 100_000, "nested too deeply"),
        ("a.geojson", '{"type": "Polygon", "coordinates": [[[0, 0], [1, NaN], [1, 1]]]}', "finite"),
        ("a.geojson", '{"tumor": []}', "Export it again"),
        ("a.xml", "<a>" * 100_000, "nested more than 50"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "EntitiesForbidden"),
        ("a.xml", "<svg/>", "starts with <svg>"),
        ("a.qpdata", "", "Export objects as GeoJSON"),
        ("a.csv", "x,y", "is no annotation file"),
    ],
    ids=range(8),
)
def test_a_file_that_holds_no_outlines_is_refused_with_the_cause(name, text, message):
    with pytest.raises(CohortError, match=message):
        outlines(write_text(name, text))


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.xml").open("wb") as file:
        file.truncate(300 << 20)
    with pytest.raises(CohortError, match="over 256 MB"):
        outlines(tmp_path / "a.xml")


@given(
    at=st.floats(0, 1), noise=st.text('0123456789-e.,"<>[]{} ', max_size=4), kind=st.integers(0, 2)
)
def test_a_damaged_file_is_refused_or_gives_valid_areas(tmp_path_factory, at, noise, kind):
    folder = tmp_path_factory.mktemp("damaged")
    path = [
        write_geojson(folder / "a.json", ("Tumor", shapely.Polygon(SQUARE, [HOLE]))),
        write_asap(folder / "b.xml", ("Tumor", "Polygon", SQUARE), ("_2", "Polygon", HOLE)),
        write_aperio(folder / "c.xml", ("Tumor", [("", SQUARE), ('NegativeROA="1"', HOLE)])),
    ][kind]
    text = path.read_text()
    cut = round(at * len(text))
    with suppress(CohortError):
        assert shapely.is_valid(
            outlines(write_text(path, text[:cut] + noise + text[cut + 1 :])).areas
        ).all()


@pytest.mark.parametrize("name", ["A03.xml", "A04.xml", "A07.xml", "TCGA-EJ-5519-01Z-00-DX1.xml"])
def test_areas_match_imagescopes_own_figures(samples, name):
    path = samples / "annotations" / name
    stated = [float(region.get("Area")) for region in ElementTree.parse(path).iter("Region")]
    assert [shape.area.area for shape in read_shapes(path, ANYWHERE)] == pytest.approx(
        stated, rel=0.01
    )


def test_lesions_inside_a_real_normal_outline_stay_tumour(samples):
    path = samples / "annotations/A03.xml"
    lesions = [s.area for s in read_shapes(path, ANYWHERE) if "arcinoma" in s.name]
    assert areas(path, carcinoma_in_situ="tumor")[0] == pytest.approx(
        shapely.union_all(lesions).area
    )


def test_one_real_slides_xml_and_json_give_the_same_outlines(samples):
    from_xml, from_json = (
        read_shapes(samples / f"annotations/TCGA-EJ-5519-01Z-00-DX1.{suffix}", ANYWHERE)
        for suffix in ("xml", "json")
    )
    for names in (("CaP", "Tumor"), ("layer 3", "Negative"), ("layer 4", "Other")):
        a, b = (
            shapely.union_all([shape.area for shape in shapes if shape.name == name])
            for shapes, name in zip((from_xml, from_json), names, strict=True)
        )
        assert a.symmetric_difference(b).area < 0.01 * a.area


def test_a_real_camelyon_cut_out_is_taken_from_the_tumour(samples):
    path = samples / "annotations/tumor_036.xml"
    shapes = read_shapes(path, ANYWHERE)
    drawn, cut = (
        shapely.union_all([s.area for s in shapes if s.name == n])
        for n in ("metastasis", "negative")
    )
    assert (drawn & cut).area > 0
    assert areas(path) == pytest.approx([(drawn - cut).area, 0, 0])


@pytest.mark.parametrize(
    ("name", "names", "ignored"),
    [
        ("JP2K-33003-1.geojson", {"ROI"}, 0),
        ("TD_01_verysmall_mIF.geojson", {"class_1", "class_2"}, 3),
        ("qupath05.geojson", {"UT", "I"}, 0),
        ("qupath-brush.json", {"brush"}, 0),
        ("qupath-ellipse.json", {"ellipse"}, 0),
        ("qupath-wand.json", {"wand"}, 0),
        ("qupath-line.json", set(), 1),
        ("qupath-point.json", set(), 1),
        ("asap-dot.xml", set(), 1),
        ("tumor_085.xml", {"metastasis"}, 0),
        ("mixed_annotations.ndpa", {"Cal_1", "Cal_2", "Cal_3"}, 4),
    ],
)
def test_real_exports_give_their_classes_and_count_their_points_and_lines(
    samples, name, names, ignored
):
    shapes = read_shapes(samples / "annotations" / name, ANYWHERE)
    assert {shape.name for shape in shapes if shape.area} == names
    assert sum(shape.area is None for shape in shapes) == ignored
