"""Leaves a model's weights in its files, and gives them memory one at a time, for good or for one pass."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from chatflow.flow.call import show_progress
from chatflow.models.file_maps import is_borrowed, replace_data
from chatflow.models.stacked import deferring_stacks
from chatflow.parallel.deferred import settle, values_of

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_OWN_DTYPE = "chatflow_dtype"  # marks a weight that its architecture holds in another dtype than the rest


def map_weights(model_class: Any, path: str, dtype: torch.dtype, **options: Any) -> tuple[Any, Any]:
    """What `from_pretrained` gives with its report, but each weight is a map of its file, in the file's dtype.

    Such a weight takes no memory of its own, and the ranks of a node share its pages. The model is still built
    in `dtype`: built in a coarser one, it would round the constants that some architectures keep in buffers.
    A weight that is stacked from many in the files is a `deferred_stack`.
    """
    from transformers import PreTrainedModel  # seconds, which the engine's other users need not spend
    from transformers.core_model_loading import build_glob_alternation

    make_plan = PreTrainedModel._get_dtype_plan
    planned: dict[str, torch.dtype] = {}

    def cast_nothing(model: Any, dtype: torch.dtype) -> dict[str, None]:
        kept = make_plan(model, dtype)
        is_kept = build_glob_alternation(list(kept))[0].search
        for name, tensor in model.state_dict().items():
            planned[name] = torch.float32 if kept and is_kept(name) else tensor.dtype
        return {"*": None}

    # transformers has no public way to build a model in one dtype and leave its weights in another.
    PreTrainedModel._get_dtype_plan = cast_nothing
    try:
        with deferring_stacks():
            model, report = model_class.from_pretrained(path, dtype=dtype, output_loading_info=True, **options)
    finally:
        PreTrainedModel._get_dtype_plan = make_plan
    for name, buffer in model.named_buffers():
        if name in planned and name not in report["missing_keys"]:
            buffer.data = buffer.data.to(planned[name])
    for name, parameter in model.named_parameters():
        if name in planned and planned[name] != dtype:
            vars(parameter)[_OWN_DTYPE] = planned[name]
    return model, report


def materialize(parameter: nn.Parameter, device: torch.device, dtype: torch.dtype, *, copy: bool = False) -> None:
    """Puts a weight on its device, in `dtype` and apart from its file. With `copy`, a view is copied out too."""
    settle(parameter)
    layout = torch.contiguous_format if copy else torch.preserve_format
    copy = copy or is_borrowed(parameter)
    replace_data(parameter, parameter.data.to(device, _cast(parameter, dtype), copy=copy, memory_format=layout))
    show_progress()


def _cast(parameter: nn.Parameter, dtype: torch.dtype) -> torch.dtype:
    return dtype if parameter.dtype in _CASTABLE else parameter.dtype  # a quantized weight stays as it is


def materialize_as_planned(
    parameters: Iterable[nn.Parameter], device: torch.device, dtype: torch.dtype, *, copy: bool = False
) -> None:
    """`materialize` for each weight. One that its architecture keeps in float32 stays so, as in transformers."""
    for parameter in parameters:
        materialize(parameter, device, getattr(parameter, _OWN_DTYPE, dtype), copy=copy)


def keep_dtypes(model: nn.Module) -> None:
    """Has `materialize_as_planned` leave each weight in the dtype that it has now."""
    for parameter in model.parameters():
        vars(parameter)[_OWN_DTYPE] = parameter.dtype


@contextmanager
def streamed(
    model: nn.Module,
    layers: Iterable[nn.Module],
    device: torch.device,
    dtype: torch.dtype,
    unused: Collection[nn.Module] = (),
) -> Iterator[None]:
    """Inside, a model whose weights are in its files runs on `device`, without gradients.

    Each of `layers` has its weights there only while it runs. The other weights stay for the whole time, except
    those of the `unused` modules. On leaving, all are maps of the files again.
    """
    stored: dict[Tensor, Tensor] = {parameter: parameter.data for parameter in model.parameters()}
    layers = list(layers)
    passing = {part for module in (*layers, *unused) for part in module.modules()}
    staying = {p for module in model.modules() if module not in passing for p in module.parameters(recurse=False)}
    staying.add(next(model.parameters()))  # transformers takes the model's device and dtype from it

    def bring(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = values_of(parameter).to(device, _cast(parameter, getattr(parameter, _OWN_DTYPE, dtype)))
            show_progress()

    def put_back(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter]

    with ExitStack() as stack:
        stack.callback(put_back, model.parameters())
        stack.enter_context(torch.no_grad())
        bring(staying)
        for layer in layers:
            if layer not in unused:
                own = [parameter for parameter in layer.parameters() if parameter not in staying]
                stack.enter_context(layer.register_forward_pre_hook(lambda *_, own=own: bring(own)))
                stack.enter_context(layer.register_forward_hook(lambda *_, own=own: put_back(own), always_call=True))
        yield
