"""The adaptive search's rules, in this process. tests/test_sweep.py runs one on Ray Tune."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import planted_cohort, read_rows, write_cohort, write_text
from hypothesis import assume, given
from hypothesis import strategies as st

import pcmil
from pcmil.cluster.proposals import propose
from pcmil.cluster.train_job import complete_run, in_this_process
from pcmil.errors import SettingsError
from pcmil.evaluation.objective import Objective, pareto_front
from pcmil.mil.alpha import PRESETS
from pcmil.mil.settings import TrainSettings
from pcmil.workflows.run_folder import RunFolder
from pcmil.workflows.search import Observation
from pcmil.workflows.search_settings import SearchSettings
from pcmil.workflows.search_space import Mixes, Space
from pcmil.workflows.sweep_file import plan_sweep

CONTEXTS = ("slide", "4mm", "2mm", "1mm")
EVERYWHERE = dict.fromkeys(("4mm", "2mm", "1mm", "any"), 100)
BASE = "base: {epochs: 4, lr: 1e-3, backbone: max}\n"
units = st.floats(0, 1)


@pytest.fixture
def planted(tmp_path):
    return planted_cohort(tmp_path, signal=0.7)


def search(planted, block="", runner=in_this_process, **overrides):
    text = BASE + f"search: {{finalists: 1, confirm_seeds: 1, {block}}}"
    plan, cohort = plan_sweep(write_text("s.yaml", text), overrides), pcmil.Cohort.read(planted[0])
    return complete_run(plan, cohort, {None: planted[1]}, RunFolder("out"), runner, track=False)


def searched(results):
    return {t: record for t, record in results.records.items() if t.stage == "search"}


@given(
    ends=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 100)), min_size=4, max_size=4),
    point=st.tuples(units, units, units),
    reach=st.integers(0, 100),
)
def test_every_point_is_a_mix_within_bounds_and_reach_and_maps_back(ends, point, reach):
    bounds = dict(zip(CONTEXTS, map(sorted, ends), strict=True))
    try:
        mixes = Mixes(SearchSettings.parse({"bounds": bounds}, ""), EVERYWHERE | {"any": reach})
    except SettingsError:
        assume(False)
    alpha = mixes.alpha_at(dict(zip(mixes.axes, point, strict=True)))
    shares = list(map(int, alpha.split("/")))
    assert sum(shares) == 100
    assert sum(shares[1:]) <= reach
    assert all(low <= s <= high for s, (low, high) in zip(shares, bounds.values(), strict=True))
    assert mixes.alpha_at(mixes.point_of(alpha)) == alpha


def test_the_corners_of_the_simplex_can_be_reached():
    mixes = Mixes(SearchSettings(), EVERYWHERE)
    points = (dict(zip(mixes.axes, p, strict=True)) for p in itertools.product([0, 1], repeat=3))
    assert set(map(mixes.alpha_at, points)) == {"100/0/0/0", "0/100/0/0", "0/0/100/0", "0/0/0/100"}


def test_optuna_closes_in_on_a_planted_optimum_sooner_than_chance():
    space = Space(SearchSettings(), TrainSettings(), Mixes(SearchSettings(), EVERYWHERE))

    def late_distance(sampler, repeat):
        seen = []
        for step in range(20):
            point = next(propose(sampler, space, seen, 100 * repeat + step))
            seen.append(Observation(point, (-abs(point["slide"] - 0.2),)))
        return -np.mean([each.values[0] for each in seen[10:]])

    tpe, chance = (
        np.mean(list(map(partial(late_distance, s), range(4)))) for s in ("tpe", "random")
    )
    assert tpe < 0.6 * chance


def test_a_search_starts_from_presets_prunes_and_tests_only_its_finalists(planted):
    results = search(planted, budget=10)
    trials = searched(results)
    assert [trial.settings.alpha for trial in trials][:4] == list(PRESETS.values())
    allocations = {tuple(m["slides"] for m in record.mix.values()) for record in trials.values()}
    assert len(allocations) == 10
    assert {len(record.epochs) < 4 for record in trials.values() if record.pruned} == {True}
    for trial, record in trials.items():
        assert set(record.scores) == set(results.predictions(trial).table["split"]) == {"val"}
    complete = [trial for trial, record in trials.items() if not record.pruned]
    leader = max(complete, key=lambda t: results.objective.standing(results.scores([t], "val")))
    assert results.winner.settings == leader.settings.model_copy(update={"seed": 1})
    tested = pd.read_csv("out/results.csv").query("split == 'test'")
    assert set(tested["alpha"]) == {"100/0/0/0", leader.settings.alpha}
    curve = pd.read_csv("out/annotation_curve.csv").query("best_for_its_cost")
    assert curve["annotated_slides"].iloc[0] == 0
    assert curve["validation"].is_monotonic_increasing


def test_a_stopped_search_resumes_and_extends_to_what_an_unbroken_one_gives(planted):
    def stopping(experiment, banks, jobs, *rest):
        in_this_process(experiment, banks, itertools.islice(jobs, 2), *rest)
        next(jobs)
        raise KeyboardInterrupt

    block = "presets: false, settings: {lr: {min: 1e-4, max: 1e-2}, balance: [none, context]}"
    with pytest.raises(KeyboardInterrupt):
        search(planted, block, stopping, budget=4)
    with pytest.raises(pcmil.PcmilError, match="has not finished"):
        pcmil.report("out")
    written = {path: path.stat().st_mtime_ns for path in Path("out/trials").glob("*/*")}
    search(planted, block, budget=4)
    resumed = search(planted, block, budget=6).table
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert search(planted, block, runner=None, budget=6).table.equals(resumed)
    Path("out").rename("broken")
    assert search(planted, block, budget=6).table.equals(resumed)
    assert resumed["lr"].nunique() > 3


def test_it_keeps_to_what_annotations_reach_and_ranks_the_other_slides(planted, capsys):
    rows = read_rows(planted[0])
    bare = [row for row in rows if row["split"] == "train"][2:]
    write_cohort(planted[0], [row | {"annotations": ""} if row in bare else row for row in rows])
    results = search(planted, "objective: pareto, bounds: {4mm: [0, 0]}", budget=50)
    # Up to two slides, at 2 or 1 mm.
    assert sorted(r.annotated for r in searched(results).values()) == [0, 1, 1, 2, 2, 2]
    assert "it found no other to try" in capsys.readouterr().err
    ranked = pd.read_csv("out/annotate_next.csv")
    assert sorted(ranked["slide_id"]) == [row["slide_id"] for row in bare]
    assert ranked["uncertainty"].is_monotonic_decreasing
    assert ranked["uncertainty"].between(0, 1, "neither").all()
    with pytest.raises(SettingsError, match="17% at 4mm"):
        search(planted, "bounds: {slide: [0, 50]}")


def test_the_regional_objective_holds_slides_to_the_slide_only_model():
    def run(slide, region, loss=1):
        return [{c: {"auc": v, "loss": loss} for c, v in (("slide", slide), ("1mm", region))}]

    objective = SearchSettings(objective="regional", margin=0.05).objective_for(
        TrainSettings(select_on="auc"), ["slide", "1mm"], run(0.9, 0.5)
    )
    order = [run(0.7, 1), run(0.84, 0.9), run(1, 0.6), run(0.85, 0.7), run(0.85, 0.7, loss=0.5)]
    assert sorted(order, key=objective.standing, reverse=True) == order[::-1]
    assert max(order, key=Objective("auc", ["slide", "1mm"]).standing) == run(0.84, 0.9)


def test_the_pareto_front_holds_what_beats_everything_as_cheap():
    scores, costs = [(0, s) for s in (0.8, 0.7, 0.9, 0.95, 0.9, 0.6)], [5, 0, 9, 9, 20, 7]
    assert pareto_front(scores, costs) == [1, 0, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("search: {budjet: 3}", "Did you mean `budget`"),
        ("search: {objective: kappa}", "Choose from balanced_accuracy"),
        ("search: {bounds: {slide: [90, 100], 1mm: [20, 30]}}", "add to 100"),
        ("search: {settings: {lr: {min: 1e-3}}}", "a range such as"),
        ("search: {settings: {lr: {min: 1, max: 5}}}", "`lr` is '5'"),
        ("search: {settings: {seed: [1, 2]}}", "Put it in `base`"),
        ("search: {}\ngrid: {seed: [0, 1]}", "one value of each"),
        ("search: {}\nbase: {folds: 3}", "no folds"),
    ],
    ids=range(8),
)
def test_a_wrong_search_is_refused_before_any_work(text, message):
    with pytest.raises(SettingsError, match=message):
        plan_sweep(write_text("s.yaml", text), {})
