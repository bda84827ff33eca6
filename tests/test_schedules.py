import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccsgd_jax import schedules


@given(st.floats(0.01, 100), st.integers(0, 1000), st.floats(0, 1), st.integers(0, 2**31 - 1))
def test_inverse_time_counts_from_one(c, gamma, alpha, count):
    step = schedules.inverse_time(c, gamma, alpha)(jnp.int32(count))
    assert step == pytest.approx(c / (count + 1 + gamma) ** alpha, rel=1e-5)


def test_convex_from_the_first_step_to_the_last_count_of_optax():
    counts = np.array([0, 3, 2**31 - 1], np.int32)
    expected = 3 / (2 * np.sqrt([1, 4, 2**31]))
    np.testing.assert_allclose(schedules.convex(3, 2)(counts), expected, rtol=1e-6)


def test_constants_may_be_traced():
    steps = jax.vmap(lambda c: schedules.inverse_time(c, 1)(0))(jnp.array([2.0, 4.0]))
    np.testing.assert_allclose(steps, [1, 2])


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (schedules.inverse_time, (0, 1, 1), "c must be a positive number, but is 0"),
        (schedules.inverse_time, (1, -1, 1), "gamma must be"),
        (schedules.inverse_time, (1, 1, np.nan), "alpha must be"),
        (schedules.convex, (1, 0), "B must be"),
        (schedules.convex, (np.inf, 1), "D must be"),
    ],
)
def test_bad_constants_are_refused(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(*arguments)
