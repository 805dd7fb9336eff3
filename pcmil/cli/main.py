"""The verbs. Each imports its work inside, so that `--help` is quick."""

import atexit
import gc
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

import pcmil
from pcmil.cli import arguments as a
from pcmil.cli import cluster, distillation, prediction
from pcmil.errors import PcmilError

app = typer.Typer(
    help="From whole-slide images to a cancer model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("pcmil-demo")) -> None:
    """Take a small synthetic cohort from slides to the table and a map."""
    from pcmil.reports.console import say
    from pcmil.settings import shipped_files
    from pcmil.storage import local_path
    from pcmil.workflows.demo import INPUT_PX, SLIDES, make_demo_cohort

    say(f"Drawing {SLIDES} synthetic slides in {folder}.")
    cohort, out = make_demo_cohort(local_path(folder)), folder / "runs" / "synthetic-demo"
    store = folder / "features"
    pcmil.sweep(
        shipped_files("sweeps")["demo"], cohort, store, out, encoder="resnet18", input_px=INPUT_PX
    )
    print(pcmil.report(out))
    pcmil.predict(out, [cohort, store], folder / "maps", split="test", context="1mm")
    print("\nThese slides are synthetic, so the scores say nothing about real tissue.")
    say(f"For maps of the test slides, open {folder / 'maps' / 'index.html'}.")
    say("To compare the trials in a browser, run `pcmil ui`.")


@app.command()
def check(
    cohort: a.Cohort,
    settings: a.Settings = None,
    slides: Annotated[bool, typer.Option(help="Open each slide and find its tissue.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Report all that is wrong with a cohort, and what it would give, before any embedding."""
    findings = pcmil.check(cohort, slides, **a.parse_settings(settings))
    print(json.dumps(findings.as_dict()) if as_json else findings)
    raise typer.Exit(0 if findings.ok else 1)


@app.command()
def recipe(name: Annotated[str, typer.Argument(help="Such as panda or camelyon16.")]) -> None:
    """Print the cohort YAML for a public dataset, to be saved in that dataset's folder."""
    from pcmil.settings import shipped_files

    recipes = shipped_files("recipes")
    if name.lower() not in recipes:
        raise typer.BadParameter(f"Choose from {', '.join(recipes)}.")
    print(recipes[name.lower()].read_text(encoding="utf-8"), end="")


@app.command()
def encoders() -> None:
    """List the tile encoders, with their width, licence and gating."""
    print(f"{'Name':15}Width  Parameters  Gated  Licence")
    for each in pcmil.encoders().itertuples():
        size, gated = f"{each.million_parameters:,.0f}M", "yes" if each.gated else "no"
        print(f"{each.name:15}{each.width:5}{size:>12}  {gated:7}{each.licence}")
    print("\n--encoder also takes timm:NAME and hf:OWNER/NAME.")


@app.command()
def extract(
    cohort: a.Cohort,
    store: a.Store,
    encoder: a.Encoder = None,
    weights: a.Weights = None,
    mpp: a.Mpp = None,
    input_px: a.InputPx = None,
    min_tissue: a.MinTissue = None,
    trust_remote_code: a.TrustRemoteCode = False,
) -> None:
    """Embed each slide's tiles into a feature store. Does only what is missing or stale."""
    options = {"weights": weights, "mpp": mpp, "input_px": input_px, "min_tissue": min_tissue}
    pcmil.extract(cohort, store, encoder, trust_remote_code=trust_remote_code, **options)


@app.command("import")
def import_features(
    cohort: a.Cohort,
    source: Annotated[str, typer.Argument(help="A folder of .h5 files, searched at any depth.")],
    store: a.Store,
    encoder: Annotated[str | None, typer.Option(help="Its name, if the files do not say.")] = None,
    units: Annotated[
        str | None, typer.Option(help="Of the coordinates, if not said: px, um, or µm a unit.")
    ] = None,
    tile_px: Annotated[int | None, typer.Option(help="A tile's side in level-0 pixels.")] = None,
    tile_um: Annotated[float | None, typer.Option(help="Or a tile's side in µm.")] = None,
) -> None:
    """Make a store from TRIDENT's, CLAM's or STAMP's features."""
    pcmil.import_features(
        cohort, source, store, encoder=encoder, units=units, tile_px=tile_px, tile_um=tile_um
    )


@app.command()
def export(store: a.Store, folder: Annotated[str, typer.Argument(metavar="DIR")]) -> None:
    """Write a store's features in TRIDENT's layout."""
    print(pcmil.export_features(store, folder))


@app.command()
def train(cohort: a.Cohort, store: a.Store, out: a.Out, settings: a.Settings = None) -> None:
    """Train one model and print its scores in each context."""
    pcmil.train(cohort, store, out, **a.parse_settings(settings))
    print(pcmil.report(out))


@app.command()
def sweep(
    sweep: Annotated[str, typer.Argument(help="A YAML file, or a shipped sweep such as `alpha`.")],
    cohort: a.Cohort,
    store: a.Store,
    out: a.Out,
    settings: a.Settings = None,
    encoder: a.Encoder = None,
    weights: a.Weights = None,
    mpp: a.Mpp = None,
    input_px: a.InputPx = None,
    min_tissue: a.MinTissue = None,
    trust_remote_code: a.TrustRemoteCode = False,
    gpus_per_trial: a.GpusPerTrial = 1,
) -> None:
    """Extract what the store lacks, run a grid of trials, and print the table."""
    options = {"encoder": encoder, "weights": weights, "mpp": mpp, "input_px": input_px}
    options |= {"min_tissue": min_tissue, "gpus_per_trial": gpus_per_trial}
    options |= {"trust_remote_code": trust_remote_code}
    pcmil.sweep(sweep, cohort, store, out, **(options | a.parse_settings(settings)))
    print(pcmil.report(out))


@app.command()
def report(out: a.Out, split: Annotated[str, typer.Option(help="test or val.")] = "test") -> None:
    """Print a run folder's table again, and rebuild its report.html if that is stale."""
    print(pcmil.report(out, split))


app.add_typer(prediction.app)
app.add_typer(distillation.app)
app.add_typer(cluster.app)


def main() -> None:
    atexit.register(gc.freeze)  # or Python ends with a second's search for garbage in torch
    try:
        app()
    except (PcmilError, OSError) as error:
        from pcmil.reports.console import complain

        complain(str(error))
        sys.exit(1)
