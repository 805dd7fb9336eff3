"""What a slide's files are called, and how a page links to them."""

from urllib.parse import quote

from pcmil.storage import file_name

INDEX = "index.html"


def map_name(slide_id: str, suffix: str) -> str:
    name = file_name(slide_id) + suffix
    # file_name never escapes a letter, so no other slide has this name. Some disks ignore case.
    return f"%{ord(name[0]):02X}{name[1:]}" if name.lower() == INDEX else name


def map_link(slide_id: str, suffix: str) -> str:
    return quote(map_name(slide_id, suffix), errors="surrogateescape")
