"""The report's opening: what won on validation, and whether its gain on test is beyond noise."""

import math
import re

from pcmil.evaluation.metrics import METRICS
from pcmil.reports.tables import shown, signed
from pcmil.workflows.estimates import Estimate, Estimates
from pcmil.workflows.results import Results
from pcmil.workflows.rows import AT_HALF, RECALIBRATED, Rows


def verdict(results: Results, rows: Rows, estimates: Estimates) -> list[str]:
    winner, metric = rows.winner, results.objective.metric
    key, judged = (estimates.headline, metric), estimates.judged
    where = f"mean of {', '.join(judged)}" if len(judged) > 1 else judged[0]
    what, score = f"{_in_a_sentence(metric)} ({where})", estimates.score(winner, key)
    is_contest = len(rows.trained) > 1 or results.run.search
    if not is_contest:
        won = f"Only {winner.label} was scored, so nothing is compared"
    elif winner not in rows.trained:
        won = "The folds chose different settings on validation"
    else:
        won = f"The winner{' of the search' if results.run.search else ''} on validation is "
        won += winner.label
    if estimates.split == "val":
        return [
            f"{won}. There is no test split, so nothing here is shown to be beyond noise: its "
            f"{what} is {_percent(score.interval.value, metric)} on the patients that chose it."
        ]
    if math.isnan(score.interval.value):
        return [f"{won}. The test split lacks {results.task.needs}, so it cannot be judged."]
    scored = f"{what} is {_percent(score.interval.value, metric)}"
    if not winner.baseline:
        if is_contest and winner.trials == rows.reference.trials:
            won += ", the baseline itself, so no gain over it is claimed"
        return [f"{won}. Its test {scored} ({_limits(score, metric, False)})."]
    gain, whose = estimates.gain(winner, key), "Its" if winner in rows.trained else "Their"
    sentences = [
        f"{won}. {whose} test {scored}, {_apart(gain, metric)} against {winner.baseline.label}: "
        f"{_judgement(gain, metric)}."
    ]
    if metric == AT_HALF and rows.recalibrated:
        fair = estimates.gain(winner, (estimates.headline, RECALIBRATED))
        if not math.isnan(fair.interval.value):
            sentences.append(
                "With both models' thresholds fitted on validation, the difference is "
                f"{_apart(fair, metric)}: {_judgement(fair, metric)}."
            )
    return sentences


def _judgement(gain: Estimate, metric: str) -> str:
    is_better = (gain.interval.value > 0) == METRICS[metric].higher_is_better
    side = "better" if is_better else "worse"
    if math.isnan(gain.interval.low):
        return "it cannot be told from noise"
    if not gain.interval.excludes_zero:
        return "within noise"
    if gain.is_beyond_noise:
        return f"{side}, and beyond noise across patients and {len(gain.by_seed)} seeds"
    if gain.is_fragile:
        return f"it looks {side}, but there are too few cancers to trust this metric's interval"
    if len(gain.by_seed) == 1:
        return f"{side} on this seed, but one seed cannot show that training would repeat it"
    low, high = (signed(pick(gain.by_seed), metric) for pick in (min, max))
    return (
        f"{side} on average, but not established, as {len(gain.by_seed)} seeds that range from "
        f"{low} to {high} are too few for their spread"
    )


def _apart(gain: Estimate, metric: str) -> str:
    unit = " points" if METRICS[metric].is_share else ""
    return f"{signed(gain.interval.value, metric)}{unit} ({_limits(gain, metric, True)})"


def _limits(estimate: Estimate, metric: str, is_difference: bool) -> str:
    _, low, high, _ = estimate.interval
    if math.isnan(low):
        return "too few patients for an interval"
    spell = signed if is_difference else shown
    return f"95% interval {spell(low, metric)} to {spell(high, metric)}"


def _percent(value: float, metric: str) -> str:
    return shown(value, metric) + "%" * METRICS[metric].is_share


def _in_a_sentence(metric: str) -> str:
    title = METRICS[metric].title
    return title[0].lower() + title[1:] if re.match(r"[A-Z][a-z]+( |$)", title) else title
