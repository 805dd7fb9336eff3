"""Keep a run folder's report up to date."""

from contextlib import ExitStack, suppress
from importlib.metadata import version

from pcmil.errors import StorageError, StoreError
from pcmil.reports.console import warn
from pcmil.storage import exclusive, fingerprint, sha256_of
from pcmil.workflows.estimates import Estimates
from pcmil.workflows.results import Results
from pcmil.workflows.rows import Rows
from pcmil.workflows.run_folder import NEXT_FILE, ReportRecord
from pcmil.workflows.verdict import verdict


def write_report(results: Results) -> ReportRecord:
    """Unless it is current. The caller holds the folder's lock."""
    if current := _current(results):
        return current
    from pcmil.workflows.report_page import report_files  # matplotlib is slow to import

    rows, estimates = Rows(results), Estimates(results)
    opening = verdict(results, rows, estimates)
    files = report_files(results, rows, estimates, opening)
    return results.folder.replace_report(_source(results), opening, files)


def refresh_report(results: Results) -> ReportRecord:
    """Where the folder is read-only or busy, the record has the verdict and no files."""
    if current := _current(results):
        return current
    with ExitStack() as lock:
        try:
            lock.enter_context(exclusive(results.folder.path))
            return write_report(results)
        except (StoreError, StorageError, OSError) as error:
            warn(f"The report's files were not written: {error}")
    opening = verdict(results, Rows(results), Estimates(results))
    return ReportRecord(source=_source(results), verdict=opening, files={})


def _current(results: Results) -> ReportRecord | None:
    record, folder = results.folder.report(), results.folder.path
    with suppress(OSError):
        is_ours = record and record.source == _source(results)
        if (
            record
            and is_ours
            and all(sha256_of([folder / n]) == s for n, s in record.files.items())
        ):
            return record
    return None


def _source(results: Results) -> str:
    """All that the report is made from, less the folder's own name."""
    suggestions = results.folder.path / NEXT_FILE
    return fingerprint(
        version("pcmil"),
        results.run.model_dump(exclude={"title"}),
        {trial.id: record.model_dump() for trial, record in results.records.items()},
        suggestions.exists() and sha256_of([suggestions]),
    )
