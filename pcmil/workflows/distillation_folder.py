"""The folder that `distill` writes. docs/formats.md describes it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pcmil.cohort.entry import Slide
from pcmil.distillation.settings import Setup, Student
from pcmil.errors import CohortError, SettingsError, StoreError, listing
from pcmil.features.adapted import WEIGHTS_FILE
from pcmil.features.recipe import Recipe
from pcmil.settings import Settings
from pcmil.storage import (
    PathLike,
    file_name,
    fingerprint,
    location,
    read_versioned,
    remembered,
    sha256_of,
    write_json,
)

FORMAT = 1
EXAMPLE_FILE = "example.npz"

# Of slides: they teach; choose the epoch; are new patients of those datasets; or of another.
Role = Literal["train", "val", "test", "left out"]


class Enrolled(Student):
    id: str


class DistillationRecord(Settings):
    format: int = FORMAT
    title: str
    teacher: str  # the paths of the 20x and 5x stores
    coarse: str | None  # None is the folder's own
    recipe: Recipe  # the teacher's
    setup: Setup
    roles: dict[str, Role]  # by patient
    taught_by: list[str | None]  # the datasets
    data: str  # a fingerprint of the features and the roles
    students: list[Enrolled]

    def student(self, name: str, seed: int) -> Enrolled:
        for each in self.students:
            if (each.name, each.seed) == (name, seed):
                return each
        raise SettingsError(
            f"{self.title} has no student {name} of seed {seed}. Train it, with `pcmil distill ... "
            f"students={name} seed={seed}`, or ask for other `inputs` or seeds."
        )

    def downstream(self, slides: Sequence[Slide], keep_splits: bool) -> list[Slide]:
        """The slides that its features are compared on, in splits that test no teaching slide."""
        if self.setup.leave_out:
            if own := [slide for slide in slides if slide.dataset not in self.taught_by]:
                return own
            raise CohortError(
                f"{self.title} was distilled from {listing(self.taught_by)}, and the cohort has no "
                f"other dataset to compare on. Add the slides of {self.setup.leave_out}."
            )
        roles = {} if keep_splits else self.roles
        return [replace(slide, split=slide.split or roles.get(slide.patient)) for slide in slides]


class SlideScores(Settings):
    slide_id: str
    role: Role
    tiles: int
    scores: dict[str, float]  # those that are defined


class StudentRecord(Settings):
    format: int = FORMAT
    weights_sha256: str
    seen: list[str]  # marks of the patients and files that trained it or chose its epoch
    epochs: list[dict[str, float]]
    slides: list[SlideScores]

    @property
    def judged_on(self) -> Role:
        """The slides that are furthest from its training."""
        roles: list[Role] = ["left out", "test", "val"]
        return next(role for role in roles if any(each.role == role for each in self.slides))

    def mean(self, score: str, role: Role) -> float | None:
        own = [s.scores[score] for s in self.slides if s.role == role and score in s.scores]
        return sum(own) / len(own) if own else None


class DistillationFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = location(path)
        self.record_path = self.path / "distillation.json"

    @property
    def exists(self) -> bool:
        return self.record_path.is_file()

    def claim(self) -> None:
        """Never write among files that something else made."""
        mark = self.path / ".distilling"
        if not (self.exists or mark.exists()) and any(self.path.glob("[!.]*")):
            raise StoreError(f"{self.path} holds other files. Distil into a new folder.")
        write_json(mark, None)

    def record(self) -> DistillationRecord:
        where = self.record_path
        return DistillationRecord.parse(read_versioned(where, FORMAT), str(where))

    def plan(self, record: DistillationRecord) -> None:
        write_json(self.record_path, record.model_dump())

    def embedded(self, name: str) -> Path:
        return self.path / "embedded" / name

    def derived(self, inputs: str, mark: str) -> Path:
        return self.path / "derived" / f"{file_name(inputs)[:100]}_{mark}"

    def home(self, student: Enrolled) -> Path:
        return self.path / "students" / student.id

    def finished(self, student: Enrolled) -> StudentRecord | None:
        home = self.home(student)
        try:
            record = StudentRecord.model_validate(read_versioned(home / "student.json", FORMAT))
            weights = [home / WEIGHTS_FILE]
            found = remembered(self.path / ".checked", weights, lambda: sha256_of(weights))
        except (StoreError, ValueError, OSError):
            return None
        return record if found == record.weights_sha256 else None

    def finish(self, student: Enrolled, record: StudentRecord) -> None:
        write_json(self.home(student) / "student.json", record.model_dump())


def enrol(student: Student, data: str) -> Enrolled:
    mark = fingerprint(student.model_dump(), data)[:12]
    return Enrolled(id=f"{student.name}_seed{student.seed}_{mark}", **student.model_dump())
