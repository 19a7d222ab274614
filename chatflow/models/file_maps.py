"""Finds the tensors that are maps of files, and copies them without holding both the copy and the file's pages.

A mapped tensor changes when its file is written, and even loses what was trained into it when the file is truncated.
"""

import ctypes
import mmap
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

_PAGES = "chatflow_pages"  # the addresses at which a tensor maps its file
_WRITE_BYTES = 2**16  # the kernel caches a file in pieces as large as its writes, and maps whole pieces


def is_borrowed(tensor: Tensor) -> bool:
    """Whether the tensor's memory is not torch's own, as with a map of a file."""
    data = tensor.data
    plain = type(data) is Tensor and data.layout is torch.strided
    return plain and data.is_cpu and not data.untyped_storage().resizable()


def note_mapped(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Those of `tensors` that Linux lists as private maps of files, which `replace_data` then knows of."""
    borrowed = [tensor for tensor in tensors if is_borrowed(tensor)]
    maps = _private_file_maps() if borrowed else []
    mapped = [tensor for tensor in borrowed if any(tensor.data_ptr() in addresses for addresses in maps)]
    for tensor in filter(Tensor.is_contiguous, mapped):
        vars(tensor)[_PAGES] = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
    return mapped


def replace_data(tensor: Tensor, copy: Tensor) -> None:
    """Gives `tensor` the memory of `copy`, and takes the pages that it mapped out of this process.

    All tensors of a file share one map, so those pages would otherwise stay until the last tensor is copied. Any
    other view of them reads them from the file again.
    """
    pages = vars(tensor).pop(_PAGES, None)
    if pages and is_borrowed(tensor) and tensor.data_ptr() in pages:
        start, stop = pages.start + -pages.start % mmap.PAGESIZE, pages.stop - pages.stop % mmap.PAGESIZE
        if start < stop:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    tensor.data = copy


def own_mapped(tensors: Iterable[Tensor]) -> None:
    """Copies those of `tensors` that map a file. Two that were the same view of it stay one."""
    copies: dict[object, Tensor] = {}
    for tensor in note_mapped(tensors):
        view = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if view not in copies:
            copies[view] = tensor.data.clone()
        replace_data(tensor, copies[view])


def move_to_own_file(tensor: Tensor) -> bool:
    """Copies a tensor to a file without a name, and maps that, so that only the parts which are read take memory.

    It returns False, and leaves the tensor as it is, if the folder for temporary files has no room.
    """
    data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data
    try:
        with tempfile.TemporaryFile() as file:
            for start in range(0, len(data), _WRITE_BYTES):
                file.write(data[start : start + _WRITE_BYTES])
            file.flush()
            pages = mmap.mmap(file.fileno(), len(data), access=mmap.ACCESS_COPY)
    except OSError:
        return False
    replace_data(tensor, torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape))
    return True


def _private_file_maps() -> list[range]:
    maps = []
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            addresses, permissions, _, _, inode, *_ = line.split()
            if permissions == b"rw-p" and inode != b"0":
                maps.append(range(*(int(address, 16) for address in addresses.split(b"-"))))
    return maps
