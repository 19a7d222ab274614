"""Watches the operations that torch runs."""

from collections import defaultdict

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode


class Operations(TorchDispatchMode):
    """A record of the operations that run inside it. `dtypes` has those of each operation's results."""

    def __init__(self):
        super().__init__()
        self.dtypes, self._sizes = defaultdict(set), {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **kwargs or {})
        for tensor in output if isinstance(output, tuple | list) else [output]:
            if isinstance(tensor, torch.Tensor):
                self.dtypes[operation].add(tensor.dtype)
                self._sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return output

    def live_bytes(self):
        """The memory of the results that something still holds."""
        return sum(size for storage, size in self._sizes.items() if not storage.expired())
