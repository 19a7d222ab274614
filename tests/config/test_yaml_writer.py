import pytest
import ruamel.yaml
import yaml

from chatflow.config.load import dump_config, load_config
from chatflow.config.yaml_writer import to_yaml

TEXTS = [
    *["y", "N", "no", "On", "null", "~", "", "<<", "="],
    *["007", "09", "0o17", "0x1F", "1e3", "+1_0", "1:30", "2024-01-02", ".5", "-.inf", ".Nan"],
    *["a: b", "a #b", "{question}", "\\boxed{}", " a ", "café", "你好", "😀"],
    *["a\nb", "a\n\n", "\n a", " \n  a\n", "a\r\nb", "a\n\tb", "a\n\xa0b", "a\n\ufeffb", "a\x85b", "a\u2028b"],
]
VALUES = {"texts": TEXTS, "keys": dict.fromkeys(TEXTS, 1), "others": [2e-5, 1e22, 10, True, None]}


def read_as(version, text):
    reader = ruamel.yaml.YAML(typ="safe", pure=True)
    reader.version = version
    return reader.load(text)


@pytest.mark.parametrize("allow_unicode", [True, False])
def test_every_reader_gets_back_what_was_written(allow_unicode):
    text = to_yaml([VALUES], width=110, allow_unicode=allow_unicode)
    assert read_as((1, 1), text) == VALUES
    assert read_as((1, 2), text) == VALUES
    assert yaml.safe_load(text) == VALUES


def test_a_stored_config_means_the_same_to_chatflow_and_to_other_readers(tmp_path):
    mapping = {"steps": 1, "output_dir": "out", "data": {"train": "a.jsonl"}, "models": {}, "params": VALUES}
    config = load_config(mapping, must_exist=False)
    text = dump_config(config)
    (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
    assert load_config(tmp_path / "config.yaml", must_exist=False) == config
    assert read_as((1, 1), text)["params"] == read_as((1, 2), text)["params"] == VALUES


def test_a_file_is_shown_as_a_block_and_a_shared_value_is_written_twice():
    shared = {"flow.py": "import a\nimport b\n"}
    assert (
        to_yaml([[shared, shared]], width=110, allow_unicode=False) == "- flow.py: |\n    import a\n    import b\n" * 2
    )
