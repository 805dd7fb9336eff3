import pytest
from builders import write_text

from pcmil.errors import SettingsError
from pcmil.settings import shipped_files
from pcmil.workflows.sweep_file import find_sweep, plan_sweep

TABLE_1 = """100/0/0/0 90/10/0/0 90/6/4/0 90/6/2/2 80/20/0/0 80/12/8/0 80/12/4/4 70/30/0/0
70/18/12/0 70/18/6/6 60/40/0/0 60/24/16/0 60/24/8/8"""


def plan_trials(path, overrides):
    return plan_sweep(path, overrides).trials


def points(sweep, **overrides):
    return [(t.settings.alpha, t.settings.seed) for t in plan_trials(find_sweep(sweep), overrides)]


@pytest.mark.parametrize("name", ["alpha", "alpha.yaml", "sweeps/alpha.yaml"])
def test_the_alpha_sweep_is_table_1_with_three_seeds(name):
    assert points(name) == [(alpha, seed) for alpha in TABLE_1.split() for seed in (0, 1, 2)]


@pytest.mark.parametrize("name", shipped_files("sweeps"))
def test_every_shipped_sweep_has_a_slide_only_baseline(name):
    assert ("100/0/0/0", 0) in points(name)


@pytest.mark.parametrize("alpha", ["clinical", "80,12,4,4", (80, 12, 4, 4), "clinical, 80/12/4/4"])
def test_an_override_replaces_its_axis(alpha):
    assert points("alpha", alpha=alpha, seed="[3, 4]") == [("80/12/4/4", 3), ("80/12/4/4", 4)]


def test_the_backbones_sweep_is_table_2_and_can_be_crossed_with_alpha():
    table = plan_trials(find_sweep("backbones"), {"seed": 0})
    assert [t.settings.is_slide_only for t in table] == [True] * 8 + [False] * 3
    assert len({t.settings.backbone for t in table}) == 8
    crossed = plan_trials(find_sweep("backbones"), {"seed": 0, "alpha": "slide-only,balanced"})
    assert len(crossed) == 16
    assert not any(t.name.startswith("PC-MIL") for t in crossed if t.settings.is_slide_only)
    only = plan_trials(find_sweep("backbones"), {"seed": 0, "backbone": "wikg"})
    assert only[0].name == "WiKG"


def test_a_rows_overridden_mix_need_not_suit_the_task():
    overrides = {"seed": 0, "task": "survival", "alpha": "slide-only"}
    names = [trial.name for trial in plan_trials(find_sweep("backbones"), overrides)]
    assert (len(names), names[-1]) == (8, "ABMIL")


def test_named_trials_are_crossed_with_the_grid():
    text = "base: {lr: 1e-3}\ntrials: [{name: a}, {name: b, lr: 0.01}]\ngrid: {seed: [0, 1]}"
    found = [
        (t.name, t.settings.lr, t.settings.seed)
        for t in plan_trials(write_text("s.yaml", text), {})
    ]
    assert found == [("a", 0.001, 0), ("a", 0.001, 1), ("b", 0.01, 0), ("b", 0.01, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gird: {seed: [0]}", "Did you mean `grid`"),
        ("grid: {sed: [0]}", "Did you mean `seed`"),
        ("grid: {seed: []}", "`seed` has no values"),
        ("grid: {alpha: [80/12/4/5]}", "add up to 101"),
        ("base: {epochs: 0}", "`epochs` is '0'"),
        ("base: {lr: nan}", "`lr` is 'nan'"),
        ("base: {seed: 1, seed: 2}", "repeats a key"),
        ("base: &a {seed: 1}\ngrid: *a", "aliases"),
        ("grid: " + "[" * 5000, "nested more than"),
        ("grid: {seed: [0]}\ntrials: [{seed: 1}]", "in `grid` and in `trials`"),
        (f"grid: {{seed: {list(range(200))}, patience: {list(range(200))}}}", "limit is 10,000"),
        ("grid: {min_tiles: [13, 26]}", "could not be compared"),
        ("", "key: value"),
        ("#" * 2_000_000, "over 1 MB"),
    ],
    ids=range(14),
)
def test_a_wrong_sweep_is_refused_with_the_cause(text, message):
    with pytest.raises(SettingsError, match=message):
        plan_trials(write_text("s.yaml", text), {})


def test_a_mistyped_path_does_not_become_a_shipped_sweep():
    with pytest.raises(SettingsError, match="There is no sweep"):
        find_sweep("mine/alpha.yaml")
