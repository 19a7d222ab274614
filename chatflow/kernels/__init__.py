"""Kernels for particular hardware, each of which has a plain torch twin that it is checked against."""
