"""What `pcmil check` found, as text and as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from pcmil.cohort.annotations.classes import CLASSES
from pcmil.cohort.entry import Slide
from pcmil.cohort.problems import Problem
from pcmil.errors import counted
from pcmil.features.encoders import DEFAULT_ENCODER, ENCODERS
from pcmil.workflows.bag_counts import describe_counts

MOST_PRINTED = 200


@dataclass
class SlideFacts:
    """None is "could not be told"."""

    slide: Slide
    mpp: float | None
    tiles: int | None = None
    annotated_mm2: dict[str, float] | None = None
    ignored_shapes: int = 0


@dataclass
class Findings:
    slides: list[SlideFacts]
    problems: list[Problem]
    bags: pd.DataFrame | None = None
    reachable: dict[str, bool] = field(default_factory=dict)  # the paper's α mixes

    @property
    def ok(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)

    def as_dict(self) -> dict[str, Any]:
        return {
            "slides": [
                {
                    "slide_id": facts.slide.slide_id,
                    "label": facts.slide.label,
                    "split": facts.slide.split,
                    "patient_id": facts.slide.patient_id,
                    "dataset": facts.slide.dataset,
                    "mpp": facts.mpp,
                    "tiles": facts.tiles,
                    "annotated_mm2": facts.annotated_mm2 or dict.fromkeys(CLASSES),
                    "ignored_shapes": facts.ignored_shapes,
                }
                for facts in self.slides
            ],
            "problems": [
                {"slide_id": each.slide_id, "severity": each.severity, "message": each.message}
                for each in self.problems
            ],
            "bags": [] if self.bags is None else self.bags.to_dict("records"),
            "reachable_alphas": self.reachable,
        }

    def __str__(self) -> str:
        problems = sorted(self.problems, key=lambda problem: problem.severity)
        lines = [f"{each.severity.capitalize()}: {each}" for each in problems[:MOST_PRINTED]]
        if len(problems) > MOST_PRINTED:
            lines.append(f"... and {len(problems) - MOST_PRINTED:,} more, which --json lists.")
        errors = sum(problem.severity == "error" for problem in problems)
        lines.append(f"Errors: {errors:,}. Warnings: {len(problems) - errors:,}.")
        return "\n\n".join([*self._summary(), "\n".join(lines)])

    def _summary(self) -> Iterator[str]:
        slides = [facts.slide for facts in self.slides]
        patients = len({slide.patient for slide in slides})
        yield (
            f"{counted(len(slides), 'slide')} of {counted(patients, 'patient')}, "
            f"{sum(bool(slide.annotations) for slide in slides):,} with annotations."
        )
        areas = [facts.annotated_mm2 for facts in self.slides if facts.annotated_mm2]
        totals = {name: sum(each[name] for each in areas) for name in CLASSES}
        if any(totals.values()):
            yield (
                "Annotated: " + ", ".join(f"{mm2:,.1f} mm² {c}" for c, mm2 in totals.items()) + "."
            )
        if ignored := sum(facts.ignored_shapes for facts in self.slides):
            yield f"Points, lines and detections, which are ignored: {ignored:,}."
        if self.bags is not None:
            yield describe_counts(self.bags)
        for title, wanted in (
            ("Reachable", True),
            ("Too few annotated training slides for", False),
        ):
            if mixes := [alpha for alpha, reached in self.reachable.items() if reached == wanted]:
                yield f"{title} α: {', '.join(mixes)}."
        if tiles := sum(facts.tiles or 0 for facts in self.slides):
            size_mb = tiles * (2 * ENCODERS[DEFAULT_ENCODER].width + 16) / 1e6
            yield f"{tiles:,} tiles: a store of about {size_mb:,.0f} MB with {DEFAULT_ENCODER}."
