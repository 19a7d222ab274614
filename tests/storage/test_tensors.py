import math
import weakref
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch

from chatflow.records.errors import RunFailed
from chatflow.storage.folder import Folder
from chatflow.storage.tensors import read_state, write_state


def test_tensors_arrays_and_values_come_back_as_they_were(folder, tmp_path):
    weight = torch.randn(5, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
    tensors = {
        "weight": weight,
        "tied": weight,
        "transposed": weight.T,
        "half": weight.bfloat16(),
        "scalar": torch.tensor(3),
        "mask": weight > 0,
        "empty": torch.zeros(0, 3),
    }
    arrays = {"reversed": np.arange(6, dtype=np.uint32)[::-1], "0-d": np.array(0.5), "big": np.ones(2, ">f4")}
    values = {"kl/coef": 0.1, "none": None, "nested": {"a": [1, "é", True, -math.inf, 2**70]}}
    write_state(folder, [*values.items(), *tensors.items(), *arrays.items()], shard_bytes=300)
    with read_state(folder) as state:
        assert list(state) == [*values, *tensors, *arrays] and "other" not in state
        for key in reversed(tensors):
            torch.testing.assert_close(state[key], tensors[key], rtol=0, atol=0)
        for key, array in arrays.items():
            np.testing.assert_array_equal(state[key], array.astype(array.dtype.name), strict=True)
        assert {key: state[key] for key in values} == values
    by_the_library = {}
    for name in set(folder.names()) - {"state.json"}:
        (tmp_path / name).write_bytes(folder.read(name))
        by_the_library |= safetensors.torch.load_file(tmp_path / name)
    torch.testing.assert_close({key: by_the_library[key] for key in tensors}, tensors, rtol=0, atol=0)


def test_shards_are_bounded_plain_safetensors_with_true_records(folder):
    tensors = {f"t{index}": torch.full((size,), float(index)) for index, size in enumerate([100] * 5 + [900, 1])}
    ticks = []
    records = write_state(folder, tensors.items(), lambda: ticks.append(1), shard_bytes=1000)
    files = {name: folder.read(name) for name in folder.names()}
    assert records == {name: {"size": len(data), "crc32": zlib.crc32(data)} for name, data in files.items()}
    shards = [safetensors.torch.load(data) for name, data in files.items() if name.endswith(".safetensors")]
    assert [sorted(shard) for shard in shards] == [["t0", "t1"], ["t2", "t3"], ["t4"], ["t5"], ["t6"]]
    assert all(torch.equal(tensor, tensors[key]) for shard in shards for key, tensor in shard.items())
    assert len(ticks) >= len(tensors) + len(files)


def test_the_source_may_reuse_or_free_what_it_has_yielded(tmp_path):
    def items():
        buffer, history, earlier = torch.zeros(3), [], []
        for index in range(4):
            history.append(index)
            yield f"reused{index}", buffer.fill_(index)
            yield f"history{index}", history
            assert all(reference() is None for reference in earlier[:-1])
            fresh = torch.zeros(3)
            earlier.append(weakref.ref(fresh))
            yield f"fresh{index}", fresh

    write_state(Folder(tmp_path), items())
    state = read_state(Folder(tmp_path))
    assert state["reused1"].tolist() == [1, 1, 1] and state["history1"] == [0, 1]


@pytest.mark.parametrize(
    "value",
    [
        object(),
        {1: 2},
        {"inner": torch.zeros(1)},
        np.array(["text"]),
        np.array([None]),
        torch.eye(2).to_sparse(),
        torch.empty(1, device="meta"),
    ],
)
def test_what_would_need_a_pickle_or_come_back_changed_is_an_error_naming_the_key(tmp_path, value):
    with pytest.raises(RunFailed, match='cannot save "odd"'):
        write_state(Folder(tmp_path), [("odd", value)])


def test_many_keys_do_not_overflow_a_header(tmp_path):
    items = [(f"{index}é" + "k" * 5000, torch.tensor(index)) for index in range(300)]
    write_state(Folder(tmp_path), items)
    assert [int(value) for value in read_state(Folder(tmp_path)).values()] == list(range(300))


def test_tensors_of_mixed_widths_share_a_shard(tmp_path):
    tensors = {"mask": torch.ones(3, dtype=torch.bool), "ids": torch.arange(3), "half": torch.ones(1).half()}
    assert list(write_state(Folder(tmp_path), tensors.items())) == ["tensors-00000.safetensors", "state.json"]
    torch.testing.assert_close(dict(read_state(Folder(tmp_path))), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_rare_types_come_back(tmp_path, dtype):
    write_state(Folder(tmp_path), [("rare", torch.tensor([1, 2]).to(dtype))])
    found = read_state(Folder(tmp_path))["rare"]
    assert (found.dtype, found.float().tolist()) == (dtype, [1, 2])


def test_a_repeated_key_is_an_error(tmp_path):
    with pytest.raises(RunFailed, match="'twice'"):
        write_state(Folder(tmp_path), [("twice", 1), ("twice", torch.zeros(1))])


def test_a_short_shard_is_an_error_and_only_when_it_is_read(tmp_path):
    write_state(Folder(tmp_path), [("a", torch.ones(9)), ("b", torch.ones(9))], shard_bytes=1)
    last = max(tmp_path.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-4])
    state = read_state(Folder(tmp_path))
    assert state["a"].sum() == 9
    with pytest.raises(RunFailed, match="cut short"):
        state["b"]
