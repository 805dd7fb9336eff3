"""Messages and progress. They go to stderr, so stdout holds only results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

SECONDS_BETWEEN_LOG_LINES = 30

# Markup is off because slide ids and paths may hold brackets.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    _console.print(message)


def warn(message: str) -> None:
    _console.print(f"Warning: {message}", style="yellow")


def complain(message: str) -> None:
    _console.print(message, style="red")


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished work: a bar on a terminal, or lines in a log.

    With a `total` of 0 it shows nothing.
    """
    columns = (TextColumn(title), BarColumn(20), TextColumn("{task.description}"))
    bar = Progress(
        *columns,
        console=_console,
        refresh_per_second=2,
        disable=not (total and _console.is_terminal),
    )
    task = bar.add_task(f"0/{total:,} {unit}", total=total)
    start = logged = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, logged
        if not total:
            return
        done, now = done + amount, time.monotonic()
        rate = max(done, 1) / max(now - start, 1e-3)
        speed = f"{rate:,.1f} {unit}/s" if rate >= 1 else f"{60 * rate:.1f} {unit}/min"
        left = timedelta(seconds=round((total - done) / rate))
        status = f"{done:,}/{total:,} {unit}, {speed}, {left} left"
        bar.update(task, completed=done, description=status)
        if bar.disable and (done == total or now - logged > SECONDS_BETWEEN_LOG_LINES):
            logged = now
            say(f"{title}: {status}")

    with bar:
        yield advance
