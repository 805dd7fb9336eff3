"""From what the user named as MODEL to model folders that can be averaged. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pcmil.cohort.entry import Slide
from pcmil.errors import StoreError
from pcmil.features.recipe import Recipe
from pcmil.mil.model_files import calibration_of, marks_of, read_model_record, task_of
from pcmil.mil.tasks.base import Task
from pcmil.storage import fingerprint, location
from pcmil.workflows.results import Results
from pcmil.workflows.run_folder import RunFolder

_MET_IN = ("train", "val", "distillation")


@dataclass(frozen=True)
class Chosen:
    folders: tuple[Path, ...]
    records: tuple[dict[str, Any], ...]

    @classmethod
    def of(cls, folders: Sequence[Path], ensemble: bool = False) -> "Chosen":
        """A run folder stands for its best model, or with `ensemble` for all the winner's."""
        found = [each for folder in folders for each in _model_folders(folder, ensemble)]
        chosen = cls(tuple(found), tuple(map(read_model_record, found)))
        for folder, record in zip(chosen.folders, chosen.records, strict=True):
            chosen.require_recipe(Recipe(**record["recipe"]), folder)
            if (task_of(record).name, task_of(record).classes) != (
                chosen.task.name,
                chosen.task.classes,
            ):
                raise StoreError(f"{folder} and {found[0]} predict different things. Use one.")
        return chosen

    @property
    def recipe(self) -> Recipe:
        return Recipe(**self.records[0]["recipe"])

    @property
    def task(self) -> Task:
        return task_of(self.records[0])

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.records)

    @property
    def encoder_weights(self) -> Path | None:
        """The local file that made the training features, if it is still there."""
        path = self.records[0]["encoder_weights"]
        found = location(path, follow_link=False) if path else None
        return found if found and found.exists() else None

    @property
    def caption(self) -> str:
        settings = (record["settings"] for record in self.records)
        kinds = dict.fromkeys(f"{each['backbone']}, α {each['alpha']}" for each in settings)
        several = f", mean of {len(self.records)}" if len(self.records) > 1 else ""
        return f"{' + '.join(kinds)} on {self.recipe.encoder}{several}"

    @property
    def uncalibrated(self) -> list[str]:
        """The contexts in which validation could fit nothing."""
        fitted = [calibration_of(record) for record in self.records]
        contexts = self.task.contexts if self.task.calibrated else ()
        return [context for context in contexts if not all(context in each for each in fitted)]

    def require_recipe(self, recipe: Recipe, owner: Path) -> None:
        if recipe != self.recipe:
            raise StoreError(
                f"The features of {owner} were made differently from those that {self.folders[0]} "
                f"learnt from ({recipe.differences(self.recipe)}). Give the slides themselves, or "
                "features and models of one recipe."
            )

    def seen(self, slide: Slide, identity: str) -> str:
        """How the models met this slide or its patient, if they did."""
        patient, file = marks_of(slide, identity)
        for mark, what in ((file, "slide"), (patient, "patient")):
            for split in _MET_IN:
                if mark in self._marks[split]:
                    return f"{what} in {split}"
        return ""

    @property
    def splits(self) -> dict[str, str]:
        """By slide, those of the run folder that holds the first model, if one does."""
        folder = self.folders[0].parent
        run = RunFolder(folder.parent if folder.name == "trials" else folder)
        return run.splits() if self.records[0]["settings"]["fold"] is None else {}

    @cached_property
    def _marks(self) -> dict[str, set[str]]:
        seen = [record["seen"] for record in self.records]
        return {split: {mark for each in seen for mark in each.get(split, ())} for split in _MET_IN}


def _model_folders(folder: Path, ensemble: bool) -> list[Path]:
    run = RunFolder(folder)
    if not run.record_path.exists():
        if ensemble:
            raise StoreError(f"{folder} is no run folder, so it has no seeds or folds to average.")
        return [run.best if run.best.is_dir() else folder]
    return [run.trials / trial.id for trial in Results(run).winners] if ensemble else [run.best]
