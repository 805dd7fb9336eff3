"""The verbs that work at 5x."""

from typing import Annotated, Any

import typer

import pcmil
from pcmil.cli import arguments as a

app = typer.Typer()


@app.command()
def distill(
    cohort: a.Cohort,
    store: Annotated[str, typer.Argument(help="The 20x store, which is filled as needed.")],
    out: Annotated[str, typer.Argument(help="The folder to write. `sweep` takes it as a store.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as leave_out=NAME or students=direct."),
    ] = None,
    coarse: Annotated[
        str | None, typer.Option(metavar="STORE", help="The 5x store. Default: one within OUT.")
    ] = None,
    encoder: a.Encoder = None,
    weights: a.Weights = None,
    input_px: a.InputPx = None,
    trust_remote_code: a.TrustRemoteCode = False,
    gpus_per_trial: a.GpusPerTrial = 1,
) -> None:
    """Teach 5x features what the 20x ones hold, and print how well they learnt it."""
    options: dict[str, Any] = {
        "coarse": coarse,
        "encoder": encoder,
        "weights": weights,
        "input_px": input_px,
    }
    options |= {"gpus_per_trial": gpus_per_trial, "trust_remote_code": trust_remote_code}
    pcmil.distill(cohort, store, out, **(options | a.parse_settings(settings)))
    print(pcmil.report(out))


@app.command()
def scout(
    model: Annotated[str, typer.Argument(help="A run folder, or a model's folder.")],
    cohort: a.Cohort,
    store: Annotated[str, typer.Argument(help="The 20x store that the model learnt from.")],
    coarse: Annotated[str, typer.Argument(help="A 5x store to fill, or `distill`'s folder.")],
    settings: a.Settings = None,
    sensitivity: Annotated[
        float, typer.Option(help="The share of the 20x model's cancer calls to keep.")
    ] = 0.98,
    trust_remote_code: a.TrustRemoteCode = False,
) -> None:
    """Train the 5x model, and fit the band, that `predict --fast` needs."""
    options = {"sensitivity": sensitivity, "trust_remote_code": trust_remote_code}
    table = pcmil.scout(model, cohort, store, coarse, **(options | a.parse_settings(settings)))
    print(
        f"On the {len(table):,} validation slides, which fitted the band, --fast zooms in on "
        f"{table['zoomed_tiles'].sum() / table['tiles'].sum():.1%} of the tiles and agrees with "
        f"full prediction on {(table['decision'] == table['full_decision']).sum():,}."
    )
