"""The paper's Table 1: what a model was trained on, against the context that it is tested in."""

import re

import pandas as pd

from pcmil.grid import CONTEXTS

METRIC_TITLES = {
    "balanced_accuracy": "Balanced accuracy",
    "specificity_at_98": "Specificity at 98% sensitivity",
    "auc": "AUC",
}
MISSING = "n/a"


def context_tables(results: pd.DataFrame, split: str) -> dict[str, pd.DataFrame]:
    """For each metric, by its title: a row a setting and a column a context, as `mean ± SD`."""
    settings = results.columns[1 : results.columns.get_loc("split")].drop("seed")
    keys = [key for key in settings if key == "alpha" or results[key].nunique(dropna=False) > 1]
    rows = results[results["split"] == split].astype(dict.fromkeys(keys, str))
    tables = {}
    for metric, title in METRIC_TITLES.items():
        groups = rows[rows["metric"] == metric].groupby(keys, sort=False, dropna=False)
        tables[f"{title} on {split}, %"] = pd.DataFrame(
            dict(zip(keys, names, strict=True))
            | {c: _cell(group.loc[group["context"] == c, "value"]) for c in (*CONTEXTS, "mean")}
            for names, group in groups
        )
    return tables


def _cell(values: pd.Series) -> str:
    if values.isna().any():
        return MISSING
    mean = f"{100 * values.mean():.1f}"
    return f"{mean} ± {100 * values.std():.1f}" if len(values) > 1 else mean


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
    return re.sub(r"([\\`*_\[\]<>|&!#~])", r"\\\1", " ".join(str(text).split()))
