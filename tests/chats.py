"""Real chat templates, from the trl package, on tokenizers of single bytes, and builders of messages."""

import importlib.util
import re
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_TRL = importlib.util.find_spec("trl")
_FILES = sorted((Path(_TRL.origin).parent / "chat_templates").glob("*.jinja")) if _TRL else []
TEMPLATES = {file.stem: file for file in _FILES}
"""Each template's file, by its name. A test that uses one is marked `needs("trl")`."""

_MARKUP = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|</?s>|\[/?[A-Z_]{4,}\]")


@cache
def chat_tokenizer(template, eos="<|im_end|>"):
    """A transformers tokenizer with the named template, whose markup is its special tokens. Do not change it."""
    source = TEMPLATES[template].read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({byte: index for index, byte in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<s>", eos, *_MARKUP.findall(source)}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=source)


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool_call(name, number=0, **arguments):
    return {"type": "function", "id": f"call{number:05d}", "function": {"name": name, "arguments": arguments}}
