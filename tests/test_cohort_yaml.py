from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from builders import write_text

from pcmil import Cohort, PcmilError


def read(yaml, table="slide_id\na"):
    write_text("t.csv", table)
    return Cohort.read(write_text("c.yaml", yaml))


def touch(*names):
    for name in names:
        write_text(name)


@pytest.mark.parametrize(
    "pattern", ["s/{slide_id}.svs", "s/{slide_id}.*", "s/{slide_id}", "**/{slide_id}.svs"]
)
def test_each_id_finds_its_own_file(pattern):
    files = {
        "007": "007.svs",
        "7": "7.SVS",
        "a.1": "a.1.svs",
        "a.2.svs": "a.2.svs",
        "[x]*": "[x]*.svs",
    }
    touch(*(f"s/{name}" for name in files.values()), "s/007.xml", "s/x.svs")
    cohort = read(
        f"sources: [{{table: t.csv, slides: '{pattern}'}}]", "\n".join(["slide_id", *files, "a"])
    )
    assert {s.slide_id: s.path.name for s in cohort if s.path.exists()} == files


def test_annotations_are_found_for_ids_with_slashes_underscores_or_extensions():
    files = {"a/1": "G3_a/1.json", "d.svs": "G3_d.svs.json", "b_c": "G3_b_c.json"}
    touch(*files.values())
    yaml = "sources: [{table: t.csv, annotations: '{class}_{slide_id}.json'}]"
    for slide in read(yaml, "\n".join(["slide_id", *files])):
        (found,) = slide.annotations
        assert (found.path, found.class_name) == (Path(files[slide.slide_id]).resolve(), "G3")
    with pytest.raises(PcmilError, match="letter case alone"):
        read(yaml, "slide_id\nB_C")


def test_numeric_ids_that_pandas_padded_keep_their_splits():
    write_text("s.csv", ",train,val,test\n0,1,3.0,4.0\n1,2,,")
    cohort = read("sources: [{table: t.csv, splits: s.csv}]", "slide_id\n1\n2\n3\n4")
    assert [slide.split for slide in cohort] == ["train", "train", "val", "test"]


def test_a_wildcard_finds_a_file_whose_name_goes_on_after_the_id():
    touch("u1/a.uuid.svs", "u2/ab.uuid.svs")
    cohort = read("sources: [{table: t.csv, slides: '*/{slide_id}.*.svs'}]", "slide_id\na\nab")
    assert [slide.path.parent.name for slide in cohort] == ["u1", "u2"]


def test_columns_filters_labels_and_values_are_applied_and_sources_pooled():
    write_text("lab/t.csv", "slide_id,path,label\nz,z.svs,1")
    cohort = read(
        """
        include: lab/t.csv
        sources:
          - table: t.csv
            where: {Site: [north, "ea*"]}
            exclude: [{Scan: 4}, {site: north, grade: 9}]
            columns: {slide_id: Scan, label: Grade}
            values: {dataset: "lab-{Site}", mpp: 0.25}
            labels: {benign: no, cancer: [007, 9]}
        """,
        "Scan,Site,Grade\n1,North,no\n2,east,007\n3,south,no\n4,east,no\n5,north,9\n6,east,9",
    )
    assert [(s.slide_id, s.label, s.dataset, s.mpp) for s in cohort] == [
        ("1", "benign", "lab-North", 0.25),
        ("2", "cancer", "lab-east", 0.25),
        ("6", "cancer", "lab-east", 0.25),
        ("z", "1", None, None),
    ]
    assert cohort.slides[-1].path == Path("lab/z.svs").resolve()


@pytest.mark.parametrize(
    "splits",
    [
        ",train,val,test\n0,007,c,d.svs\n1,7,,",
        ",train,val,test\n007,True,False,False\n7,TRUE,FALSE,FALSE\nc,False,True,False\nd,False,False,True",
    ],
)
def test_both_kinds_of_clam_split_file_are_taken(splits):
    write_text("splits_0.csv", splits)
    cohort = read(
        "sources: [{table: t.csv, splits: splits_0.csv}]", "slide_id\n007\n7\nc.svs\nd\ne"
    )
    assert [slide.split for slide in cohort] == ["train", "train", "val", "test"]
    assert "1 slides of t.csv are not in splits_0.csv" in cohort.warnings[0]


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("source: []", "Did you mean `sources`"),
        ("sources: []", "lists no `sources`"),
        ("sources: [{tabel: t.csv}]", "`sources.0.tabel` is not a setting. Did you mean `table`"),
        ("sources: [{labels: {}}]", "needs `table`, `slides` or both"),
        ("sources: [{table: absent.csv}]", "absent.csv does not exist"),
        ("sources: [{table: t.csv, columns: {label: grade}}]", "needs one `grade` column"),
        ("sources: [{table: t.csv, where: {slide_id: b}}]", "gives no slides"),
        ("sources: [{table: t.csv, slides: '{id}.svs'}]", "needs one `id` column"),
        ("sources: [{table: t.csv, slides: '*/{slide_id}.svs'}]", "fits several files"),
        ("sources: [{table: t.csv, annotations: '{slide_id}.xml'}]", "fits no file"),
        ("sources: [{table: t.csv, values: {label: x}, labels: {cancer: y}}]", "'x' is not under"),
        ("sources: [{table: t.csv, classes: {tumor: a, normal: A}}]", "lists a twice"),
        ("sources: [{table: t.csv}, {table: t.csv}]", "used 2 times"),
        ("include: c.yaml", "each file once"),
    ],
    ids=range(14),
)
def test_a_wrong_cohort_file_is_refused_with_the_cause(yaml, message):
    touch("x/a.svs", "y/a.svs")
    with pytest.raises(PcmilError, match=message):
        read(yaml)


def test_a_real_table_without_a_header_is_refused_until_one_is_given(samples):
    table = samples / "tables/camelyon16-no-header.csv"
    with pytest.raises(PcmilError, match="`header`"):
        Cohort.read(table)
    cohort = read(f"sources: [{{table: {table}, header: [slide_id, label]}}]")
    assert [[s.slide_id, s.label] for s in cohort] == pd.read_csv(
        table, header=None, dtype=str
    ).values.tolist()


@pytest.mark.parametrize("name", ["clam-splits.csv", "clam-splits-bool.csv"])
def test_clams_real_split_files_are_taken(samples, name):
    tables = samples / "tables"
    cohort = read(f"sources: [{{table: {tables}/clam-cohort.csv, splits: {tables / name}}}]")
    expected = pd.read_csv(tables / "clam-splits.csv", index_col=0).count().to_dict()
    assert Counter(slide.split for slide in cohort) == expected
