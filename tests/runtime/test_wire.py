import numpy as np
import pytest
import torch

from chatflow.data.batch import Batch, columns_of, ids_of
from chatflow.records.header import Header, MetricSum
from chatflow.runtime.messages import RankOutput, Request
from chatflow.runtime.ray.wire import is_small, pack, pack_output, pack_request, unpack, unpack_output, unpack_request
from chatflow.schedule.tasks import TaskId


def test_a_batch_comes_back_with_every_value_and_type():
    columns = {
        "ragged": [np.arange(3, dtype=np.float32), np.zeros(0, np.float32), np.ones(1, np.float32)],
        "mixed types": [np.arange(2), np.ones(2, np.float32), np.ones(2, bool)],
        "gaps": [np.arange(2), None, np.arange(1)],
        "matrices": [np.eye(2), np.eye(3), np.eye(1)],
        "texts": [np.array(["a"]), np.array(["b", "c"]), np.array(["long"])],
        0: ["a", [{"role": "user"}], 1.5],
    }
    batch = unpack(pack(Batch([(0, 0), (0, 1), (1, 0)], columns)))
    assert ids_of(batch) == ((0, 0), (0, 1), (1, 0))
    assert repr(dict(columns_of(batch))) == repr({name: tuple(column) for name, column in columns.items()})
    assert torch.equal(batch.ragged[0], torch.arange(3.0))
    assert len(unpack(pack(Batch([], {"empty": []})))) == 0


class Mine:
    pass


@pytest.mark.parametrize("value", [lambda: 7, Mine(), Mine, [{"deep": Mine()}], np.array([Mine()]), np.arange(10_000)])
def test_ray_is_left_what_it_carries_better(value):
    batch = Batch([(0,)], {"": [value]})
    assert pack(batch) is batch and not is_small(batch) and unpack(batch) is batch


@pytest.mark.parametrize(("letters", "small"), [(10, True), (100_000, False)])
def test_only_a_small_batch_travels_inside_a_message(letters, small):
    payload = pack(Batch([(0,), (1,)], {"": ["a" * letters, np.float32(2)], "ids": [np.arange(2), np.arange(3)]}))
    assert is_small(payload) == small
    assert unpack(payload)[""] == ("a" * letters, 2)


def test_an_array_that_rows_share_is_sent_once():
    shared = np.arange(1000)
    assert len(pack(Batch([(row,) for row in range(100)], {"": [shared] * 100}))) < 2 * shared.nbytes


def test_a_requests_payloads_keep_their_places():
    request, reference = Request(TaskId(1, "gae"), [[(0,)]], ["a", "b", "c"], {}), object()
    pickled, *references = pack_request(request, [b"first", reference, b"third"])
    assert references == [reference]
    assert unpack_request(pickled, [b"fetched"]) == (request, [b"first", b"fetched", b"third"])


def test_an_answer_arrives_with_every_field_of_its_header():
    header = Header(((0, 1),), (7,), {"loss": MetricSum(1.5, 2, "sum")}, 0.25, ["file"], "seen", "no reward")
    assert unpack_output(pack_output(header, b"small"), "reference") == RankOutput(header, b"small")
    assert unpack_output(pack_output(header, None), "reference") == RankOutput(header, "reference")
