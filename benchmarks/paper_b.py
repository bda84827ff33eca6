"""Problem B: the error on clean inputs of a sine network."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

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

PROBLEM = Problem(
    problems.b_rows, problems.init_network, problems.b_loss, problems.B_NOISE_SD * np.eye(4), 20
)
# Every method chooses among the same settings (rate, decay) of Adam, on the same tuning seeds.
SETTINGS = np.array(
    [(rate, 0) for rate in (0.001, 0.002, 0.004, 0.008)]
    + [(rate, 0.002) for rate in (0.004, 0.008, 0.016, 0.032)]
)
TUNING_SEEDS = np.arange(100, 103)
PAPER_RUNS = 5
DRAWS = 4  # of SIMEX's second entry


def _adam(rate, decay):
    return optax.adam(lambda t: rate / jnp.sqrt(1 + decay * t))


def _methods(quick):
    objectives = dict(baseline_objectives(PROBLEM))
    if not quick:
        objectives[f"SIMEX, {DRAWS} draws"] = baseline_objectives(PROBLEM, DRAWS)["SIMEX"]
    gradients = {name: gradient_of(f) for name, f in objectives.items()}
    gradients["CCSGD"] = corrected_gradient(PROBLEM)
    return {name: Method(g, _adam, SETTINGS[0], "SIMEX" in name) for name, g in gradients.items()}


def _updates(quick):
    return 200 if quick else 10**4


def timing(quick):
    methods = {
        name: method
        for name, method in _methods(quick).items()
        if not quick or name in ("CCSGD", "SIMEX", "textbook")
    }
    return time_runs(PROBLEM, methods, _updates(quick), quick)


@jax.jit
def _predict(stacked_layers, inputs):
    return jax.vmap(problems.network, (0, None))(stacked_layers, inputs)[..., 0]


def _errors(name, method, settings, seeds, checkpoints):
    """Each entry's MSE by checkpoint, setting and seed; and rational SIMEX's share of failures."""
    method = method._replace(setting=np.repeat(settings, len(seeds), axis=0))
    path = race(PROBLEM, {name: method}, np.tile(seeds, len(settings)), checkpoints)[name].average
    test = PROBLEM.rows(jax.random.key(1000), 4000).clean
    truth, errors = np.asarray(problems.b_function(test)), {}
    predict = jax.vmap(_predict, (0, None), 1) if method.simex else _predict
    for index in range(len(checkpoints)):
        fits = predict(jax.tree.map(lambda x, index=index: x[index], path), test)
        entries, failed = baselines.simex_estimates(fits) if method.simex else ({"": fits}, False)
        for entry, predictions in entries.items():
            mse = np.mean((np.asarray(predictions, float) - truth) ** 2, axis=-1)
            mse = np.where(np.isfinite(mse), mse, np.inf).reshape(len(settings), -1)
            errors.setdefault(entry.removesuffix("SIMEX") + name, []).append(mse)
    return {entry: np.array(mse) for entry, mse in errors.items()}, float(np.mean(failed))


def run(quick, times):
    updates, seeds = _updates(quick), np.arange(PAPER_RUNS if quick else 20)
    settings, checkpoints = SETTINGS[3:4] if quick else SETTINGS, log_checkpoints(updates, 15)
    tuning_seeds = seeds + TUNING_SEEDS[0] if quick else TUNING_SEEDS  # One shape compiles once.
    entries, owners = {}, {}
    for name, method in _methods(quick).items():
        tuning, _ = _errors(name, method, settings, tuning_seeds, checkpoints[-1:])
        scored = {}
        for entry, mse in tuning.items():
            choice = mse[0].mean(axis=1).argmin()
            if choice not in scored:
                scored[choice] = _errors(name, method, settings[[choice]], seeds, checkpoints)
            errors, failed = scored[choice]
            owners[entry] = name
            entries[entry] = {
                "tuning_mse": mse[0].mean(axis=1).tolist(),
                "setting": settings[choice].tolist(),
                "final_mse": errors[entry][-1, 0].tolist(),
                "quantiles_20_50_80": np.quantile(
                    errors[entry][:, 0], [0.2, 0.5, 0.8], axis=1
                ).tolist(),
            } | ({"failed_share": failed} if "rational" in entry else {})

    ours, against = np.array(entries["CCSGD"]["final_mse"]), {}
    for name in (name for name in _methods(quick) if name == "textbook" or "SIMEX" in name):
        own = [entry for entry in entries if owners[entry] == name]
        entry = min(own, key=lambda entry: np.mean(entries[entry]["final_mse"]))
        # The rival gets as many fresh rows as it can use in the time of our run.
        allowed = log_checkpoints(updates * times["CCSGD"]["run"] / times[name]["run"])[-1:]
        setting, theirs = (
            np.array([entries[entry]["setting"]]),
            np.array(entries[entry]["final_mse"]),
        )
        timed, _ = _errors(name, _methods(quick)[name], setting, seeds, allowed)
        against[entry] = {
            "equal_data": ratio_of_means(ours, theirs),
            "equal_data_first_5_runs": ratio_of_means(ours[:PAPER_RUNS], theirs[:PAPER_RUNS]),
            "equal_time": ratio_of_means(ours, timed[entry][0, 0]),
            "equal_time_updates": int(allowed[0]),
        }
    return {
        "runs": len(seeds),
        "observations": (checkpoints * PROBLEM.batch_size).tolist(),
        "settings": settings.tolist(),
        "methods": entries,
        "against": against,
    }
