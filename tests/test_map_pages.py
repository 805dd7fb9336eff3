"""The pages that `predict` writes, driven in a browser with no network."""

from builders import write_text


def test_the_browser_notices_a_page_that_is_not_self_contained(browser, tmp_path):
    write_text("beside.css")
    page = '<link rel="stylesheet" href="beside.css"><script>missing()</script>'
    browser.goto(write_text(tmp_path / "a.html", page).as_uri())
    assert f"requested {(tmp_path / 'beside.css').as_uri()}" in browser.problems
    assert "missing is not defined" in browser.problems
    browser.problems.clear()
