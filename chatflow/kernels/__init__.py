"""Kernels for particular hardware, each of which has a plain torch twin that it is checked against."""

TRITON_DEVICES: tuple[str, ...] = ("cuda",)
"""The types of device on which models use the Triton kernels."""
