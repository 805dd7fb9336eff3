"""Mirror a distillation's folder in MLflow, with a child run for each student."""

from collections.abc import Sequence

from pcmil.cluster.tracker import Point, Tracker, is_known_mirrored, note_mirrored
from pcmil.reports.tables import as_markdown, inert
from pcmil.storage import fingerprint
from pcmil.workflows.distillation_folder import DistillationFolder, StudentRecord
from pcmil.workflows.distillation_report import headlines


def mirror_distillation(folder: DistillationFolder, files: Sequence[str]) -> None:
    record = folder.record()
    finished = {each: found for each in record.students if (found := folder.finished(each))}
    state = fingerprint(record.data, [each.id for each in finished], files)
    if is_known_mirrored(folder.path, state):
        return
    tracker = Tracker(folder.path, record.title, record.data)
    if not tracker.is_up:
        return
    shared = record.setup.model_dump() | {"encoder": record.recipe.encoder}
    with tracker.attempt():
        for student, found in finished.items():
            if student.id not in tracker.logged:
                params = student.model_dump(exclude={"id"}) | shared
                tracker.log_child(student.id, student.label, {}, _points(found), params)
        if not tracker.has_state(state):
            for name in files:
                tracker.log_file(name)
            tables, verdict = headlines(folder)
            note = f"{inert(' '.join(verdict))}\n\n{as_markdown(tables)}"
            tracker.conclude(state, note, len(finished) == len(record.students))
        note_mirrored(folder.path, state)


def _points(record: StudentRecord) -> list[Point]:
    names = {(slide.role, score) for slide in record.slides for score in slide.scores}
    points = [
        (f"{role.replace(' ', '_')}/{score}", record.mean(score, role) or 0, 0)
        for role, score in sorted(names)
    ]
    for number, epoch in enumerate(record.epochs):
        points += [(f"epoch/{name}", value, number) for name, value in epoch.items()]
    return points
