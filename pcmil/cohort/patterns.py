"""File patterns of a cohort YAML: `{column}` stands for a cell, `*` for anything in a name."""

import glob
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path

from pcmil.cohort.tables import word
from pcmil.errors import CohortError, listing

SLIDE_EXTENSIONS = (
    *("ome.tiff", "ome.tif", "svs", "tif", "tiff", "btf", "ndpi", "mrxs", "scn", "bif", "czi"),
    *("vms", "vmu", "svslide", "avs", "dcm", "jpg", "jpeg", "png"),
)
ANNOTATION_EXTENSIONS = ("ndpi.ndpa", "ndpa", "geojson", "json", "xml")

_ANY_EXTENSION = rf"\.(?:{'|'.join(map(re.escape, SLIDE_EXTENSIONS + ANNOTATION_EXTENSIONS))})"
_EXTENSION = re.compile(_ANY_EXTENSION + "$", re.IGNORECASE)
_TOKEN = re.compile(r"(\{[^{}]+\}|\*\*/|\*)")

Match = tuple[Path, dict[str, str]]


def without_extension(name: str) -> str:
    """Drops only extensions that we know, so `a.1` stays `a.1`."""
    return _EXTENSION.sub("", name)


def placeholders(pattern: str) -> list[str]:
    return [word(token[1:-1]) for token in _TOKEN.findall(pattern) if token[0] == "{"]


def fill(pattern: str, cells: Mapping[str, str]) -> str:
    return _TOKEN.sub(lambda token: cells.get(word(token[0][1:-1]), token[0]), pattern)


class FileFinder:
    """Lists each folder once, so that matching n rows takes time in proportion to n."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listing = cache(self._list)

    def find(self, pattern: str, cells: Mapping[str, str]) -> list[Match]:
        """Files that fit, with the text of each placeholder that `cells` does not fill."""
        folder, slash, name = pattern.replace("\\", "/").rpartition("/")
        folder += slash
        names, by_stem = self._listing(_as_glob(folder, cells))
        any_extension = name.endswith(".*")
        stem = name[:-2] if any_extension else without_extension(name)
        if _is_literal(stem, cells):
            stem = fill(stem, cells)
            candidates = by_stem.get(stem, []) or by_stem.get(without_extension(stem), [])
            wanted = without_extension(name) != name and fill(name, cells).casefold()
            candidates = [
                path for path in candidates if not wanted or path.name.casefold() == wanted
            ]
            if _is_literal(folder, cells):
                return [(path, {}) for path in candidates]
            name = "*"
        else:
            prefix = "".join(map(str, takewhile(lambda p: p is not None, _parts(name, cells))))
            first = bisect_left(names, (prefix,))
            after = (names[index] for index in range(first, len(names)))
            candidates = [path for _, path in takewhile(lambda n: n[0].startswith(prefix), after)]
        return list(self._matching(candidates, folder + name, cells))

    def _matching(
        self, paths: list[Path], pattern: str, cells: Mapping[str, str]
    ) -> Iterator[Match]:
        root = "" if Path(pattern).is_absolute() else re.escape(self._root.as_posix() + "/")
        expression, groups = _expression(pattern.removeprefix("./"), cells)
        matcher = re.compile(root + expression)
        for path in paths:
            if match := matcher.fullmatch(path.as_posix()):
                yield path, dict(zip(groups, match.groups(), strict=True))

    def _list(self, folder: str) -> tuple[list[tuple[str, Path]], dict[str, list[Path]]]:
        found = glob.iglob(folder + "*", root_dir=self._root, recursive=True)  # noqa: PTH207
        names = sorted((path.name, path) for path in map(self._root.joinpath, found))
        by_stem = defaultdict(list)
        for name, path in names:
            if without_extension(name) != name:
                by_stem[without_extension(name)].append(path)
        return names, by_stem


def only_one(matches: list[Match], pattern: str) -> Path | None:
    if len(matches) > 1:
        raise CohortError(
            f"`{pattern}` fits several files: {listing(path for path, _ in matches)}. "
            "Make it more exact."
        )
    return matches[0][0] if matches else None


def _parts(pattern: str, cells: Mapping[str, str]) -> Iterator[str | None]:
    """Literal text, with None for each wildcard or unfilled placeholder."""
    for index, token in enumerate(_TOKEN.split(pattern)):
        yield token if index % 2 == 0 else cells.get(word(token[1:-1])) if "{" in token else None


def _is_literal(pattern: str, cells: Mapping[str, str]) -> bool:
    return None not in _parts(pattern, cells)


def _as_glob(pattern: str, cells: Mapping[str, str]) -> str:
    tokens = _TOKEN.split(pattern)
    return "".join(
        glob.escape(part) if part is not None else token if token == "**/" else "*"
        for token, part in zip(tokens, _parts(pattern, cells), strict=True)
    )


def _expression(pattern: str, cells: Mapping[str, str]) -> tuple[str, list[str]]:
    extension = _EXTENSION.search(pattern)
    pattern = without_extension(pattern)
    pieces, groups = [], []
    any_extension = pattern.endswith(".*")
    pattern = pattern.removesuffix(".*") if not extension else pattern
    for token, part in zip(_TOKEN.split(pattern), _parts(pattern, cells), strict=True):
        if part is not None:
            pieces.append(re.escape(part))
        elif token[0] == "{":
            pieces.append("([^/]+?)")
            groups.append(word(token[1:-1]))
        else:
            pieces.append("[^/]*" if token == "*" else "(?:[^/]+/)*")
    if extension or any_extension:
        pieces.append(f"(?i:{re.escape(extension[0]) if extension else _ANY_EXTENSION})")
    return "".join(pieces), groups
