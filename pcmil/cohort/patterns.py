"""File patterns of a cohort YAML: `{column}` stands for a cell, `*` for anything in a name."""

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from pcmil.cohort.tables import word
from pcmil.errors import CohortError, listing
from pcmil.storage import is_remote, joined, remote_names

SLIDE_EXTENSIONS = (
    *("ome.tiff", "ome.tif", "svs", "tif", "tiff", "btf", "ndpi", "mrxs", "scn", "bif", "czi"),
    *("vms", "vmu", "svslide", "avs", "dcm", "jpg", "jpeg", "png"),
)
OUTLINE_EXTENSIONS = ("ndpi.ndpa", "ndpa", "geojson", "json", "xml", "qpdata")
MAX_WILDCARDS = 10

_EXTENSION = re.compile(
    rf"\.(?:{'|'.join(map(re.escape, SLIDE_EXTENSIONS + OUTLINE_EXTENSIONS))})$", re.IGNORECASE
)
_WILDCARD = re.compile(r"(\{[^{}]+\}|\*\*/|\*)")

Match = tuple[Path, dict[str, str]]


def without_extension(name: str) -> str:
    """Drops only extensions that we know, so `a.1` stays `a.1`."""
    return _EXTENSION.sub("", name)


def placeholders(pattern: str) -> list[str]:
    return [word(token[1:-1]) for token in _WILDCARD.findall(pattern) if token[0] == "{"]


def fill(pattern: str, cells: Mapping[str, str]) -> str:
    return _WILDCARD.sub(lambda token: cells.get(word(token[0][1:-1]), token[0]), pattern)


class FilePattern:
    """The files that fit a pattern, listed once and indexed by the `columns` that it mentions."""

    def __init__(self, root: Path, pattern: str, columns: Collection[str] = ()) -> None:
        self._root, self.pattern = root, pattern.replace("\\", "/")
        self._columns = [name for name in placeholders(pattern) if name in columns]
        self._index: dict[tuple[str, ...], dict[Path, dict[str, str]]] = defaultdict(dict)
        for path, captured in self._matches():
            self._index[self._key(captured)].setdefault(path, captured)
        self._in_any_case = {_folded(key): files for key, files in self._index.items()}

    def find(self, cells: Mapping[str, str]) -> list[Match]:
        """A row's files, each with the text that its placeholders stood for."""
        key = self._key(cells)
        if any("/" in cell for cell in key):
            return FilePattern(self._root, fill(self.pattern, cells)).find({})
        if key not in self._index and _folded(key) in self._in_any_case:
            raise CohortError(
                f"{listing(self._in_any_case[_folded(key)])} differs from {listing(key)} in letter "
                "case alone. Spell the two alike."
            )
        return list(self._index.get(key, {}).items())

    def only_one(self, matches: Sequence[Match]) -> Path | None:
        if len(matches) > 1:
            raise CohortError(
                f"`{self.pattern}` fits several files: {listing(path for path, _ in matches)}. "
                "Make it more exact."
            )
        return matches[0][0] if matches else None

    def _key(self, cells: Mapping[str, str]) -> tuple[str, ...]:
        return tuple(without_extension(cells[name]) for name in self._columns)

    def _matches(self) -> Iterator[Match]:
        stem = without_extension(self.pattern)
        extension = self.pattern[len(stem) :].lower()
        tokens = _WILDCARD.split(stem if extension else stem.removesuffix(".*"))
        if len(tokens) // 2 > MAX_WILDCARDS:
            raise CohortError(f"`{self.pattern}` has over {MAX_WILDCARDS} wildcards. Use fewer.")
        parts = [
            glob.escape(t) if i % 2 == 0 else t if t == "**/" else "*" for i, t in enumerate(tokens)
        ]
        search = re.sub(r"\*\*+(?!/)|(?<=[^/])\*\*+", "*", "".join(parts) + "*")
        names = remote_names(self._root, tokens[0], deep="/" in "".join(tokens[1:]))
        if names is None:
            root = None if is_remote(self._root) else self._root  # the pattern is then absolute
            names = glob.glob(search, root_dir=root, recursive=True)  # noqa: PTH207
        for name in sorted(set(names)):
            bare = without_extension(name)
            if bare != name and name.lower().endswith(extension):
                for captured in _readings(tokens, bare):
                    yield joined(self._root, name), captured


def _folded(key: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(cell.casefold() for cell in key)


def _readings(tokens: Sequence[str], text: str) -> Iterator[dict[str, str]]:
    """Every way in which `text` fits, since `a_b_c` fits `{x}_{y}` in two.

    `tokens` are literal text and wildcards in turn. Shorter captures come first.
    """
    if not text.startswith(tokens[0]):
        return
    text = text[len(tokens[0]) :]
    if len(tokens) == 1:
        yield from [] if text else [{}]
        return
    wildcard, rest = tokens[1], tokens[2:]
    if wildcard == "**/":
        ends = [0, *(index + 1 for index, letter in enumerate(text) if letter == "/")]
    else:
        name = text.partition("/")[0]
        ends = [
            end for end in range(wildcard != "*", len(name) + 1) if text.startswith(rest[0], end)
        ]
    for end in ends[-1:] if rest == [""] else ends:
        own = {word(wildcard[1:-1]): text[:end]} if wildcard[0] == "{" else {}
        for later in _readings(rest, text[end:]):
            if all(later.get(name, value) == value for name, value in own.items()):
                yield own | later
