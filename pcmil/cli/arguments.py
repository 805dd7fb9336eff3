"""Arguments that several verbs share. Paths stay text, so that a URI is seen for what it is."""

from typing import Annotated

import typer

Cohort = Annotated[str, typer.Argument(help="A table of slides, or a cohort YAML.")]
Store = Annotated[str, typer.Argument(help="The feature store's folder.")]
Out = Annotated[str, typer.Argument(help="The run folder.")]
Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as alpha=80/12/4/4 or epochs=3."),
]
Encoder = Annotated[
    str | None,
    typer.Option(
        help="One of `pcmil encoders`, timm:NAME or hf:OWNER/NAME. Default: the store's, or uni2-h."
    ),
]
Weights = Annotated[str | None, typer.Option(help="A local file or folder of weights.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let an hf: encoder run its own Python code.")
]
Mpp = Annotated[float | None, typer.Option(help="The tiles' µm/px. Default: the store's, or 0.5.")]
InputPx = Annotated[
    int | None, typer.Option(help="The encoder's input size. Default: the store's, or its own.")
]
MinTissue = Annotated[
    float | None, typer.Option(help="The share of a tile that must be tissue. Default: 0.25.")
]
GpusPerTrial = Annotated[float, typer.Option(help="0.25 runs four trials on a GPU.")]

_POSITIONAL = ("sweep", "cohort", "store", "out", "slides", "model", "coarse")
_OPTIONS = ("gpus_per_trial", "trust_remote_code", "sensitivity")


def parse_settings(pairs: list[str] | None) -> dict[str, str]:
    settings = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        key = key.strip().lower().replace("-", "_")
        if not (key and equals) or key in settings or key in (*_POSITIONAL, *_OPTIONS):
            raise typer.BadParameter(
                f"{pair!r} should be a training setting, given once as KEY=VALUE: epochs=3."
            )
        settings[key] = value
    return settings
