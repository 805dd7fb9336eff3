"""What travels with a submitted job: its words, its sweep and its cohort's files. Never slides."""

import json
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pcmil.cluster.arrival import MANIFEST, place_of
from pcmil.cluster.registry import is_in_mlflow
from pcmil.cohort.cohort import MAX_FILES, CohortFile
from pcmil.cohort.patterns import FilePattern
from pcmil.cohort.source import Source
from pcmil.cohort.source_reader import read_source
from pcmil.errors import CohortError, PcmilError, SettingsError
from pcmil.settings import read_yaml, shipped_files

MAX_BYTES = 95_000_000  # Ray's job server takes 100 MB

# The verbs' parameters that name something which has to be on the cluster already, or to stay.
_ON_THE_CLUSTER = ("store", "out", "folder", "source", "weights", "outlines", "slides", "coarse")
_SETTINGS_THAT_ARE_PATHS = ("features", "backbone_weights")
_MODELS = ("model", "others")
_COHORT_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods", ".yaml", ".yml")


@dataclass
class Shipment:
    """An argument's file, then those that it names."""

    files: list[str] = field(default_factory=list)
    slides_beside: bool = False  # it names slides by relative paths
    too_large: bool = False  # so its annotations are left behind


@dataclass(frozen=True)
class Package:
    words: Sequence[str]
    shipped: Mapping[str, Shipment]  # by the word that names it

    def write(self, path: Path) -> Path:
        files = [Path(file) for each in self.shipped.values() for file in each.files]
        names = {os.path.normpath(place_of(file)): file for file in files}
        # `a/../b` leads nowhere unless `a` exists.
        folders = {
            os.path.normpath(folder)
            for file in files
            for folder in place_of(file).parents[:-1]
            if ".." in file.parts
        }
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.writestr(MANIFEST, json.dumps(asdict(self)))
            for folder in sorted(folders):
                archive.mkdir(folder)
            for name, file in names.items():
                archive.write(file, name)
        return path


def pack(words: Sequence[str], parameters: Mapping[str, Any]) -> Package:
    """`parameters` are the verb's and its settings, by name, as its words were parsed."""
    shipped = {}
    for name, given in parameters.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(value, str | Path):
                continue
            word, is_here = str(value), Path(value).is_file()
            is_cohort = name == "slides" and word.lower().endswith(_COHORT_SUFFIXES)
            if name == "sweep" and is_here:
                shipped[word] = Shipment([str(Path(word).absolute())])
            elif (name == "cohort" or is_cohort) and is_here:
                shipped[word] = _cohort(Path(word).absolute())
            elif not _is_relative(word) or (name in _MODELS and is_in_mlflow(word)):
                continue
            elif name == "cohort" or is_cohort:
                raise CohortError(f"There is no cohort file at {Path(word).absolute()}.")
            elif name == "sweep" and Path(word).stem not in shipped_files("sweeps"):
                raise SettingsError(f"There is no sweep at {Path(word).absolute()}.")
            elif name in (*_ON_THE_CLUSTER, *_SETTINGS_THAT_ARE_PATHS, *_MODELS):
                raise PcmilError(
                    f"{word} is a relative path, which means nothing on the cluster: only sweep "
                    "and cohort files are shipped, and nothing comes back. Give an s3:// address, "
                    "or an absolute path on a disk that all nodes share."
                )
    return Package(list(words), shipped)


def _is_relative(name: str | None) -> bool:
    """Relative names are this machine's. All others are the cluster's."""
    return bool(name) and "://" not in str(name) and not str(name).startswith(("/", "~"))


def _cohort(path: Path) -> Shipment:
    shipment, described, drawn, slides = Shipment(), [path], [], set()
    for source, root in _sources(path, described):
        tables = (source.table, source.splits, source.patients.table if source.patients else None)
        described += [root / str(name) for name in tables if _is_relative(name)]
        images, annotations = _named_files(source, root)
        shipment.slides_beside |= bool(images) or _is_relative(source.slides)
        slides |= {image.resolve() for image in images}
        drawn += annotations
    # A missing file is reported by the job, and only if it is needed.
    drawn = [file for file in dict.fromkeys(drawn) if file.is_file()]
    drawn = [file for file in drawn if file.resolve() not in slides]
    shipment.too_large = sum(file.stat().st_size for file in {*described, *drawn}) > MAX_BYTES
    files = described if shipment.too_large else described + drawn
    shipment.files = list(dict.fromkeys(map(str, files)))
    return shipment


def _sources(first: Path, described: list[Path]) -> Iterator[tuple[Source, Path]]:
    """The sources on this machine. The YAML files that hold them are added to `described`."""
    files = [first]
    for file in files:
        if not file.is_file():
            raise CohortError(f"There is no cohort file at {file}. Correct its `include`.")
        if len(files) > MAX_FILES:
            raise CohortError(f"{file}: `include` each file once, and at most {MAX_FILES} in all.")
        described.append(file)
        if file.suffix.lower() not in (".yaml", ".yml"):
            yield Source(table=file.name), file.parent
            continue
        cohort = CohortFile.parse(read_yaml(file), str(file))
        yield from ((source, file.parent) for source in cohort.sources)
        files += [file.parent / name for name in cohort.include if _is_relative(name)]


def _named_files(source: Source, root: Path) -> tuple[list[Path], list[Path]]:
    """The slides, and the outlines and masks, that a source names by relative paths."""
    patterns = {key: getattr(source, key) for key in ("slides", "annotations", "tissue_masks")}
    patterns = {key: text if _is_relative(text) else None for key, text in patterns.items()}
    if not _is_relative(source.table or source.slides):
        # Only the cluster can list these rows, so any file that fits may be wanted.
        found = {k: FilePattern(root, text).find({}) for k, text in patterns.items() if text}
        images = [file for file, _ in found.pop("slides", [])]
        return images, [file for matches in found.values() for file, _ in matches]
    # From a relative root, just the relative names come out relative.
    near = Path(os.path.relpath(root))
    slides = read_source(source.model_copy(update=patterns), near, [])
    is_elsewhere = source.slides and not patterns["slides"]
    drawn = [slide.tissue_mask for slide in slides]
    drawn += [file.path for slide in slides for file in slide.annotations]

    def ours(files: Sequence[Any]) -> list[Path]:
        return [root / file.relative_to(near) for file in files if file and _is_relative(str(file))]

    return [] if is_elsewhere else ours([slide.path for slide in slides]), ours(drawn)
