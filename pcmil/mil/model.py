"""A trained model, with all that is needed to use it on new slides."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from pcmil.cohort.cohort import Cohort
from pcmil.cohort.entry import Slide, parse_split
from pcmil.errors import CohortError, StoreError, listing
from pcmil.evaluation.calibration import Calibration
from pcmil.features.recipe import Recipe
from pcmil.features.shard import Shard
from pcmil.features.store import Store
from pcmil.mil.bags import make_bags, read_tiles, require_shards
from pcmil.mil.model_files import (
    FORMAT,
    PREDICTORS,
    RECORD_FILE,
    WEIGHTS_FILE,
    calibration_of,
    marks_of,
    read_model_record,
    task_of,
)
from pcmil.mil.network import Network
from pcmil.mil.regions import all_regions
from pcmil.mil.scoring import score
from pcmil.mil.settings import TrainSettings
from pcmil.mil.tasks.base import Task
from pcmil.storage import (
    PathLike,
    location,
    sha256_of,
    write_bytes,
    write_json,
)


@dataclass(frozen=True)
class Regions:
    cells: np.ndarray  # (regions, 2): column and row
    tiles: np.ndarray  # how many each holds
    logits: np.ndarray  # (regions, outputs)


@dataclass(frozen=True, repr=False)
class Model:
    network: Network
    settings: TrainSettings
    task: Task
    calibration: dict[str, Calibration]  # by context, where validation had two classes
    recipe: Recipe
    epoch: int
    seen: dict[str, list[str]]  # the `marks_of` the slides of distillation, train and val
    encoder_weights: str | None  # where they were, if they did not come from the hub
    predictors: dict[str, torch.Tensor] = field(default_factory=dict)  # of distilled features

    def __repr__(self) -> str:
        settings = self.settings
        return f"Model({settings.backbone} on {self.recipe.encoder}, alpha={settings.alpha})"

    def save(self, folder: PathLike) -> None:
        folder = location(folder)
        tensors = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        write_bytes(folder / WEIGHTS_FILE, safetensors.torch.save(tensors | self.predictors))
        record = {
            "format": FORMAT,
            "weights_sha256": sha256_of([folder / WEIGHTS_FILE]),
            "settings": self.settings.model_dump(),
            "task": self.task.model_dump(),
            "calibration": {context: c.model_dump() for context, c in self.calibration.items()},
            "recipe": self.recipe.model_dump(),
            "epoch": self.epoch,
            "seen": self.seen,
            "encoder_weights": self.encoder_weights,
        }
        write_json(folder / RECORD_FILE, record)

    @classmethod
    def load(cls, folder: PathLike) -> "Model":
        """From a model's folder, or from a run folder's `best/`."""
        folder = location(folder)
        folder = folder / "best" if (folder / "best").is_dir() else folder
        record = read_model_record(folder)
        settings = TrainSettings.parse(record["settings"], str(folder / RECORD_FILE))
        recipe = Recipe(**record["recipe"])
        task, calibration = task_of(record), calibration_of(record)
        with torch.device("meta"):
            network = Network(recipe.width, task.outputs, settings)
        tensors = safetensors.torch.load((folder / WEIGHTS_FILE).read_bytes())
        predictors = {key: tensors.pop(key) for key in list(tensors) if key.startswith(PREDICTORS)}
        network.load_state_dict(tensors, assign=True)
        return cls(
            network.eval(),
            settings,
            task,
            calibration,
            recipe,
            **{key: record[key] for key in ("epoch", "seen", "encoder_weights")},
            predictors=predictors,
        )

    def calibration_of(self, context: str) -> Calibration:
        """Where validation could not fit one, probabilities stay as they are."""
        return self.calibration.get(context, Calibration())

    def regions(self, shard: Shard, contexts: Sequence[str]) -> dict[str, Regions]:
        """Every region that holds tissue, annotated or not."""
        bags = {c: all_regions(shard.corners, shard.info.lattice, c) for c in contexts}
        logits = self.network.score_slide(shard.features, bags) if bags else {}
        return {c: Regions(b.regions, np.bincount(b.member), logits[c]) for c, b in bags.items()}

    def evaluate(
        self,
        cohort: Cohort | PathLike,
        store: Store | PathLike,
        split: str = "test",
        by_patient: bool = False,
    ) -> pd.DataFrame:
        """One row a context, and one for their mean. An undefined metric is NaN.

        `by_patient` adds the row `patient`, in which each patient's slides give one prediction.
        Where the cohort names no split, a file has the one it had in training, or else `test`.
        """
        store, wanted = Store(store), parse_split(split)
        if store.recipe != self.recipe:
            raise StoreError(
                f"{store.path} was made differently from this model's features "
                f"({store.recipe.differences(self.recipe)}). Extract with the model's settings."
            )
        split_of = {mark: name for name, marks in self.seen.items() for mark in marks}
        possible = {None, wanted, "train"} if wanted == "val" else {None, wanted}
        slides = [slide for slide in Cohort.read(cohort) if slide.split in possible]
        infos = require_shards(slides, store)
        marks = {s.slide_id: marks_of(s, infos[s.slide_id].identity) for s in slides}
        slides = [s for s in slides if _split(s, split_of.get(marks[s.slide_id][1])) == wanted]
        if not slides:
            raise CohortError(f"The cohort has no slide in the split {split!r}.")
        leaked = [
            s.slide_id for s in slides if wanted == "test" and split_of.keys() & marks[s.slide_id]
        ]
        if leaked:
            raise CohortError(
                f"This model was trained, validated or distilled on {listing(leaked)}, or on "
                "the same patients, so they cannot test it. Remove them; or, if they are other "
                "people, give them other patient ids."
            )
        tiles, notes = read_tiles(slides, store, infos, self.task)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        bags = [make_bags(each, self.settings, self.task) for each in tiles]
        predictions = score(self.network, self.task, bags, lambda name: store.read(name).features)
        scores = replace(predictions, calibration=self.calibration).scores(by_patient)
        return pd.DataFrame([{"context": context, **row} for context, row in scores.items()])


def _split(slide: Slide, in_training: str | None) -> str:
    # A cohort with no validation split had one carved from its training patients.
    is_carved = slide.split == "train" and in_training == "val"
    if slide.split == "val" and in_training == "train":  # as folds can make it
        return "train"
    return "val" if is_carved else slide.split or in_training or "test"
