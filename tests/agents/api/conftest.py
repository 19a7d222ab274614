import pytest

from tests.agents.api.endpoints import Served
from tests.agents.api.tool_loops import NO_TRACING


@pytest.fixture
def served(monkeypatch):
    for name, value in NO_TRACING.items():
        monkeypatch.setenv(name, value)
    with Served() as served:
        yield served
