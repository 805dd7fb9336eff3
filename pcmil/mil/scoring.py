"""Score slides in all four contexts, with one pass over each slide's tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pcmil.errors import PcmilError
from pcmil.evaluation.metrics import Scores, binary_metrics, mean_over_contexts
from pcmil.grid import CONTEXTS
from pcmil.mil.bags import SlideBags
from pcmil.mil.network import Network


@dataclass(frozen=True)
class Scored:
    slides: Sequence[SlideBags]
    logits: list[dict[str, np.ndarray]]  # for each slide, by context

    def metrics(self) -> dict[str, Scores]:
        """By context and for their `mean`, each with its number of `bags`."""
        table = {}
        for context in CONTEXTS:
            labels = np.concatenate([[], *(slide.bags[context].labels for slide in self.slides)])
            logits = np.concatenate([[], *(each[context] for each in self.logits)])
            table[context] = binary_metrics(labels, logits) | {"bags": len(labels)}
        bags = sum(scores["bags"] for scores in table.values())
        return table | {"mean": mean_over_contexts(table) | {"bags": bags}}

    def by_dataset(self) -> dict[str, "Scored"]:
        names = [each.slide.dataset for each in self.slides]
        return {
            dataset: Scored(
                [slide for slide, name in zip(self.slides, names, strict=True) if name == dataset],
                [each for each, name in zip(self.logits, names, strict=True) if name == dataset],
            )
            for dataset in sorted(filter(None, set(names)))
        }

    def predictions(self) -> pd.DataFrame:
        """One row a bag."""
        rows = [
            (each.slide.slide_id, each.slide.split, context, *region, label, logit)
            for each, logits in zip(self.slides, self.logits, strict=True)
            for context, bags in each.bags.items()
            for region, label, logit in zip(
                bags.regions.tolist(), bags.labels.tolist(), logits[context].tolist(), strict=True
            )
        ]
        columns = ["slide_id", "split", "context", "column", "row", "label", "logit"]
        return pd.DataFrame(rows, columns=columns)


def score(
    network: Network, slides: Sequence[SlideBags], features_of: Callable[[str], np.ndarray]
) -> Scored:
    logits = [network.score_slide(features_of(s.slide.slide_id), s.bags) for s in slides]
    if not all(np.isfinite(each["slide"]).all() for each in logits):
        raise PcmilError("Training diverged: the model's output is not finite. Lower `lr`.")
    return Scored(slides, logits)
