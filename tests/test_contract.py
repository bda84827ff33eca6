"""One contract for every chain, framework and device layout.

On least squares the default rule is exact, so each step must equal the same optimiser's step on
the closed-form corrected gradient.
"""

import io

import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ccsgd_jax as ccsgd
from ccsgd_jax import rules

RNG = np.random.default_rng(0)
W, Y = (RNG.normal(size=shape).astype("float32") for shape in [(16, 3), 16])
OMEGA = np.array([[0.2, 0.05, 0], [0.05, 0.1, 0], [0, 0, 0.3]], "float32")
START = {"kernel": jnp.array([0.5, -1.0, 0.3]), "bias": jnp.array(0.2)}
STEPS = 4


def loss_fn(params, x, y):
    return optax.l2_loss(x @ params["kernel"] + params["bias"], y).mean()


def wavy_loss(params, x, y):
    return (jnp.sin(x) @ params["kernel"] + params["bias"] - y) ** 2


def closed_form(params):
    gradient = jax.grad(loss_fn)(params, W, Y)
    return {**gradient, "kernel": gradient["kernel"] - OMEGA @ params["kernel"]}


def descend(opt, gradient=lambda params: None, start=START, **extra):
    def step(carry, _):
        params, state = carry
        updates, state = opt.update(gradient(params), state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda: lax.scan(step, (start, opt.init(start)), length=STEPS)[0])()


def corrected(rest=None, **options):
    return optax.chain(ccsgd.complex_correction(OMEGA, **options), rest or optax.sgd(0.1))


def assert_close(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.ravel(ours), np.ravel(theirs), atol=tolerance)


@pytest.fixture(scope="module")
def expected():
    result = descend(optax.sgd(0.1), closed_form)[0]
    naive = descend(optax.sgd(0.1), lambda params: jax.grad(loss_fn)(params, W, Y))[0]
    assert abs(result["kernel"] - naive["kernel"]).max() > 0.01
    return result


BATCH = {"loss_fn": loss_fn, "inputs": W, "args": (Y,)}
LABELS = {"kernel": "trained", "bias": "frozen"}
DOWNSTREAM = {
    "sgd": optax.sgd(0.1, momentum=0.9),
    "adam": optax.adamw(0.1),
    "clipping": optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.1)),
    "partition": optax.partition(
        {"trained": optax.adam(0.1), "frozen": optax.set_to_zero()}, LABELS
    ),
    "MultiSteps": optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(),
    "apply_if_finite": optax.apply_if_finite(optax.sgd(0.1), 3),
}


@pytest.mark.parametrize("name", DOWNSTREAM)
def test_chains(name):
    params, state = descend(corrected(DOWNSTREAM[name]), **BATCH)
    assert_close(params, descend(DOWNSTREAM[name], closed_form)[0])
    assert ccsgd.diagnostics(state).steps == STEPS


@pytest.mark.parametrize("omega", [jnp.asarray(OMEGA), OMEGA, ccsgd.noise.Gaussian(OMEGA)])
def test_inject_hyperparams(omega, expected):
    correction = optax.inject_hyperparams(ccsgd.complex_correction)(omega=omega)
    assert_close(descend(optax.chain(correction, optax.sgd(0.1)), **BATCH)[0], expected)


def test_an_injected_omega_can_change_and_other_options_pass_through():
    inject = optax.inject_hyperparams(ccsgd.complex_correction, static_args="loss_fn")
    opt = inject(omega=0.0, loss_fn=loss_fn, key=3, rule=rules.Gauss(2))
    state = opt.init(START)
    state.hyperparams["omega"] = jnp.asarray(0.5)
    gradient, _ = jax.jit(lambda: opt.update(None, state, START, inputs=W, args=(Y,)))()
    assert_close(gradient["kernel"], jax.grad(loss_fn)(START, W, Y)["kernel"] - START["kernel"] / 2)


def test_omega_for_one_batch_and_unknown_keywords(expected):
    opt = optax.chain(ccsgd.complex_correction(9.0), optax.sgd(0.1))
    assert_close(descend(opt, **BATCH, omega=OMEGA, value=1.0)[0], expected)


def test_plain_gradients_may_be_passed(expected):
    plain = lambda params: jax.grad(loss_fn)(params, W, Y)
    assert_close(descend(corrected(), plain, **BATCH)[0], expected)


@pytest.mark.parametrize(
    "opt",
    [
        optax.chain(optax.clip_by_global_norm(0.3), corrected()),
        optax.chain(optax.add_decayed_weights(1e-2), corrected()),
        optax.chain(optax.freeze({"kernel": False, "bias": True}), corrected()),
        optax.chain(optax.sgd(0.1), ccsgd.complex_correction(OMEGA)),
        optax.chain(optax.MultiSteps(optax.identity(), 2).gradient_transformation(), corrected()),
    ],
    ids=["clip", "weight decay", "freeze", "after sgd", "MultiSteps"],
)
def test_what_would_be_dropped_upstream_is_an_error(opt):
    with pytest.raises(Exception, match="would be dropped"):
        jax.block_until_ready(descend(opt, lambda p: jax.grad(loss_fn)(p, W, Y), **BATCH))


@pytest.mark.parametrize("first", [optax.clip(1.0), optax.add_decayed_weights(0.1), optax.sgd(0.1)])
def test_upstream_is_an_error_without_gradients_too(first):
    for opt in optax.chain(first, corrected()), optax.named_chain(("a", first), ("b", corrected())):
        with pytest.raises(ValueError, match="would be dropped"):
            descend(opt, **BATCH)


def test_rounding_is_no_false_alarm():
    optimum = np.linalg.lstsq(np.c_[W, np.ones(16)], Y)[0].astype("float32")
    reordered = lambda p: jax.grad(loss_fn)(p, W[::-1], Y[::-1])
    descend(corrected(), reordered, {"kernel": optimum[:3], "bias": optimum[3:]}, **BATCH)
    coarse = lambda p, x, y: (x.astype("bfloat16") @ p["kernel"].astype("bfloat16") - y) ** 2
    gradient = lambda p: jax.grad(lambda p: coarse(p, W[::-1], Y[::-1]).mean())(p)
    params, _ = descend(corrected(), gradient, **{**BATCH, "loss_fn": coarse})
    assert np.isfinite(params["kernel"]).all()


def test_a_penalty_missing_from_the_loss_is_an_error():
    gradient = jax.grad(lambda p: loss_fn(p, W, Y) + 0.01 * jnp.sum(p["kernel"] ** 2))(START)
    with pytest.raises(ValueError, match="every penalty in loss_fn"):
        corrected().update(gradient, corrected().init(START), START, **BATCH)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss_fn": lambda p, x, y: loss_fn(p, W, y)}, "closes over the batch"),
        ({"loss_fn": lambda p, x, y: loss_fn(START, x, y)}, "closes over the model"),
        ({"loss_fn": lambda p, x, y: (loss_fn(p, x, y), 1)}, "has_aux"),
        ({"loss_fn": None}, "no `loss_fn`"),
        ({"inputs": None}, "no `inputs`"),
        ({"inputs": W + 1j}, "must be real"),
        ({"args": Y}, r"args=\(y,\)"),
    ],
)
def test_misuse(change, message):
    with pytest.raises(ValueError, match=message):
        descend(corrected(), **{**BATCH, **change})


def test_inside_partition_is_an_error():
    opt = optax.partition({"trained": corrected(), "frozen": optax.set_to_zero()}, LABELS)
    with pytest.raises(ValueError, match="Put it first"):
        descend(opt, lambda params: params, **BATCH)


def linen_model():
    model = nn.Dense(1)
    params = {"params": {"kernel": START["kernel"][:, None], "bias": START["bias"][None]}}
    return model, params, lambda p, x, y: optax.l2_loss(model.apply(p, x)[:, 0], y)


def test_flax_linen(expected):
    _, params, loss = linen_model()
    assert_close(descend(corrected(loss_fn=loss), start=params, inputs=W, args=(Y,))[0], expected)


def test_flax_train_state(expected):
    model, params, loss = linen_model()
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))
    gradient = jax.jit(jax.grad(ccsgd.corrected_loss(loss, OMEGA)))
    for step in range(STEPS):
        state = state.apply_gradients(grads=gradient(state.params, W, Y, key=jax.random.key(step)))
    assert_close(state.params, expected)


def test_state_that_a_loss_changes_must_be_returned(nnx):
    model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="in place"):
        ccsgd.corrected_loss(lambda model, x: model(x) ** 2, OMEGA)(model, W, key=0)
    loss = ccsgd.corrected_loss(lambda m, x: (m(x) ** 2, nnx.state(m)), OMEGA, has_aux=True)
    nnx.update(model, loss(model, W, key=0)[1])
    assert model.layers[1].rngs.count[...] == 1


def test_nnx_transformations_take_the_key_by_name(nnx):
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    wavy = lambda model, x, y: (model(jnp.sin(x))[:, 0] - y) ** 2
    loss = ccsgd.corrected_loss(wavy, OMEGA, rule=rules.MonteCarlo(1))
    step = nnx.jit(lambda model, key: nnx.value_and_grad(loss)(model, W, Y, key=key))
    by_closure = nnx.jit(nnx.value_and_grad(lambda model: loss(model, W, Y, key=1)))(model)
    assert_close(step(model, 1), by_closure)
    assert step(model, 2)[0] != by_closure[0]
    with pytest.raises(TypeError, match="key"):
        nnx.grad(loss)(model, W, Y)


@pytest.mark.parametrize("layer", ["BatchNorm", "Dropout"])
def test_state_that_a_merged_nnx_model_would_lose_is_an_error(layer, nnx):
    stateful = getattr(nnx, layer)({"BatchNorm": 3, "Dropout": 0.5}[layer], rngs=nnx.Rngs(0))
    model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), stateful)

    def trace_update():
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        loss = lambda params, x, rest: nnx.merge(graph, params, rest)(x) ** 2
        opt = ccsgd.complex_correction(OMEGA, loss_fn=loss, growth=ccsgd.GrowthControl())
        jax.eval_shape(lambda: opt.update(None, opt.init(params), params, inputs=W, args=(rest,)))

    with pytest.raises(ValueError, match="has_aux=True"):
        trace_update()
    model.eval()
    trace_update()


def test_nnx_dropout_may_take_its_key_from_the_arguments(nnx):
    dropout = nnx.Dropout(0.5)
    loss_fn = lambda p, x, key: (dropout(x, rngs=nnx.Rngs(dropout=key)) @ p) ** 2
    loss = jax.jit(ccsgd.corrected_loss(loss_fn, OMEGA))
    first, second = (loss(START["kernel"], W, jax.random.key(seed), key=0) for seed in (0, 1))
    assert first != second


@pytest.mark.parametrize("wrapper", [optax.MultiSteps, optax.apply_if_finite])
def test_a_wrapper_around_the_whole_chain_is_an_error(wrapper):
    with pytest.raises(ValueError, match=f"wrap only what follows.*{wrapper.__name__}"):
        descend(wrapper(corrected(), 2), **BATCH)


def test_a_modules_floats_are_not_trained():
    model = eqx.nn.Sequential(
        [eqx.nn.Linear(3, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5, inference=True)]
    )
    opt = corrected(optax.adam(0.1), loss_fn=lambda model, x: jax.vmap(model)(x) ** 2)
    updates, _ = opt.update(None, opt.init(eqx.filter(model, eqx.is_array)), model, inputs=W)
    assert eqx.apply_updates(model, updates).layers[1].p == 0.5


def test_flax_nnx(expected, nnx):
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    model.kernel[...], model.bias[...] = START["kernel"][:, None], START["bias"][None]
    graph = nnx.graphdef(model)

    def loss(params, x, y):
        return optax.l2_loss(nnx.merge(graph, params)(x)[:, 0], y)

    optimizer = nnx.Optimizer(model, corrected(loss_fn=loss), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, None, inputs=W, args=(Y,))

    for _ in range(STEPS):
        step(model, optimizer)
    assert_close([model.bias[...], model.kernel[...]], expected)


def test_equinox_model_with_function_leaves(expected):
    model = eqx.nn.MLP(3, "scalar", 1, depth=0, key=jax.random.key(0))
    weights = lambda model: (model.layers[0].bias, model.layers[0].weight)
    model = eqx.tree_at(weights, model, (START["bias"][None], START["kernel"][None]))
    opt = corrected(loss_fn=lambda model, x, y: optax.l2_loss(jax.vmap(model)(x), y))
    state = opt.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        updates, state = opt.update(None, state, model, inputs=W, args=(Y,))
        return eqx.apply_updates(model, updates), state

    for _ in range(STEPS):
        model, state = step(model, state)
    assert_close(weights(model), expected)


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))


def on_shards(function, check_vma=True, out_specs=P()):  # noqa: B008
    specs = {"in_specs": (P("rows"), P("rows")), "out_specs": out_specs}
    return jax.jit(jax.shard_map(function, mesh=mesh(), check_vma=check_vma, **specs))


def with_pmap(function):
    def run(w, y):
        mapped = jax.pmap(function, "rows", devices=jax.devices("cpu"))
        replicas = jax.tree.map(np.asarray, mapped(w.reshape(4, 4, 3), y.reshape(4, 4)))
        assert all((leaf == leaf[0]).all() for leaf in jax.tree.leaves(replicas))
        return jax.tree.map(lambda leaf: leaf[0], replicas)

    return run


SPLITS = {
    "pmap": with_pmap,
    "shard_map": on_shards,
    "unchecked shard_map": lambda function: on_shards(function, check_vma=False),
}


@pytest.mark.parametrize("split", SPLITS)
def test_devices(split, expected):
    def train(w, y, **options):
        return descend(corrected(**options), loss_fn=loss_fn, inputs=w, args=(y,))

    params, state = SPLITS[split](lambda w, y: train(w, y, axis_name="rows"))(W, Y)
    assert_close(params, expected)
    assert ccsgd.diagnostics(state).exact
    with pytest.raises(ValueError, match="drift apart"):
        SPLITS[split](train)(W, Y)


@pytest.mark.parametrize("split", SPLITS)
def test_passed_gradients_and_growth_control_on_devices(split):
    def network(params, x, y):
        step = lambda h, _: (jax.nn.softmax(jnp.tanh(h * params["kernel"])) / (2 + h**2), None)
        return jnp.mean((lax.scan(step, x, length=2)[0].sum(1) + params["bias"] - y) ** 2)

    def gradient(w, y, **options):
        plain = jax.grad(lambda p: lax.pmean(network(p, w, y), "rows"))(START)
        opt = ccsgd.complex_correction(1e-6, growth=ccsgd.GrowthControl(), axis_name="rows")
        plain = lax.pmean(plain, "rows")
        return opt.update(plain, opt.init(START), START, loss_fn=network, inputs=w, args=(y,))[0]

    assert_close(SPLITS[split](gradient)(W, Y), jax.grad(network)(START, W, Y), 1e-4)


@pytest.mark.parametrize("split", SPLITS)
def test_each_shard_draws_its_own_v(split):
    def one_row(params, x, y):
        return params @ (jnp.arange(4) == lax.axis_index("rows")) * x[0, 0] ** 2

    def gradient(w, y):
        opt = ccsgd.complex_correction(1.0, rule=rules.MonteCarlo(1), axis_name="rows")
        return opt.update(None, opt.init(0), jnp.ones(4), loss_fn=one_row, inputs=w, args=(y,))[0]

    assert len(np.unique(SPLITS[split](gradient)(0 * W, Y))) == 4


def with_vmap(function):
    return lambda w, y: jax.vmap(function, axis_name="rows")(w.reshape(4, 4, 3), y.reshape(4, 4))[0]


@pytest.mark.parametrize("split", [*SPLITS.values(), with_vmap], ids=[*SPLITS, "vmap"])
def test_corrected_loss_draws_its_own_v_on_each_shard(split):
    # The mean of 48 independent V has variance 1/48; with one V for all shards, 1/12.
    loss_fn = lambda _, x: 48 * lax.pmean(x.mean(), "rows") ** 2
    loss = ccsgd.corrected_loss(loss_fn, 1.0, rule=rules.MonteCarlo(500))
    value = split(lambda w, y: loss(None, w, key=0))(0 * W, Y)
    assert abs(value + 1) < 4 * (2 / 500) ** 0.5


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    "loss",
    [loss_fn, wavy_loss, lambda p, x, y: jnp.exp(x @ p["kernel"] / 4) * (x @ p["kernel"] ** 2)],
)
def test_sharded_jit(kind, loss):
    opt = corrected(growth=ccsgd.GrowthControl() if loss is wavy_loss else None)
    train = jax.jit(lambda w, y: descend(opt, loss_fn=loss, inputs=w, args=(y,))[0])
    alone = train(W, Y)
    with jax.set_mesh(mesh(kind)):
        assert_close(train(*jax.device_put((W, Y), NamedSharding(mesh(kind), P("rows")))), alone)


def flax_round_trip(tree, template):
    return flax.serialization.from_bytes(template, flax.serialization.to_bytes(tree))


def equinox_round_trip(tree, template):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, tree)
    return eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), template)


@pytest.mark.parametrize("round_trip", [flax_round_trip, equinox_round_trip])
def test_a_checkpoint_resumes_bit_for_bit(round_trip):
    def make(seed):
        return corrected(optax.adam(0.1), loss_fn=wavy_loss, key=seed, rule=rules.MonteCarlo(1))

    @jax.jit
    def step(params, state):
        updates, state = make(0).update(None, state, params, inputs=W, args=(Y,))
        return optax.apply_updates(params, updates), state

    saved = step(*step(START, make(7).init(START)))
    restored = round_trip(saved, (START, make(8).init(START)))
    assert_close(step(*step(*restored)), step(*step(*saved)), tolerance=0)


def test_the_stored_state_keeps_its_layout():
    state = flax.serialization.to_state_dict(ccsgd.complex_correction(0.1).init(START))
    assert [(name, str(x.dtype), x.shape) for name, x in state.items()] == [
        ("key", "uint32", (2,)),
        ("count", "uint32", ()),
        ("loss", "float32", ()),
        ("controlled", "float32", ()),
        ("exact", "bool", ()),
        ("nonfinite", "uint32", ()),
        ("heavy_tailed", "uint32", ()),
    ]
