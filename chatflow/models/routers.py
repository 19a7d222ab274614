"""What a pass does at the routers of a mixture of experts: it replays a choice, counts the load, and balances it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chatflow.models.forced_choice import ForcedChoice
from chatflow.models.info import shape_of
from chatflow.models.mixture import MixtureLayer, balancing_weight, experts_per_token, mixture_layers
from chatflow.models.rows import TokenRow
from chatflow.parallel.forwards import Forward, Replacer, current_forward, replaced_forwards
from chatflow.records.errors import RunFailed


class Tally(NamedTuple):
    """The routers' statistics, summed over the tokens of some passes, where a token counts for each of its rows."""

    load: Tensor
    """[layers, experts]: the tokens that each expert was given."""
    choices: Tensor
    """[experts]: how often each was among a router's likeliest, in any layer."""
    probabilities: Tensor
    """[experts]: the sum of its probabilities, over all layers."""


class _Tokens(NamedTuple):
    """What the routers must know of the tokens of one pass."""

    weights: Tensor
    """[tokens]: how many rows count each."""
    choice: Tensor | None
    """[tokens, layers, k]: the experts to replay, for the tokens where `known`, which is [tokens, 1]."""
    known: Tensor | None


class Routers:
    """The routers of one rank's network. The trainer enters `tallying`, and `Body` enters `passing` for each pass."""

    def __init__(self, model: Any, layers: Sequence[MixtureLayer]) -> None:
        config = model.config.get_text_config()
        self.layers, self._name = layers, model.name_or_path
        self.depth, self.experts = shape_of(config).layers, shape_of(config).experts
        self.top_k = experts_per_token(config) or 1
        self.loss_weight = balancing_weight(model)
        """The coefficient of the balancing loss, if the config asks for that."""
        self.is_surveying = False
        """Whether the passes only find out how an update's tokens are routed."""
        self._tally: Tally | None = None
        self._pull: Tensor | None = None
        self._under_way: _Tokens | None = None

    @classmethod
    def of(cls, model: Any) -> Self | None:
        """None for a dense model. Call it on the whole model, and `keep_own_layers` once that has been split."""
        layers = mixture_layers(model)
        return cls(model, layers) if layers else None

    def keep_own_layers(self, model: Any) -> None:
        own = set(model.modules())
        self.layers = [layer for layer in self.layers if layer.experts in own or layer.scorer in own]

    @contextmanager
    def tallying(self, device: torch.device, *, survey: bool = False, pull: Tensor | None = None) -> Iterator[Tally]:
        """Passes inside add this rank's tokens to the tally.

        A `survey` is the extra pass before an update, which fills `choices` and `probabilities`. Any other pass fills
        `load`. `pull`, [experts], is the balancing loss's gradient with respect to a token's router probabilities,
        which each backward pass inside then adds.
        """
        zeros = partial(torch.zeros, dtype=torch.float64, device=device)
        self._tally = tally = Tally(zeros(self.depth, self.experts), zeros(self.experts), zeros(self.experts))
        self.is_surveying, self._pull = survey, pull
        try:
            yield tally
        finally:
            self._tally, self.is_surveying, self._pull = None, False, None

    def follows(self, rows: Sequence[TokenRow]) -> bool:
        """Whether a pass over these rows needs `passing`."""
        return self._tally is not None or any(row.routing is not None for row in rows)

    @contextmanager
    def passing(
        self, rows: Sequence[TokenRow], places: Sequence[NDArray[np.int64]], size: int, device: torch.device
    ) -> Iterator[None]:
        """Surrounds one pass over `size` tokens. `places` has each row's needed tokens among them, or else -1."""
        counted = np.concatenate([own[row.uncounted :] for row, own in zip(rows, places, strict=True)])
        arrays = np.bincount(counted[counted >= 0], minlength=size), *self._replayed(rows, places, size)
        weights, choice, known = (None if each is None else torch.from_numpy(each).to(device) for each in arrays)
        assert weights is not None
        self._under_way = _Tokens(weights.double(), choice, known)
        try:
            with self._hooked(self.layers, self._under_way, self._tally):
                yield
        finally:
            self._under_way = None

    def recomputing(self, layer: torch.nn.Module) -> AbstractContextManager[None]:
        """What makes a later recomputation of `layer` route as the pass that is under way does. It counts nothing."""
        if self._under_way is None:
            return nullcontext()
        parts = set(layer.modules())
        own = [each for each in self.layers if each.experts in parts or each.scorer in parts]
        return self._hooked(own, self._under_way, None)

    def _replayed(
        self, rows: Sequence[TokenRow], places: Sequence[NDArray[np.int64]], size: int
    ) -> tuple[NDArray[Any], NDArray[np.bool_]] | tuple[None, None]:
        routed = [(row.routing, own) for row, own in zip(rows, places, strict=True) if row.routing is not None]
        if not routed:
            return None, None
        choice = np.zeros((size, self.depth, self.top_k), routed[0][0].dtype)
        known = np.zeros((size, 1), np.bool_)
        for routing, own in routed:
            here = np.flatnonzero(own[: len(routing)] >= 0)
            choice[own[here]], known[own[here]] = routing[here], True
        return choice, known

    @contextmanager
    def _hooked(self, layers: Sequence[MixtureLayer], tokens: _Tokens, tally: Tally | None) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in layers:
                if tokens.choice is not None:
                    forward = partial(self._replay, current_forward(layer.router), layer, tokens)
                    stack.enter_context(replaced_forwards({layer.router: forward}, Replacer.ROUTING_REPLAY))
                if self.is_surveying and tally is not None:
                    stack.enter_context(layer.scorer.register_forward_hook(partial(self._survey, layer, tokens, tally)))
                elif tally is not None and layer.experts is not None:
                    count = partial(_count_load, tally.load[layer.number], tokens.weights)
                    stack.enter_context(observing_choice(layer.experts, count))
                if self._pull is not None:
                    balance = partial(_with_balancing_gradient, layer.logits_at, tokens.weights, self._pull)
                    stack.enter_context(layer.scorer.register_forward_hook(balance))
            yield

    def _forcing(self, layer: MixtureLayer, tokens: _Tokens) -> ForcedChoice:
        assert tokens.choice is not None and tokens.known is not None
        return ForcedChoice(tokens.choice[:, layer.number].long(), tokens.known, self.experts)

    def _replay(self, forward: Forward, layer: MixtureLayer, tokens: _Tokens, *args: Any, **kwargs: Any) -> Any:
        with (forced := self._forcing(layer, tokens)):
            output = forward(*args, **kwargs)
        if forced.uses != 1:
            raise RunFailed(f"{self._name}: a router did not take the sampler's choice; turn routing_replay off")
        return output

    def _survey(self, layer: MixtureLayer, tokens: _Tokens, tally: Tally, _module: Any, _: Any, output: Any) -> None:
        logits = output[layer.logits_at] if isinstance(output, tuple) else output
        probabilities = logits.flatten(0, -2).float().softmax(-1)
        with nullcontext() if tokens.choice is None else self._forcing(layer, tokens):
            choice = torch.topk(probabilities, self.top_k).indices
        _count_load(tally.choices, tokens.weights, choice)
        tally.probabilities.add_((probabilities * tokens.weights.float()[:, None]).sum(0))


def observing_choice(experts: torch.nn.Module, observe: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
    """Inside, `observe` is given the [tokens, k] experts that each call of a layer's `experts` is to run."""

    def hook(_module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        observe(args[1] if len(args) > 1 else kwargs["top_k_index"])

    return experts.register_forward_pre_hook(hook, with_kwargs=True)


def _count_load(load: Tensor, weights: Tensor, choice: Tensor) -> None:
    inside = choice < len(load)  # a few families may also choose to run no expert
    load.scatter_add_(0, (choice * inside).flatten(), (weights[:, None] * inside).flatten())


def _with_balancing_gradient(at: int, weights: Tensor, pull: Tensor, _module: Any, _: Any, output: Any) -> Any:
    """A forward hook that makes the backward pass add the balancing gradient, whichever of the outputs is used."""
    parts, at = (list(output), at) if isinstance(output, tuple) else ([output], 0)
    trained = [i for i, part in enumerate(parts) if isinstance(part, Tensor) and part.requires_grad]
    if at not in trained:
        return None
    tied = _Balancing.apply(trained.index(at), weights, pull, *(parts[i] for i in trained))  # type: ignore[no-untyped-call]
    for i, part in zip(trained, tied, strict=True):
        parts[i] = part
    return tuple(parts) if isinstance(output, tuple) else parts[0]


class _Balancing(torch.autograd.Function):
    """Passes tensors on, and adds the balancing loss's gradient to that of the one which is the logits.

    The loss itself is never formed, so it needs no way from a pipeline's earlier stages to the last.
    """

    @staticmethod
    def forward(context: Any, at: int, weights: Tensor, pull: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
        context.at, context.weights, context.pull = at, weights, pull
        context.save_for_backward(parts[at])
        return tuple(part.clone() for part in parts)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (logits,), pull, found = context.saved_tensors, context.pull, list(gradients)
        probabilities = logits.flatten(0, -2).float().softmax(-1)
        through_softmax = probabilities * (pull - (probabilities * pull).sum(-1, keepdim=True))
        added = (through_softmax * context.weights.float()[:, None]).view_as(logits)
        found[context.at] = found[context.at] + added.to(logits.dtype)
        return None, None, None, *found
