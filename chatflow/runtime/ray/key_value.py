"""The Ray cluster's key-value store, which any thread of any process can use without an actor's help.

Ray offers it only through private functions, and this is the only module that calls them.
"""

from ray.experimental import internal_kv

_NAMESPACE = b"chatflow"


def put(key: str, value: str) -> None:
    internal_kv._internal_kv_put(key, value, namespace=_NAMESPACE)


def get(key: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
    return value


def delete(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)
