import pytest

from chatflow.models.language import LanguageModel
from scripts.harness.tiny import save_tiny_lm
from tests.models.reference import CPU


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return LanguageModel.load(save_tiny_lm(tmp_path_factory.mktemp("llama")), **CPU)
