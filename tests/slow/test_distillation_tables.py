"""Every command of docs/distillation.md, as it is written there, on a few small slides."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import read_rows, slide_cohort, write_cohort

import pcmil
from pcmil.errors import CohortError, StoreError
from pcmil.workflows.distillation_folder import DistillationFolder

DOCS = Path(__file__).parents[2] / "docs" / "distillation.md"
SMALL = ["seed=0", "epochs=2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, weights, ray_cluster):
    """Two labs of eight slides, each with four complete 5x tiles of six."""
    folder = tmp_path_factory.mktemp("tables")
    rows = read_rows(slide_cohort(folder, 16))
    cohort = write_cohort(
        folder / "cohort.csv", [row | {"dataset": f"lab{i // 8}"} for i, row in enumerate(rows)]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        options = {"encoder": "resnet18", "weights": weights, "input_px": 64, "students": "none"}
        pcmil.distill(cohort, "20x", "distilled", leave_out="lab1", cap=3, **options)
    return folder


def documented():
    """The table's rows: the paper's tables, then the words after `distill` and after `sweep`."""
    rows = re.findall(r"^\| (\d[\d, ]*)\|[^|]*\|([^|]*)\|([^|]*)\|", DOCS.read_text(), re.MULTILINE)
    return [(row[0].strip(), *(re.findall(r"`(.*?)`", cell) for cell in row[1:])) for row in rows]


def test_the_docs_give_a_command_for_each_of_the_papers_tables():
    numbers = {int(number) for row in documented() for number in row[0].split(",")}
    assert numbers == set(range(7, 28))


@pytest.mark.parametrize(("tables", "distill", "sweep"), documented(), ids=lambda v: f"{v}"[:8])
def test_a_tables_commands_run(folder, cli, monkeypatch, tables, distill, sweep):
    monkeypatch.chdir(folder)
    for words in distill:
        status, printed, said = cli(
            "distill", "cohort.csv", "20x", "distilled", *shlex.split(words), *SMALL
        )
        assert status == 0, said
        assert all(name in printed for name in words.removeprefix("students=").split(","))
    for words in sweep:
        run = f"runs/{tables}"
        status, _, said = cli(
            "sweep", "distillation", "cohort.csv", "distilled", run, *shlex.split(words), *SMALL
        )
        assert status == 0, said
        results = pd.read_csv(f"{run}/results.csv").query("context == 'slide' and metric == 'loss'")
        asked = re.search(r"inputs=(\S+)", words)[1].split(",")
        assert list(results["inputs"].unique()) == asked
        assert np.isfinite(results["value"]).all()


def test_a_second_encoder_widens_the_base(folder, monkeypatch, hub_weights):
    monkeypatch.chdir(folder)
    hub_weights("resnet18")
    pcmil.distill("cohort.csv", "20x", "distilled", students="none", second_encoder="resnet18")
    assert pcmil.train("cohort.csv", "distilled", inputs="b", epochs=1).recipe.width == 1024


def test_an_adapted_encoder_extracts_what_its_training_measured(folder, monkeypatch):
    monkeypatch.chdir(folder)
    table = pcmil.distill("cohort.csv", "20x", "distilled", students="encoder", seed=0, epochs=4)
    home = DistillationFolder("distilled").home(
        DistillationFolder("distilled").record().student("encoder", 0)
    )
    head = pcmil.extract("cohort.csv", "head", f"adapted-head:{home}")
    plain = pcmil.extract("cohort.csv", "adapted", f"adapted:{home}")
    teacher, native = pcmil.Store("20x").read("s9"), pcmil.Store("distilled/embedded/5x").read("s9")
    assert (head.recipe.mpp, head.recipe.input_px) == (2, 64)
    assert np.array_equal(plain.read("s9").corners, native.corners)
    assert np.abs(plain.read("s9").features - native.features).max() > 0
    errors = [
        np.square(
            own
            - teacher.features[(teacher.corners // 1024 == at // 1024).all(axis=1)].mean(
                axis=0, dtype=float
            )
        ).mean()
        for at, own in zip(native.corners, head.read("s9").features, strict=True)
        if at[0] < 2048
    ]
    measured = table.query("student == 'encoder' and slide_id == 's9'")["mse"].item()
    # It measured three of the four, by the cap.
    assert measured in [pytest.approx((sum(errors) - left) / 3, rel=0.02) for left in errors]
    with pytest.raises(CohortError, match="were distilled from"):
        pcmil.train("cohort.csv", plain, folds=2)


def test_a_model_of_distilled_features_predicts_from_slides_without_the_distillation(
    folder, monkeypatch, tmp_path
):
    monkeypatch.chdir(folder)
    pcmil.distill("cohort.csv", "20x", "distilled", students="direct-grid", seed=0, epochs=2)
    model = pcmil.train(
        "cohort.csv", "distilled", tmp_path / "run", inputs="x+direct-grid", epochs=2
    )
    scored = pd.read_parquet(next(tmp_path.glob("run/trials/*/predictions.parquet")))
    scored = scored.query("split == 'test' and context == 'slide'")
    capped = pcmil.train("cohort.csv", "distilled", inputs="x", tissue="complete", epochs=1)
    Path("distilled").rename("away")
    try:
        table = pcmil.predict(model, ["s14.tif", "s15.tif"], tmp_path / "maps")
        with pytest.raises(StoreError, match="tissue=all"):
            pcmil.predict(capped, "s14.tif")
    finally:
        Path("away").rename("distilled")
    assert table["logit"].tolist() == pytest.approx(scored["logit"].tolist(), abs=1e-2)


def test_fast_prediction_embeds_only_the_zoomed_regions_of_slides(folder, cli, monkeypatch):
    monkeypatch.chdir(folder)
    settings = ["alpha=0/0/50/50", "epochs=8", "lr=0.001"]
    assert cli("train", "cohort.csv", "20x", "model", *settings)[0] == 0
    status, printed, said = cli("scout", "model", "cohort.csv", "20x", "distilled", *settings)
    assert (status, "validation slides" in printed) == (0, True), said
    given = ["model", "cohort.csv", "--split", "test"]
    assert cli("predict", *given, "--out", "fast", "--fast")[0] == 0
    assert cli("predict", *given, "20x", "--out", "full")[0] == 0
    fast, full = (pd.read_csv(f"{name}/predictions.csv") for name in ("fast", "full"))
    assert fast["decision"].tolist() == full["decision"].tolist()
    looks = [pcmil.Store(path) for path in Path("fast").glob(".zoomed*")]
    embedded = sum(store.info(name).tiles for store in looks for name in store.slide_ids)
    assert 0 < embedded == fast["zoomed_tiles"].sum()
