"""A loss as people write it, with keys, state and metrics, behind the one form that steps use."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import chex
import jax
import optax

from ccsgd_jax._correction import refuse_changed_arguments
from ccsgd_jax._data import Carried
from ccsgd_jax._numerics import is_key

_STATE_REMEDY = (
    "Pass it as state=, take it in the loss as the argument `state`, and return (loss, new state)."
)
NNX_REMEDY = f"Split that state off with nnx.split. {_STATE_REMEDY}"


class Extras(NamedTuple):
    """What a loss returns beside its value."""

    state: chex.ArrayTree
    metrics: chex.ArrayTree


@dataclasses.dataclass(frozen=True)
class UserLoss:
    """Calls `loss_fn` with those of `state`, `key` and `training` that it names."""

    loss_fn: Callable[..., Any]
    wanted: frozenset[str]
    has_aux: bool
    training: bool = True

    @classmethod
    def of(cls, loss_fn: Any, params: optax.Params, state: Any, has_aux: bool, args: int) -> Self:
        """`args` counts the arguments after the inputs. A name that they fill keeps its value."""
        if isinstance(params, Mapping) and "batch_stats" in params:
            raise ValueError(
                "params holds batch_stats, which no gradient can train. Leave that collection out "
                f"of params. {_STATE_REMEDY}"
            )
        parameters = inspect.signature(loss_fn).parameters.values()
        names = {
            p.name for i, p in enumerate(parameters) if i >= 2 + args or p.kind == p.KEYWORD_ONLY
        }
        if state is not None and "state" not in names:
            raise ValueError(
                "With state=, write the loss as loss_fn(params, inputs, *args, state), and return "
                "(loss, new state)."
            )
        return cls(
            loss_fn,
            frozenset(names & {"key", "training"} | ({"state"} if state is not None else set())),
            has_aux,
        )

    def __call__(self, first: tuple[Any, Carried], inputs: Any, *args: Any) -> tuple[Any, Extras]:
        params, (state, key) = first
        offered = {
            "state": jax.tree.map(lambda leaf: leaf, state),  # Equinox and nnx use theirs up.
            "key": jax.random.wrap_key_data(key, impl="threefry2x32"),
            "training": self.training,
        }
        before = jax.tree.leaves(params)
        result = self.loss_fn(
            params, inputs, *args, **{name: offered[name] for name in self.wanted}
        )
        refuse_changed_arguments(jax.tree.leaves(params), before, NNX_REMEDY)
        stateful = "state" in self.wanted
        if isinstance(result, tuple | list) != (stateful or self.has_aux) or not self._fits(result):
            raise ValueError(
                "The loss must return its value alone; or (loss, metrics) with has_aux=True; or "
                "(loss, new state) with state=; or (loss, (new state, metrics)) with both."
            )
        if not stateful:
            loss, metrics = result if self.has_aux else (result, None)
            return loss, Extras(None, metrics)
        loss, (new, metrics) = result if self.has_aux else (result[0], (result[1], None))
        structures: Any = [jax.tree.structure(tree) for tree in (state, new)]
        if structures[0] != structures[1]:
            raise ValueError(
                f"The loss was given a state with the structure {structures[0]}, but "
                f"returned {structures[1]}. Return the same structure, also when "
                "`training` is false."
            )
        return loss, Extras(jax.tree.map(_typed_like, new, state), metrics)

    def _fits(self, result: Any) -> bool:
        if not isinstance(result, tuple | list):
            return True
        both = self.has_aux and "state" in self.wanted
        return len(result) == 2 and (
            not both or (isinstance(result[1], tuple | list) and len(result[1]) == 2)
        )


def _typed_like(new: Any, old: jax.Array) -> jax.Array:
    return new if is_key(old) else jax.numpy.asarray(new, old.dtype)
