"""Other tools' feature files, in and out."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from builders import planted_cohort, read_rows, section, write_cohort, write_slide, write_text

import pcmil
from pcmil.errors import IncompleteError, StoreError

COORDS = np.array([[1024, 512], [0, 0], [515, 3]])
FEATURES = np.arange(12, dtype=np.float32).reshape(3, 4) / 3
ORDER = [1, 2, 0]
TRIDENT = {"patch_size": 256, "patch_size_level0": 512, "target_magnification": 20, "overlap": 0}
CLAM = {"patch_size": 128, "patch_level": 1, "downsample": [4.0002, 4.0001]}
STAMP = {"stamp_version": "2.5.0", "extractor": "uni2", "unit": "um", "tile_size_um": 128.0}


def write_h5(path, root=None, on_coords=None, **datasets):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(root or {})
        for name, values in ({"coords": COORDS} | datasets).items():
            file[name] = values
        file["coords"].attrs.update(on_coords or {})


def imported(table="slide_id,mpp\na,0.25", store="store", **options):
    return pcmil.import_features(write_text("c.csv", table), "in", store, **options)


def assert_is_the_sample(store):
    shard = store.read("a")
    assert (shard.corners == COORDS[ORDER]).all()
    assert (shard.features == FEATURES[ORDER].astype(np.float16)).all()
    assert shard.info.lattice.pitch == 512


def test_trident_is_read_from_its_job_folder():
    write_h5("in/20x/features_uni_v2/a.h5", on_coords=TRIDENT, features=FEATURES)
    write_h5("in/20x/patches/a_patches.h5", on_coords=TRIDENT)
    write_h5("in/20x/slide_features_titan/a.h5", on_coords=TRIDENT, features=FEATURES[0])
    store = imported()
    assert_is_the_sample(store)
    assert store.recipe.encoder == "uni2-h"


def test_clam_takes_its_tile_size_from_its_patches_or_asks():
    write_h5("in/h5_files/a.h5", features=FEATURES)
    with pytest.raises(IncompleteError, match="--tile-px"):
        imported(encoder="resnet50")
    assert_is_the_sample(imported(store="told", encoder="resnet50", tile_px=512))
    write_h5("in/patches/a.h5", on_coords=CLAM)
    with pytest.raises(IncompleteError, match="--encoder"):
        imported()
    assert_is_the_sample(imported(encoder="resnet50"))
    write_h5("in/h5_files/a.h5", features=FEATURES[:2], coords=COORDS[:2])
    with pytest.raises(IncompleteError, match="2 of the 3 tiles"):
        imported(encoder="resnet50")


def test_stamp_is_converted_from_micrometres():
    write_h5("in/uni2-1a2b/sub/a.h5", STAMP, feats=FEATURES, coords=COORDS / 4)
    assert_is_the_sample(imported())


def test_old_stamp_is_asked_about_and_its_augmented_copies_are_dropped():
    twice = {"feats": np.tile(FEATURES, (2, 1)), "coords": np.tile(COORDS / 8, (2, 1))}
    write_h5("in/a.h5", {"extractor": "ctranspath"}, augmented=np.arange(6) > 2, **twice)
    with pytest.raises(IncompleteError, match="--units"):
        imported()
    assert_is_the_sample(imported(units=2, tile_um=128))


def test_the_resolution_comes_from_the_slide_or_the_cohort_and_is_never_assumed():
    write_h5("in/features_x/scan.h5", on_coords=TRIDENT, features=FEATURES)
    with pytest.raises(IncompleteError, match="`mpp` column"):
        imported("slide_id,path\na,scan.svs")
    write_slide("scan.svs", section(), 0.32)
    assert imported("slide_id,path\na,scan.svs").info("a").lattice.tile_um == pytest.approx(163.84)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"features": FEATURES * 1e6}, "too large"),
        ({"features": FEATURES[:, :2]}, "width 2 against 4"),
        ({"features": FEATURES[0]}, "not one vector a tile"),
        ({"features": FEATURES, "coords": COORDS * 100}, "outside the slide"),
        ({"features": h5py.ExternalLink("a.h5", "features")}, "stored in the file itself"),
        ({}, "holds only coords"),
    ],
)
def test_a_bad_file_is_reported_and_the_rest_are_imported(contents, message):
    attributes = TRIDENT | {"level0_width": 2000, "level0_height": 1000}
    write_h5("in/features_x/a.h5", on_coords=attributes, features=FEATURES)
    write_h5("in/features_x/b.h5", on_coords=attributes, **contents)
    with pytest.raises(IncompleteError, match=message):
        imported("slide_id,mpp\na,0.25\nb,0.25")
    assert pcmil.Store("store").slide_ids == ["a"]


def test_an_empty_slide_is_imported_and_an_unfinished_one_is_not():
    write_h5("in/features_x/a.h5", on_coords=TRIDENT, features=FEATURES)
    write_h5("in/features_x/b.h5", on_coords=TRIDENT, features=np.empty(0), coords=np.empty(0))
    assert imported("slide_id,mpp\nb,0.25\na,0.25").info("b").tiles == 0
    write_text("in/features_x/a.h5.lock")
    with pytest.raises(IncompleteError, match="has not finished"):
        imported()


def test_importing_again_redoes_only_what_changed_and_never_mixes_encoders():
    for name in "ab":
        write_h5(f"in/features_x/{name}.h5", on_coords=TRIDENT, features=FEATURES)
    store = imported("slide_id,mpp\na,0.25\nb,0.25")
    written = store.shard_path("a").stat().st_mtime_ns
    write_h5("in/features_x/b.h5", on_coords=TRIDENT, features=FEATURES + 1)
    imported("slide_id,mpp\na,0.25\nb,0.25")
    assert store.shard_path("a").stat().st_mtime_ns == written
    assert store.read("b").features.min() == 1
    write_h5("in/features_y/a.h5", on_coords=TRIDENT, features=FEATURES)
    with pytest.raises(IncompleteError, match="Several files could be"):
        imported()
    with pytest.raises(StoreError, match="encoder x against y"):
        pcmil.import_features("c.csv", "in/features_y", store)
    with pytest.raises(StoreError, match="cannot be mixed"):
        pcmil.extract("c.csv", store, "resnet18")


def test_coordinates_in_doubt_are_asked_about_or_refused():
    write_h5("in/a.h5", features=FEATURES, coords=[[0, 0], [1, 0], [2, 0]])
    with pytest.raises(IncompleteError, match="does not say the units"):
        imported(encoder="x", tile_px=512)
    with pytest.raises(IncompleteError, match="would lie on 1 places"):
        imported(encoder="x", tile_px=512, units="px")
    write_h5("in/a.h5", {"unit": "um"}, features=FEATURES, coords=COORDS / 4)
    assert_is_the_sample(imported(encoder="x", tile_px=512))


def test_one_file_is_never_given_to_two_slides():
    write_h5("in/features_x/HE.h5", on_coords=TRIDENT, features=FEATURES)
    with pytest.raises(IncompleteError, match="2 of 2 slides failed"):
        imported("slide_id,path,mpp\na,A/HE.svs,0.25\nb,B/HE.svs,0.25")


def test_export_never_replaces_tridents_own_files():
    write_h5("in/20x_256px_0px_overlap/features_x/a.h5", on_coords=TRIDENT, features=FEATURES)
    with pytest.raises(StoreError, match="pcmil did not write it"):
        pcmil.export_features(imported(), "in")


def test_an_export_is_written_again_only_when_its_features_change():
    name = "in/20x_256px_0px_overlap/features_x/a.h5"
    write_h5(name, on_coords=TRIDENT, features=FEATURES)
    path = pcmil.export_features(imported(), "out") / "a.h5"
    first = path.stat().st_ino, path.stat().st_mtime_ns
    pcmil.export_features("store", "out")
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == first
    write_h5(name, on_coords=TRIDENT, features=np.ones_like(FEATURES))
    pcmil.export_features(imported(), "out")
    with h5py.File(path) as file:
        assert (file["features"][:] == 1).all()


@pytest.mark.usefixtures("ray_cluster")
def test_a_sweep_on_imported_trident_features_gives_the_originals_results(tmp_path, cli):
    cohort, store = planted_cohort(tmp_path)
    assert cli("export", store.path, "trident")[0] == 0
    write_cohort("with-mpp.csv", [row | {"mpp": 0.5} for row in read_rows(cohort)])
    assert cli("import", "with-mpp.csv", "trident", "imported")[0] == 0
    settings = ["alpha=balanced", "seed=0", "epochs=2"]
    assert cli("sweep", "alpha", "with-mpp.csv", "imported", "a", *settings)[0] == 0
    assert cli("sweep", "alpha", cohort, store.path, "b", *settings)[0] == 0
    a, b = (pd.read_csv(f"{name}/results.csv").drop(columns="trial") for name in "ab")
    assert a["value"].notna().all()
    assert a.equals(b)


def test_tridents_real_files_survive_import_and_export(samples):
    cohort = write_text("c.csv", "slide_id,mpp\n001,0.5\n007,0.25")
    pcmil.export_features(
        pcmil.import_features(cohort, samples / "features/trident", "store"), "out"
    )
    for name in ("001", "007"):
        relative = f"20x_256px_0px_overlap/features_resnet18/{name}.h5"
        with (
            h5py.File(samples / "features/trident" / relative) as a,
            h5py.File(f"out/{relative}") as b,
        ):
            order = np.lexsort(a["coords"][:].T)
            assert (b["coords"][:] == a["coords"][:][order]).all()
            assert (b["features"][:] == a["features"][:][order].astype(np.float16)).all()
            theirs = {k: v for k, v in a["coords"].attrs.items() if k != "savetodir"}
            assert dict(b["coords"].attrs) == theirs


def test_real_files_that_say_too_little_are_asked_about(samples):
    def cohort_of(folder):
        (path,) = (samples / "features" / folder).iterdir()
        return write_text("c.csv", f"slide_id,mpp\n{path.stem},0.25"), path.parent, folder

    with pytest.raises(IncompleteError, match="holds only coords"):
        pcmil.import_features(*cohort_of("clam-coords"))
    with pytest.raises(IncompleteError, match="does not say the units"):
        pcmil.import_features(*cohort_of("bare"))
    store = pcmil.import_features(*cohort_of("bare"), units="px", tile_px=512, encoder="conch")
    assert store.read(store.slide_ids[0]).features.shape == (777, 512)
