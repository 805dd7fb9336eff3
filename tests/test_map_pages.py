"""The pages that `predict` writes, driven in a browser with no network."""

from dataclasses import replace
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
import pytest
import shapely
from builders import write_text
from test_maps import (
    MARKER,
    MARKER_CENTRE,
    MPP,
    TILE,
    coloured,
    decoded,
    marked_slide,
    strip,
    without_tissue,
)

from pcmil.cohort.annotations.classes import CLASSES
from pcmil.reports.maps.backdrop import TOP_TILES, make_backdrop
from pcmil.reports.maps.files import write_maps
from pcmil.reports.maps.geometry import MAX_OUTLINE_POINTS
from pcmil.reports.maps.index import IndexRow, write_index
from pcmil.reports.maps.names import map_name
from pcmil.reports.maps.slide_map import MapSettings
from pcmil.reports.maps.viewer import render_viewer

HOSTILE = '</script><img src="x" onerror="alert(1)">'


def write_page(folder, slide_map, slide=None, outlines=(), **settings):
    path = folder / map_name(slide_map.slide_id, ".html")
    backdrop = make_backdrop(slide_map, slide, outlines)
    path.write_bytes(render_viewer(slide_map, backdrop, MapSettings(**settings)))
    return path.as_uri()


@pytest.fixture(scope="module")
def marked_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    return write_page(folder, *marked_slide(folder))


def seen(browser):
    """The map's pixels, without the buttons and labels that lie on it."""
    box = browser.locator("#map").bounding_box()
    pixels = decoded(browser.screenshot(clip=box))
    for control in browser.locator("#zoom, .chip:visible, #unhide:visible").all():
        x, y, width, height = map(round, control.bounding_box().values())
        y -= round(box["y"])
        pixels[y - 1 : y + height + 1, x - 1 : x + width + 1] = 255
    return pixels


def view(browser):
    """Screen pixels for one of the slide's, and where on the map the slide's origin is."""
    script = "() => { const m = world.getCTM(); return [m.a, m.e, m.f]; }"
    zoom, *origin = browser.evaluate(script)
    return zoom, np.array(origin)


def on_screen(browser, point):
    (zoom, origin), box = view(browser), browser.locator("#map").bounding_box()
    return origin + zoom * np.array(point) + (box["x"], box["y"])


def black_columns(pixels):
    return np.flatnonzero((pixels.max(axis=-1) < 10).any(axis=0))


def test_the_browser_notices_a_page_that_is_not_self_contained(browser, tmp_path):
    write_text("beside.css")
    page = '<link rel="stylesheet" href="beside.css"><script>missing()</script>'
    browser.goto(write_text(tmp_path / "a.html", page).as_uri())
    assert f"requested {(tmp_path / 'beside.css').as_uri()}" in browser.problems
    assert "missing is not defined" in browser.problems
    browser.problems.clear()


def test_a_marker_in_the_far_corner_lies_under_every_map(browser, marked_page):
    browser.goto(marked_page)
    zoom, origin = view(browser)
    browser.uncheck("#show-borders")
    for layer, opacity, colour in [
        ("2 mm", "0", "b"),
        ("2 mm", "1", "r"),
        ("1 mm", "1", "r"),
        ("Attention", "1", "g"),
    ]:
        browser.get_by_role("radio", name=layer).check()
        browser.fill("#opacity", opacity)
        found = (coloured(seen(browser), colour) - origin) / zoom
        assert np.abs(found - MARKER_CENTRE).max() < TILE
        assert np.abs(found.mean(axis=0) - MARKER_CENTRE).max() < TILE / 10
    browser.mouse.move(*on_screen(browser, MARKER_CENTRE))
    assert "1 mm: 0.970 cancer" in browser.inner_text("#readout")
    browser.mouse.move(*on_screen(browser, (3000, 2500)))
    assert "1 mm: 0.020 benign" in browser.inner_text("#readout")


def test_a_top_tile_opens_in_its_place_at_full_resolution(browser, marked_page):
    browser.goto(marked_page)
    assert browser.locator("#top-tiles img").first.evaluate("image => image.naturalWidth") == 507
    browser.fill("#opacity", "1")
    browser.locator("#top-tiles button").first.press("Enter")
    zoom, origin = view(browser)
    blue = (coloured(seen(browser), "b") - origin) / zoom
    assert zoom > 1
    assert blue.min(axis=0) == pytest.approx(MARKER.bounds[:2], abs=3)
    length, unit = browser.inner_text("#scale-text").split()
    bar = browser.locator("#scale-bar").bounding_box()["width"]
    assert (unit, bar / zoom * MPP) == ("µm", pytest.approx(float(length), rel=0.01))
    browser.click("#unhide")
    assert len(coloured(seen(browser), "r")) > 10_000


def test_the_map_moves_by_mouse_touch_pad_fingers_and_keys(browser, marked_page):
    browser.goto(marked_page)
    home, point = view(browser)[0], (4000, 3000)
    start = on_screen(browser, point)
    browser.mouse.move(*start)
    browser.mouse.down()
    browser.mouse.move(*(start + np.array((60, 25))))
    browser.mouse.up()
    held = on_screen(browser, point)
    assert held - start == pytest.approx((60, 25), abs=1)

    def wheel(across, down):
        before = browser.get_attribute("#world", "transform")
        browser.mouse.wheel(across, down)
        browser.wait_for_selector(f'#world:not([transform="{before}"])')

    wheel(0, -120)
    assert view(browser)[0] > 1.2 * home
    assert on_screen(browser, point) == pytest.approx(held, abs=1)
    wheel(50, 2)
    assert on_screen(browser, point) - held == pytest.approx((-50, 0), abs=1)

    browser.keyboard.press("0")
    assert on_screen(browser, point) == pytest.approx(start, abs=0.1)
    browser.keyboard.press("ArrowRight")
    assert on_screen(browser, point) - start == pytest.approx((-80, 0), abs=0.1)
    browser.keyboard.press("+")
    browser.click("#zoom-in")
    assert view(browser)[0] == pytest.approx(2.25 * home, rel=1e-3)
    browser.click("#zoom-out")
    assert view(browser)[0] == pytest.approx(1.5 * home, rel=1e-3)

    browser.click("#fit")
    touch = browser.context.new_cdp_session(browser)
    for kind, apart in (("touchStart", 50), ("touchMove", 100), ("touchEnd", 100)):
        fingers = [{"x": 500 + side * apart, "y": 400, "id": side + 1} for side in (-1, 1)]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    assert view(browser)[0] == pytest.approx(2 * home, rel=0.01)


def test_the_threshold_and_the_outlines_can_be_changed_from_the_keyboard(browser, tmp_path):
    areas = [shapely.box(5000, 1000, 7000, 3000), shapely.Polygon(), shapely.Polygon()]
    browser.goto(write_page(tmp_path, strip(), outlines=areas, threshold=0.925))
    zoom, origin = view(browser)

    def outlined_regions():
        return round(np.ptp(np.r_[origin[0], black_columns(seen(browser))]) / zoom / 4096)

    def yellow():
        pixels = seen(browser)
        return np.argwhere((pixels[..., 1] > 200) & (pixels[..., 2] < 60))[:, ::-1]

    assert (browser.inner_text("#threshold-text"), outlined_regions()) == ("≥ 0.925", 1)
    browser.press("#threshold", "Home")
    browser.keyboard.press("ArrowRight")
    assert (browser.inner_text("#threshold-text"), outlined_regions()) == ("≥ 0.01", 3)
    assert browser.inner_text("#confident") == "3 of 3 regions of 2 mm."
    browser.press("[value='2mm']", "ArrowRight")
    assert browser.inner_text("#confident") == "12 of 12 regions of 1 mm."
    browser.press("#show-borders", "Space")
    assert outlined_regions() == 0

    assert (yellow().min(axis=0) - origin) / zoom == pytest.approx((5000, 1000), abs=50)
    browser.press("#show-outlines", "Space")
    assert not len(yellow())
    browser.keyboard.press("h")
    assert not len(coloured(seen(browser), "r"))

    browser.check("[value=attention]")
    assert "not a probability" in browser.inner_text("aside")
    assert browser.is_hidden("#probability-key") and browser.is_disabled("#threshold")


def test_pages_without_regions_or_tissue_show_no_probability(browser, tmp_path):
    survival = replace(strip(), regions={}, probability=None, cancer_mm2=None, decision="risk -2.1")
    browser.goto(write_page(tmp_path, survival))
    assert browser.get_by_role("radio").count() == 1 and browser.is_hidden("#threshold")
    assert "Probability" not in browser.inner_text("body")
    assert len(coloured(seen(browser), "g"))
    browser.goto(write_page(tmp_path, without_tissue()))
    words = browser.inner_text("body")
    assert "not a benign result" in words and "Probability" not in words
    assert "not a medical device" in words


def test_users_text_stays_text_and_the_policy_admits_nothing_else(browser, tmp_path):
    slide_map = strip(slide_id=HOSTILE)
    named = replace(slide_map.regions["2mm"], names=np.array([HOSTILE] * 3))
    slide_map = replace(slide_map, regions={"2mm": named}, decision=HOSTILE, model=HOSTILE)
    browser.goto(write_page(tmp_path, slide_map))
    browser.hover("#map")
    assert browser.inner_text("body").count(HOSTILE) == 4
    assert not browser.problems

    browser.evaluate(
        """() => document.body.append(
            Object.assign(document.createElement("script"), { text: "window.ran = true" }))"""
    )
    assert browser.evaluate("window.ran") is None
    assert "Content Security Policy" in browser.problems.pop()


def test_the_page_of_100_000_tiles_is_under_15_mb_even_if_its_pictures_are_noise():
    rng, slide_map = np.random.default_rng(0), strip(400, 250)
    slide_map = replace(slide_map, attention=rng.dirichlet(np.ones(100_000)))
    noise = rng.integers(256, size=(4000, 4000, 3), dtype=np.uint8)
    scribble = rng.integers(50_000, 50_500, (MAX_OUTLINE_POINTS, 2))
    backdrop = replace(
        make_backdrop(slide_map),
        pixels=noise,
        from_slide=True,
        tiles=dict.fromkeys(slide_map.top_tiles(TOP_TILES), noise[:512, :512]),
        outlines={name: [scribble] for name in CLASSES},
    )
    assert 10e6 < len(render_viewer(slide_map, backdrop, MapSettings())) < 15e6


def test_the_index_sorts_by_probability_and_links_to_every_slide(browser, tmp_path):
    ids = ["index", "Index", "%69ndex", HOSTILE, "../a #?% 前列腺", "javascript:alert(1)"]
    for slide_id in ids[1:]:
        write_page(tmp_path, replace(without_tissue(), slide_id=slide_id))
    first = replace(without_tissue(), slide_id=ids[0])
    written = write_maps(tmp_path, first, make_backdrop(first))
    rows = [IndexRow("broken", failure=HOSTILE), IndexRow(ids[0], decision="no tissue")]
    rows += [IndexRow(name, n / 4, "cancer", n, "benign") for n, name in enumerate(ids[1:])]
    browser.goto(write_index(tmp_path, rows).as_uri())

    assert browser.locator("tbody th").all_inner_texts() == [*ids[::-1], "broken"]
    probabilities = browser.locator("tbody th + td").all_inner_texts()
    assert probabilities == [
        *("> 0.999", "0.750", "0.500", "0.250", "< 0.001", "none", f"Failed: {HOSTILE}")
    ]
    browser.fill("#find", "No tissue")
    links = browser.locator("tbody a:visible").evaluate_all("links => links.map(a => a.href)")
    assert {Path(url2pathname(urlparse(link).path)) for link in links} == set(written)
    browser.fill("#find", "")
    for link, slide_id in zip(
        browser.locator("tbody th a").evaluate_all("links => links.map(a => a.href)"),
        ids[::-1],
        strict=True,
    ):
        browser.goto(link)
        assert browser.inner_text("h1") == slide_id
    browser.click("text=All slides")
    assert browser.inner_text("h1") == "Predictions"
    assert len({path.name.lower() for path in tmp_path.glob("*.html")}) == len(ids) + 1


def test_a_slide_far_down_a_long_index_can_be_found(browser, tmp_path):
    rows = [IndexRow(f"s{n:04d}", n / 1000, "benign") for n in range(1000)]
    browser.goto(write_index(tmp_path, rows).as_uri())
    assert browser.locator("tbody tr").count() == 1000
    browser.fill("#find", "s0003")
    assert browser.get_by_role("link", name="s0003").bounding_box()["y"] < 400
