"""Train, validation and test splits, which a patient never spans."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from pcmil.cohort.entry import Slide
from pcmil.cohort.labels import binary_label
from pcmil.cohort.problems import Problem
from pcmil.errors import listing
from pcmil.storage import fingerprint

HELD_OUT_SHARES = {"val": 0.1, "test": 0.1}


def split_problems(slides: Sequence[Slide], files: Mapping[str, Hashable]) -> Iterator[Problem]:
    """Patients and files in several splits. `files` gives each slide's path or content hash."""
    by_patient, by_file = defaultdict(list), defaultdict(list)
    for slide in slides:
        by_patient[slide.patient].append(slide)
        if files.get(slide.slide_id):
            by_file[files[slide.slide_id]].append(slide)
    for group in by_patient.values():
        if _spans_splits(group):
            message = f"Patient {group[0].patient_id} is in several splits: {_places(group)}."
            yield Problem(group[0].slide_id, f"{message} Keep each patient in one split.")
    for group in by_file.values():
        if _spans_splits(group):
            message = f"One slide is in several splits, as {_places(group)}. Keep one of them."
            yield Problem(group[0].slide_id, message)


def assign_splits(
    slides: Sequence[Slide], earlier: Mapping[str, str], strata: Mapping[str, int] | None = None
) -> list[Slide]:
    """Complete the splits, by patient and stratified by `strata` (by slide) or else by cancer.

    The cohort's own splits come first, then `earlier`'s (by patient), so that adding slides never
    moves anyone. The rest go 80/10/10, but none to a named test split that is complete. If the
    cohort names a training split but no validation split, a ninth of its patients become one.
    """
    strata = strata or {slide.slide_id: binary_label(slide.label) or 0 for slide in slides}
    given = {slide.patient: slide.split for slide in slides if slide.split}
    has_val = any(slide.split == "val" for slide in slides)
    held_out = {slide.patient for slide in slides if slide.split == "test"}
    trainers = [s for s in slides if s.patient in given and s.patient not in held_out]
    kept = {patient: split for patient, split in earlier.items() if split != "test"}
    drawn = _draw([] if has_val else trainers, {"val": 1 / 9}, kept, strata)
    unplaced = [slide for slide in slides if slide.patient not in given]
    if _is_complete([s for s in slides if s.patient in held_out], trainers, strata):
        drawn |= _draw(unplaced, {"val": 1 / 9}, kept, strata)
    else:
        drawn |= _draw(unplaced, HELD_OUT_SHARES, earlier, strata)
    return [
        replace(slide, split=drawn.get(slide.patient) or slide.split or given[slide.patient])
        for slide in slides
    ]


def _is_complete(
    tested: Sequence[Slide], trainers: Sequence[Slide], strata: Mapping[str, int]
) -> bool:
    """A named test set is a benchmark or another hospital's, and must stay that.

    Not so the share of a dataset with one label, which can only be scored in a pool.
    """
    is_external = not {s.dataset for s in tested} <= {s.dataset for s in trainers}
    return is_external or len({strata[slide.slide_id] for slide in tested}) > 1


def _draw(
    slides: Sequence[Slide],
    shares: Mapping[str, float],
    earlier: Mapping[str, str],
    stratum_of: Mapping[str, int],
) -> dict[str, str]:
    patients = defaultdict(list)
    for slide in slides:
        patients[slide.patient].append(slide)
    strata = defaultdict(list)
    for patient, own in patients.items():
        strata[max(stratum_of[slide.slide_id] for slide in own)].append(patient)
    splits: dict[str, str] = {}
    for members in strata.values():
        settled = {patient: earlier[patient] for patient in members if patient in earlier}
        # A hash shuffles without a seed to lose. Sorting by dataset spreads the picks over them.
        free = sorted(
            set(members) - set(settled),
            key=lambda p: (patients[p][0].dataset or "", fingerprint(p)),
        )
        have = Counter(settled.values())
        for split, share in shares.items():
            at_least = int(len(members) > len(shares))
            wanted = min(max(round(share * len(members)), at_least) - have[split], len(free))
            picked = {free[int((i + 0.5) * len(free) / wanted)] for i in range(wanted)}
            settled |= dict.fromkeys(picked, split)
            free = [patient for patient in free if patient not in picked]
        splits |= settled | dict.fromkeys(free, "train")
    return splits


def _spans_splits(slides: Sequence[Slide]) -> bool:
    return len({slide.split for slide in slides if slide.split}) > 1


def _places(slides: Sequence[Slide]) -> str:
    return listing(f"{slide.slide_id} ({slide.split})" for slide in slides)
