"""How requests, headers and payloads cross Ray, which passes bytes on in a fraction of the time for other objects."""

import io
import pickle
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

from chatflow.records.header import Header, MetricSum
from chatflow.runtime.messages import RankOutput, Request
from chatflow.schedule.tasks import TaskId

if TYPE_CHECKING:
    from chatflow.data.batch import Batch

# So much travels faster inside a request or an answer than by reference. Ray itself inlines up to 100 KiB.
_INLINE_BYTES = 32 << 10


class _ForRay(Exception):
    """The batch has a large array, which Ray shares without a copy, or an object that only Ray can pickle rightly."""


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Asked of everything but Python's own values and containers."""
        is_name = isinstance(value, type | FunctionType | BuiltinFunctionType)
        module = (value if is_name else type(value)).__module__
        if not f"{module}.".startswith(("numpy.", "chatflow.data.batch.")):
            raise _ForRay
        if not is_name and module == "numpy" and getattr(value, "nbytes", 0) >= _INLINE_BYTES:
            raise _ForRay
        return NotImplemented


def pack(batch: "Batch") -> "bytes | Batch":
    file = io.BytesIO()
    try:
        _PlainPickler(file, 5).dump(batch)
    except _ForRay:
        return batch
    return file.getvalue()


def unpack(payload: "bytes | Batch") -> "Batch":
    return pickle.loads(payload) if isinstance(payload, bytes) else payload


def is_small(payload: "bytes | Batch") -> bool:
    return isinstance(payload, bytes) and len(payload) < _INLINE_BYTES


def pack_request(request: Request, payloads: Sequence[Any]) -> list[Any]:
    """An actor call's arguments: the request with its small payloads, and then references to the others.

    Requests and outputs travel as plain tuples. The driver handles one for each rank, and a class costs pickle more
    than all the values do.
    """
    task, *fields = vars(request).values()
    inside = [payload if isinstance(payload, bytes) else None for payload in payloads]
    references = [payload for payload in payloads if not isinstance(payload, bytes)]
    return [pickle.dumps((tuple(task), fields, inside)), *references]


def unpack_request(pickled: bytes, fetched: Sequence[Any]) -> tuple[Request, list[Any]]:
    task, fields, inside = pickle.loads(pickled)
    others = iter(fetched)
    return Request(TaskId(*task), *fields), [payload or next(others) for payload in inside]


def pack_output(header: Header, small_payload: Any) -> bytes:
    """A rank's answer. `small_payload` is None if the payload travels apart."""
    ids, tokens, metrics, *fields = vars(header).values()
    sums = [(name, each.total, each.count, each.reduce) for name, each in metrics.items()]
    return pickle.dumps((ids, tokens, sums, fields, small_payload))


def unpack_output(pickled: bytes, reference: Any) -> RankOutput:
    """`reference` is to the payload, for an answer that does not hold it."""
    ids, tokens, sums, fields, small_payload = pickle.loads(pickled)
    metrics = {name: MetricSum(total, count, reduce) for name, total, count, reduce in sums}
    return RankOutput(Header(ids, tokens, metrics, *fields), small_payload or reference)
