"""A simulated accelerator, whose tensors hold real numbers on the CPU and, as CUDA's do, refuse to mix with the CPU's.

It finds a tensor that was left on the host. It runs no `is_cuda` branch, and neither DeepSpeed nor a collective.
Registering the device changes torch for good, so `second_device_process` gives it a process of its own.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "second"
aten = torch.ops.aten
COPIES = (aten.copy_.default, aten._to_copy.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
_libraries = []  # a library's kernels last as long as it does


class DeviceTensor(torch.Tensor):
    """A tensor on the second device. `host` has its numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=f"{NAME}:0", **layout)
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def tolist(self):
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (output := operation.decompose(*args, **kwargs)) is not NotImplemented:  # only in inference mode
            return output
        # A view is an inference tensor only if its base is one.
        with torch.inference_mode(args[0].is_inference() if operation.is_view else torch.is_inference_mode_enabled()):
            output = _compute(operation, *args, **kwargs)
        if operation in COPIES:
            return args[0] if operation is aten.copy_.default else output
        return return_and_correct_aliasing(operation, args, kwargs, output)


def _compute(operation, *args, **kwargs):
    """Runs an operation on the CPU, and puts its results where a real device would."""
    if operation not in COPIES:
        # CUDA too takes a scalar from the host, and indices into a tensor of its own.
        operands = (args[0], args[2:]) if operation in INDEXING else (args, kwargs)
        if any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in pytree.tree_leaves(operands)):
            raise RuntimeError(f"{operation} got tensors on two devices, cpu and {NAME}")
    target = kwargs.get("device")
    args, kwargs = pytree.tree_map_only(DeviceTensor, lambda tensor: tensor.host, (args, kwargs))
    with torch.no_grad():
        output = operation(*args, **kwargs | ({"device": "cpu"} if target else {}))
    return output if target and target.type == "cpu" else pytree.tree_map_only(torch.Tensor, DeviceTensor, output)


def _copy_from(source, target, non_blocking=False):
    target.host.copy_(getattr(source, "host", source))
    return target


def _set_data(tensor, value):
    """`tensor.data = value`, which torch allows between the CPU and CUDA, but not for a tensor subclass."""
    if not isinstance(tensor, DeviceTensor) and not isinstance(value, DeviceTensor):
        return torch._C.TensorBase.data.__set__(tensor, value)
    replacement = value.detach()
    if isinstance(tensor, torch.nn.Parameter):  # a buffer must not become one
        replacement = torch.nn.Parameter(replacement, tensor.requires_grad)
    vars(replacement).update({name: mark for name, mark in vars(tensor).items() if name not in ("host", "_is_param")})
    torch.utils.swap_tensors(tensor, replacement)


def _register():
    torch.Tensor.data = property(torch._C.TensorBase.data.__get__, _set_data)
    _setup_privateuseone_for_python_backend(NAME)
    torch.__future__.set_swap_module_params_on_conversion(True)  # or `Module.to` would untie tied weights
    kernels = torch.library.Library("aten", "IMPL")
    # These make a tensor from none, so they do not reach `__torch_dispatch__`.
    for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start,
                    aten.arange.start_step, aten.linspace.default):  # fmt: skip
        kernels.impl(
            factory, lambda *args, factory=factory, **kwargs: _compute(factory, *args, **kwargs), "PrivateUse1"
        )
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")  # `torch.tensor` turns that dispatch off
    _libraries.append(kernels)
    torch.set_num_threads(1)


def second_device_process():
    """A pool of one process, in which `torch.device(NAME)` works. Use it in a `with`, and `submit` functions to it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_register)
