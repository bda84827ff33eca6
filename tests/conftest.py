import importlib
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("MPLBACKEND", "Agg")
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def optimisations(request):
    """Most of the suite's time is compilation, so only marked modules get XLA's optimisations."""
    wanted = request.node.get_closest_marker("optimised") is not None
    if jax.config.read("jax_disable_most_optimizations") == wanted:
        jax.config.update("jax_disable_most_optimizations", not wanted)
        jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def has_nnx():
    """Flax's newest release cannot import nnx beside JAX 0.12."""
    try:
        return bool(importlib.import_module("flax.nnx"))
    except (ImportError, AttributeError, TypeError):
        if jax.__version_info__ < (0, 12):
            raise
        return False


@pytest.fixture
def nnx(has_nnx):
    if not has_nnx:
        pytest.skip("flax.nnx does not import beside this JAX")
    return importlib.import_module("flax.nnx")


@pytest.fixture
def compilations():
    """A list that grows by one with each compilation."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
