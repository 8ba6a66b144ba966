import pytest

from mixedprec.runtime import configuration


@pytest.fixture(autouse=True)
def untouched_configuration():
    yield
    configuration.reset()
