"""An adaptive search: what to try next, when to give a trial up, and which to confirm.

Its only state is the run folder, so a killed search resumes and a larger budget extends it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from pcmil.errors import SettingsError
from pcmil.evaluation.objective import Objective, Standing, pareto_front
from pcmil.evaluation.selection import scorable
from pcmil.grid import CONTEXTS
from pcmil.mil.alpha import quotas
from pcmil.mil.settings import TrainSettings
from pcmil.storage import fingerprint
from pcmil.workflows.experiment import Experiment
from pcmil.workflows.job import Job
from pcmil.workflows.run_folder import Trial, from_stored
from pcmil.workflows.search_space import Mixes, Point, Space
from pcmil.workflows.sweep_file import Plan, PlannedTrial

# At these shares of `epochs`, a trial goes on only if it is in the better half so far.
RUNGS = (0.15, 0.3, 0.6)
RIVALS_TO_PRUNE = 2
PROPOSALS_BEFORE_GIVING_UP = 300


@dataclass(frozen=True)
class Observation:
    point: Point
    values: tuple[float, ...] | None  # to be maximised; None while it runs


# Given what has been seen and a seed, it yields points to try, best first.
Sampler = Callable[[Space, Sequence[Observation], int], Iterator[Point]]


class Search:
    def __init__(self, plan: Plan, experiment: Experiment, sampler: Sampler) -> None:
        assert plan.search
        self._search, self._base = plan.search, plan.trials[0].settings
        self._experiment, self._sampler = experiment, sampler
        has_regions = len(experiment.task.contexts) > 1
        reach = self._reach() if has_regions and plan.searches_alpha else {}
        mixes = Mixes(self._search, reach) if reach else None
        self._space = Space(self._search, self._base, mixes)
        if not (self._search.settings or reach.get("any")):
            raise SettingsError(
                "There is nothing to search: α is fixed or no training slide has regional bags, "
                "and `settings` is empty. Annotate slides, or list settings to search."
            )
        validation = experiment.split(self._base, "val")
        regions = {y for s in validation for c in list(s.bags)[1:] for y in s.bags[c].labels}
        if self._search.objective == "regional" and len(regions) < 2:
            raise SettingsError(
                "The objective `regional` needs validation regions of two classes. Annotate "
                "validation slides, or choose another objective."
            )
        for backbone in self._space.choices.get("backbone", [self._base.backbone]):
            experiment.record([PlannedTrial(self._base.model_copy(update={"backbone": backbone}))])
        # Trials that were chosen and pruned by other rules are not this search's.
        rules = self._search.model_dump(exclude={"budget", "finalists", "confirm_seeds"})
        self._rules = fingerprint(rules, self._base.model_dump(), plan.searches_alpha)
        folder = experiment.folder
        earlier = folder.record().trials if folder.record_path.exists() else []
        self.trials = [trial for trial in earlier if self._is_ours(trial)]
        self._records = {t: record for t in self.trials if (record := folder.finished(t))}
        self._tried = {self._allocation(trial.settings) for trial in self.trials}
        self._waiting = [trial for trial in self.trials if trial not in self._records]
        self._running: set[Trial] = set()

    @property
    def remaining(self) -> int:
        return len(self._waiting) + max(self._search.budget - len(self.trials), 0)

    def next(self) -> Job | None:
        """None when the budget is spent, or nothing new can be found."""
        while self._waiting or self._propose():
            trial = self._waiting.pop(0)
            if record := self._experiment.folder.finished(trial):
                self._records[trial] = record
                continue
            self._running.add(trial)
            return Job(trial, self._objective, self._bars(trial))
        return None

    def ended(self, trial: Trial) -> None:
        self._running.discard(trial)
        if record := self._experiment.folder.finished(trial):
            self._records[trial] = record

    def finals(self) -> list[Trial]:
        """The leaders and the slide-only baseline, on seeds that the search has not seen."""
        leaders = [t for t, record in self._records.items() if not record.pruned]
        leaders = [trial for trial in leaders if self._space.point_of(trial.settings) is not None]
        standings = self._standings()
        leaders.sort(key=standings.__getitem__, reverse=True)
        if self._search.objective == "pareto":
            costs = [self._records[trial].annotated for trial in leaders]
            front = pareto_front([standings[trial] for trial in leaders], costs)
            leaders = [leaders[index] for index in reversed(front)]
        chosen = dict.fromkeys(trial.settings for trial in leaders[: self._search.finalists])
        return [
            self._experiment.identify(
                settings.model_copy(update={"seed": (settings.seed + step) % 2**32}),
                stage="baseline" if self._space.point_of(settings) is None else "final",
            )
            for settings in dict.fromkeys([self._space.baseline, *chosen])
            for step in range(1, self._search.confirm_seeds + 1)
        ]

    def _propose(self) -> bool:
        if len(self.trials) >= self._search.budget:
            return False
        first = [self._space.baseline] if self._search.objective == "regional" else []
        first += self._space.presets() if self._search.presets else []
        seed = int(fingerprint(self._base.seed, len(self.trials)), 16) % 2**31
        points = islice(self._sampler(self._space, self._seen(), seed), PROPOSALS_BEFORE_GIVING_UP)
        for settings in chain(first, map(self._space.settings_at, points)):
            allocation = self._allocation(settings)
            if allocation and allocation not in self._tried:
                self._tried.add(allocation)
                self.trials.append(self._trial(settings))
                self._waiting.append(self.trials[-1])
                return True
        return False

    def _seen(self) -> list[Observation]:
        # The sampler only compares values, so a rank can carry the floor and the ties too.
        standings = self._standings()
        order = sorted(standings.values())
        seen = []
        for trial in self.trials:
            point, record = self._space.point_of(trial.settings), self._records.get(trial)
            if point is not None and record:
                costs = [-float(record.annotated)] if self._search.objective == "pareto" else []
                seen.append(Observation(point, (float(order.index(standings[trial])), *costs)))
            elif point is not None and trial in self._running:
                seen.append(Observation(point, None))
        return seen

    def _bars(self, trial: Trial) -> dict[int, Standing]:
        objective, rivals = self._objective, list(self._records.values())
        if not (objective and self._search.prune) or trial.settings == self._space.baseline:
            return {}
        if self._search.objective == "pareto":  # a cheap trial need only beat those as cheap
            cost = self._experiment.training_bags(trial.settings).annotated
            rivals = [record for record in rivals if record.annotated <= cost]
        bars = {}
        for rung in {math.ceil(share * trial.settings.epochs) for share in RUNGS}:
            reached = [r for r in rivals if not r.pruned or len(r.epochs) >= rung]
            if len(reached) >= RIVALS_TO_PRUNE and rung < trial.settings.epochs:
                standings = sorted(objective.standing([r.best_by(rung)]) for r in reached)
                bars[rung] = standings[len(standings) // 2]
        return bars

    @property
    def _objective(self) -> Objective | None:
        scores = {t.settings: from_stored(r.scores["val"]) for t, r in self._records.items()}
        if not scores:
            return None
        task = self._experiment.task
        contexts = scorable([next(iter(scores.values()))], task.contexts, task.metrics[0])
        slide_only = [scores[self._space.baseline]] if self._space.baseline in scores else []
        return self._search.objective_for(self._base, contexts, slide_only)

    def _standings(self) -> dict[Trial, Standing]:
        objective = self._objective
        return {
            trial: objective.standing([from_stored(record.scores["val"])])
            for trial, record in self._records.items()
            if objective
        }

    def _trial(self, settings: TrainSettings) -> Trial:
        return self._experiment.identify(settings, stage="search", rules=self._rules)

    def _is_ours(self, trial: Trial) -> bool:
        if trial.stage != "search" or trial.settings.store_key != self._base.store_key:
            return False
        return trial == self._trial(trial.settings)

    def _allocation(self, settings: TrainSettings) -> str | None:
        """Equal for mixes that supervise the same slides alike. None if α cannot be met."""
        bags = self._experiment.training_bags(settings)
        # α is in whole percent, which in a large cohort is many slides.
        wanted = len(bags.slides) - quotas(settings.alpha, len(bags.slides))["slide"]
        if wanted - bags.annotated >= len(bags.slides) / 100 and settings.alpha != self._base.alpha:
            return None
        return fingerprint(bags.slide_contexts, settings.model_dump(exclude={"alpha"}))

    def _reach(self) -> dict[str, int]:
        slides = self._experiment.split(self._base, "train")
        has = {c: [len(each.bags[c]) > 0 for each in slides] for c in CONTEXTS[1:]}
        has["any"] = list(map(any, zip(*has.values(), strict=True)))
        return {name: math.ceil(100 * sum(flags) / len(slides)) for name, flags in has.items()}
