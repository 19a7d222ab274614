"""How orders, headers and payloads cross Ray, which passes bytes on in a fraction of the time for other objects."""

import pickle
from collections.abc import Sequence
from typing import Any

from ray import cloudpickle

from chatflow.runtime.orders import Order

# So much travels faster inside an order or an answer than by reference. Ray itself inlines up to 100 KiB.
_INLINE_BYTES = 32 << 10

Parcel = bytes | tuple[bytes, list[pickle.PickleBuffer]]
"""A pickle, and any large arrays beside it, which the object store shares without a copy."""


def pack(value: Any) -> Parcel:
    large: list[pickle.PickleBuffer] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _INLINE_BYTES:
            return True
        large.append(buffer)
        return False

    data: bytes = cloudpickle.dumps(value, protocol=5, buffer_callback=stays_inside)
    return (data, large) if large else data


def unpack(parcel: Parcel) -> Any:
    return pickle.loads(parcel) if isinstance(parcel, bytes) else pickle.loads(parcel[0], buffers=parcel[1])


def is_small(parcel: Parcel) -> bool:
    return isinstance(parcel, bytes) and len(parcel) < _INLINE_BYTES


def pack_order(order: Order, payloads: Sequence[Any]) -> list[Any]:
    """An actor call's arguments: the order with its small payloads, and then references to the others."""
    inside = [payload if isinstance(payload, bytes) else None for payload in payloads]
    return [pickle.dumps((order, inside)), *(payload for payload in payloads if not isinstance(payload, bytes))]


def unpack_order(pickled: bytes, fetched: Sequence[Parcel]) -> tuple[Order, list[Parcel]]:
    order, inside = pickle.loads(pickled)
    others = iter(fetched)
    return order, [parcel or next(others) for parcel in inside]
