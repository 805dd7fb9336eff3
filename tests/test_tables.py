"""Cohort tables, as people really save them."""

import csv
import io
import zipfile
from contextlib import suppress
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from builders import write_text
from hypothesis import given
from hypothesis import strategies as st

from pcmil import Cohort
from pcmil.cohort.labels import binary_label, label_problems
from pcmil.cohort.tables import read_table
from pcmil.errors import CohortError

CLEAN = "slide_id,path,label,split,patient_id,mpp\n007,s/a.svs,cancer,train,p1,0.25\n"
CLEAN += "NA,s/b.svs,benign,val,p2,\n"
EXPECTED = [("007", "s/a.svs", 1, "train", "p1", 0.25), ("NA", "s/b.svs", 0, "val", "p2", None)]
VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("0.25", "0,25"),
    "tabs": CLEAN.replace(",", "\t"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "old mac": CLEAN.replace("\n", "\r"),
    "spaces": CLEAN.replace(",", " , "),
    "title": 'Prostate cohort; "final" version, 2024\n\nOne slide a row\n' + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n,,,,,\n\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "short rows": CLEAN.replace("p2,", "p2"),
    "repeated header": CLEAN + CLEAN.splitlines()[0],
    "other words": "Slide ID,Path,LABEL,Set,case_id,MPP\n007,s/a.svs,Tumour,Training,p1,.25\n"
    "NA,s/b.svs,Normal,Validation,p2,n/a",
    "index column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
}


def facts(path):
    return [
        (
            s.slide_id,
            str(s.path.relative_to(Path.cwd())),
            binary_label(s.label),
            s.split,
            s.patient_id,
            s.mpp,
        )
        for s in Cohort.read(path)
    ]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_csv_gives_the_same_cohort_however_it_was_saved(name):
    assert facts(write_text("c.csv", VARIANTS[name])) == EXPECTED


def test_excel_and_parquet_give_the_same_cohort():
    table = pd.read_csv(io.StringIO(CLEAN), dtype={"slide_id": str}, keep_default_na=False)
    table["mpp"] = [0.25, None]
    table.to_parquet("c.parquet")
    with pd.ExcelWriter("c.xlsx") as book:
        pd.DataFrame({"Read me": ["notes"]}).to_excel(book, sheet_name="About")
        table.to_excel(book, sheet_name="Slides", startrow=3, startcol=1, index=False)
    assert facts("c.xlsx") == facts("c.parquet") == EXPECTED


def test_in_excel_whole_numbers_stay_whole_and_a_merged_patient_holds_for_each_row():
    book = openpyxl.Workbook()
    for row in (["slide_id", "patient_id"], [7, 12], [8, None], [9, 13]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save("c.xlsx")
    found = [(slide.slide_id, slide.patient_id) for slide in Cohort.read("c.xlsx")]
    assert found == [("7", "12"), ("8", "12"), ("9", "13")]
    book.copy_worksheet(book.active)
    book.save("c.xlsx")
    with pytest.raises(CohortError, match="Name one with `sheet`"):
        Cohort.read("c.xlsx")


cells = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters="\n"), max_size=8)


@given(rows=st.lists(st.tuples(cells, cells), max_size=5), separator=st.sampled_from(",;\t|"))
def test_any_text_survives_any_separator(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("slide_id", "note"), *rows])
    table = read_table(
        write_text(tmp_path_factory.mktemp("t") / "c.csv", text.getvalue()), ["slide_id"]
    )
    expected = [(a.strip(), b.strip()) for a, b in rows if a.strip() or b.strip()]
    assert [(row["slide_id"], row["note"]) for _, row in table.rows] == expected


@given(noise=st.binary(max_size=30), at=st.integers(0, len(CLEAN)))
def test_a_damaged_table_is_read_or_refused_and_never_invents_a_slide(tmp_path_factory, noise, at):
    path = tmp_path_factory.mktemp("t") / "c.csv"
    path.write_bytes(CLEAN[:at].encode() + noise + CLEAN[at:].encode())
    with suppress(CohortError):
        assert all(
            s.slide_id.encode() in path.read_bytes().replace(b'""', b'"') for s in Cohort.read(path)
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no `slide_id` column"),
        ("a,1\nb,0", "starts with a, 1"),
        ("slide_id,label\n", "gives no slides"),
        ("slide_id,label\na,x,y", "row 2 has 3 cells"),
        ('slide_id,label\n"a,1\nb,0', "cannot be read as a table"),
        ("slide_id,label,Label\na,0,1", "needs one `label` column, and has 2"),
        ("slide_id,label\na,1\na,0", "used 2 times"),
        ("slide_id,label\n,1", "row 2: `slide_id` is empty"),
        ("slide_id,split\na,fold1", "train, val or test"),
        ("slide_id,mpp\na,40x", "0.25 for a 40x"),
        ("slide_id,mpp\na,20", "`mpp` is '20'"),
        ("slide_id,path\na,gs://b/a.svs", "cannot use gs:// URIs"),
        ("slide_id\n" + "é" * 101, "longer than 200 bytes"),
        (
            "slide_id,patient_id,split\na,P1,train\nb,p1,test",
            r"P1 is in several splits: a \(train\), b",
        ),
        ("slide_id,path,split\na,x.svs,train\nb,./x.svs,test", "One slide is in several splits"),
        (
            "slide_id,split\nTCGA-AA-1234-01Z,train\nTCGA-AA-1234-11A,test",
            "Patient TCGA-AA-1234 is",
        ),
        ("slide_id,split\ntcga-aa-1234-01z,train\nTCGA-AA-1234-11A,test", "several splits"),
        ("slide_id,Patient Number,split\na,1,train\nb,1,test", "several splits"),
        ("slide_id,dataset\na,train\nb,test", "Call it `split`"),
    ],
    ids=range(19),
)
def test_a_wrong_table_is_refused_with_the_cause(text, message):
    with pytest.raises(CohortError, match=message):
        Cohort.read(write_text("c.csv", text))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_and_not_guessed(encoding):
    Path("c.csv").write_bytes("slide_id\nbiopsie-é".encode(encoding))
    with pytest.raises(CohortError, match="CSV UTF-8"):
        Cohort.read("c.csv")


def test_oversized_tables_are_refused_before_they_are_read():
    with Path("c.csv").open("wb") as file:
        file.truncate(300 << 20)
    with zipfile.ZipFile("c.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write("c.csv", "xl/sharedStrings.xml")
    for name in ("c.csv", "c.xlsx"):
        with pytest.raises(CohortError, match="over 256 MB"):
            Cohort.read(name)


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("0", "1"),
        ("0.0", "1.0"),
        ("Benign", "CANCER"),
        ("normal", "tumor"),
        ("Non-Cancer", "Cancer"),
        ("FALSE", "TRUE"),
    ],
)
def test_obvious_labels_have_the_right_positive_class(negative, positive):
    assert (binary_label(negative), binary_label(positive)) == (0, 1)


@pytest.mark.parametrize("labels", [("1", "2"), ("IDC", "ILC"), ("low", "high"), ("0", "1", "2")])
def test_other_labels_are_asked_about(labels):
    text = "slide_id,label\n" + "\n".join(f"s{label},{label}" for label in labels)
    (problem,) = label_problems(Cohort.read(write_text("c.csv", text)).slides)
    assert "labels: {cancer" in problem.message


@pytest.mark.parametrize("name", ["camelyon16.csv", "clam-cohort.csv", "tcga-brca.csv"])
def test_real_tables_that_use_our_column_names_need_no_yaml(samples, name):
    table = pd.read_csv(samples / "tables" / name, dtype=str)
    cohort = Cohort.read(samples / "tables" / name)
    assert [[s.patient_id, s.slide_id, s.label] for s in cohort] == table.to_numpy().tolist()
