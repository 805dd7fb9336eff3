"""Errors that a user can act on. Each message gives the thing, the value and the remedy."""

from collections.abc import Iterable, Mapping
from typing import Any

MOST_SHOWN = 20  # problems in one message
GET_CLUSTER_EXTRA = "In pcmil's folder, run `pip install -e '.[cluster]'`."


class PcmilError(Exception):
    """Base of every refusal. The CLI prints it without a traceback."""


class CohortError(PcmilError):
    """A cohort table, its splits or its annotations cannot be used as they are."""


class SettingsError(PcmilError):
    """A setting or a settings file is wrong."""


class SlideError(PcmilError):
    """One slide cannot be used. Others are unaffected."""


class UnreadableAreaError(SlideError):
    """Part of a slide cannot be decoded. The rest may be fine."""


class EncoderError(PcmilError):
    """An encoder or its weights cannot be had."""


class StoreError(PcmilError):
    """A feature store, run folder or model is missing, damaged or made in another way."""


class StorageError(PcmilError):
    """A server or a disk cannot be used. It says nothing of the files there, which may be fine."""


class DiskFullError(StorageError, OSError):
    """It ends a command, since all the work that is left would fail in the same way."""

    _MARK = " is full, so "

    @classmethod
    def of(cls, folder: object, path: object, remedy: str) -> "DiskFullError":
        return cls(f"The disk of {folder}{cls._MARK}{path} was not written. {remedy}")

    @classmethod
    def is_told_by(cls, reason: str) -> bool:
        """Workers report their failures as text."""
        return cls._MARK in reason


class IncompleteError(PcmilError):
    """Some slides or trials failed. Those that finished are saved."""

    reasons: Mapping[str, str] = {}  # by slide
    table: Any = None  # from `predict`: every slide's row

    @classmethod
    def of_slides(cls, reasons: Mapping[str, str], total: int) -> "IncompleteError":
        lines = [f"  {slide_id}: {reason}" for slide_id, reason in reasons.items()]
        if len(lines) > MOST_SHOWN:
            lines[MOST_SHOWN:] = [f"  Also {listing(list(reasons)[MOST_SHOWN:])}."]
        advice = "Mend them or remove them from the cohort, then run this again."
        error = cls("\n".join([f"{len(reasons):,} of {total:,} slides failed. {advice}", *lines]))
        error.reasons = reasons
        return error


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, PcmilError) else f"{type(error).__name__}: {error}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(items: Iterable[object], most: int = 8) -> str:
    """Name a few items and count the rest, so that a message stays short."""
    names = [str(item)[:200] for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
