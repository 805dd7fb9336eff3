"""Users' text in a figure, where matplotlib would draw a box for each letter that it lacks."""

from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

FONT = "DejaVu Sans"  # ships with matplotlib


def lettered(text: str) -> tuple[str, list[str]]:
    """The text and the fonts that it needs. A character that no font has becomes its escape."""
    families = [_family_with(character) for character in text]
    shown = "".join(
        character if family else character.encode("unicode_escape").decode()
        for character, family in zip(text, families, strict=True)
    )
    return shown, list(dict.fromkeys([FONT, *filter(None, families)]))


@cache
def _family_with(character: str) -> str | None:
    if not character.isprintable():
        return None
    regular = {
        font.name
        for font in font_manager.fontManager.ttflist
        # Last Resort has a placeholder for every character.
        if (font.weight, font.style) == (400, "normal") and "Last Resort" not in font.name
    }
    for family in (FONT, *sorted(regular)):
        path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        if FT2Font(path).get_char_index(ord(character)):
            return family
    return None
