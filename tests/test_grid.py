import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcmil.grid import Lattice

resolutions = st.floats(0.1, 1.0)


@pytest.mark.parametrize(("context", "tiles"), [("1mm", 64), ("2mm", 256), ("4mm", 1024)])
@given(mpp=resolutions)
def test_a_full_region_holds_as_many_tiles_as_in_the_paper(context, tiles, mpp):
    lattice = Lattice(128, mpp)
    cells = np.stack(np.meshgrid(np.arange(320, 384), np.arange(64)), -1).reshape(-1, 2)
    regions = lattice.regions(lattice.corners(cells), context)
    assert set(np.unique(regions, axis=0, return_counts=True)[1]) == {tiles}


@given(mpp=resolutions, corner=st.tuples(st.integers(0, 300_000), st.integers(0, 300_000)))
def test_regions_nest_even_for_tiles_off_the_lattice(mpp, corner):
    small, middle, large = (
        Lattice(128, mpp).regions(np.array([corner]), context) for context in ("1mm", "2mm", "4mm")
    )
    assert (small // 2 == middle).all()
    assert (middle // 2 == large).all()


@given(mpp=resolutions, column=st.integers(0, 1500))
def test_the_lattice_does_not_drift(mpp, column):
    x = Lattice(128, mpp).corners(np.array([[column, 0]]))[0, 0]
    assert abs(x * mpp - 128 * column) <= mpp / 2 + 1e-6


def test_a_tile_belongs_to_the_region_that_holds_its_centre():
    corners = np.array([[1919, 0], [1921, 0]])
    assert Lattice(128, 0.5).regions(corners, "1mm")[:, 0].tolist() == [0, 1]


def test_cells_cover_a_rectangle_that_is_no_multiple_of_the_tile():
    assert Lattice(128, 0.5).cells_over(300, 0, 213, 257).tolist() == [
        [1, 0],
        [2, 0],
        [1, 1],
        [2, 1],
    ]
