"""Which label is the positive one. A swap would invert specificity at 98% sensitivity."""

import re
from collections import defaultdict
from collections.abc import Sequence

from pcmil.cohort.entry import Slide
from pcmil.cohort.problems import Problem
from pcmil.cohort.tables import word
from pcmil.errors import listing

POSITIVE = {
    *("1", "true", "yes", "positive", "pos"),
    *("cancer", "tumor", "tumour", "malignant", "carcinoma", "tumor_tissue", "tumour_tissue"),
}
NEGATIVE = {
    *("0", "false", "no", "negative", "neg", "benign", "normal", "healthy", "normal_tissue"),
    *("non_cancer", "noncancer", "no_cancer", "non_tumor", "non_tumour", "no_tumor", "no_tumour"),
}


def binary_label(label: str | None) -> int | None:
    """1, 0, or None where the label is absent or does not say."""
    name = re.sub(r"^(\d+)[.,]0+$", r"\1", word(label or ""))
    return 1 if name in POSITIVE else 0 if name in NEGATIVE else None


def label_problems(slides: Sequence[Slide]) -> list[Problem]:
    """What stops these slides from training a cancer-or-not model."""
    slides = [slide for slide in slides if not slide.label_from_annotations]
    problems = []
    if unlabelled := [slide.slide_id for slide in slides if slide.label is None]:
        message = f"No `label` for {listing(unlabelled)}. Give each a label, or remove its row."
        problems.append(Problem(None, message))
    labels = sorted({slide.label for slide in slides if slide.label is not None})
    if any(binary_label(label) is None for label in labels):
        problems.append(
            Problem(
                None,
                f"The labels are {listing(labels, 12)}, and it is not obvious which mean cancer. "
                "Use cancer and benign (or 1 and 0), or sort them in a cohort YAML, as in "
                "`labels: {cancer: [...], benign: [...]}`.",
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
