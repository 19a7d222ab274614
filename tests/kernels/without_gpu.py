"""Two ways to test a Triton kernel without a GPU: compile it for one, or run its logic in Triton's interpreter."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
"""The most shared memory that a program may have, by compute capability."""


def on_any_device():
    """Inside, models use their Triton kernels on the CPU too."""
    return mock.patch("chatflow.kernels.TRITON_DEVICES", ("cpu", "cuda"))


@contextmanager
def compiled_for(capability):
    """Inside, a launch compiles its kernel for that kind of GPU and does not run it. Gives the list of those kernels.

    Triton's own launcher derives the signature, constants and alignments, and hands them to `triton.compile`.
    """
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    kernels, run = [], jit.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernels.append(run(self, *args, grid=grid, warmup=True, **kwargs))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield kernels


@contextmanager
def interpreter():
    """Gives `call(function, *args)`, which runs in a process whose kernels are interpreted.

    Triton chooses between its compiler and its interpreter when it is imported, so one process cannot have both.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_interpreting) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def _start_interpreting():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    # The interpreter holds bfloat16 as integers. It would multiply those, and it truncates where a GPU rounds.
    builder = interpreter.InterpreterBuilder
    dot, cast = builder.create_dot, builder.cast_impl

    def create_dot(self, left, right, *rest):
        return dot(self, cast(self, left, tl.float32), cast(self, right, tl.float32), *rest)

    def cast_impl(self, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(self, source, dtype)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    builder.create_dot, builder.cast_impl = create_dot, cast_impl

    # Triton 3.6 takes a loop's bound as `int` of an array of one element, which NumPy 2.4 refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_index
    np.seterr(all="ignore")  # lanes that are masked afterwards may overflow
