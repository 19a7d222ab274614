"""Copies a TRL environment as its episode left it, for reward functions that take `environments` in another process."""

import base64
import io
import pickle
from typing import Any

import cloudpickle

COLUMN = "_environment"
"""Where a sequence holds its episode's snapshot."""
MAX_ATTRIBUTE_BYTES = 1 << 20


class _Bounded(io.BytesIO):
    """A buffer that raises an error past `MAX_ATTRIBUTE_BYTES`, so that a large value is never pickled whole."""

    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_ATTRIBUTE_BYTES:
            raise OverflowError(f"it is over {MAX_ATTRIBUTE_BYTES >> 20} MiB")
        return super().write(data)


def take_snapshot(instance: Any) -> str:
    """Pickles the class, and each attribute that is small and can be pickled. A connection is left out."""
    kept, left_out = {}, {}
    state: Any = object.__getstate__(instance)  # the instance's dict, or that and its slots
    for part in state if isinstance(state, tuple) else [state]:
        for name, value in (part or {}).items():
            try:
                kept[name] = _pickled(value)
            except Exception as error:  # pickling raises whatever an object's own code does
                left_out[name] = str(error)
    try:
        kind = _pickled(type(instance))
    except Exception:  # a method reads what cannot be sent. The attributes alone serve most reward functions
        kind = pickle.dumps(object)
    return base64.b64encode(pickle.dumps((kind, kept, left_out))).decode()


def restore_snapshot(snapshot: str) -> Any:
    """The copy of an environment. Its class is a subclass that explains a missing attribute, and has no `__del__`."""
    pickled_kind, kept, left_out = pickle.loads(base64.b64decode(snapshot))
    kind = pickle.loads(pickled_kind)
    members: dict[str, Any] = {name: _missing(name, cause) for name, cause in left_out.items()}
    members["__del__"] = lambda self: None
    members["__reduce_ex__"] = lambda self, protocol: (restore_snapshot, (snapshot,))  # for a pool of processes
    copy: Any = object.__new__(type(kind.__name__, (kind,), members))
    for name, value in kept.items():
        object.__setattr__(copy, name, pickle.loads(value))
    return copy


def _missing(name: str, cause: str) -> property:
    def explain(self: Any) -> Any:
        raise RuntimeError(
            f"a reward function gets a copy of each environment, and this one lacks {name}: {cause}. "
            "Compute the reward in the environment's get_reward method, which has the original"
        )

    return property(explain)


def _pickled(value: Any) -> bytes:
    cloudpickle.dump(value, file := _Bounded())
    return file.getvalue()
