import contextlib
import inspect
import os
from unittest import mock

import jax
import pytest

import quantumdyn as qd
from quantumdyn.engines.native import library

if jax.__version_info__ < (0, 11):
    # Halves the time to compile. Later versions have only the newer emitters, and test those.
    os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_num_cpu_devices", 8)
# Each device compiles for itself, so only the tests of several devices use more than one.
jax.config.update("jax_default_device", jax.devices()[0])
# Tests count what they compile.
jax.config.update("jax_compilation_cache_dir", None)


def pytest_addoption(parser):
    help = "do not run the tests marked `both_engines` a second time, on XLA"
    parser.addoption("--one-engine", action="store_true", help=help)


@pytest.fixture(autouse=True, scope="session")
def _keep_programs_of_child_processes_apart(tmp_path_factory):
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))):
        yield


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


@pytest.fixture(autouse=True)
def _engine_as_marked(request):
    is_forced = request.node.get_closest_marker("xla") is not None
    with qd.engine("xla") if is_forced else contextlib.nullcontext():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test marked `both_engines` that ran the native engine runs once more, on XLA."""
    is_marked = pyfuncitem.get_closest_marker("both_engines") is not None
    if not is_marked or pyfuncitem.config.getoption("--one-engine"):
        return (yield)
    with (
        mock.patch.object(library, "call", wraps=library.call) as plain,
        mock.patch.object(library, "call_circuit", wraps=library.call_circuit) as gates,
        mock.patch.object(library, "register", wraps=library.register) as lowered,
    ):
        outcome = yield
    if plain.called or gates.called or lowered.called:
        test = pyfuncitem.obj
        with qd.engine("xla"):
            test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
    return outcome
