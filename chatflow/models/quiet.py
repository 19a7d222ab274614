"""Keeps transformers from printing while it loads, runs or saves a model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import logging as transformers_logging

from chatflow.flow.call import show_progress


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' progress bars, load reports and advice. What a bar would count shows progress."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(_hidden_bar)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        transformers_logging.set_verbosity(verbosity)


def _hidden_bar(bar: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def counted(items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            show_progress()

    if args and args[0] is not None:
        args = (counted(args[0]), *args[1:])
    return bar(*args, **kwargs | {"disable": True})
