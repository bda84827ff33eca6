"""A running account of how the correction is doing."""

from typing import NamedTuple

import jax
import optax

from ccsgd_jax._numerics import find_state
from ccsgd_jax._transform import CorrectionState


class Diagnostics(NamedTuple):
    """What `complex_correction` has seen. Running means weigh about the latest 100 steps.

    Attributes:
        steps: how many updates were made.
        loss: the running corrected loss, without the penalty of growth control.
        exact: whether every step was unbiased for the clean gradient.
        controlled: the running share of steps at which some unit was over the cap.
        nonfinite: how many steps had a loss or a gradient that was not finite.
        heavy_tailed: how many steps oscillated too fast for bounded noise to give a variance.
    """

    steps: jax.Array
    loss: jax.Array
    exact: jax.Array
    controlled: jax.Array
    nonfinite: jax.Array
    heavy_tailed: jax.Array

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!s}" for name, value in self._asdict().items())


def diagnostics(state: optax.OptState) -> Diagnostics:
    """Reads the diagnostics from the state of an optimiser that holds `complex_correction`.

    It computes nothing, and works under jit.

    Examples:
        >>> import optax
        >>> import ccsgd_jax as ccsgd
        >>> opt = optax.chain(ccsgd.complex_correction(0.25), optax.sgd(0.1))
        >>> print(ccsgd.diagnostics(opt.init(1.0)))
        steps=0, loss=0.0, exact=True, controlled=0.0, nonfinite=0, heavy_tailed=0
    """
    part = find_state(
        state,
        CorrectionState,
        "This state holds no complex_correction. Pass the state of a chain that starts with it.",
    )
    return Diagnostics(
        part.count, part.loss, part.exact, part.controlled, part.nonfinite, part.heavy_tailed
    )
