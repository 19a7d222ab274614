"""Keeps the features that a frozen tower has computed, from sampling to training."""

from collections import OrderedDict

from torch import Tensor

CACHE_BYTES = 512 * 2**20


class FeatureCache:
    """Features in host memory by their image's digest. The least recently used go first, and the latest stay."""

    def __init__(self, most_bytes: int = CACHE_BYTES) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._features: OrderedDict[str, Tensor] = OrderedDict()

    def get(self, digest: str) -> Tensor | None:
        if digest in self._features:
            self._features.move_to_end(digest)
        return self._features.get(digest)

    def add(self, digest: str, features: Tensor) -> None:
        self._features[digest] = features.to("cpu", copy=True)
        self._bytes += features.nbytes
        while self._bytes > self._most_bytes and len(self._features) > 1:
            self._bytes -= self._features.popitem(last=False)[1].nbytes
