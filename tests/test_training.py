"""Training and the model, in this process."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from builders import planted_cohort, read_rows, write_cohort, write_geojson

import pcmil
from pcmil.errors import CohortError, SettingsError, StoreError
from pcmil.mil.backbones.registry import BUILT_IN, FEATHER

QUICK = {"epochs": 3, "lr": 1e-3, "alpha": "balanced"}


@pytest.fixture
def planted(tmp_path):
    return planted_cohort(tmp_path)


def weights_of(model):
    return torch.cat([tensor.flatten() for tensor in model.network.state_dict().values()])


def trial_record(out):
    (path,) = Path(out).glob("trials/*/trial.json")
    return json.loads(path.read_text())


def test_a_planted_lesion_is_found_in_every_context(planted):
    table = pcmil.train(*planted, alpha="40/20/20/20", epochs=8, lr=1e-3).evaluate(*planted)
    assert table["context"].tolist() == ["slide", "4mm", "2mm", "1mm", "mean"]
    assert table["bags"].tolist() == [6, 6, 12, 18, 42]
    assert table["balanced_accuracy"].min() > 0.9


def test_a_saved_model_gives_the_runs_own_results(planted):
    pcmil.train(*planted, "out", **QUICK)
    assert sorted(path.name for path in Path("out/best").iterdir()) == [
        "model.json",
        "model.safetensors",
    ]
    pcmil.Model.load("out").save("again")  # or `predict` would take it for another model
    assert Path("again/model.json").read_text() == Path("out/best/model.json").read_text()
    table = pcmil.Model.load("out").evaluate(*planted).set_index("context")
    for row in pd.read_csv("out/results.csv").query("split == 'test'").itertuples():
        assert table.loc[row.context, row.metric] == pytest.approx(row.value)
    by_dataset = pd.read_csv("out/results_by_dataset.csv").query(
        "split == 'test' and context == 'slide'"
    )
    assert by_dataset.groupby("dataset")["bags"].first().to_dict() == {"lab0": 4, "lab1": 2}


def test_features_are_standardised_by_the_training_tiles_alone(planted):
    cohort, store = planted
    names = [row["slide_id"] for row in read_rows(cohort) if row["split"] == "train"]
    tiles = np.concatenate([store.read(name).features for name in names]).astype(float)
    network = pcmil.train(cohort, store, epochs=1).network
    np.testing.assert_allclose(network.mean, tiles.mean(axis=0), rtol=1e-6)
    assert network.scale.item() == pytest.approx((tiles - tiles.mean(axis=0)).std(), rel=1e-6)


def test_feather_starts_from_its_weights_and_unscaled_features(planted):
    shapes = {"patch_embed.0": (512, 16), "global_attn.attention_c": (1, 384)}
    shapes |= {f"global_attn.attention_{branch}.0": (384, 512) for branch in "ab"}
    state = {f"model.{name}.weight": 0.01 * torch.randn(shape) for name, shape in shapes.items()}
    state |= {f"model.{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    torch.save(state, "feather.bin")
    settings = {"backbone": "abmil-feather", "epochs": 1, "lr": 1e-6}
    network = pcmil.train(*planted, backbone_weights="feather.bin", **settings).network
    torch.testing.assert_close(
        network.backbone.embed.weight, state["model.patch_embed.0.weight"], atol=1e-4, rtol=0
    )
    assert (network.mean.abs().max(), network.scale) == (0, 1)
    with pytest.raises(SettingsError, match="not for planted"):
        pcmil.train(*planted, **settings)
    with pytest.raises(SettingsError, match="for backbone=abmil-feather only"):
        pcmil.train(*planted, backbone_weights="feather.bin")


@pytest.mark.parametrize("backbone", sorted(BUILT_IN.keys() - {FEATHER}))
def test_every_backbone_trains_on_regions_and_is_saved_whole(tmp_path, backbone):
    cohort, store = planted_cohort(tmp_path, slides=4)
    model = pcmil.train(cohort, store, backbone=backbone, alpha="0/0/50/50", epochs=1)
    assert np.isfinite(model.evaluate(cohort, store, "val")["loss"]).all()


def test_a_model_depends_on_its_seed_and_not_on_row_order_or_global_state(planted):
    cohort, store = planted
    state = torch.get_rng_state()
    first = weights_of(pcmil.train(cohort, store, **QUICK))
    assert not torch.equal(weights_of(pcmil.train(cohort, store, seed=1, **QUICK)), first)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(123)
    write_cohort(cohort, read_rows(cohort)[::-1])
    assert torch.equal(weights_of(pcmil.train(cohort, store, **QUICK)), first)


def test_slide_only_training_never_sees_an_annotation(planted):
    cohort, store = planted
    first = weights_of(pcmil.train(cohort, store, epochs=4, lr=1e-2))
    write_cohort(cohort, [row | {"annotations": ""} for row in read_rows(cohort)])
    assert torch.equal(weights_of(pcmil.train(cohort, store, epochs=4, lr=1e-2)), first)


@pytest.mark.parametrize(("min_updates", "first"), [(0, 1), (120, 10)])
def test_early_stopping_keeps_the_best_epoch_and_waits_for_enough_updates(
    tmp_path, min_updates, first
):
    noise = planted_cohort(tmp_path, signal=0)
    pcmil.train(
        *noise, "out", lr=1e-2, epochs=40, min_epochs=0, patience=1, min_updates=min_updates
    )
    record = trial_record("out")
    curve = [
        (e["val"]["slide"]["balanced_accuracy"], -e["val"]["slide"]["loss"])
        for e in record["epochs"]
    ]
    best = max(range(first - 1, len(curve)), key=curve.__getitem__)
    assert record["epochs"][-1]["best"] == best + 1 == len(curve) - 1 < first + 6
    saved = pcmil.Model.load("out").evaluate(*noise, "val")
    assert saved.loc[0, "loss"] == pytest.approx(-curve[best][1])


def test_without_annotations_regions_are_missing_and_the_shortfall_is_said(planted, cli):
    cohort, store = planted
    write_cohort(cohort, [row | {"annotations": ""} for row in read_rows(cohort)])
    status, table, said = cli("train", cohort, store.path, "out", "alpha=balanced", "epochs=1")
    assert status == 0
    assert "Too few training slides have regional bags" in said
    assert table.splitlines()[2].split()[2:] == ["n/a"] * 4
    assert "12/0/0/0" in table
    results = pd.read_csv("out/results.csv")
    assert (results["value"].isna() == (results["context"] != "slide")).all()


def test_an_automatic_split_is_saved_and_used_to_evaluate(planted):
    cohort, store = planted
    rows = [{k: v for k, v in row.items() if k != "split"} for row in read_rows(cohort)]
    rows[0]["patient_id"] = rows[1]["patient_id"] = "=1+1"
    model = pcmil.train(write_cohort(cohort, rows[:20]), store, "out", **QUICK)
    first = read_rows("out/split.csv")
    assert pd.DataFrame(first)["split"].value_counts().to_dict() == {
        "train": 16,
        "val": 2,
        "test": 2,
    }
    assert first[0]["patient_id"] == "'=1+1"
    saved = trial_record("out")["scores"]["test"]["1mm"]["loss"]
    assert model.evaluate(cohort, store).loc[3, "loss"] == pytest.approx(saved)
    pcmil.train(write_cohort(cohort, rows), store, "out", **QUICK)
    assert read_rows("out/split.csv")[:20] == first


def test_a_model_refuses_to_be_tested_on_its_own_patients_or_other_features(planted, tmp_path):
    cohort, store = planted
    model = pcmil.train(cohort, store, epochs=1)
    with pytest.raises(CohortError, match="or distilled on s00"):
        model.evaluate(
            write_cohort("t.csv", [r | {"split": "test"} for r in read_rows(cohort)]), store
        )
    (tmp_path / "other").mkdir()
    with pytest.raises(StoreError, match="width 8 against 16"):
        model.evaluate(*planted_cohort(tmp_path / "other", slides=8, width=8))


def test_an_edited_annotation_repeats_the_trial_and_a_harmless_edit_does_not(planted):
    def trials_after_training():
        pcmil.train(*planted, "out", **QUICK)
        return len(list(Path("out/trials").iterdir()))

    assert trials_after_training() == 1
    write_geojson("s00.geojson", ("benign", shapely.box(0, 0, 6140, 2048)))
    assert trials_after_training() == 1
    write_geojson("s00.geojson", ("benign", shapely.box(0, 0, 2048, 2048)))
    assert trials_after_training() == 2


def test_training_refuses_what_it_cannot_do_right(planted):
    cohort, store = planted
    rows = read_rows(cohort)
    with pytest.raises(SettingsError, match="Did you mean `epochs`"):
        pcmil.train(cohort, store, epoch=1)
    with pytest.raises(SettingsError, match="use `sweep`"):
        pcmil.train(cohort, store, seed=[0, 1])
    with pytest.raises(StoreError, match="lacks up-to-date features of extra"):
        pcmil.train(write_cohort("a.csv", [*rows, {"slide_id": "extra", "label": "benign"}]), store)
    with pytest.raises(CohortError, match="val split needs both"):
        pcmil.train(
            write_cohort(
                "b.csv", [r for r in rows if (r["split"], r["label"]) != ("val", "cancer")]
            ),
            store,
        )
    Path("theirs").mkdir()
    Path("theirs/results.csv").write_text("precious")
    with pytest.raises(StoreError, match="no pcmil run folder"):
        pcmil.train(cohort, store, "theirs")
    assert Path("theirs/results.csv").read_text() == "precious"


def test_one_slide_under_two_ids_cannot_be_in_two_splits(planted):
    cohort, store = planted
    shard = store.read("s00")
    source = shard.info.slide.model_copy(update={"slide_id": "copy"})
    store.write(shard.of(store.recipe, source, shard.corners, shard.features))
    write_cohort(
        cohort, [*read_rows(cohort), {"slide_id": "copy", "label": "benign", "split": "test"}]
    )
    with pytest.raises(CohortError, match=r"copy \(test\), s00 \(train\)"):
        pcmil.train(cohort, store)


def test_other_slides_under_familiar_patient_ids_are_not_silently_left_out(planted):
    cohort, store = planted
    rows = [{k: v for k, v in row.items() if k != "split"} for row in read_rows(cohort)]
    model = pcmil.train(write_cohort(cohort, rows[:16]), store, epochs=1)
    assert model.evaluate(write_cohort(cohort, rows[16:]), store).loc[0, "bags"] == 8
    renamed = [row | {"patient_id": f"p{number}"} for number, row in enumerate(rows[16:])]
    with pytest.raises(CohortError, match="other patient ids"):
        model.evaluate(write_cohort(cohort, renamed), store)


def test_an_old_model_does_not_pass_for_that_of_an_interrupted_new_plan(planted, monkeypatch):
    pcmil.train(*planted, "out", epochs=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch.optim, "AdamW", lambda *_, **__: 1 / 0)
        pcmil.train(*planted, "out", epochs=2)
    assert not Path("out/best").exists()
    assert not Path("out/results.csv").exists()


def test_a_trial_with_damaged_weights_is_run_again(planted):
    first = weights_of(pcmil.train(*planted, "out", epochs=1))
    next(Path("out/trials").glob("*/model.safetensors")).write_bytes(b"cut short")
    assert torch.equal(weights_of(pcmil.train(*planted, "out", epochs=1)), first)


def test_a_cohort_with_no_test_split_still_trains(planted):
    cohort, store = planted
    write_cohort(cohort, [row for row in read_rows(cohort) if row["split"] != "test"])
    model = pcmil.train(cohort, store, "out", epochs=1)
    assert not math.isnan(model.evaluate(cohort, store, "val").loc[4, "auc"])
    assert pd.read_csv("out/results.csv").query("split == 'test'")["value"].isna().all()
