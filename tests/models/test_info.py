"""What is read from a model's config alone."""

import pytest
from transformers import GPT2Config, MambaConfig, MptConfig

from chatflow.models.info import read_model_info


@pytest.mark.parametrize(
    ("config", "context"), [(GPT2Config(n_positions=48), 48), (MptConfig(max_seq_len=40), 40), (MambaConfig(), None)]
)
def test_the_context_is_found_under_any_of_its_names(config, context, tmp_path):
    config.save_pretrained(tmp_path)
    assert read_model_info(str(tmp_path), "path").context == context
