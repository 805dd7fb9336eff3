"""How derived features are named: terms joined by `+`, as in `x+direct` or `b+m~+3zero~`."""

import re
from dataclasses import dataclass

from pcmil.grid import CHILDREN

MAX_TERMS = 16
SPATIAL_MODES = 3
PROJECTED_WIDTH = 192

FORMS = ("direct", "residual")
VARIANTS = ("random", "mlp", "spatial", "grid", "corrected", "untrained")
ADAPTATIONS = ("encoder", "encoder-flow", "encoder-flow-individual")

CONTROLS = ("s-random", "s-permuted")
ON_THE_FINE_LATTICE = ("h", "m16")
# How many vectors each term is, of the encoder's own width.
_OF_THE_TEACHER = {"m": 1, "s": SPATIAL_MODES, "children": CHILDREN}
_OF_THE_TEACHER |= dict.fromkeys(CONTROLS, SPATIAL_MODES) | dict.fromkeys(ON_THE_FINE_LATTICE, 1)
_OF_THE_COARSE_TILE = ("x", "b", "grid", "zero")


@dataclass(frozen=True)
class Term:
    name: str
    part: str = ""  # `s` of a predictor, or `head` of an adapted encoder
    repeats: int = 1
    is_projected: bool = False

    def __str__(self) -> str:
        return f"{self.repeats if self.repeats > 1 else ''}{self.stem}{'~' * self.is_projected}"

    @property
    def stem(self) -> str:
        return f"{self.name}.{self.part}" if self.part else self.name

    @property
    def needs_teacher(self) -> bool:
        return self.name in _OF_THE_TEACHER

    @property
    def is_student(self) -> bool:
        return not (self.needs_teacher or self.name in _OF_THE_COARSE_TILE)

    @property
    def is_seeded(self) -> bool:
        return self.is_student or self.name in CONTROLS

    @property
    def vectors(self) -> int:
        return SPATIAL_MODES if self.part == "s" else _OF_THE_TEACHER.get(self.name, 1)


def student_name(text: str) -> str:
    """One spelling for each thing that `distill` can train."""
    form, *variants = re.split(r"[-_]", text.strip().lower())
    if (whole := "-".join([form, *variants])) in ADAPTATIONS:
        return whole
    if form not in FORMS or not set(variants) <= set(VARIANTS):
        raise ValueError(
            f"{text[:80]!r} is no student. Write direct or residual, with any of "
            f"{', '.join('-' + each for each in VARIANTS)}; or {', '.join(ADAPTATIONS)}"
        )
    return "-".join([form, *(each for each in VARIANTS if each in variants)])


def terms_of(inputs: str) -> list[Term]:
    terms = [_term(text.strip().lower()) for text in inputs.split("+", MAX_TERMS)]
    if sum(term.repeats for term in terms) > MAX_TERMS:
        raise ValueError(f"it may have at most {MAX_TERMS} terms, repeats included")
    if len(terms) > 1 and any(term.name in ON_THE_FINE_LATTICE for term in terms):
        raise ValueError("h and m16 have 16 tiles for each of the others', so they stand alone")
    return terms


def spell_inputs(inputs: object) -> str | None:
    return "+".join(map(str, terms_of(str(inputs)))) if inputs else None


def _term(text: str) -> Term:
    known = [*_OF_THE_COARSE_TILE, *_OF_THE_TEACHER]
    match = re.fullmatch(r"([1-9]\d?)?([a-z][\w-]*)(?:\.(\w+))?(~)?", text)
    if not match or not (match[2] in known or match[2].startswith((*FORMS, ADAPTATIONS[0]))):
        raise ValueError(
            f"{text[:80]!r} is no term. Join any of {', '.join(known)} and the names of students "
            "with +"
        )
    name = match[2] if match[2] in known else student_name(match[2])
    term = Term(name, match[3] or "", int(match[1] or 1), bool(match[4]))
    parts = ["", *["head"] * (name in ADAPTATIONS), *["s"] * ("spatial" in name.split("-"))]
    if term.part not in parts:
        raise ValueError(
            f"{name} has no .{term.part}. A -spatial predictor has .s, and an encoder has .head"
        )
    if term.is_projected and name in ("b", "grid"):
        raise ValueError(f"{name} cannot be projected. Leave out its ~")
    return term
