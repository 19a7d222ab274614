"""Makes any router that takes the top k of its scores choose given experts, and weigh them by its own formula."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ForcedChoice(TorchFunctionMode):
    """A torch function mode in which `topk` over the experts gives `choice` and its scores, where that is `known`.

    Families differ in what they rank and in how they turn scores into weights. All of that runs as it is, so the
    router gets its gradient.
    """

    def __init__(self, choice: Tensor, known: Tensor, experts: int) -> None:
        """`choice` is [tokens, k], and `known` is [tokens, 1]."""
        super().__init__()
        self._choice, self._known, self._experts = choice, known, experts
        self.uses = 0

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, (tokens, top_k) = args[0], self._choice.shape
        # A router that first ranks groups of experts does so in other shapes.
        if scores.shape != (tokens, self._experts) or result.indices.shape != (tokens, top_k):
            return result
        self.uses += 1
        indices = torch.where(self._known, self._choice, result.indices)
        return type(result)((scores.gather(1, indices), indices))
