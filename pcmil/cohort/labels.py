"""How a label's text is read: as cancer or not, as a class, or as a number."""

import re
from collections import defaultdict
from collections.abc import Sequence

from pcmil.cohort.entry import Slide
from pcmil.cohort.problems import Problem
from pcmil.cohort.tables import word
from pcmil.errors import CohortError, listing

# Never guessed from other words: a swap would invert specificity at 98% sensitivity.
POSITIVE = {
    *("1", "true", "yes", "positive", "pos"),
    *("cancer", "tumor", "tumour", "malignant", "carcinoma", "tumor_tissue", "tumour_tissue"),
}
NEGATIVE = {
    *("0", "false", "no", "negative", "neg", "benign", "normal", "healthy", "normal_tissue"),
    *("non_cancer", "noncancer", "no_cancer", "non_tumor", "non_tumour", "no_tumor", "no_tumour"),
}


def class_name(label: str) -> str:
    """One spelling for `Grade 1` and `grade_1`, and for `3` and `3.0`. `HER2-` keeps its sign."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", re.sub(r"^_|_$", "-", word(label)))


def number(cell: str, column: str) -> float:
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+", text):
        raise CohortError(
            f"`{column}` is {cell[:80]!r}, whose comma may mark thousands or decimals. Write "
            "numbers with a decimal point and nothing between the thousands."
        )
    if not re.fullmatch(r"[-+]?(\d{1,15}([.,]\d*)?|[.,]\d+)([eE](-\d+|\+?0*1?\d))?", text):
        raise CohortError(f"`{column}` is {cell[:80]!r}. Give a bare number.")
    return float(text.replace(",", "."))


def binary_label(label: str | None) -> int | None:
    """1, 0, or None where the label is absent or does not say."""
    name = class_name(label or "")
    return 1 if name in POSITIVE else 0 if name in NEGATIVE else None


def missing_labels(slides: Sequence[Slide]) -> list[Problem]:
    unlabelled = [slide.slide_id for slide in slides if slide.label is None]
    message = f"No `label` for {listing(unlabelled)}. Give each a label, or remove its row."
    message += " (`none`, `NA` and `-` count as empty; a cohort YAML's `labels` can name them.)"
    if any(slide.time for slide in slides):
        message += " To learn from `time`, set task=survival."
    return [Problem(None, message)] if unlabelled else []


def label_problems(slides: Sequence[Slide]) -> list[Problem]:
    """What stops these slides from training a cancer-or-not model."""
    slides = [slide for slide in slides if not slide.label_from_annotations]
    problems = missing_labels(slides)
    labels = sorted({slide.label for slide in slides if slide.label is not None})
    if any(binary_label(label) is None for label in labels):
        problems.append(
            Problem(
                None,
                f"The labels are {listing(labels, 12)}, and it is not obvious which mean cancer. "
                "Use cancer and benign (or 1 and 0), or sort them in a cohort YAML, as in "
                "`labels: {cancer: [...], benign: [...]}`. For other kinds of label, set "
                "task=multiclass, task=grading or task=regression.",
            )
        )
    return problems


def confounding(slides: Sequence[Slide]) -> list[Problem]:
    """Where a dataset holds one label, a model can score well by recognising the lab's stain."""
    labels = defaultdict(set)
    for slide in slides:
        if slide.label is not None:
            binary = binary_label(slide.label)
            labels[slide.dataset or "the unnamed dataset"].add(
                slide.label if binary is None else ("benign", "cancer")[binary]
            )
    single = [f"{name} (all {min(found)})" for name, found in labels.items() if len(found) == 1]
    if len(labels) < 2 or not single:
        return []
    message = (
        f"Label is confounded with dataset: {listing(single)}. A model may learn the lab and not "
        "the disease. Add the other class from those labs, and read the results by dataset."
    )
    return [Problem(None, message, "warning")]
