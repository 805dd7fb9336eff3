"""Each shipped recipe, on a miniature of its dataset's layout."""

import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import tifffile
from builders import texture, write_asap, write_slide, write_text
from PIL import Image

import pcmil

TILE_MM2 = 0.128**2
SQUARE = [(0, 0), (512, 0), (512, 512), (0, 512)]
INSIDE = [(128, 128), (384, 128), (384, 384), (128, 384)]


@pytest.fixture
def recipe(cli):
    return lambda name: write_text("cohort.yaml", cli("recipe", name)[1])


def slides(*paths, mpp=0.5):
    for path in paths:
        write_slide(path, texture(512, 1024, seed=list(path.encode())), mpp)


def mask(path, left, right=0, channels=None):
    """A slide's left and right halves, at a quarter of its scale."""
    pixels = np.repeat([[left, right]], 128, axis=1).repeat(128, axis=0).astype(np.uint8)
    pixels = np.dstack([pixels, 0 * pixels, 0 * pixels]) if channels else pixels
    write_text(path)
    Image.fromarray(pixels).save(path) if path.endswith("png") else tifffile.imwrite(path, pixels)


def checked(path):
    """By slide: label, patient, and tiles' worth of tumour, normal and stroma."""
    findings = pcmil.check(path)
    assert findings.ok, str(findings)
    return {
        s["slide_id"]: (
            s["label"],
            s["patient_id"],
            [round(a / TILE_MM2) for a in s["annotated_mm2"].values()],
        )
        for s in findings.as_dict()["slides"]
    }


def splits(path):
    return {slide.slide_id: slide.split for slide in pcmil.Cohort.read(path)}


def test_aggc22(recipe):
    rescans = [f"Subset3_Train_image/{s}/Subset3_Train_12_{s}.tiff" for s in ("Akoya", "Philips")]
    first = [f"Subset1_Train_image/Subset1_Train_{number}.tiff" for number in (1, 11, 83)]
    slides(*first, "Subset2_Test_image/Subset2_Test_1.tiff", *rescans, mpp=None)
    folder = "Subset1_Train_annotation/Train/Subset1_Train_1"
    mask(f"{folder}/G3_Mask.tif", 255)
    mask(f"{folder}/G4_Mask.tif", 1)
    mask(f"{folder}/Stroma_Mask.tif", 255, 255)
    mask("Subset3_Train_annotation/Philips/Subset3_Train_12_Philips/Normal_Mask.tif", 1)
    assert checked(recipe("aggc22")) == {
        "Subset1_Train_1": ("cancer", "Subset1_Train_1", [4, 0, 4]),
        "Subset1_Train_11": ("cancer", "Subset1_Train_11", [0, 0, 0]),
        "Subset2_Test_1": ("cancer", "Subset2_Test_1", [0, 0, 0]),
        "Subset3_Train_12_Akoya": ("cancer", "AGGC22-Subset3-Train-12", [0, 0, 0]),
        "Subset3_Train_12_Philips": ("cancer", "AGGC22-Subset3-Train-12", [0, 4, 0]),
    }
    assert Counter(splits("cohort.yaml").values()) == {"train": 4, "test": 1}


def test_tcga_kirc(recipe):
    people = {"B0-0001": (1, 300), "B0-0002": (0, 0), "CJ-0003": (0, "#N/A"), "CJ-0004": (0, 9)}
    names = [f"TCGA-{person}-01Z-00-DX1.AB" for person in (*people, "CJ-0005")]
    slides(*(f"id/{name}.svs" for name in names), "id/TCGA-B0-0001-11A-01-TS1.AB.svs")
    table = [(f"TCGA-{person}", "KIRC", *outcome) for person, outcome in people.items()]
    pd.DataFrame(table, columns=["bcr_patient_barcode", "type", "OS", "OS.time"]).to_excel(
        "TCGA-CDR-SupplementalTableS1.xlsx", sheet_name="TCGA-CDR"
    )
    assert [
        (s.patient_id, s.site, s.time, s.event) for s in pcmil.Cohort.read(recipe("tcga-kirc"))
    ] == [
        ("TCGA-B0-0001", "B0", "300", "1"),
        ("TCGA-CJ-0004", "CJ", "9", "0"),
    ]
    assert pcmil.check("cohort.yaml", task="survival").ok


def test_tcga_prad(recipe):
    kept = ["TCGA-EJ-5519-01Z-00-DX1.ab-12", "TCGA-EJ-5519-01Z-00-DX2.cd-34"]
    names = [*kept, "TCGA-EJ-5519-01A-01-TS1.ef", "TCGA-EJ-5520-11Z-00-DX1.gh"]
    slides(*(f"uuid{number}/{name}.svs" for number, name in enumerate(names)))
    assert checked(recipe("tcga-prad")) == dict.fromkeys(
        kept, ("cancer", "TCGA-EJ-5519", [0, 0, 0])
    )


def test_gtex(recipe):
    rows = [
        "Tissue Sample ID,Tissue,Subject ID,Pathology Notes",
        'GTEX-A1-0526,Prostate,GTEX-A1,"2 pieces, fine"',
    ]
    rows += ["GTEX-B2-0526,Prostate,GTEX-B2,focus of Adenocarcinoma", "GTEX-A1-0126,Liver,GTEX-A1,"]
    write_text("GTEx Portal.csv", "\n".join(rows))
    slides("slides/GTEX-A1-0526.svs")
    assert checked(recipe("gtex")) == {"GTEX-A1-0526": ("benign", "GTEX-A1", [0, 0, 0])}


def test_diagset(recipe):
    write_text("DiagSet-B.csv", "scan_id,diagnosis\nA1,C\nB2,NC")
    write_text("scans/A1.ndpi")
    write_text("scans/B2.ndpi")
    found = [(s.label, s.path.exists(), s.dataset) for s in pcmil.Cohort.read(recipe("diagset"))]
    assert found == [("cancer", True, "DiagSet"), ("benign", True, "DiagSet")]


def test_gleason2019(recipe):
    votes = {
        "slide001_core003": [(3, 1), (4, 6), (1, 0)],
        "slide002_core004": [(1, 1), (3, 6), (6, 1)],
    }
    for seed, (core, raters) in enumerate(votes.items()):
        Image.fromarray(texture(1024, 2048, seed=seed)).save(write_text(f"Train Imgs/{core}.jpg"))
        for rater, halves in zip((1, 3, 6), raters, strict=True):
            mask(f"Maps{rater}_T/Maps{rater}_T/{core}_classimg_nonconvex.png", *halves)
    assert checked(recipe("gleason2019")) == {
        "slide001_core003": ("cancer", "Gleason2019-001", [4, 4, 0]),
        "slide002_core004": ("benign", "Gleason2019-002", [0, 8, 0]),
    }


def test_camelyon16(recipe):
    slides("training/normal/normal_001.tif", "training/tumor/tumor_001.tif")
    slides("testing/images/test_001.tif", "testing/images/test_003.tif")
    write_text("testing/reference.csv", "test_001,Tumor,IDC,Macro\ntest_003,Normal,None,None\n")
    write_asap(
        "training/lesion_annotations/tumor_001.xml",
        ("_0", "Polygon", SQUARE),
        ("_2", "Polygon", INSIDE),
    )
    write_asap("testing/lesion_annotations/test_001.xml", ("Tumor", "Spline", SQUARE))
    assert {name: (row[0], row[2][0]) for name, row in checked(recipe("camelyon16")).items()} == {
        "normal_001": ("normal", 0),
        "tumor_001": ("tumor", 3),
        "test_001": ("Tumor", 4),
        "test_003": ("Normal", 0),
    }
    assert list(splits("cohort.yaml").values()) == ["train", "train", "test", "test"]


def test_camelyon17(recipe):
    rows = ["patient,stage,center", "patient_004.zip,pN1,0"]
    write_text(
        "stages.csv",
        "\n".join([*rows, "patient_004_node_0.tif,negative,0", "patient_004_node_4.tif,itc,0"]),
    )
    slides(
        "centre_0/patient_004/patient_004_node_0.tif", "centre_0/patient_004/patient_004_node_4.tif"
    )
    write_asap(
        "lesion_annotations/patient_004_node_4.xml",
        ("metastases", "Polygon", SQUARE),
        ("normal", "Polygon", INSIDE),
    )
    assert checked(recipe("camelyon17")) == {
        "patient_004_node_0.tif": ("benign", "patient_004", [0, 0, 0]),
        "patient_004_node_4.tif": ("cancer", "patient_004", [3, 1, 0]),
    }


def test_panda(recipe):
    rows = "a,radboud,3,4+3\nb,karolinska,1,3+3\nc,radboud,0,negative"
    write_text("train.csv", f"image_id,data_provider,isup_grade,gleason_score\n{rows}")
    slides(*(f"train_images/{name}.tiff" for name in "abc"))
    mask("train_label_masks/a_mask.tiff", 4, 2, channels=3)
    mask("train_label_masks/b_mask.tiff", 2, 0, channels=3)
    assert checked(recipe("panda")) == {
        "a": ("cancer", "a", [4, 4, 0]),
        "b": ("cancer", "b", [4, 0, 0]),
        "c": ("benign", "c", [0, 0, 0]),
    }


def test_bracs(recipe):
    columns = ["WSI Filename", "Patient Id", "RoI ", "WSI label", "Set"]
    rows = [
        ["BRACS_1", 67, 0, "N", "Validation"],
        ["BRACS_2", 67, 3, "ADH", "Training"],
        ["BRACS_3", 5, 1, "IC", "Testing"],
    ]
    pd.DataFrame(rows, columns=columns).to_excel(
        "BRACS.xlsx", sheet_name="WSI_Information", index=False
    )
    slides("train/Group_AT/Type_ADH/BRACS_2.svs", "test/Group_MT/Type_IC/BRACS_3.svs")
    assert checked(recipe("bracs")) == {
        "BRACS_2": ("benign", "BRACS-67", [0, 0, 0]),
        "BRACS_3": ("cancer", "BRACS-5", [0, 0, 0]),
    }


@pytest.mark.parametrize(
    ("name", "table", "saved_as", "labels", "patients"),
    [
        ("panda", "panda-train.csv", "train.csv", {"benign": 2892, "cancer": 7724}, 10_616),
        ("camelyon17", "camelyon17-stages.csv", "stages.csv", {"benign": 318, "cancer": 182}, 100),
        ("bracs", "BRACS.xlsx", "BRACS.xlsx", {"benign": 352, "cancer": 193}, 189),
    ],
)
def test_recipes_read_the_real_tables(samples, recipe, name, table, saved_as, labels, patients):
    shutil.copy(samples / "tables" / table, saved_as)
    findings = pcmil.check(recipe(name), slides=False)
    assert findings.ok, str(findings)
    assert Counter(facts.slide.label for facts in findings.slides) == labels
    assert len({facts.slide.patient for facts in findings.slides}) == patients


def test_bracs_as_published_has_a_patient_in_two_splits(samples, recipe):
    shutil.copy(samples / "tables/BRACS.xlsx", "BRACS.xlsx")
    lines = recipe("bracs").read_text().splitlines()
    with pytest.raises(pcmil.PcmilError, match="Patient BRACS-67 is in several splits"):
        pcmil.Cohort.read(write_text("c.yaml", "\n".join(x for x in lines if "exclude" not in x)))
