"""A run's results in a few tables and sentences, for a terminal or for MLflow."""

from collections.abc import Iterator
from statistics import fmean

import pandas as pd

from pcmil.evaluation.metrics import METRICS
from pcmil.reports.tables import MISSING, as_markdown, as_text, context_tables, inert, shown
from pcmil.workflows.results import Results
from pcmil.workflows.rows import AT_HALF, RECALIBRATED, Rows
from pcmil.workflows.run_folder import REPORT_FILE, ReportRecord


def text(results: Results, report: ReportRecord, split: str = "test") -> str:
    if not any(each["mean"]["bags"] for each in results.scores(results.winners, "test")):
        split = "val"
    tables = _tables(results, split)
    if not all(trial.settings.is_slide_only for trial in results.tested):
        tables["Realised mix"] = _realised(results)
    ending = report.verdict + [f"Report: {results.folder.path / REPORT_FILE}"] * bool(report.files)
    return "\n\n".join([as_text(tables), "\n".join(notes(results, split)), "\n".join(ending)])


def markdown(results: Results, report: ReportRecord) -> str:
    lines = [*notes(results, "test"), *(f"Warning: {each}" for each in results.run.warnings)]
    opening = inert(" ".join(report.verdict))
    return "\n\n".join([opening, as_markdown(_tables(results, "test")), *map(inert, lines)])


def gaps(results: Results) -> Iterator[str]:
    run = results.run
    if not results.is_whole:
        yield f"Only {len(results.records)} of {len(run.trials)} trials have finished."
    for label, reason in run.not_run.items():
        yield f"Not run: {label}. {reason}"


def search_note(results: Results) -> str:
    if not results.run.search:
        return ""
    searched = [record for t, record in results.records.items() if t.stage == "search"]
    return (
        f"The search tried {len(searched)} settings in {sum(len(r.epochs) for r in searched)} "
        f"epochs, and pruned {sum(r.pruned for r in searched)}. The tables hold its finalists "
        "and the slide-only model, trained again on fresh seeds."
    )


def rule(results: Results) -> str:
    """How the winner was chosen."""
    search, objective = results.run.search, results.objective
    best = f"{METRICS[objective.metric].title} over {', '.join(objective.contexts)}, then loss"
    if search and search.objective == "regional" and results.rank(results.winners)[0] < 0:
        return f"no finalist kept slides within {search.margin:g} of slide-only; the nearest"
    if search and search.objective == "regional":
        return f"{best}; slides within {search.margin:g} of slide-only"
    if search and search.objective == "pareto":
        return f"the fewest annotated slides within {search.margin:g} of the best {best}"
    return best


def notes(results: Results, split: str) -> Iterator[str]:
    run, task, winner = results.run, results.task, results.winner
    yield from gaps(results)
    if run.search:
        yield search_note(results)
    by_fold = {trial.settings.fold: trial for trial in results.winners}
    scores = results.scores(by_fold.values(), split)
    counts = (f"{c} {sum(each[c]['bags'] for each in scores):,.0f}" for c in task.contexts)
    yield f"Bags in {split}: {', '.join(counts)}."
    repeats = {"seeds": len({t.settings.seed for t in results.winners}), "folds": len(by_fold)}
    if over := " and ".join(f"{count} {what}" for what, count in repeats.items() if count > 1):
        yield f"Cells are mean ± SD over {over}."
    if any(pd.isna(each["mean"][task.metrics[0]]) for each in scores):
        yield f"{MISSING}: there the labels lack {task.needs}, so the metric is undefined."
    title = METRICS[results.objective.metric].title
    epoch = results.records[winner].best_epoch
    yield f"Best on validation ({rule(results)}): {run.label(winner)}, epoch {epoch}."
    if len(by_fold) > 1 and len(results.groups) > 1:
        honest = results.scores(results.winners_within_folds, "test")
        metric = results.objective.metric
        value = fmean(each[c][metric] for each in honest for c in results.objective.contexts)
        yield (
            "That choice pools the folds' validation patients, whom other folds test. With each "
            f"fold choosing on its own, the mean test {title} is {shown(value, metric)}."
        )


def _tables(results: Results, split: str) -> dict[str, pd.DataFrame]:
    task, table = results.task, pd.concat([results.table, results.by_patient], ignore_index=True)
    table = _tested(results, table)
    ids = [trial.id for row in Rows(results).recalibrated for trial in row.trials]
    refitted = table[table["trial"].isin(ids) & (table["metric"] == RECALIBRATED)]
    table = pd.concat([table, refitted.assign(metric=AT_HALF, alpha="slide-only, recalibrated")])
    contexts = [*task.contexts, "mean"] if len(task.contexts) > 1 else [*task.contexts]
    patients = table[(table["context"] == "patient") & (table["metric"] == task.metrics[0])]
    if results.by_patient is not None and patients["value"].notna().any():
        contexts.append("patient")
    metrics = list(dict.fromkeys([*task.headlines, results.objective.metric]))
    tables = context_tables(table, split, metrics, contexts)
    if results.run.held_out:
        apart = table.rename(columns={"held_out": "held out"})
        title, first = next(iter(context_tables(apart, split, metrics, contexts).items()))
        tables[f"{title}, by fold"] = first
    return tables


def _tested(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    own = table[table["trial"].isin([trial.id for trial in results.tested])]
    return own.drop(columns=["stage", "pruned"], errors="ignore")


def _realised(results: Results) -> pd.DataFrame:
    means = (
        _tested(results, results.mixes)
        .groupby(["alpha", "context"], sort=False)[["slides", "bags"]]
        .mean()
    )
    joined = means.groupby("alpha", sort=False).agg(lambda n: "/".join(f"{v:.0f}" for v in n))
    return joined.reset_index().set_axis(["alpha", "training slides", "their bags"], axis=1)
