"""A distillation's report.html and its tables."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version

import numpy as np
import pandas as pd

from pcmil.cohort.entry import Slide
from pcmil.distillation import summaries
from pcmil.distillation.alignment import NATIVE, TEACHER, Aligned
from pcmil.grid import CHILDREN, ZOOM
from pcmil.reports.spreadsheets import as_csv
from pcmil.reports.tables import as_text
from pcmil.storage import fingerprint, read_versioned, write_bytes, write_json
from pcmil.workflows import distillation_tables as made
from pcmil.workflows.deriving import Catalogue
from pcmil.workflows.distillation_folder import EXAMPLE_FILE, FORMAT, DistillationFolder
from pcmil.workflows.run_folder import EXPORTS, REPORT_FILE, REPORT_RECORD

TILES_A_DATASET, SLIDES_A_DATASET = 1000, 50  # for the energy by mode


def write_report(
    folder: DistillationFolder, slides: Sequence[Slide], catalogue: Catalogue
) -> list[str]:
    """Unless it is current. Return its files' paths in the folder."""
    record, scores = folder.record(), made.reconstruction(folder)
    source = fingerprint(version("pcmil"), record.model_dump(), scores.to_csv())
    note = folder.path / REPORT_RECORD
    earlier = read_versioned(note, FORMAT) if note.exists() else {"source": "", "files": []}
    if earlier["source"] == source and all((folder.path / n).exists() for n in earlier["files"]):
        return list(earlier["files"])
    from pcmil.reports import distillation_charts as charts  # matplotlib is slow to import
    from pcmil.reports.pages import data_uri, render_page

    means = made.by_seed(scores)
    tables = list(made.tables(means))
    training = [slide for slide in slides if record.roles[slide.patient] == "train"]
    left_out = [slide for slide in slides if record.roles[slide.patient] == "left out"]
    energy = _energy(training + left_out, catalogue, record.setup.cap)
    pictures = {"energy": charts.energy_chart(energy)} if len(energy) else {}
    if examples := dict(_examples(folder)):
        pictures["maps"] = charts.feature_maps(examples)
    page = render_page(
        "distillation.html",
        styles=["report.css"],
        verdict=made.verdict(means),
        record=record,
        unfinished=[each.label for each in record.students if not folder.finished(each)],
        tables=tables,
        pictures={name: data_uri(svg, "image/svg+xml") for name, svg in pictures.items()},
    )
    files = {REPORT_FILE: page, "reconstruction.csv": as_csv(scores), "energy.csv": as_csv(energy)}
    files |= {f"{EXPORTS}/{n}": text for table in tables for n, text in table.files().items()}
    for name in earlier["files"]:
        if name.startswith(f"{EXPORTS}/") and name.count("/") == 1:
            (folder.path / name).unlink(missing_ok=True)
    for name, content in files.items():
        write_bytes(folder.path / name, content)
    write_json(note, {"format": FORMAT, "source": source, "files": list(files)})
    return list(files)


def headlines(folder: DistillationFolder) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The tables of the slides that are furthest from training, and the verdict."""
    means = made.by_seed(made.reconstruction(folder))
    furthest = dict(list(means.items())[:1])
    return {table.title: table.frame for table in made.tables(furthest)}, made.verdict(means)


def summary_of(folder: DistillationFolder) -> str:
    shown, verdict = headlines(folder)
    encoders = [
        f"For `extract`, {each.label} is --encoder adapted:{folder.home(each)}"
        for each in folder.record().students
        if each.is_encoder and folder.finished(each)
    ]
    ending = [*verdict, *encoders, f"Report: {folder.path / REPORT_FILE}"]
    return "\n\n".join(filter(None, [as_text(shown), "\n".join(ending)]))


def _energy(slides: Sequence[Slide], catalogue: Catalogue, cap: int | None) -> pd.DataFrame:
    by_dataset, rng = defaultdict(list), np.random.default_rng(0)
    for slide in sorted(slides, key=lambda slide: fingerprint(slide.slide_id)):
        by_dataset[slide.dataset].append(slide.slide_id)
    stores, samples = {role: catalogue.source(role).store for role in (NATIVE, TEACHER)}, []

    def children(name: str, most: int) -> np.ndarray:
        every = Aligned(lambda role: stores[role].read(name), "complete", cap).children
        return every[rng.permutation(len(every))[:most]]

    for names in (names[:SLIDES_A_DATASET] for names in by_dataset.values()):
        own = np.concatenate([children(n, math.ceil(TILES_A_DATASET / len(names))) for n in names])
        samples += [own[:TILES_A_DATASET]] if len(own) else []
    down, across = np.divmod(np.arange(CHILDREN), ZOOM)
    widths = {"all": samples, "projected": list(map(summaries.projected, samples))}
    panels = [
        pd.DataFrame(
            {"channels": name, "down": down, "across": across}
            | summaries.energy_by_mode(own, np.random.default_rng(0))
        )
        for name, own in widths.items()
        if own
    ]
    return pd.concat(panels) if panels else pd.DataFrame()


def _examples(folder: DistillationFolder) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Of each student's lowest seed."""
    students = [each for each in folder.record().students if folder.finished(each)]
    for name in dict.fromkeys(each.name for each in students):
        first = min((each for each in students if each.name == name), key=lambda each: each.seed)
        with np.load(io.BytesIO((folder.home(first) / EXAMPLE_FILE).read_bytes())) as arrays:
            yield name, dict(arrays)
