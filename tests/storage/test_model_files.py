import json
import os
import shutil

import pytest

from chatflow.records.errors import Refused
from chatflow.storage import checksums
from chatflow.storage.model_files import ModelFiles, changes

SHARDS = {"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}
FILES = {
    "config.json": {"rope_theta": 1, "transformers_version": "5"},
    "generation_config.json": {"eos_token_id": 2, "top_k": 1},
    "tokenizer_config.json": {"chat_template": "a"},
    "tokenizer.json": "vocabulary",
    "model.safetensors.index.json": SHARDS,
    "part-1.safetensors": "1" * 100,
    "part-2.safetensors": "2" * 100,
}


def write(folder, files):
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            file.unlink()
        else:
            file.write_text(content if isinstance(content, str) else json.dumps(content))
    return str(folder)


def changed_by(folder, edit, custom=False, edited=None):
    before = ModelFiles.read(str(folder), custom, {})
    write(edited or folder, edit)
    return changes(before.contents, ModelFiles.read(str(folder), custom, {}).contents)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ({"config.json": {"rope_theta": 2}}, "config.json has changed in rope_theta"),
        ({"generation_config.json": None}, "generation_config.json has changed in eos_token_id"),
        ({"tokenizer_config.json": {"chat_template": "b"}}, "tokenizer_config.json has changed in chat_template"),
        ({"chat_template.jinja": "b"}, "chat_template.jinja (chat template) is new"),
        ({"additional_chat_templates/t.jinja": "b"}, "additional_chat_templates/t.jinja (chat template) is new"),
        ({"tokenizer.json": "another"}, "tokenizer.json has changed"),
        ({"part-2.safetensors": None}, "part-2.safetensors (weights) is missing"),
        ({"README.md": "a", "notes.txt": "b", "tokenizer.json.bak": "c", "adapter/adapter_config.json": "d"}, ""),
        ({"config.json": '{\n"transformers_version": "6", "rope_theta": 1}'}, ""),
        ({"generation_config.json": {"eos_token_id": 2, "top_k": 9}}, ""),
    ],
)
def test_a_change_is_named_if_a_load_depends_on_it(tmp_path, edit, said):
    write(tmp_path, FILES)
    assert changed_by(tmp_path, edit) == said


def test_every_byte_counts_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(checksums, "_READ_BYTES", 6)
    file, seen = tmp_path / "weights", set()
    for at in range(41):
        file.write_bytes(bytes(at == each for each in range(40)))
        seen.add(checksums.checksums([file], {})[file].value)
    assert len(seen) == 41


def test_the_checksums_are_those_that_runs_have_stored(tmp_path):
    contents = ModelFiles.read(write(tmp_path, FILES), False, {}).contents
    assert (contents["part-1.safetensors"], contents["config.json: rope_theta"]) == (
        "3ca582cfa41af947",
        "65cd25028f98f158",
    )


def test_an_adapter_counts_with_its_base_wherever_that_is(tmp_path):
    def adapter(base):
        settings = {"peft_type": "LORA", "base_model_name_or_path": write(base, FILES)}
        return {"adapter_config.json": settings, "adapter_model.safetensors": "w"}

    write(tmp_path / "adapter", adapter(tmp_path / "base"))
    assert changed_by(tmp_path / "adapter", adapter(tmp_path / "moved")) == ""
    said = changed_by(tmp_path / "adapter", {"part-1.safetensors": "3"}, edited=tmp_path / "moved")
    assert said == "the base model's part-1.safetensors (weights) has changed"


def test_a_custom_role_may_read_any_file_and_add_its_own(tmp_path):
    path = write(tmp_path, {"tables/bias.npy": "1"})
    recorded = ModelFiles.read(path, True, {})
    write(tmp_path, {"README.md": "a", "cache.pkl": "b", "out/run.json": "c"})
    recorded.checked(path, "key", int)
    assert ModelFiles.read(path, True, {}).without_later_files(path, recorded.contents).contents == recorded.contents
    assert changed_by(tmp_path, {"tables/bias.npy": "2"}, custom=True) == "tables/bias.npy has changed"
    write(tmp_path, {"slurm-1.out": "a"})
    assert changed_by(tmp_path, {"slurm-1.out": "ab"}, custom=True) == ""


def test_a_worker_reads_a_large_file_only_if_it_was_touched_or_is_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(checksums, "_CLOCK_TICK_NS", -(10**9))
    path, read, digest = write(tmp_path / "model", FILES), [], checksums._block_digest
    monkeypatch.setattr(checksums, "_block_digest", lambda block: read.append(block[0].name) or digest(block))
    recorded = ModelFiles.read(path, False, {})
    recorded.checked(path, "key", int)
    assert read.count("part-1.safetensors") == 1
    recorded.checked(str(shutil.copytree(path, tmp_path / "copy")), "key", int)
    assert read.count("part-1.safetensors") == 2
    status = (file := tmp_path / "model/part-1.safetensors").stat()
    while file.stat().st_ctime_ns == status.st_ctime_ns:  # the clock may not have ticked yet
        file.write_text("3" * 100)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(Refused, match=r"key: .* began with: part-1.safetensors \(weights\) has changed"):
        recorded.checked(path, "key", int)
