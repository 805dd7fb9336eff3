"""Derived features: the recipe of some `inputs`, and a slide's shard of it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from pcmil.distillation import summaries
from pcmil.distillation.alignment import GRID, NATIVE, SECOND, TEACHER, Aligned
from pcmil.errors import StoreError
from pcmil.features.inputs import (
    ADAPTATIONS,
    ON_THE_FINE_LATTICE,
    PROJECTED_WIDTH,
    Term,
    terms_of,
)
from pcmil.features.recipe import Derivation, Recipe, Tissue
from pcmil.features.shard import Shard
from pcmil.grid import CHILDREN, TILE_MPP, children_of
from pcmil.storage import fingerprint

Predict = Callable[[np.ndarray], np.ndarray]  # (tiles, inputs) to (tiles, vectors, width)


def roles_of(terms: Sequence[Term], tissue: Tissue, has_second: bool) -> list[str]:
    """The stores that these terms are computed from."""
    roles = [NATIVE, *[TEACHER] * (tissue == "complete")]
    for term in terms:
        roles += [SECOND] * (term.name == "b" and has_second)
        roles += [GRID] * (GRID in term.name.split("-"))
        roles += [term.stem] * (term.name in ADAPTATIONS)
    return list(dict.fromkeys(roles))


def is_predicted(term: Term) -> bool:
    return term.is_student and term.name not in ADAPTATIONS


def inputs_of(student: str) -> str:
    return "x+grid" if GRID in student.split("-") else "x"


def targets_of(student: str) -> str:
    """They start with the mean."""
    if student.endswith("individual"):
        return "m+children"
    return "m+s" if "spatial" in student.split("-") else "m"


def derived_recipe(derivation: Derivation) -> Recipe:
    terms, native = terms_of(derivation.inputs), derivation.sources[NATIVE]
    values = {
        "width": sum(term.repeats * _width(term, derivation.sources) for term in terms),
        "mpp": TILE_MPP if terms[0].name in ON_THE_FINE_LATTICE else native.mpp,
        "derived": derivation,
    }
    return native.model_copy(update=values)


def derive(recipe: Recipe, slide: Aligned, predictors: Mapping[str, Predict]) -> Shard:
    """A predictor's context is the tiles that are kept, so no other tissue has a say."""
    assert recipe.derived
    terms, lattice, cells = terms_of(recipe.derived.inputs), slide.info.lattice, slide.cells
    if terms[0].name in ON_THE_FINE_LATTICE:
        lattice, cells = lattice.finer, children_of(cells)

    @cache  # a mean and its detail come from one pass
    def predict(name: str) -> np.ndarray:
        given = np.hstack([slide.coarse(role) for role in inputs_of(name).split("+")])
        return predictors[name](given)

    blocks = []
    for term in terms if len(cells) else ():
        vectors = _vectors(term, slide, recipe.derived, predict)
        block = summaries.projected(vectors) if term.is_projected else vectors
        blocks += term.repeats * [block.reshape(len(cells), -1)]
    with np.errstate(over="ignore"):
        features = np.hstack(blocks or [np.empty((0, recipe.width))], dtype=np.float16)
    if not np.isfinite(features).all():
        raise StoreError(
            f"{recipe.derived.inputs} of {slide.info.slide.slide_id} is too large for float16. "
            "Leave out any ~, or distil again with a lower `lr`."
        )
    info = slide.info
    return Shard.of(recipe, info.slide, lattice.corners(cells), features, info.unreadable_tiles)


def _width(term: Term, sources: Mapping[str, Recipe]) -> int:
    if term.name == "b":
        return sum(sources[role].width for role in (NATIVE, SECOND) if role in sources)
    if term.name == GRID:
        return sources[GRID].width
    return term.vectors * (PROJECTED_WIDTH if term.is_projected else sources[NATIVE].width)


def _vectors(
    term: Term, slide: Aligned, derivation: Derivation, predict: Callable[[str], np.ndarray]
) -> np.ndarray:
    if is_predicted(term):
        predicted = predict(term.name)
        return predicted[:, 1:] if term.part else predicted[:, :1]
    if term.needs_teacher:
        mark = int(fingerprint(slide.info.identity), 16)
        rng = np.random.default_rng([derivation.seed or 0, mark])
        return _of_the_teacher(term.name, slide.children, rng)
    if term.name == "b":
        return np.hstack([slide.coarse(r) for r in (NATIVE, SECOND) if r in derivation.sources])
    return np.zeros_like(slide.coarse(NATIVE)) if term.name == "zero" else slide.coarse(term.stem)


def _of_the_teacher(name: str, children: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if name in ("h", "children"):
        return children
    low = summaries.low_modes(
        summaries.permuted(children, rng) if name == "s-permuted" else children
    )
    if name in ("m", "m16"):
        return low[:, :1].repeat(CHILDREN if name == "m16" else 1, axis=1)
    return summaries.redirected(low[:, 1:], rng) if name == "s-random" else low[:, 1:]
