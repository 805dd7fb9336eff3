"""How many bags a cohort gives, and what they are too few for."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from pcmil.cohort.entry import SPLITS, Slide
from pcmil.cohort.problems import Problem
from pcmil.errors import listing
from pcmil.mil.bags import SlideBags
from pcmil.mil.regions import Verdict, whole_slide
from pcmil.mil.tasks.base import Task
from pcmil.mil.tasks.binary import Binary

# With fewer cancers than this, 98% sensitivity means missing none.
CANCERS_FOR_S98 = 50
DROP_REASONS = [verdict.value for verdict in Verdict if isinstance(verdict.value, str)]
_REMEDY = "Add slides, or share them out in a `split` column."


def slide_bags(slides: Sequence[Slide], task: Task) -> list[SlideBags]:
    """The slide context alone, which needs no tiles."""
    labels = [task.label(slide) for slide in slides]
    whole = {label: {"slide": whole_slide(1, label)} for label in set(labels)}
    return [SlideBags(slide, whole[label]) for slide, label in zip(slides, labels, strict=True)]


def count_bags(slides: Sequence[SlideBags], task: Task) -> pd.DataFrame:
    """A row for each split and context: its `bags` by kind, and regions `dropped` by reason."""
    rows = []
    for split in SPLITS:
        for context in _contexts(slides):
            bags = [each.bags[context] for each in slides if each.slide.split == split]
            dropped = sum((each.dropped for each in bags if each.dropped), Counter[str]())
            counts = {
                "bags": task.tally(_labels(slides, split, context)),
                "dropped": dict.fromkeys(DROP_REASONS, 0) | dropped,
            }
            rows.append({"split": split, "context": context} | counts)
    return pd.DataFrame(rows)


def describe_counts(counts: pd.DataFrame) -> str:
    cells = [" + ".join(map(str, bags.values())) for bags in counts["bags"]]
    table = counts.assign(cell=cells).pivot(index="split", columns="context", values="cell")
    table = table.loc[list(SPLITS), counts["context"].unique()].rename_axis(
        index=None, columns=None
    )
    regional = counts[counts["context"] != "slide"]
    dropped = pd.DataFrame(list(regional["dropped"]), regional["context"])
    reasons = [
        f"Regions dropped as {reason}: " + ", ".join(f"{n:.0f} at {c}" for c, n in column.items())
        for reason, column in dropped.groupby("context", sort=False).sum().items()
        if column.any()
    ]
    kinds = " + ".join(counts["bags"][0])
    return "\n".join([f"Bags ({kinds})", table.to_string(col_space=12), *reasons])


def count_problems(slides: Sequence[SlideBags], task: Task) -> Iterator[Problem]:
    labels = {(s, c): _labels(slides, s, c) for s in SPLITS for c in _contexts(slides)}
    unscorable = {
        split: [c for c in _contexts(slides) if not _can_score(task, labels[split, c])]
        for split in SPLITS
    }
    for split in ("train", "val"):
        if "slide" in unscorable[split]:
            yield Problem(None, f"The {split} split needs {task.needs}. {_REMEDY}")
    if unscorable["val"] and "slide" not in unscorable["val"]:
        message = f"Validation lacks a class at {', '.join(unscorable['val'])}, so epochs and the"
        yield Problem(None, f"{message} winner are chosen on the other contexts.", "warning")
    if unscorable["test"]:
        message = (
            f"The test split does not have {task.needs} at {', '.join(unscorable['test'])}, so"
        )
        yield Problem(None, f"{message} scores there, and their mean, are undefined.", "warning")
    for split in (s for s in SPLITS if task.classes and "slide" not in unscorable[s]):
        absent = listing(name for name, n in task.tally(labels[split, "slide"]).items() if not n)
        if absent and split == "train":
            yield Problem(None, f"No training slide is labelled {absent}. {_REMEDY}")
        elif absent:
            message = f"No {split} slide is labelled {absent}, so its scores cover the others."
            yield Problem(None, message, "warning")
    tested = [c for c in _contexts(slides) if c not in unscorable["test"]]
    few = [context for context in tested if labels["test", context].sum() < CANCERS_FOR_S98]
    if few and isinstance(task, Binary):
        yield Problem(
            None,
            f"The test split has under {CANCERS_FOR_S98} cancer bags at {', '.join(few)}, so "
            "specificity at 98% sensitivity (S@98) there hangs on the single hardest one.",
            "warning",
        )


def _contexts(slides: Sequence[SlideBags]) -> list[str]:
    return list(slides[0].bags) if slides else ["slide"]


def _labels(slides: Sequence[SlideBags], split: str, context: str) -> np.ndarray:
    own = (each.bags[context].labels for each in slides if each.slide.split == split)
    return np.concatenate([[], *own])


def _can_score(task: Task, labels: np.ndarray) -> bool:
    scores = task.scores(labels, np.zeros((len(labels), task.outputs)))
    return not math.isnan(scores[task.metrics[0]])
