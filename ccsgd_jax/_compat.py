"""What relies on internals of JAX, Optax, Flax or Equinox. Each part has a test that notices it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax._src import config
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    jaxprs_in_params,
    primitives,
)
from jax.interpreters import batching, mlir

# Library functions, by the end of their file's path and their name, wherever they are installed.
_NN, _SPECIAL = "jax/_src/nn/functions.py", "jax/_src/ops/special.py"
_FLAX = ("/linen/normalization.py", "/nnx/nn/normalization.py")
_LAYER_NORM, _BATCH_NORM = "/nn/_normalisation.py", "/nn/_batch_norm.py"  # Equinox's
SOFTMAX = {(_NN, "softmax"), (_NN, "log_softmax"), (_SPECIAL, "softmax"), (_SPECIAL, "logsumexp")}
GELU, NDTR = {(_NN, "gelu")}, {("jax/_src/scipy/special.py", "_ndtr")}
VARIANCE = {(file, "_compute_stats") for file in _FLAX} | {
    (_NN, "standardize"),
    (_LAYER_NORM, "LayerNorm.__call__"),
    (_LAYER_NORM, "GroupNorm.__call__"),
    (_BATCH_NORM, "BatchNorm.__call__.<locals>._stats"),
}
BATCH_NORM = {(file, "BatchNorm.__call__") for file in (*_FLAX, _BATCH_NORM)}
NORMALISED = {(file, "_normalize") for file in _FLAX}
NORMALISED.add((_BATCH_NORM, "BatchNorm.__call__.<locals>._norm"))
UPDATES_NNX_STATE = {(_FLAX[1], "BatchNorm.__call__"), ("/nnx/rnglib.py", "RngStream.__call__")}


def open_jaxpr(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants. JAX 0.10 has open and closed jaxprs; 0.12 has one type."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(constants)), len(list(carry))


def array_type(var: Any) -> jax.core.ShapedArray:
    """The shape and dtype of a jaxpr's variable."""
    return var.aval


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changed: Any) -> list[Any]:
    """Applies an equation's primitive to new operands."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changed})
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def is_named_axis(effect: Any) -> bool:
    """Whether an effect only records the use of a collective's axis, `effect.name`."""
    return "NamedAxis" in type(effect).__name__


def all_jaxprs(jaxpr: Any) -> Iterator[Jaxpr]:
    """A jaxpr, and all that are nested in it."""
    yield (opened := open_jaxpr(jaxpr)[0])
    for eqn in opened.eqns:
        for inner in jaxprs_in_params(eqn.params):
            yield from all_jaxprs(inner)


def all_constants(jaxpr: Any) -> Iterator[Any]:
    """The values that a jaxpr's text leaves out or abbreviates."""
    yield from open_jaxpr(jaxpr)[1]
    for inner in all_jaxprs(jaxpr):
        for eqn in inner.eqns:
            yield from (var.val for var in eqn.invars if isinstance(var, Literal))
            for part in jax.tree.leaves(list(eqn.params.values())):
                yield from part.consts if isinstance(part, ClosedJaxpr) else ()


def frames_of(eqn: JaxprEqn) -> list[Any]:
    """The calls that wrote an equation, innermost first, up to the nearest jit."""
    return list(eqn.source_info.traceback.frames) if eqn.source_info.traceback else []


def promotes_rank(eqn: JaxprEqn, following: JaxprEqn | None) -> bool:
    """Whether an equation gives an array more axes for broadcasting, without being asked to."""
    if eqn.primitive.name != "broadcast_in_dim" or following is None:
        return False
    # All the equations of an inlined jax.numpy function share the traceback of its call.
    inlined = eqn.source_info.traceback is following.source_info.traceback
    return inlined or any(frame.function_name == "promote_shapes" for frame in frames_of(eqn))


def own_derivative(eqn: JaxprEqn) -> tuple[str, str] | None:
    """The file and name of a custom derivative's rule if it is JAX's own, and so a true one."""
    if eqn.primitive.name != "custom_jvp_call":
        return None
    source = eqn.params["jvp_jaxpr_fun"].debug_info.func_src_info.replace("\\", "/")
    name, _, location = source.partition(" at ")
    file = location.rpartition(":")[0]
    # `defjvps` wraps the user's rules in a function of JAX's.
    is_own = "jax/_src/" in file and not file.endswith("custom_derivatives.py")
    return (file[file.rindex("jax/_src/") :], name) if is_own else None


def by_value(jaxpr: Any) -> Any:
    """A jaxpr without `stop_gradient` or the user's derivative rules: its derivative is true."""
    if not isinstance(jaxpr, ClosedJaxpr | Jaxpr):
        return tuple(map(by_value, jaxpr)) if type(jaxpr) is tuple else jaxpr

    def rewritten(eqn: JaxprEqn) -> JaxprEqn:
        params = {name: by_value(value) for name, value in eqn.params.items()}
        if eqn.primitive.name == "stop_gradient":
            return eqn.replace(primitive=primitives.copy_p, params={})
        if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call") and not own_derivative(eqn):
            body = {"call_jaxpr": params["call_jaxpr"]}
            return eqn.replace(primitive=primitives.closed_call_p, params=body)
        return eqn.replace(params=params)

    opened = open_jaxpr(jaxpr)[0]
    changed = opened.replace(eqns=list(map(rewritten, opened.eqns)))
    return changed if opened is jaxpr else jaxpr.replace(jaxpr=changed)


def magnitude(x: jax.Array) -> jax.Array:
    """|x|, by a selection that keeps XLA from fusing a reduction with a product before it.

    On a CPU, JAX 0.10's fusion gives garbage if a factor is a constant with equal entries.
    """
    return jax.numpy.where(x < 0, -x, x)


def embedding_constants() -> Any:
    """A context in which compiled code copies its constants. JAX 0.12 would read them each time."""
    return getattr(config, "embedded_constants_max_bytes", contextlib.nullcontext)(-1)


@functools.cache
def small_program_options() -> dict[str, Any]:
    """Compiler options for programs that reduce many small arrays."""
    # On a CPU, XLA's library fusions write out every broadcast before they reduce it, which makes
    # these programs seven times as slow. XLA refuses an option once it has retired it.
    options = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_backend_optimization_level": 1}
    try:
        jax.jit(lambda: (), compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def _lower_one_device(context: Any) -> Any:
    axes = context.module_context.axis_context
    devices = axes.mesh.size if hasattr(axes, "mesh") else axes.num_devices
    return [mlir.ir_constant(np.bool_(devices == 1))]


_ONE_DEVICE = Primitive("on_one_device")
_ONE_DEVICE.def_impl(lambda: np.True_)
_ONE_DEVICE.def_abstract_eval(lambda: jax.core.ShapedArray((), np.dtype(bool)))
mlir.register_lowering(_ONE_DEVICE, _lower_one_device)


def on_one_device() -> jax.Array:
    """Whether the enclosing program runs on one device, which only its lowering knows.

    Only there does JAX pass an exception in a callback on to the caller.
    """
    return _ONE_DEVICE.bind()


def is_later_in_chain() -> bool:
    """Whether an `optax.chain` on the call stack has run a transformation before this one."""
    frame, file = inspect.currentframe(), inspect.getfile(optax.chain)
    while frame := frame and frame.f_back:
        if frame.f_code.co_filename == file and frame.f_locals.get("new_state"):
            return True
    return False


def is_called_by(wrapper: Any) -> bool:
    """Whether code inside this Optax class or function is on the call stack."""
    frame, file = inspect.currentframe(), inspect.getfile(wrapper)
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_filename == file and code.co_qualname.startswith(f"{wrapper.__name__}."):
            return True
    return False


def _lower_unless_exported(context: Any, flag: Any, *, action: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:
        action = jax.numpy.zeros_like
    return mlir.lower_fun(action, multiple_results=False)(context, flag)


def _batch_unless_exported(flags: Any, axes: Any, *, action: Any) -> tuple[jax.Array, int]:
    return flags[0] & unless_exported(action, flags[0].any()), axes[0]


_UNLESS_EXPORTED = Primitive("unless_exported")
_UNLESS_EXPORTED.def_impl(lambda flag, *, action: action(flag))
_UNLESS_EXPORTED.def_abstract_eval(lambda flag, *, action: flag)
mlir.register_lowering(_UNLESS_EXPORTED, _lower_unless_exported)
batching.primitive_batchers[_UNLESS_EXPORTED] = _batch_unless_exported


def unless_exported(action: Callable[[jax.Array], jax.Array], flag: jax.Array) -> jax.Array:
    """`action(flag)`, which returns the flag and may call the host. Under `jax.export`, false."""
    return _UNLESS_EXPORTED.bind(flag, action=action)
