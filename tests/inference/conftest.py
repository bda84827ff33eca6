import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def recovers():
    """The estimates are within 4 standard errors of the truth, and the naive fit is not."""

    def check(result, truth):
        errors = np.asarray(result.std_errors)
        assert np.all(np.abs(np.asarray(result.params) - truth) < 4 * errors), result
        assert np.any(np.abs(np.asarray(result.naive) - truth) > 5 * errors), result

    return check
