"""Replacing a module's `forward`, and the rule that only `parallel/forwards.py` does it."""

import ast
from pathlib import Path

import pytest
from torch import nn

import chatflow
from chatflow.parallel.forwards import Replacer, current_forward, replace_forward, replaced_by, replaced_forwards


def test_a_scoped_replacement_wraps_a_permanent_one_and_gives_way_to_it_after_an_error():
    module, other = nn.Identity(), nn.Identity()
    replace_forward(module, lambda x: x + 1, Replacer.TENSOR_PARALLEL)
    inner = current_forward(module)
    with pytest.raises(KeyError), replaced_forwards({module: lambda x: 10 * inner(x), other: str}, Replacer.PROBE):
        assert (module(1), other(1), replaced_by(module)) == (20, "1", Replacer.PROBE)
        raise KeyError
    assert (module(1), replaced_by(module)) == (2, Replacer.TENSOR_PARALLEL)
    assert (other(1), replaced_by(other)) == (1, None)


def test_hooks_run_around_a_replacement():
    module = nn.Identity()
    module.register_forward_hook(lambda _, __, output: -output)
    replace_forward(module, lambda x: x + 1, Replacer.PROBE)
    assert module(1) == -2


def test_a_forward_that_other_code_assigned_is_recognised_and_restored():
    module = nn.Identity()
    module.forward = str
    with replaced_forwards({module: float}, Replacer.PROBE):
        assert module(1) == 1.0
    assert (module(1), replaced_by(module)) == ("1", Replacer.OTHER_CODE)


def touches_an_instances_forward(node):
    """An assignment to `.forward`, or the name "forward" used on an object's attributes."""
    if isinstance(node, ast.Attribute):
        return node.attr == "forward" and not isinstance(node.ctx, ast.Load)
    names_it = any(
        (isinstance(child, ast.Constant) and child.value == "forward")
        or (isinstance(child, ast.keyword) and child.arg == "forward")
        for child in ast.iter_child_nodes(node)
    )
    reflection = {"vars", "__dict__", "getattr", "setattr", "hasattr", "delattr", "__setattr__"}
    return names_it and any(getattr(part, "id", getattr(part, "attr", None)) in reflection for part in ast.walk(node))


def offending_lines(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if touches_an_instances_forward(node)]


@pytest.mark.parametrize(
    "source",
    [
        "layer.forward = f",
        "del layer.forward",
        "vars(layer)['forward'] = f",
        "vars(layer).update(forward=f)",
        "'forward' not in vars(layer) | vars(other)",
        "layer.__dict__.get('forward')",
        "setattr(layer, 'forward', f)",
    ],
)
def test_the_scan_finds_each_spelling(source):
    assert offending_lines(source) == [1]


def test_no_other_module_assigns_or_looks_up_an_instances_forward():
    root = Path(chatflow.__file__).parent
    found = {path.relative_to(root).as_posix(): offending_lines(path.read_bytes()) for path in root.rglob("*.py")}
    assert found.pop("parallel/forwards.py")
    assert not {name: lines for name, lines in found.items() if lines}
