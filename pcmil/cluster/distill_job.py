"""Align the stores, train the students that a distillation lacks on Ray, and report on them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING

from pcmil.cluster.capacity import nodes, require
from pcmil.cluster.session import (
    KEPT_DYING,
    RETRIES_AFTER_A_LOST_WORKER,
    local_device,
    ray_session,
    worker_device,
)
from pcmil.cluster.sweep_stores import update_source
from pcmil.cluster.visibility import files_of, require_shared
from pcmil.cohort.entry import Slide
from pcmil.distillation.alignment import GRID, NATIVE, SECOND
from pcmil.distillation.derived import inputs_of, targets_of
from pcmil.distillation.settings import DistillSettings
from pcmil.errors import EncoderError, IncompleteError, reason_for
from pcmil.features.weights import encoder_of, weights_of
from pcmil.mil.bags import require_shards
from pcmil.reports.console import complain, progress, say
from pcmil.storage import exclusive
from pcmil.workflows.deriving import Catalogue, Source, fill
from pcmil.workflows.distillation_folder import DistillationFolder, DistillationRecord, Enrolled
from pcmil.workflows.distillation_plan import assign_roles, by_role, example_of, plan_distillation
from pcmil.workflows.distillation_report import write_report
from pcmil.workflows.quick_checks import require_files

if TYPE_CHECKING:
    from pcmil.cluster.parcels import Parcel
    from pcmil.workflows.teaching import Course


def complete_distillation(
    slides: Sequence[Slide],
    teacher: Source,
    coarse: Source,
    folder: DistillationFolder,
    settings: DistillSettings,
    gpus_per_student: float,
    trust_remote_code: bool,
) -> None:
    from pcmil.cluster.distill_tracking import mirror_distillation

    roles = assign_roles(slides, settings.leave_out, folder.record().roles if folder.exists else {})
    adapts = any(student.is_encoder for student in settings.planned)
    if adapts and encoder_of(teacher.recipe).needs_remote_code:
        raise EncoderError(f"{teacher.recipe.encoder} runs its own code, and cannot be adapted.")

    def update(each: Source) -> None:
        update_source(each, slides, session, trust_remote_code)

    folder.claim()
    with exclusive(folder.path), ExitStack() as session:
        update(teacher)
        update(coarse)
        record = plan_distillation(slides, teacher, coarse, settings, roles, folder)
        catalogue = Catalogue(folder, record, trust_remote_code)
        asked = [record.student(each.name, each.seed) for each in settings.planned]
        todo = [student for student in asked if not folder.finished(student)]
        if settings.second_encoder:
            update(catalogue.source(SECOND))
        if any(GRID in inputs_of(student.name) for student in todo):
            update(catalogue.source(GRID))
        folder.plan(record)
        if len(todo) < len(asked):
            say(f"{len(asked) - len(todo)} of {len(asked)} students are already trained.")
        courses = _courses(todo, slides, record, catalogue, folder) if todo else []
        failed = 0
        with progress("Distilling", len(todo), "students") as advance:
            for student, failure in _on_ray(courses, coarse, gpus_per_student, session):
                if failure:
                    complain(f"{student.label} failed: {failure}")
                failed += bool(failure)
                advance(1)
        mirror_distillation(folder, write_report(folder, slides, catalogue))
    if failed:
        raise IncompleteError(
            f"{failed} of {len(asked)} students failed, for the reasons above. The others are "
            "saved, and running this again repeats only these."
        )


def _courses(
    students: Sequence[Enrolled],
    slides: Sequence[Slide],
    record: DistillationRecord,
    catalogue: Catalogue,
    folder: DistillationFolder,
) -> list["Course"]:
    from pcmil.workflows.teaching import Course

    derived = cache(lambda inputs: catalogue.derived(inputs, "complete", 0))
    pairs = [(derived(inputs_of(each.name)), derived(targets_of(each.name))) for each in students]
    fill([each for pair in pairs for each in pair], slides, local_device)
    complete = require_shards(slides, pairs[0][0].store)
    placed = by_role(slides, record.roles, complete)
    for role, own in placed.items():
        tiles = sum(complete[slide.slide_id].tiles for slide in own)
        say(f"{role.capitalize()}: {len(own):,} slides with {tiles:,} complete 5x tiles.")
    native, example = catalogue.source(NATIVE).recipe, example_of(placed, complete)
    return [
        Course(folder, student, native, inputs.store, targets.store, placed, example)
        for student, (inputs, targets) in zip(students, pairs, strict=True)
    ]


def _on_ray(
    courses: Sequence["Course"], coarse: Source, gpus: float, session: ExitStack
) -> Iterator[tuple[Enrolled, str]]:
    """Each student as it ends, with the reason if it failed."""
    if not courses:
        return
    first, weights = courses[0], None
    slides = [slide for role, own in first.slides.items() for slide in own]
    read = [first.inputs.shard_path(slide.slide_id) for slide in slides]
    if adapts := any(course.student.is_encoder for course in courses):
        require_files(slides)
        read += files_of(slides)
    require_shared(session, written=[first.folder.path], read=read)
    session.enter_context(ray_session())
    import ray

    from pcmil.cluster.parcels import Parcel

    gpus = gpus if any(node.gpus for node in nodes()) else 0
    require("A student", cpus=1, gpus=gpus)
    if adapts:
        weights = Parcel.of(weights_of(coarse.recipe, coarse.weights))
    task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=RETRIES_AFTER_A_LOST_WORKER)(_teach)
    running = {task.remote(course, weights): course.student for course in courses}
    try:
        while running:
            (ended,), _ = ray.wait(list(running))
            try:
                failure = ray.get(ended)
            except ray.exceptions.RayError:
                failure = KEPT_DYING
            yield running.pop(ended), failure
    finally:
        for reference in running:
            ray.cancel(reference, force=True)


def _teach(course: "Course", weights: "Parcel | None") -> str:
    from pcmil.workflows.teaching import teach

    try:
        own = weights.unpack() if weights and course.student.is_encoder else None
        teach(course, worker_device(threads=1), own)
    except Exception as error:  # it would fail in the same way again, so it is not retried
        return reason_for(error)
    return ""
