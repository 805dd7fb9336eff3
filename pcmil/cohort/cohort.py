"""A cohort: slides with their labels, patients, splits and annotations."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pcmil.cohort.entry import Slide
from pcmil.cohort.problems import Problem, refuse_errors
from pcmil.cohort.source import Source, Texts
from pcmil.cohort.source_reader import read_source
from pcmil.cohort.splits import split_problems
from pcmil.errors import CohortError
from pcmil.settings import Settings, read_yaml
from pcmil.storage import PathLike, joined, location

MAX_FILES = 100


class CohortFile(Settings):
    sources: list[Source] = []
    include: Texts = []  # other cohort files, whose slides are pooled with these


@dataclass(frozen=True, repr=False)
class Cohort:
    slides: tuple[Slide, ...]
    warnings: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: "PathLike | Cohort") -> "Cohort":
        """Read a table or a cohort YAML. No slide or annotation is opened."""
        if isinstance(path, Cohort):
            return path
        slides, problems = read_leniently(path)
        return cls(tuple(slides), tuple(refuse_errors(problems)))

    def __len__(self) -> int:
        return len(self.slides)

    def __iter__(self) -> Iterator[Slide]:
        return iter(self.slides)

    def __repr__(self) -> str:
        return f"Cohort({len(self):,} slides)"


def read_leniently(path: Cohort | PathLike) -> tuple[list[Slide], list[Problem]]:
    """The slides that could be read, and all that is wrong."""
    if isinstance(path, Cohort):
        return list(path), [Problem(None, warning, "warning") for warning in path.warnings]
    slides: list[Slide] = []
    problems: list[Problem] = []
    # A cohort file that is a link keeps its own folder as the root of its paths.
    for source, root in _sources(location(path, follow_link=False)):
        try:
            slides += read_source(source, root, problems)
        except CohortError as error:
            problems.append(Problem(None, str(error)))
    for slide_id, count in Counter(slide.slide_id for slide in slides).items():
        if count > 1:
            message = f"this id is used {count} times. Give each slide one row and its own id."
            problems.append(Problem(slide_id, message))
    return slides, [*problems, *split_problems(slides, {s.slide_id: s.path for s in slides})]


def _sources(first: Path) -> Iterator[tuple[Source, Path]]:
    files = [first]
    for file in files:
        if not file.is_file():
            raise CohortError(f"There is no cohort file at {file}. Give a table or a cohort YAML.")
        if file.suffix.lower() not in (".yaml", ".yml"):
            yield Source(table=file.name), file.parent
            continue
        described = CohortFile.parse(read_yaml(file), str(file))
        if not (described.sources or described.include):
            raise CohortError(f"{file} lists no `sources`. Add one.")
        yield from ((source, file.parent) for source in described.sources)
        files += [
            location(joined(file.parent, name), follow_link=False) for name in described.include
        ]
        if len(files) > MAX_FILES or len(set(files)) < len(files):
            raise CohortError(f"{file}: `include` each file once, and at most {MAX_FILES} in all.")
