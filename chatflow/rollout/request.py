"""What a sampling engine is asked for, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from chatflow.data.image_tokens import PlacedImage
from chatflow.records.errors import Refused
from chatflow.rollout.stop_strings import StopStrings


@dataclass(frozen=True, eq=False)
class SampleRequest:
    """One completion that an engine is asked for."""

    prompt: Sequence[int] | NDArray[np.int64]
    seed: tuple[int, ...]
    """Non-negative integers. With the weights and the prompt, they alone decide the completion."""
    images: tuple[PlacedImage, ...] = ()
    """Those of a prompt that is an array. In a list, they are its `ImageToken`s."""


@dataclass(frozen=True)
class SamplingParams:
    """The settings of one call of `generate`."""

    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    top_k: int | None = None
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()
    logprob_temperature: float = 1.0
    """The temperature of the reported log-probs, whatever `temperature` is."""
    stop: StopStrings | None = None
    """A `Rollout` looks for these itself, in the tokens that an engine adds."""


@dataclass(frozen=True, eq=False)
class Completion:
    """The tokens that were sampled for one request."""

    tokens: NDArray[np.int64]
    """Includes the stop token, or the token that completes a stop string."""
    logprobs: NDArray[np.float32]
    """Of the whole distribution, before top-k and top-p, so that they equal the trainer's."""
    finish_reason: Literal["stop", "length"]


def random_stream(seed: tuple[int, ...]) -> np.random.Generator:
    """The random numbers of the row that has this seed."""
    # NumPy pads a seed with zeros, so without the length (1,) and (1, 0) would be one stream.
    return np.random.default_rng([len(seed), *seed])


def token_limit(request: SampleRequest, params: SamplingParams, context: int | None, name: str) -> int:
    """The most tokens that the model `name` may add to this prompt."""
    length = len(request.prompt)
    if not length:
        raise Refused(f"{name}: a prompt has no tokens, so there is nothing to continue; give it some text")
    if context is not None and length > context:
        raise Refused(
            f"{name}: a prompt has {length} tokens and the model's context is {context}; lower data.max_prompt_tokens"
        )
    return params.max_new_tokens if context is None else min(params.max_new_tokens, context - length)
