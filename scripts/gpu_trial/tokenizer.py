"""A tokenizer of any size that needs no files. It reads one token for each byte."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

END_ID = 0
_END = "<|endoftext|>"


def make_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """It is a byte-level BPE, because transformers loads the tokenizer of any Qwen2 as one.

    The ids after the bytes' are words that a model can sample, and that no text encodes to.
    """
    tokens = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġw{index}" for index in range(len(tokens), size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END)
