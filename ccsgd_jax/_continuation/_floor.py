"""How low a loss can be at real inputs. A corrected loss that stays lower is impossible."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ccsgd_jax._continuation._graph import GraphNode, Program, Step
from ccsgd_jax._continuation._pairs import Mode


def proven_floor(loss: Program, values: Sequence[jax.Array]) -> jax.Array | None:
    """The mean of a weighted sum of squares and clean terms, with the squares at 0.

    It is −∞ if a weight is negative, and None if the loss has another form.
    """
    residuals = _squared_values(loss)
    if not residuals:
        return None
    values = lax.stop_gradient(list(values))
    rest = Program([*loss.inputs, *residuals], loss.outputs, loss.steps, effects=False)

    def mean_at(residuals: list[jax.Array]) -> jax.Array:
        return jnp.mean(rest(Mode(), [*values, *residuals])[0], dtype=jnp.float32)

    actual = loss.only(residuals)(Mode(), values)
    weights = jax.grad(mean_at)([jnp.ones_like(x) for x in actual])
    is_convex = jnp.stack([(weight >= 0).all() for weight in weights]).all()
    return jnp.where(is_convex, mean_at([jnp.zeros_like(x) for x in actual]), -jnp.inf)


def apparent_floor(loss: Program, values: Sequence[jax.Array]) -> jax.Array:
    """The mean loss if every row did as well as this batch's best; 0 if no rows can be seen."""
    values = lax.stop_gradient(list(values))
    terms = _terms(loss)
    if not terms:
        return jnp.zeros((), jnp.float32)
    rest = Program([*loss.inputs, *terms], loss.outputs, loss.steps, effects=False)
    actual = loss.only(terms)(Mode(), values)
    # A term may enter with either sign, as a log-likelihood does.
    extremes = [[jnp.zeros_like(x) + pick(x) for x in actual] for pick in (jnp.min, jnp.max)]
    means = [jnp.mean(rest(Mode(), [*values, *each])[0], dtype=jnp.float32) for each in extremes]
    return jnp.minimum(*means)


def _noisy_inputs(step: Step) -> list[GraphNode]:
    return [node for node in step.inputs if node.dependence]


def _squared_values(loss: Program) -> list[GraphNode]:
    """The values whose squares the loss is linear in, if the noise enters in no other way."""
    wanted, found = set(loss.outputs), []
    for step in reversed(loss.steps):
        if wanted.isdisjoint(step.outputs):
            continue
        wanted.difference_update(step.outputs)
        if step.linear:
            wanted.update(_noisy_inputs(step))
        elif base := _base_of_square(step):
            found.append(base)
        else:
            return []
    return [] if wanted else list(dict.fromkeys(found))


def _base_of_square(step: Step) -> GraphNode | None:
    """r, if the step is r · r or (c · r) · r for a clean c, in real numbers."""
    result = step.outputs[0].aval
    is_entrywise = step.name == "mul" or (step.name == "dot_general" and not result.shape)
    if not (step.is_product and is_entrywise and jnp.issubdtype(result.dtype, jnp.floating)):
        return None
    for base, other in (step.inputs, step.inputs[::-1]):
        scaling = other.step
        is_multiple = scaling and scaling.name == "mul" and _noisy_inputs(scaling) == [base]
        if other is base or is_multiple:
            return base
    return None


def _terms(loss: Program) -> list[GraphNode]:
    """The last noisy arrays before the loss becomes a scalar."""
    wanted = dict.fromkeys(loss.outputs)
    for step in reversed(loss.steps):
        if step.linear and any(node in wanted and node.size == 1 for node in step.outputs):
            wanted = {node: None for node in wanted if node not in step.outputs}
            wanted.update(dict.fromkeys(_noisy_inputs(step)))
    return [node for node in wanted if node.size > 1]
