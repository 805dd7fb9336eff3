import subprocess
import sys

import pytest
from builders import write_text


def test_help_loads_nothing_heavy():
    program = "import sys, pcmil.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert "typer" in loaded.split()
    assert not {"numpy", "torch", "ray", "mlflow", "pandas"} & set(loaded.split())


@pytest.mark.parametrize(
    "arguments",
    [
        ["extract"],
        ["frobnicate"],
        ["train", "a", "b", "c", "epochs"],
        ["recipe", "none"],
        ["train", "a", "b", "c", "out=x"],
        ["sweep", "alpha", "a", "b", "c", "trust_remote_code=false"],
    ],
)
def test_a_wrong_call_exits_with_2(cli, arguments):
    assert cli(*arguments)[0] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["extract", "[red]absent.csv", "store"], "[red]absent.csv"),
        (["extract", "c.csv", "store", "--encoder", "uni3"], "Did you mean uni"),
        (["extract", "c.csv", "gs://bucket/store"], "cannot use gs:// URIs"),
        (["train", "c.csv", "store", "out"], "holds no features"),
        (["sweep", "alpha", "c.csv", "store", "out", "alpha=1/2"], "four percentages"),
        (["report", "."], "is no run folder"),
        (["ui"], "There is no"),
        (["demo", "mine"], "is not the demo's own"),
    ],
)
def test_a_refusal_exits_with_1_and_says_why(cli, arguments, message):
    write_text("c.csv", "slide_id,path,label\na,a.tif,cancer")
    write_text("mine/cohort.csv", "slide_id")
    status, _, said = cli(*arguments)
    assert status == 1
    assert message in said
