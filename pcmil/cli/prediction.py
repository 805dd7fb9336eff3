"""The verbs that use a trained model."""

from typing import Annotated

import typer

import pcmil
from pcmil.cli import arguments as a

MOST_PRINTED = 30

app = typer.Typer()

Model = Annotated[str, typer.Argument(help="A model or run folder, runs:/ID or models:/NAME/1.")]
Slides = Annotated[list[str], typer.Argument(help="Slides, folders, cohorts or feature stores.")]
Out = Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")]
Ensemble = Annotated[
    bool, typer.Option("--ensemble", help="Average the seeds and folds of a run's winner.")
]
Split = Annotated[str | None, typer.Option(help="Only this split of a cohort.")]
Context = Annotated[str, typer.Option(help="The regions that are drawn: 4mm, 2mm or 1mm.")]
Threshold = Annotated[float, typer.Option(help="Outline regions from this probability.")]


@app.command()
def predict(
    model: Model,
    slides: Slides,
    out: Out,
    others: Annotated[
        list[str] | None, typer.Option("--with", metavar="MODEL", help="Average with this one.")
    ] = None,
    ensemble: Ensemble = False,
    split: Split = None,
    mpp: Annotated[
        float | None, typer.Option(help="The slides' µm/px, in place of theirs.")
    ] = None,
    fast: Annotated[
        bool, typer.Option("--fast", help="Use 20x only where 5x is in doubt. Run `scout` first.")
    ] = False,
    maps: Annotated[bool, typer.Option(help="Write a PNG, GeoJSON and page a slide.")] = True,
    context: Context = "2mm",
    threshold: Threshold = 0.9,
    weights: a.Weights = None,
    trust_remote_code: a.TrustRemoteCode = False,
) -> None:
    """Give each slide a probability, and maps that show where."""
    from pcmil.reports.console import say

    table = pcmil.predict(
        [model, *(others or ())],
        slides,
        out,
        ensemble=ensemble,
        split=split,
        mpp=mpp,
        fast=fast,
        maps=maps,
        context=context,
        threshold=threshold,
        weights=weights,
        trust_remote_code=trust_remote_code,
    )
    shown = table.dropna(axis=1, how="all")
    print(shown.to_string(index=False, na_rep="", float_format="%.3f", max_rows=MOST_PRINTED))
    if "zoomed_tiles" in table:
        say(f"{table['zoomed_tiles'].sum() / table['tiles'].sum():.1%} of the tiles were zoomed.")
    say(f"See {'index.html' if maps else 'predictions.csv'} in {out}.")


@app.command()
def compare(
    model: Model,
    slides: Slides,
    out: Out,
    others: Annotated[
        list[str] | None, typer.Option("--against", metavar="MODEL", help="Draw this one too.")
    ] = None,
    outlines: Annotated[
        str | None, typer.Option(metavar="DIR", help="Exhaustive outlines, named as the slides.")
    ] = None,
    ensemble: Ensemble = False,
    split: Split = None,
    context: Context = "2mm",
    threshold: Threshold = 0.9,
    weights: a.Weights = None,
    trust_remote_code: a.TrustRemoteCode = False,
) -> None:
    """Draw models side by side, with their agreement with exhaustive outlines."""
    table = pcmil.compare(
        [model, *(others or ())],
        slides,
        out,
        outlines=outlines,
        ensemble=ensemble,
        split=split,
        context=context,
        threshold=threshold,
        weights=weights,
        trust_remote_code=trust_remote_code,
    )
    print(table.to_string(index=False, na_rep="n/a", float_format=lambda v: f"{100 * v:.1f}"))


@app.command()
def register(out: a.Out, name: Annotated[str, typer.Argument(help="Its name there.")]) -> None:
    """Register a run's best model in MLflow, and print its address."""
    print(pcmil.register(out, name))
