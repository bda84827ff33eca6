import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ccsgd_jax._train._selection import select

USUAL, OTHER = np.random.default_rng(0).normal(size=(2, 400))
USUAL, OTHER = 2 + USUAL, OTHER - OTHER.mean()  # Each has a standard error near 0.05.


def test_the_later_of_two_alike_is_picked():
    assert select([USUAL, USUAL + 0.01 + OTHER / 2], USUAL) == (0, 1)
    assert select([USUAL, USUAL + 0.04 + OTHER / 2], USUAL) == (0, 0)


def test_differences_are_paired():
    assert select([USUAL, USUAL + 0.01], USUAL).pick == 0
    assert select([USUAL, USUAL + 0.01], USUAL, trusted=True).pick == 1


def test_a_lucky_outlier_does_not_win():
    lucky = USUAL + 0.3 - 1000 * (np.arange(400) == 0)
    assert lucky.mean() < USUAL.mean() - 1
    assert select([USUAL, lucky], USUAL) == (0, 0)


def test_an_impossible_score_loses():
    assert select([USUAL, USUAL - 100], USUAL).pick == 1
    assert select([USUAL, USUAL - 100], USUAL, floor=0).pick == 0
    assert select([USUAL[:1], USUAL[:1] - 100], USUAL[:1], floor=0).pick == 0


def test_what_is_not_finite_is_never_picked():
    for bad in (np.nan, -np.inf, np.inf):
        spoilt = np.append(USUAL[1:], bad)
        assert select([spoilt, USUAL + 9, spoilt], spoilt) == (1, 1)
        assert select([spoilt, spoilt], USUAL) == (0, 0)


@given(st.integers(0, 999), st.integers(2, 50), st.sampled_from([2.0**-20, 2.0**20]))
def test_the_units_of_the_loss_do_not_matter(seed, rows, scale):
    terms = np.random.default_rng(seed).normal(size=(5, rows))
    choice, moved = select(terms, terms[0]), scale * (terms + 3)
    assert choice == select(moved, moved[0])
    assert choice.best <= choice.pick
