"""The vocabulary head and log-softmax, computed a block of the vocabulary at a time."""

from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor, nn

from chatflow import kernels
from chatflow.kernels.cpu_matmul import add_matmul, matmul
from chatflow.kernels.self_check import passes_self_check
from chatflow.models.precision import float32_linear, float32_output, float32_product
from chatflow.models.top_tokens import TopTokens
from chatflow.parallel.forwards import Replacer, replaced_forwards
from chatflow.parallel.mesh import Axis
from chatflow.parallel.tensor import copy_to_ranks

if TYPE_CHECKING:
    from chatflow.kernels.log_softmax import LogSoftmax
    from chatflow.models.tied_embedding import TiedGradient

Entropy = Literal["none", "grad"]
"""Whether the entropy is left out, and given as zeros, or computed with its gradient."""
MASKED_LOGIT = -1e9
"""Its probability is exactly 0. Unlike minus infinity, it gives no NaN in an entropy or a divergence."""


@dataclass(frozen=True)
class Head:
    """A language model's head, which turns the last linear layer's output `x` into log-probs.

    The logits are `scale * x`, or with a soft cap `softcap * tanh(scale * x / softcap)`.
    """

    scale: float = 1.0
    softcap: float | None = None
    block_logits: int = 2**21
    """Logits in one block. The default fits a CPU's cache."""
    kept_logits: int = 2**25
    """Logits kept for the backward pass (128 MiB). The rest are computed again there."""
    axis: Axis = field(default_factory=Axis)
    """The ranks that each have a share of the vocabulary."""
    masked: tuple[int, ...] = ()
    """The ids that are never predicted. A head with a soft cap has none."""

    def for_gpu(self) -> Self:
        """With blocks that are large enough to occupy a GPU, one of which is kept (256 MiB)."""
        return replace(self, block_logits=2**26, kept_logits=2**26)

    def for_share_of_tokens(self, ranks: int) -> Self:
        """For one of so many context-parallel ranks, which hold as many logits together as one rank would."""
        return replace(self, block_logits=self.block_logits // ranks, kept_logits=self.kept_logits // ranks)

    def logits(self, linear: Any, states: Tensor) -> Tensor:
        """[tokens, vocabulary], without gradients."""
        with float32_output(linear):
            raw = linear(states)
        whole = raw if self.axis.size == 1 else self.axis.concatenate(raw, linear.out_features, 1)
        return self.finish(self.mask(whole))

    def mask(self, raw: Tensor, start: int = 0) -> Tensor:
        """Masks, in place, the linear layer's output for the ids from `start` on."""
        for each in self.masked:
            if 0 <= each - start < raw.shape[-1]:
                raw[..., each - start] = MASKED_LOGIT
        return raw

    def finish(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        """The linear layer's output as fp32 logits. Overwrites `raw`."""
        logits = raw.float()
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)

    def score(
        self,
        linear: nn.Module,
        states: Tensor,
        targets: Tensor,
        temperature: float,
        entropy: Entropy,
        tied: "TiedGradient | None" = None,
        top: int = 0,
    ) -> Tensor:
        """[2, tokens]: each target's log-prob, and the entropy if it is wanted.

        If `targets` is [tokens, 1 + k], k more rows follow with the log-probs of the further ids. With `top`, the
        log-probs of so many likeliest tokens come last, and then their ids. These have no gradient.
        """
        if type(linear) is not nn.Linear:
            raise TypeError(f"the head became a {type(linear).__name__}, whose weight alone is not the layer")
        first_id = self.axis.share(linear.out_features).start
        if self.axis.size > 1:
            states, targets = copy_to_ranks(states, self.axis), targets - first_id
        own = replace(self, masked=tuple(each - first_id for each in self.masked))
        has_kernel = targets.ndim == 1 and not top

        def forward(x: Tensor) -> Any:
            x = x.to(linear.weight.dtype)
            fused = has_kernel and x.device.type in kernels.TRITON_DEVICES and _fused_head_works(x.device, x.dtype)
            likeliest = TopTokens(top, len(x), first_id, x.device) if top else None
            options = (own, temperature, entropy, torch.is_grad_enabled(), fused, likeliest)
            scores = _Score.apply(x, linear.weight, linear.bias, targets, *options)  # type: ignore[no-untyped-call]
            if tied:
                tied.divert(scores)
            return scores

        # Under ZeRO-3 the weight is whole only inside its module's call.
        with replaced_forwards({linear: forward}, Replacer.BLOCKWISE_HEAD):
            scores: Tensor = linear(states)
        return scores

    def blocks(self, tokens: int, vocabulary: int) -> list[slice]:
        width = max(self.block_logits // max(tokens, 1) // 64, 1) * 64
        return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]


def score_logits(logits: Tensor, targets: Tensor, temperature: float, entropy: Entropy, top: int = 0) -> Tensor:
    """`Head.score` for a model whose head is not understood, and which so gives whole logits."""
    logprobs = (logits.float() / temperature).log_softmax(-1)
    chosen = logprobs.gather(1, _as_columns(targets)).T
    if entropy == "none":
        entropies = torch.zeros_like(chosen[0])
    else:
        entropies = -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(-1)
    likeliest = [each.T.float() for each in logprobs.detach().topk(top)] if top else []
    return torch.cat([chosen[:1], entropies[None], chosen[1:], *likeliest])


def _raw_logits(head: Head, states: Tensor, weight: Tensor, bias: Tensor | None, block: slice) -> Tensor:
    return head.mask(float32_linear(states, weight[block], None if bias is None else bias[block]), block.start)


def _as_columns(targets: Tensor) -> Tensor:
    """[tokens, targets of a token]."""
    return targets[:, None] if targets.ndim == 1 else targets


def _locate(targets: Tensor, block: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in a block, and whether it is there at all."""
    targets = _as_columns(targets)
    columns = targets.clamp(block.start, block.stop - 1)
    return columns - block.start, columns == targets


def _gradient_with_logits(weight: Tensor, tokens: int, blocks: list[slice]) -> tuple[Tensor, dict[int, Tensor]]:
    """Room for the weight's gradient, and in the same memory for the logits of each of `blocks`, by its start.

    The backward pass goes through the blocks in order. Each block's logits lie beyond its own rows of the gradient, so
    they have been used by the time that a later block's rows overwrite them.
    """
    spans, end = {}, 0
    for block in blocks:
        start = max(end, block.stop * weight.shape[1])
        spans[block.start] = start, (width := block.stop - block.start)
        end = start + tokens * width
    memory = weight.new_empty(max(end, weight.numel()))
    logits = {key: memory[start : start + tokens * width].view(tokens, width) for key, (start, width) in spans.items()}
    return memory[: weight.numel()].view(weight.shape), logits


def _fused_kernel(head: Head, targets: Tensor, temperature: float) -> "LogSoftmax":
    from chatflow.kernels.log_softmax import LogSoftmax  # Triton comes only with torch's builds for GPUs

    return LogSoftmax(targets, head.scale, head.softcap, temperature)


@cache
def _fused_head_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the Triton kernels give torch's scores and gradients. It uses no collective, and no shared generator."""

    @cache
    def trial(fused: bool) -> tuple[list[Tensor], list[Tensor]]:
        generator = torch.Generator().manual_seed(0)
        states, weight = (torch.randn(rows, 16, generator=generator).to(device, dtype) for rows in (4, 4301))
        inputs = states.requires_grad_(), weight.requires_grad_()
        upstream = torch.randn(2, 4, generator=generator).to(device)
        targets = torch.tensor([0, 2500, 4224, 4300], device=device)
        scores: list[Tensor] = []
        grads: list[Tensor] = []
        for softcap, entropy in ((None, "none"), (None, "grad"), (5.0, "grad")):
            # A wide block that is kept, and one of an odd width, for which Triton compiles other code.
            options = Head(0.8, softcap, 4 * 4224, 4 * 4224), 0.7, entropy, True, fused, None
            scores.append(_Score.apply(*inputs, None, targets, *options))  # type: ignore[no-untyped-call]
            grads += torch.autograd.grad(scores[-1], inputs, upstream)
        return scores, grads

    agree = partial(passes_self_check, "The fused head")
    rounding = max(2 * torch.finfo(dtype).eps, 2e-3)  # a user may have let float32 products round to TF32
    with torch.inference_mode(False), torch.enable_grad():
        return agree(lambda: trial(True)[0], lambda: trial(False)[0], 2e-5) and agree(
            lambda: trial(True)[1], lambda: trial(False)[1], rounding
        )


class _Score(torch.autograd.Function):
    """`Head.score`. If `fused`, one Triton kernel in each direction does all the work between the matrix products."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        temperature: float,
        entropy: Entropy,
        training: bool,
        fused: bool,
        likeliest: TopTokens | None = None,
    ) -> Tensor:
        kernel = _fused_kernel(head, targets, temperature) if fused else None
        chosen = states.new_zeros(_as_columns(targets).shape, dtype=torch.float32)
        peaks, sums, moments, kept = [], [], [], dict[int, Tensor]()
        probs_suffice = ctx.probs_suffice = entropy == "none" and head.softcap is None  # for the gradient
        blocks = head.blocks(len(states), len(weight))
        to_keep = [block for block in blocks if training and len(states) * block.stop <= head.kept_logits]
        ctx.grad_weight = None
        if to_keep and ctx.needs_input_grad[1] and weight.is_cpu and weight.dtype == torch.float32 and not fused:
            ctx.grad_weight, kept = _gradient_with_logits(weight, len(states), to_keep)
        for block in blocks:
            raw = _raw_logits(head, states, weight, bias, block)
            if kernel:
                peak, mass, moment = kernel.summarize(raw, block.start, chosen)
                moments.append(moment)
            else:
                logits = head.finish(raw, temperature)
                columns, inside = _locate(targets, block)
                chosen = torch.where(inside, logits.gather(1, columns), chosen)
                if likeliest:
                    likeliest.add(logits, block.start)
                peak = logits.amax(1, keepdim=True)
                raw = torch.sub(logits, peak, out=kept.get(block.start, logits))
                probs = raw.exp_() if probs_suffice else raw.exp()
                mass = probs.sum(1, keepdim=True)
                if entropy != "none":
                    moments.append(probs.mul_(raw).sum(1, keepdim=True))
            peaks.append(peak)
            sums.append(mass)
            if to_keep and block.stop <= to_keep[-1].stop:
                kept[block.start] = raw
        peak, mass = torch.cat(peaks, 1), torch.cat(sums, 1)  # [tokens, blocks]
        lse = (peak + mass.log()).logsumexp(1, keepdim=True)  # of each token's logits
        if head.axis.size > 1:
            gathered = head.axis.gather(torch.cat([lse, chosen], 1))
            lse, chosen = gathered[..., :1].logsumexp(0), gathered[..., 1:].sum(0)
        offsets = peak - lse  # log-prob = shifted logit + its block's offset
        entropies = torch.zeros_like(lse)
        if entropy != "none":
            entropies = -(offsets.exp() * (torch.cat(moments, 1) + mass * offsets)).sum(1, keepdim=True)
            head.axis.all_reduce(entropies)
        ctx.save_for_backward(states, weight, bias, targets, lse, offsets, entropies)
        ctx.head, ctx.temperature, ctx.entropy, ctx.kept, ctx.fused = head, temperature, entropy, kept, fused
        logprobs = (chosen - lse).T
        return torch.cat(
            [logprobs[:1], entropies.T, logprobs[1:], *([likeliest.result(lse, head.axis)] if likeliest else [])]
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, lse, offsets, entropies = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        upstream = upstream.T * (head.scale / temperature)
        grad_targets, grad_entropy = upstream[:, :1], upstream[:, 1:2]
        if targets.ndim > 1:
            grad_targets = torch.cat([grad_targets, upstream[:, 2 : 1 + targets.shape[1]]], 1)
        grad_logprob = grad_targets.sum(1, keepdim=True)
        grad_states = torch.zeros_like(states, dtype=torch.float32)
        grad_weight, ctx.grad_weight = ctx.grad_weight, None  # autograd would copy a gradient that has another owner
        if grad_weight is None and ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        kernel = _fused_kernel(head, targets, temperature) if ctx.fused else None
        if kernel:
            terms = torch.cat([lse, entropies, grad_logprob, grad_entropy * (ctx.entropy == "grad")], 1)
        for i, block in enumerate(head.blocks(len(states), len(weight))):
            if was_kept := block.start in ctx.kept:
                raw = ctx.kept.pop(block.start)
            else:
                raw = _raw_logits(head, states, weight, bias, block)
            if kernel:
                grad = kernel.gradient(raw, block.start, terms, states.dtype)
            else:
                # The forward pass left a kept block finished, shifted by its peak and, if that suffices, exponentiated.
                factor, slope = -grad_logprob, None
                if was_kept and ctx.probs_suffice:
                    grad = raw.mul_(factor * offsets[:, i, None].exp())
                else:
                    logprobs = raw.add_(offsets[:, i, None]) if was_kept else head.finish(raw, temperature).sub_(lse)
                    if ctx.entropy == "grad":
                        factor = factor - grad_entropy * (logprobs + entropies)
                    if head.softcap is not None:
                        slope = 1 - ((logprobs + lse) * (temperature / head.softcap)).square_()
                    grad = logprobs.exp_().mul_(factor)
                columns, inside = _locate(targets, block)
                grad.scatter_add_(1, columns, grad_targets * inside)  # in no varying order, unless a token's ids repeat
                grad = (grad if slope is None else grad.mul_(slope)).to(states.dtype)
            if grad.dtype == grad_states.dtype:
                add_matmul(grad_states, grad, weight[block])
            else:
                grad_states += float32_product(grad, weight[block])
            if grad_weight is not None:
                matmul(grad.T, states, out=grad_weight[block])
            if grad_bias is not None:
                grad_bias[block] = grad.sum(0)
        return grad_states.to(states.dtype), grad_weight, grad_bias, *[None] * 7
