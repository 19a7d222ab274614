import pytest

from tests.clients import NO_TRACING
from tests.endpoints import Served


@pytest.fixture
def served(monkeypatch):
    for name, value in NO_TRACING.items():
        monkeypatch.setenv(name, value)
    with Served() as served:
        yield served
