"""Problem A: the error in the parameters of a nonlinear-feature regression."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ccsgd_jax as ccsgd
from benchmarks import baselines, problems
from benchmarks.paper_race import (
    Method,
    Problem,
    baseline_objectives,
    corrected_gradient,
    gradient_of,
    log_checkpoints,
    race,
    ratio_of_means,
    time_runs,
)

PROBLEM = Problem(problems.a_rows, lambda key: jnp.zeros(7), problems.a_loss, problems.A_FACTOR, 1)
FIRST_STEP, DELAY = 0.008, 1000
DRAWS = 16  # of the textbook method's second entry, which spends time in place of data


def _sgd(c, alpha):
    return optax.sgd(ccsgd.schedules.inverse_time(c, DELAY, alpha))


def _method(gradient, alpha=1.0, simex=False):
    return Method(gradient, _sgd, [FIRST_STEP * DELAY**alpha, alpha], simex)


def _rivals(quick):
    rivals = {"textbook": baseline_objectives(PROBLEM)["textbook"]}
    if not quick:
        rivals[f"textbook, {DRAWS} draws"] = baseline_objectives(PROBLEM, DRAWS)["textbook"]
    return {name: _method(gradient_of(objective)) for name, objective in rivals.items()}


def _size(quick):
    return (np.arange(8), 2000) if quick else (np.arange(256), 10**5)


def _squared_errors(estimates):
    return np.sum((np.asarray(estimates, float) - problems.A_TRUTH) ** 2, axis=-1)


def _slope(updates, mse):
    return np.polyfit(np.log(updates), np.log(mse), 1)[0]


def _with_simex(estimates):
    """Replaces the fits at each noise level by their extrapolations; also the failures."""
    simex, failed = baselines.simex_estimates(np.moveaxis(estimates["SIMEX"], -2, 0))
    return {name: x for name, x in estimates.items() if name != "SIMEX"} | simex, failed


def timing(quick):
    methods = {"CCSGD": _method(corrected_gradient(PROBLEM))} | _rivals(quick)
    return time_runs(PROBLEM, methods, _size(quick)[1], quick)


def asymptotic_biases(rows):
    """The squared bias of each objective's minimiser. Each is quadratic, so one solve finds it."""
    objectives = dict(baseline_objectives(PROBLEM))
    del objectives["clean inputs"], objectives["textbook"]

    def moments(key):
        rows_key, noise_key = jax.random.split(key)
        rows, result = PROBLEM.rows(rows_key, 10**4), {}
        for name, objective in objectives.items():
            zero = jnp.zeros((len(baselines.SIMEX_LEVELS), 7) if name == "SIMEX" else 7)
            result[name] = tuple(
                d(objective)(zero, rows, noise_key) for d in (jax.hessian, jax.grad)
            )
        return result

    chunks = jax.lax.map(moments, jax.random.split(jax.random.key(1000), rows // 10**4))
    means = jax.tree.map(lambda x: np.mean(np.asarray(x, float), axis=0), chunks)
    limits, _ = _with_simex({name: -np.linalg.tensorsolve(*pair) for name, pair in means.items()})
    return {name: float(_squared_errors(limit)) for name, limit in limits.items()}


def run(quick, times):
    seeds, updates = _size(quick)
    methods = {
        name: _method(gradient_of(f), simex=name == "SIMEX")
        for name, f in baseline_objectives(PROBLEM).items()
    }
    methods |= _rivals(quick) | {"CCSGD": _method(corrected_gradient(PROBLEM))}
    for alpha in () if quick else (0.6, 0.8):
        methods[f"CCSGD, α = {alpha}"] = _method(corrected_gradient(PROBLEM), alpha)
    checkpoints = log_checkpoints(updates)
    paths = race(PROBLEM, methods, seeds, checkpoints)

    result = {"runs": len(seeds), "updates": checkpoints.tolist()}
    final, decade = {}, checkpoints >= updates / 10
    for kind in ("last", "average"):
        estimates, failed = _with_simex({name: getattr(p, kind) for name, p in paths.items()})
        errors = {name: _squared_errors(x) for name, x in estimates.items()}
        final[kind] = {name: e[-1] for name, e in errors.items()}
        result[kind] = {
            name: {
                "mse": e.mean(axis=1).tolist(),
                "standard_error": e[-1].std(ddof=1) / np.sqrt(len(seeds)),
                "slope": _slope(checkpoints[decade], e[decade].mean(axis=1)),
            }
            for name, e in errors.items()
        }
        result[kind]["rational SIMEX"]["failed_share"] = failed[-1].mean()

    ours = final["average"]["CCSGD"]
    result["against"] = {}
    for name, method in _rivals(quick).items():
        # The rival gets as many fresh rows as it can use in the time of our run.
        allowed = log_checkpoints(updates * times["CCSGD"]["run"] / times[name]["run"])[-1:]
        timed = race(PROBLEM, {name: method}, seeds, allowed)[name]
        for kind in ("last", "average"):
            result["against"][f"{name}, {kind}"] = {
                "equal_data": ratio_of_means(ours, final[kind][name]),
                "equal_time": ratio_of_means(ours, _squared_errors(getattr(timed, kind)[-1])),
                "equal_time_updates": int(allowed[0]),
            }
    result["asymptotic_squared_bias"] = asymptotic_biases(10**5 if quick else 10**7)
    return result


def rule_variances(quick):
    """The variance of one row's corrected gradient at θ*, summed over the parameters."""
    count, truth = 2000 if quick else 10**6, jnp.asarray(problems.A_TRUTH)
    rows = PROBLEM.batches(jax.random.key(0), count)

    def gradients(rule):
        """Two gradients for each row, with independent draws."""
        loss = ccsgd.corrected_loss(problems.a_loss, problems.A_OMEGA, rule=rule)

        def pair(row):
            inputs, response, keys = row
            return jax.vmap(lambda key: jax.grad(loss)(truth, inputs, response, key=key))(keys)

        keys = jax.random.split(jax.random.key(1), (count, 2))
        return np.asarray(
            jax.lax.map(pair, (rows.noisy, rows.response, keys), batch_size=1000), float
        )

    # Five Gauss nodes on each axis leave no visible error, and so only the observation's variance.
    observation = gradients(ccsgd.rules.Gauss(5))[:, 0].var(axis=0).sum()
    rules = {"default": None, "MonteCarlo(1)": ccsgd.rules.MonteCarlo(1)}
    if not quick:
        rules |= {
            "MonteCarlo(16)": ccsgd.rules.MonteCarlo(16),
            "SphericalRadial(3)": ccsgd.rules.SphericalRadial(3),
            "SphericalRadial(5)": ccsgd.rules.SphericalRadial(5),
        }
    result = {"rows": count, "observation_variance": observation, "simulation_share": {}}
    for name, rule in rules.items():
        shares = np.sum(np.diff(gradients(rule), axis=1) ** 2, axis=(1, 2)) / 2 / observation
        result["simulation_share"][name] = {
            "share": shares.mean(),
            "standard_error": shares.std() / np.sqrt(count),
        }
    return result
