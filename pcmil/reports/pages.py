"""Self-contained HTML pages. Values are escaped, and a page can load nothing from elsewhere."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

TEMPLATES = Path(__file__).with_name("templates")
DISCLAIMER = "Research software, not a medical device. Not for diagnosis."


def render_page(
    template: str, /, *, styles: Sequence[str] = (), scripts: Sequence[str] = (), **values: Any
) -> bytes:
    """Fill a template that extends base.html. `styles` and `scripts` name files to inline.

    The page's policy admits those files alone, by their hash. So `style` attributes and event
    handlers in markup do nothing, and a figure, SVG included, goes in an <img> by `data_uri`.
    """
    style, script = _joined(["base.css", *styles]), _joined(scripts)
    policy = (
        "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src {_source(style)}; script-src {_source(script)}"
    )
    page = {"style": style, "script": script, "policy": policy, "disclaimer": DISCLAIMER}
    # An id taken from a file's name may hold bytes that are no UTF-8.
    return _environment().get_template(template).render(values, page=page).encode(errors="replace")


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def _joined(names: Sequence[str]) -> str:
    return "\n".join((TEMPLATES / name).read_text(encoding="utf-8") for name in names)


def _source(text: str) -> str:
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return f"'sha256-{digest}'" if text else "'none'"
