import jax
import pytest

import mixedprec as mp

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def untouched_configuration():
    yield
    mp.configuration.reset()


@pytest.fixture
def checks():
    """Makes JAX type-check every jaxpr that is built."""
    with jax.enable_checks(True):
        yield


@pytest.fixture
def compiles():
    """A list that gains the function's name at every compile, of any kind."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
