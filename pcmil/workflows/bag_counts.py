"""How many bags a cohort gives, and what they are too few for."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from pcmil.cohort.entry import SPLITS, Slide
from pcmil.cohort.labels import binary_label
from pcmil.cohort.problems import Problem
from pcmil.grid import CONTEXTS
from pcmil.mil.bags import SlideBags
from pcmil.mil.regions import Verdict, whole_slide

# With fewer cancers than this, 98% sensitivity means missing none.
CANCERS_FOR_S98 = 50
DROP_REASONS = [verdict.value for verdict in Verdict if isinstance(verdict.value, str)]


def count_bags(slides: Sequence[SlideBags], contexts: Sequence[str] = CONTEXTS) -> pd.DataFrame:
    """A row for each split and context, with the regions that were dropped, by reason."""
    rows = []
    for split in SPLITS:
        for context in contexts:
            bags = [each.bags[context] for each in slides if each.slide.split == split]
            cancer = sum(each.labels.tolist().count(1) for each in bags)
            dropped = sum((each.dropped for each in bags if each.dropped), Counter[str]())
            counts = {"non-cancer": sum(map(len, bags)) - cancer, "cancer": cancer}
            reasons = {reason: dropped[reason] for reason in DROP_REASONS}
            rows.append({"split": split, "context": context} | counts | reasons)
    return pd.DataFrame(rows)


def count_slides(slides: Sequence[Slide]) -> pd.DataFrame | None:
    """The slide context alone, which needs no tiles. None unless every label is cancer or not."""
    labels = [label for slide in slides if (label := binary_label(slide.label)) is not None]
    if not labels or len(labels) < len(slides):
        return None
    whole = [{"slide": whole_slide(1, label)} for label in (0, 1)]
    bags = [SlideBags(s, label, whole[label]) for s, label in zip(slides, labels, strict=True)]
    return count_bags(bags, CONTEXTS[:1])


def describe_counts(counts: pd.DataFrame) -> str:
    cells = counts["non-cancer"].astype(str) + " + " + counts["cancer"].astype(str)
    table = counts.assign(cell=cells).pivot(index="split", columns="context", values="cell")
    table = table.loc[list(SPLITS), counts["context"].unique()].rename_axis(
        index=None, columns=None
    )
    dropped = (
        counts[counts["context"] != "slide"].groupby("context", sort=False)[DROP_REASONS].sum()
    )
    reasons = [
        f"Regions dropped as {reason}: " + ", ".join(f"{n} at {c}" for c, n in column.items())
        for reason, column in dropped.items()
        if column.any()
    ]
    return "\n".join(["Bags (non-cancer + cancer)", table.to_string(col_space=12), *reasons])


def count_problems(counts: pd.DataFrame) -> Iterator[Problem]:
    scarcer = counts.assign(n=counts[["non-cancer", "cancer"]].min(axis=1))
    one_class = scarcer[scarcer["n"] == 0]
    lacking = {s: list(one_class.loc[one_class["split"] == s, "context"]) for s in SPLITS}
    for split in ("train", "val"):
        if "slide" in lacking[split]:
            yield Problem(
                None,
                f"The {split} split needs both cancer and benign slides, and lacks one of them. "
                "Add slides, or share them out in a `split` column.",
            )
    if lacking["val"] and "slide" not in lacking["val"]:
        message = f"Validation lacks a class at {', '.join(lacking['val'])}, so epochs and the"
        yield Problem(None, f"{message} winner are chosen on the other contexts.", "warning")
    if lacking["test"]:
        message = f"The test split lacks a class at {', '.join(lacking['test'])}, so scores there"
        yield Problem(None, f"{message}, and their mean, are undefined.", "warning")
    test = scarcer[(scarcer["split"] == "test") & (scarcer["n"] > 0)]
    if few := list(test.loc[test["cancer"] < CANCERS_FOR_S98, "context"]):
        yield Problem(
            None,
            f"The test split has under {CANCERS_FOR_S98} cancer bags at {', '.join(few)}, so "
            "specificity at 98% sensitivity (S@98) there hangs on the single hardest one.",
            "warning",
        )
