"""Which slides teach, which judge, and which students a distillation holds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from pcmil.cohort.entry import Slide
from pcmil.cohort.problems import refuse_errors
from pcmil.cohort.splits import assign_splits, split_problems
from pcmil.cohort.tables import word
from pcmil.distillation.settings import DistillSettings
from pcmil.errors import CohortError, listing
from pcmil.features.shard import ShardInfo
from pcmil.mil.bags import require_shards
from pcmil.storage import fingerprint
from pcmil.workflows.deriving import Source
from pcmil.workflows.distillation_folder import DistillationFolder, DistillationRecord, Role, enrol


def settings_of(given: Mapping[str, Any], folder: DistillationFolder) -> DistillSettings:
    """What is left out of the folder's set-up stays as it was."""
    earlier = folder.record().setup.model_dump() if folder.exists else {}
    return DistillSettings.parse({**earlier, **given}, "distill")


def assign_roles(
    slides: Sequence[Slide], leave_out: str | None, earlier: Mapping[str, Role]
) -> dict[str, Role]:
    """By patient. One who has any slide in the dataset that is left out teaches nothing."""
    left_out = {s.patient for s in slides if leave_out and word(s.dataset or "") == word(leave_out)}
    if leave_out and not left_out:
        known = listing(sorted({slide.dataset for slide in slides if slide.dataset})) or "none"
        raise CohortError(f"`leave_out` is {leave_out!r}. The cohort's datasets are: {known}.")
    kept = {patient: role for patient, role in earlier.items() if role != "left out"}
    others = assign_splits([slide for slide in slides if slide.patient not in left_out], kept)
    roles = {slide.patient: cast(Role, slide.split) for slide in others}
    _require_teachers(set(roles.values()), "slides")
    return roles | dict.fromkeys(left_out, "left out")


def plan_distillation(
    slides: Sequence[Slide],
    teacher: Source,
    coarse: Source,
    settings: DistillSettings,
    roles: dict[str, Role],
    folder: DistillationFolder,
) -> DistillationRecord:
    """Students of earlier commands stay listed, if they learnt from the same data."""
    fine, native = (require_shards(slides, each.store) for each in (teacher, coarse))
    placed = [replace(slide, split=roles[slide.patient]) for slide in slides]
    refuse_errors(split_problems(placed, {name: info.identity for name, info in fine.items()}))
    data = fingerprint(
        teacher.recipe.fingerprint,
        settings.cap,
        sorted(
            (s.slide_id, s.patient, s.dataset, s.split, *shards)
            for s in placed
            for shards in [(infos[s.slide_id].content_sha256 for infos in (fine, native))]
        ),
    )
    earlier = folder.record() if folder.exists else None
    students = earlier.students if earlier and earlier.data == data else []
    students = [*students, *(enrol(student, data) for student in settings.planned)]
    is_own = coarse.store.path == folder.embedded("5x")
    return DistillationRecord(
        title=folder.path.name,
        teacher=str(teacher.store.path),
        coarse=None if is_own else str(coarse.store.path),
        recipe=teacher.recipe,
        setup=settings.setup,
        roles=(earlier.roles if earlier else {}) | roles,
        taught_by=list(dict.fromkeys(s.dataset for s in placed if s.split in ("train", "val"))),
        data=data,
        students=list({(each.name, each.seed): each for each in students}.values()),
    )


def by_role(
    slides: Sequence[Slide], roles: Mapping[str, Role], complete: Mapping[str, ShardInfo]
) -> dict[Role, list[Slide]]:
    """The slides that have complete tiles, in order of id."""
    found: dict[Role, list[Slide]] = {}
    for slide in sorted(slides, key=lambda slide: slide.slide_id):
        if complete[slide.slide_id].tiles:
            found.setdefault(roles[slide.patient], []).append(slide)
    _require_teachers(set(found), "slides with a complete 5x tile, which is 512 µm of tissue,")
    return found


def example_of(slides: Mapping[Role, Sequence[Slide]], complete: Mapping[str, ShardInfo]) -> str:
    """The judged slide of the median size, so that no result has a say in what is drawn."""
    judged = slides.get("left out") or slides.get("test") or slides["val"]
    return sorted(judged, key=lambda s: complete[s.slide_id].tiles)[len(judged) // 2].slide_id


def _require_teachers(roles: set[Role], what: str) -> None:
    if not {"train", "val"} <= roles:
        raise CohortError(
            f"Distillation needs {what} in both the train and val splits, outside any `leave_out`. "
            "Add some, or share them out in a `split` column."
        )
