"""The verbs that reach a cluster, and MLflow's pages."""

from typing import Annotated, Any

import typer

app = typer.Typer()

Cluster = Annotated[str, typer.Argument(help="The file given to `ray up`, or a dashboard's URL.")]

_NOT_SUBMITTED = ("submit", "follow", "jobs", "stop", "ui")


@app.command()
def submit(
    context: typer.Context,
    cluster: Cluster,
    words: Annotated[list[str], typer.Argument(metavar="-- VERB ...", help="The command to run.")],
    wait: Annotated[bool, typer.Option(help="Print its log, and exit as it does.")] = True,
) -> None:
    """Run a command on a cluster. Its sweep and cohort files are shipped, and slides never."""
    words = words[1:] if words[0] == "pcmil" and words[1:] else words
    root: Any = context.find_root()
    verbs = [verb for verb in root.command.list_commands(root) if verb not in _NOT_SUBMITTED]
    if words[0] not in verbs:
        raise typer.BadParameter(f"{words[0]!r} cannot be submitted. Give {', '.join(verbs)}.")
    # Parsed here too, so that a wrong call is refused before anything is sent.
    call = root.command.get_command(root, words[0]).make_context(words[0], words[1:], parent=root)

    from pcmil.cli.arguments import parse_settings
    from pcmil.cluster import jobs, packing

    parameters = parse_settings(call.params.get("settings")) | call.params
    raise typer.Exit(jobs.submit(cluster, packing.pack(words, parameters), wait))


@app.command()
def follow(
    cluster: Cluster,
    job: Annotated[str | None, typer.Argument(help="By default, the latest.")] = None,
) -> None:
    """Print a submitted job's log until it ends, and exit as it does."""
    from pcmil.cluster import jobs

    raise typer.Exit(jobs.follow(cluster, job))


@app.command("jobs")
def list_jobs(cluster: Cluster) -> None:
    """List the jobs that were submitted to a cluster."""
    from pcmil.cluster import jobs

    print("\n".join(jobs.describe(cluster)) or "No jobs yet.")


@app.command()
def stop(cluster: Cluster, job: Annotated[str, typer.Argument(help="As `jobs` lists it.")]) -> None:
    """Stop a submitted job. What it has finished is kept."""
    from pcmil.cluster import jobs

    jobs.stop(cluster, job)


@app.command()
def ui(
    cluster: Annotated[
        str | None, typer.Argument(help="The file given to `ray up`, for that cluster's runs.")
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
    browser: Annotated[bool, typer.Option(help="Open the page.")] = True,
) -> None:
    """Show the runs in MLflow, to this machine only."""
    from pcmil.cluster.ui import show

    show(port, browser, cluster)
