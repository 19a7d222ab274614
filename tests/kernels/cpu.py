"""Makes tiny products take the kernels that large ones take on some processor."""

from chatflow.kernels import cpu_matmul


def use_onednn(assign=setattr):
    """Products of 2 to 4 rows are swapped, and those of more take oneDNN. `assign` may be `monkeypatch.setattr`."""
    assign(cpu_matmul, "_SMALLEST_SIDE", 1)
    assign(cpu_matmul, "FEW_ROWS", 4)
    assign(cpu_matmul, "prefers_onednn", lambda: True)
