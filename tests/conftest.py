import os

import jax
import pytest

import quantumdyn as qd

if jax.__version_info__ < (0, 11):
    # Halves the time to compile. Later versions have only the newer emitters, and test those.
    os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_num_cpu_devices", 8)
# Each device compiles for itself, so only the tests of several devices use more than one.
jax.config.update("jax_default_device", jax.devices()[0])


@pytest.fixture
def single():
    with qd.precision("single"):
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "single" in item.fixturenames:
            item.add_marker(pytest.mark.optimised)


@pytest.fixture(autouse=True)
def _compile_as_marked(request):
    # Nearly all of a test's time is compiling, which is twice as fast without optimisation. Tests
    # that are marked `optimised`, as all in single precision are, keep it on.
    optimised = request.node.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not optimised)


@pytest.fixture(autouse=True, scope="module")
def _free_programs():
    yield
    # Each compiled program holds memory maps, of which a process may have only so many.
    jax.clear_caches()
