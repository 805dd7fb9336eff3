"""Cross-validation. Each fold has its own test, validation and training patients."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pcmil.cohort.entry import Slide
from pcmil.cohort.splits import assign_splits
from pcmil.cohort.tables import word
from pcmil.errors import CohortError, listing
from pcmil.storage import fingerprint

HoldOut = Literal["dataset", "site"]
MAX_FOLDS = 200


@dataclass(frozen=True)
class Fold:
    splits: dict[str, str]  # by slide id; a slide that is not here takes no part
    held_out: list[str]  # the datasets or sites that it tests on


def make_folds(
    slides: Sequence[Slide], strata: Mapping[str, int], count: int | None, hold_out: HoldOut | None
) -> list[Fold]:
    """Test each slide once, keeping patients, or the groups of `hold_out`, together.

    Without a `count`, each group is a fold.
    """
    slides = sorted(slides, key=lambda slide: slide.slide_id)
    if hold_out and (lacking := [s.slide_id for s in slides if not getattr(s, hold_out)]):
        raise CohortError(f"hold_out={hold_out} needs a `{hold_out}` for {listing(lacking)}.")
    groups = [word(getattr(slide, hold_out)) if hold_out else slide.patient for slide in slides]
    names, what = sorted(set(groups)), f"{hold_out or 'patient'}s"
    if len(names) < (count or 2):
        raise CohortError(
            f"{count or 2} folds need as many {what}, and there are {len(names)} outside the "
            "cohort's test split. Lower any `folds`, or remove the `split` column."
        )
    if not count and len(names) > MAX_FOLDS:
        raise CohortError(f"There are {len(names):,} {what}. Group them with, say, folds=5.")
    if count and count < len(names):
        tested = _stratified(groups, [strata[slide.slide_id] for slide in slides], count)
    else:
        tested = [{name} for name in names]
    folds = []
    for own in tested:
        test = [slide for slide, group in zip(slides, groups, strict=True) if group in own]
        patients = {slide.patient for slide in test}
        # A tested patient's slides from another site take no part in this fold.
        rest = [replace(s, split="train") for s in slides if s.patient not in patients]
        splits = {s.slide_id: str(s.split) for s in assign_splits(rest, {}, strata)}
        splits |= {slide.slide_id: "test" for slide in test}
        folds.append(Fold(splits, sorted(own) if hold_out else []))
    return folds


def _stratified(groups: Sequence[str], strata: Sequence[int], count: int) -> list[set[str]]:
    from sklearn.model_selection import StratifiedGroupKFold

    # It deals equal groups out in sorted order, which hashing shuffles.
    hashed = [fingerprint("fold", group) for group in groups]
    is_sparse = max(map(strata.count, set(strata))) < count
    with warnings.catch_warnings(action="ignore"):  # of a rare class, which `count_problems` names
        splits = StratifiedGroupKFold(count).split(
            hashed, [0] * len(strata) if is_sparse else strata, hashed
        )
        tested = [{groups[index] for index in test} for _, test in splits]
    if not all(tested):
        raise CohortError(f"The groups are too uneven for {count} folds. Lower `folds`.")
    return tested
