from functools import cache

import pytest

from scripts.harness.vision import save_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the folder of a family's tiny model, which no test may change."""
    return cache(lambda name: save_vision_model(tmp_path_factory.mktemp(name), name))
