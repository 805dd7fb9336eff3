"""Train one student of a distillation, judge it against the teacher, and save it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch

from pcmil.cohort.entry import Slide
from pcmil.distillation.adaptation import TILES_A_STEP, adapt
from pcmil.distillation.diagnostics import diagnose
from pcmil.distillation.fitting import Curve, Lesson
from pcmil.distillation.predictor import train_predictor, untrained
from pcmil.errors import SlideError
from pcmil.features.adapted import WEIGHTS_FILE, save_adapted
from pcmil.features.recipe import Recipe
from pcmil.features.shard import Shard, read_corners
from pcmil.features.store import Store
from pcmil.features.weights import encoder_of
from pcmil.mil.feature_bank import FeatureBank
from pcmil.mil.model_files import marks_of
from pcmil.slides.slide import open_slide, slide_on_disk
from pcmil.slides.tiling import read_tiles
from pcmil.storage import node_folder, owned_folder, sha256_of, write_bytes, writing
from pcmil.workflows.distillation_folder import (
    EXAMPLE_FILE,
    DistillationFolder,
    Enrolled,
    Role,
    SlideScores,
    StudentRecord,
)

# A slide's predictions, and any baselines of the student's own.
Guess = Callable[[Slide, Shard], tuple[np.ndarray, dict[str, np.ndarray]]]


@dataclass(frozen=True)
class Course:
    """All that a worker needs to train one student."""

    folder: DistillationFolder
    student: Enrolled
    native: Recipe
    inputs: Store
    targets: Store
    slides: Mapping[Role, Sequence[Slide]]  # those that have complete tiles
    example: str  # the slide whose features are drawn


def teach(course: Course, device: str, encoder_weights: Path | None) -> None:
    """`encoder_weights` are for a student that is an encoder."""
    train, val, native = course.slides["train"], course.slides["val"], course.native
    taught, home = [slide.slide_id for slide in (*train, *val)], course.folder.home(course.student)
    marks = (marks_of(s, course.inputs.info(s.slide_id).identity) for s in (*train, *val))
    seen = sorted(set(course.inputs.seen).union(*marks))
    with owned_folder(str(node_folder("distilling"))) as scratch:
        inputs = FeatureBank.build(course.inputs, taught, scratch / "inputs")
        targets = FeatureBank.build(course.targets, taught, scratch / "targets")
        lesson = Lesson(inputs, targets, native.width, train, val, device)
        if encoder_weights:
            curve, guess = _encoder(course, lesson, encoder_weights, seen)
        else:
            curve, guess = _predictor(course, lesson)
    constant = lesson.statistics(targets)[0].numpy().reshape(1, -1, native.width)
    judged = [
        _judge(course, slide, role, guess, constant)
        for role, slides in course.slides.items()
        for slide in slides
        if role != "train"
    ]
    sha256 = sha256_of([home / WEIGHTS_FILE])
    record = StudentRecord(weights_sha256=sha256, seen=seen, epochs=curve, slides=judged)
    course.folder.finish(course.student, record)


def _encoder(course: Course, lesson: Lesson, weights: Path, seen: list[str]) -> tuple[Curve, Guess]:
    encoder = encoder_of(course.native).model_copy(update={"input_px": course.native.input_px})
    pixels, home = partial(_pixels, course.inputs), course.folder.home(course.student)
    adapted, curve = adapt(encoder, weights, course.student, lesson, pixels)
    save_adapted(home, encoder, course.native.mpp, adapted.as_bytes(), seen)

    def guess(slide: Slide, shard: Shard) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        rows = np.arange(shard.info.tiles)
        pieces = np.split(rows, rows[TILES_A_STEP::TILES_A_STEP])
        return np.concatenate([adapted.predict(pixels(slide, piece)) for piece in pieces]), {}

    return curve, guess


def _predictor(course: Course, lesson: Lesson) -> tuple[Curve, Guess]:
    predictor, curve = train_predictor(course.student, lesson)
    tensors = {name: tensor.cpu() for name, tensor in predictor.state_dict().items()}
    write_bytes(course.folder.home(course.student) / WEIGHTS_FILE, safetensors.torch.save(tensors))
    initial = untrained(course.student, lesson)

    def guess(slide: Slide, shard: Shard) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        others = {"initial": initial.predict(shard.features)}
        if predictor.correction is not None:
            others["uncorrected"] = predictor.predict(shard.features, corrected=False)
        return predictor.predict(shard.features), others

    return curve, guess


def _judge(
    course: Course, slide: Slide, role: Role, guess: Guess, constant: np.ndarray
) -> SlideScores:
    shard, width = course.inputs.read(slide.slide_id), constant.shape[2]
    predicted, others = guess(slide, shard)
    vectors = predicted.shape[1]
    target = course.targets.read(slide.slide_id).features.reshape(shard.info.tiles, -1, width)
    target = target[:, :vectors].astype(np.float32)
    native = shard.features[:, None, :width].astype(np.float32)
    scores = diagnose(target, native, predicted, others | {"constant": constant[:, :vectors]})
    if slide.slide_id == course.example:
        with writing(course.folder.home(course.student) / EXAMPLE_FILE) as file:
            np.savez(file, native=native[:, 0], teacher=target[:, 0], predicted=predicted[:, 0])
    defined = {name: value for name, value in scores.items() if math.isfinite(value)}
    return SlideScores(slide_id=slide.slide_id, role=role, tiles=shard.info.tiles, scores=defined)


def _pixels(store: Store, slide: Slide, rows: np.ndarray) -> np.ndarray:
    info, corners = store.info(slide.slide_id), read_corners(store.shard_path(slide.slide_id))
    with slide_on_disk(slide.path) as path:
        assert path
        image = open_slide(path, info.slide.mpp)
        level = image.level_for(info.recipe.mpp / image.mpp)
        tiles, readable = read_tiles(level, corners[rows], info.lattice.pitch, info.recipe.tile_px)
    if not readable.all():
        raise SlideError(f"Tiles of {slide.path} can no longer be decoded. Copy it again.")
    return tiles
