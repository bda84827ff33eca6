"""No result depends on an earlier call, and what is kept from earlier calls is bounded."""

import gc
import weakref

import jax
import numpy as np
import optax
import pytest

import ccsgd_jax as ccsgd
from ccsgd_jax import noise
from ccsgd_jax._data import _compiled

Z, U = np.random.default_rng(0).normal(size=(2, 4000))
W, Y = Z + U / 2, 2 * Z


def squares(slope, x, y):
    return (slope * x - y) ** 2


def train(loss_fn=squares, optimizer=None, omega=0.25):
    options = {"optimizer": optimizer or optax.sgd(0.05), "epochs": 2, "progress": False}
    return ccsgd.train(loss_fn, 0.0, W, (Y,), omega=omega, **options).params


def test_another_layout_of_omega_gets_another_program():
    loss = lambda theta, x: theta * (x["a"] ** 2 + 3 * x["b"] ** 2)
    by_row, shared = noise.Gaussian(std=np.full(len(W), 0.5)), noise.Gaussian(std=0.1)
    for a, b, removed in (by_row, shared, 0.25 + 0.03), (shared, by_row, 0.01 + 0.75):
        risk = ccsgd.clean_risk(loss, 1.0, {"a": W, "b": W}, omega={"a": a, "b": b})
        assert risk.value == pytest.approx(4 * np.mean(W**2) - removed, rel=1e-5)


@pytest.mark.filterwarnings("ignore:No run improved")
@pytest.mark.parametrize("kind", [jax.custom_vjp, jax.custom_jvp])
def test_a_derivative_rule_may_change(kind):
    scale, scaled = 1.0, kind(lambda p: p)
    if kind is jax.custom_vjp:
        scaled.defvjp(lambda p: (p, None), lambda _, g: (scale * g,))
    else:
        scaled.defjvp(lambda p, t: (p[0], scale * t[0]))
    loss = lambda p, x, y: squares(scaled(p), x, y)
    bound = lambda: ccsgd.bounds.gradient_bound(loss, [0.0], W, (Y,), omega=0.25)
    assert train(loss) == pytest.approx(2, abs=0.1)
    first, scale = bound(), 0.0
    assert first > 1
    assert train(loss) == bound() == 0


@pytest.mark.filterwarnings("ignore:No run improved")
def test_a_schedule_may_change():
    rate = 0.05
    optimizer = optax.sgd(lambda count: rate)
    assert train(optimizer=optimizer) == pytest.approx(2, abs=0.1)
    rate = 0.0
    assert train(optimizer=optimizer) == 0


def test_an_array_of_an_earlier_call_may_change():
    def risk(table):
        return ccsgd.clean_risk(lambda a, x: (a * table).mean() * x**2, 1.0, W, omega=0.25).value

    first = np.ones(1000, np.float32)
    before = risk(first)
    first *= 2
    assert risk(np.ones(1000, np.float32)) == before


def test_an_inline_optimiser_compiles_nothing_new(compilations):
    first = float(train())
    compilations.clear()
    assert float(train()) == first
    assert not compilations


def test_old_programs_are_freed():
    class Loss:
        def __call__(self, slope, x):
            return slope * x**2

    reference = weakref.ref(loss := Loss())
    ccsgd.clean_risk(loss, 1.0, W, omega=0.25)
    del loss
    for number in range(_compiled._KEPT_PROGRAMS):
        _compiled.Compiled(abs, number)
    gc.collect()
    assert reference() is None


def test_an_mgf_is_read_at_once():
    calls = []

    def mgf(s):
        calls.append(s)
        return np.sinh(b * s) / (b * s)

    laws = {}
    for b in (0.5, 2.0):
        laws[b] = noise.FromMGF(mgf)
    calls.clear()
    for width, law in laws.items():
        draws = np.asarray(law.sample_partner(jax.random.key(0), (50_000,))) ** 2
        assert abs(draws.mean() - width**2 / 3) < 4 * draws.std() / 50_000**0.5
        np.testing.assert_allclose(law.mgf([1.0, 3]), noise.Uniform(width).mgf([1.0, 3]), 1e-11)
        assert noise.admissibility(law)
    assert not calls
    np.testing.assert_allclose(laws[2.0].mgf(200.0), np.sinh(400) / 400)
    with pytest.raises(ValueError, match="has changed"):
        laws[0.5].mgf(800.0)


def test_a_path_is_that_of_the_loss_as_it_was():
    scale = 1.0
    result = ccsgd.fit(lambda p, x, y: squares(scale * p, x, y), 0.0, W, (Y,), omega=0.25)
    scale = 2.0
    with jax.default_matmul_precision("highest"):  # JAX would trace a jitted function again.
        assert result.path.estimates[-1] == pytest.approx(result.params)
