"""The errors that say why a loss cannot be corrected exactly, and what to do instead."""

from ccsgd_jax._continuation._dependence import Culprit, Dependence, Kind


class NotAnalyticError(ValueError):
    """The loss cannot be corrected exactly. The message has the operation, line and remedy."""


_SMOOTH = (
    "Use a smooth activation: jax.nn.silu, gelu or softplus (with growth=GrowthControl()), or "
    "jnp.sin."
)
_CLEAN = (
    "If it acts only on columns without error, pass those in args, or as a separate leaf with None "
    "for its omega."
)
BY_DECONVOLUTION = (
    "Or keep the loss as it is and use ccsgd.train, which trains it by deconvolution."
)
_KINKS = {
    "max min clamp": f"{_SMOOTH} For a floor or a ceiling, use jax.nn.softplus or jnp.logaddexp.",
    "abs sign": (
        "Use a square, or a smooth stand-in with growth=GrowthControl(): optax.log_cosh, or "
        "jnp.sqrt(x**2 + eps)."
    ),
    "reduce_max reduce_min cummax cummin reduce_window_max reduce_window_min argmax argmin sort "
    "top_k scatter-max scatter-min": (
        "Use a mean (average pooling), or jax.nn.logsumexp or softmax with growth=GrowthControl()."
    ),
    "lt le gt ge eq ne is_finite lt_to le_to eq_to": (
        f"A comparison of noisy values makes the loss piecewise. {_SMOOTH} For a gate, use "
        "jax.nn.sigmoid; for a Huber loss, optax.log_cosh; for missing values, fill them in first."
    ),
    "floor ceil round rem convert_element_type bitcast_convert_type nextafter": (
        "Keep noisy values as floating-point numbers, and replace rounding by a smooth function."
    ),
}
_REMEDIES = {name: remedy for names, remedy in _KINKS.items() for name in names.split()}
_EXACT = {
    "softplus": "ccsgd.losses has entire losses for binary log-odds and positive responses",
    "softmax": "ccsgd.losses has an entire loss for multi-class log-odds",
    "log": "ccsgd.losses has entire losses for counts, positive responses and log-odds",
}
_EXACT_MODELS = (
    "use polynomials, or exp, sin and cos of affine functions of the inputs (one hidden layer of "
    "sines is exact), with a loss from ccsgd.losses"
)


def locate(culprit: Culprit) -> str:
    """'`max` (in `relu`) to a noisy value at file:line', with the line's text."""
    function = culprit.origin.public_function
    inside = f" (in `{function}`)" if function and function != culprit.operation else ""
    return f"`{culprit.operation}`{inside} to a noisy value at {culprit.origin.user_line}"


def not_analytic(dependence: Dependence) -> NotAnalyticError:
    """The refusal of a loss that no setting can correct."""
    assert dependence.culprit is not None
    operation = dependence.culprit.operation
    if operation in _REMEDIES:
        cause = f"It is not analytic, so no complex correction exists. {_REMEDIES[operation]}"
    elif operation == "custom derivative":
        cause = (
            "Its backward pass is not linear in the cotangent, so its mean cannot be corrected. "
            "Clip or rescale gradients after complex_correction in the chain instead."
        )
    else:
        cause = (
            "No analytic continuation of it is known here. Write it with sums, products, powers "
            "and elementary functions of jax.numpy."
        )
    return NotAnalyticError(
        f"The loss applies {locate(dependence.culprit)}\n{cause} {_CLEAN} {BY_DECONVOLUTION}"
    )


def needs_growth_control(dependence: Dependence) -> NotAnalyticError:
    """The refusal of a loss that can be corrected, but only approximately."""
    assert dependence.culprit is not None
    cause = (
        "It has a singularity in the complex plane, which biases the correction."
        if dependence.kind == Kind.SINGULAR
        else "There it grows faster than any exponential off the real line, so the corrected "
        "gradient may have no mean."
    )
    return NotAnalyticError(
        f"The loss applies {locate(dependence.culprit)}\n{cause} For a stable, approximate "
        "correction, pass growth=ccsgd.GrowthControl(), or use ccsgd.train. For an exact one, "
        f"{_EXACT.get(dependence.culprit.operation, _EXACT_MODELS)}."
    )
