"""The paper's Table 1: what a model was trained on, against the context that it is tested in."""

import re
from collections.abc import Sequence

import pandas as pd

from pcmil.evaluation.metrics import METRICS

MISSING = "n/a"
SPLIT_NAMES = {"val": "validation", "test": "test"}


def context_tables(
    results: pd.DataFrame, split: str, metrics: Sequence[str], contexts: Sequence[str]
) -> dict[str, pd.DataFrame]:
    """For each metric, by its title: a row a setting and a column a context, as `mean ± SD`."""
    keys = setting_columns(results)
    rows = results[results["split"] == split].fillna(dict.fromkeys(keys, ""))
    rows = rows.astype(dict.fromkeys(keys, str))
    tables = {}
    for metric in metrics:
        groups = rows[rows["metric"] == metric].groupby(keys, sort=False)
        tables[titled(metric, f" on {split}")] = pd.DataFrame(
            dict(zip(keys, names, strict=True))
            | {c: _cell(group.loc[group["context"] == c, "value"], metric) for c in contexts}
            for names, group in groups
        )
    return tables


def setting_columns(results: pd.DataFrame) -> list[str]:
    """Those that tell one row of a table from another. Seeds and folds are averaged."""
    settings = results.columns[1 : results.columns.get_loc("split")]
    settings = settings.drop(["seed", "fold", "held_out"], errors="ignore")
    keys = [key for key in settings if key == "alpha" or results[key].nunique(dropna=False) > 1]
    return sorted(keys, key=lambda key: key != "name")


def shown(value: float, metric: str) -> str:
    if pd.isna(value):
        return MISSING
    return f"{100 * value:.1f}" if METRICS[metric].is_share else f"{value:.3f}"


def signed(value: float, metric: str) -> str:
    size = shown(abs(value), metric)
    return size if size == MISSING or not float(size) else f"{'-' if value < 0 else '+'}{size}"


def titled(metric: str, more: str = "", unit: str = "%") -> str:
    return METRICS[metric].title + more + (f", {unit}" if METRICS[metric].is_share else "")


def _cell(values: pd.Series, metric: str) -> str:
    mean = shown(values.mean(skipna=False), metric)
    return mean if mean == MISSING or len(values) < 2 else f"{mean} ± {shown(values.std(), metric)}"


def as_text(tables: dict[str, pd.DataFrame]) -> str:
    return "\n\n".join(
        f"{title}\n{table.to_string(index=False)}" for title, table in tables.items()
    )


def as_markdown(tables: dict[str, pd.DataFrame]) -> str:
    lines = []
    for title, table in tables.items():
        header, *rows = [
            "| " + " | ".join(map(inert, row)) + " |" for row in [table, *table.values]
        ]
        lines += [f"**{title}**", "", header, "|---" * table.shape[1] + "|", *rows, ""]
    return "\n".join(lines)


def inert(text: object) -> str:
    """Markdown that shows `text` as it is."""
    return re.sub(r"([\\`*_\[\]<>|&!#~$])", r"\\\1", " ".join(str(text).split()))
