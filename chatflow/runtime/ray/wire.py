"""How requests, headers and payloads cross Ray, which passes bytes on in a fraction of the time for other objects."""

import io
import pickle
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

from chatflow.runtime.messages import Request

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
    """An actor call's arguments: the request with its small payloads, and then references to the others."""
    inside = [payload if isinstance(payload, bytes) else None for payload in payloads]
    return [pickle.dumps((request, inside)), *(payload for payload in payloads if not isinstance(payload, bytes))]


def unpack_request(pickled: bytes, fetched: Sequence[Any]) -> tuple[Request, list[Any]]:
    request, inside = pickle.loads(pickled)
    others = iter(fetched)
    return request, [payload or next(others) for payload in inside]
