"""What a distillation's students add up to, in tables and sentences."""

from collections.abc import Iterator, Mapping

import pandas as pd

from pcmil.reports.exports import Cell, Line, Table
from pcmil.reports.tables import MISSING
from pcmil.workflows.distillation_folder import DistillationFolder

ON = {
    "left out": "the dataset left out",
    "test": "test patients of the teaching datasets",
    "val": "the patients that chose the epoch",
}
_NOTE = "Means over slides, then mean ± SD over seeds."
# By name: a title, and the columns. A student is listed if it has the last of them.
_TABLES = {
    "mean_mse": (
        "MSE of the 20x mean",
        {"native_mse": "Native 5x", "constant_mse": "Constant", "initial_mse": "Untrained"}
        | {"permuted_mse": "Permuted", "mse": "Student"},
    ),
    "spatial_mse": (
        "MSE of the three spatial modes",
        {"constant_spatial_mse": "Constant", "spatial_mse": "Student"},
    ),
    "correction": (
        "MSE before and after error correction",
        {"uncorrected_spatial_mse": "Spatial: base", "spatial_mse": "Spatial: corrected"}
        | {"mse": "Mean: corrected", "uncorrected_mse": "Mean: base"},
    ),
    "geometry": (
        "Variance over the teacher's, and correlation of pairwise distances with the teacher's",
        {"variance_ratio": "Variance ratio", "native_distance_correlation": "Correlation: native"}
        | {"distance_correlation": "Correlation: student"},
    ),
}
SCORES = list(dict.fromkeys(score for _, columns in _TABLES.values() for score in columns))


def reconstruction(folder: DistillationFolder) -> pd.DataFrame:
    """reconstruction.csv: a row for each finished student and judged slide."""
    rows = [
        {"student": student.name, "seed": student.seed, "slides": slide.role}
        | {"slide_id": slide.slide_id, "tiles": slide.tiles}
        | slide.scores
        for student in folder.record().students
        if (record := folder.finished(student))
        for slide in record.slides
    ]
    columns = ["student", "seed", "slides", "slide_id", "tiles", *SCORES]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(SCORES, float))


def by_seed(scores: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """By the role of the slides, the furthest from training first."""
    means = {
        role: own.groupby(["student", "seed"], sort=False)[SCORES].mean()
        for role, own in scores.groupby("slides")
    }
    return {role: means[role] for role in ON if role in means}


def tables(means: Mapping[str, pd.DataFrame]) -> Iterator[Table]:
    for name, (title, columns) in _TABLES.items():
        for role, own in means.items():
            listed = own[list(columns)].dropna(subset=list(columns)[-1]).dropna(axis=1, how="all")
            lines = [
                Line([str(student)], [_cell(seeds[score]) for score in listed])
                for student, seeds in listed.groupby("student", sort=False)
            ]
            if lines:
                header = ["Student", *(columns[score] for score in listed)]
                own_name = f"{name}_{role.replace(' ', '_')}"
                yield Table(own_name, f"{title}, on {ON[role]}", header, lines, _NOTE)


def verdict(means: Mapping[str, pd.DataFrame]) -> list[str]:
    """For each kind of target, who beats a constant and who loses to it."""
    if not means:
        return ["No student has been trained."]
    role, own = next(iter(means.items()))
    sentences = []
    for target, score in (("the 20x mean", "mse"), ("the spatial modes", "spatial_mse")):
        gains = (own[f"constant_{score}"] - own[score]).dropna().groupby("student", sort=False)
        wins = gains.agg(lambda seeds: (seeds > 0).mean())
        for outcome, is_own in (
            ("beat the constant in every seed", wins == 1),
            ("beat the constant in some seeds only", wins.between(0, 1, inclusive="neither")),
            ("lost to the constant in every seed", wins == 0),
        ):
            if is_own.any():
                names = ", ".join(wins.index[is_own])
                sentences.append(f"Predicting {target} on {ON[role]}, {names} {outcome}.")
    return sentences


def _cell(seeds: pd.Series) -> Cell:
    spread = f" ± {seeds.std():.2g}" if seeds.count() > 1 and seeds.nunique() > 1 else ""
    return Cell(f"{seeds.mean():#.4g}{spread}" if seeds.count() else MISSING)
