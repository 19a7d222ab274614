"""Tiny random models and real tokenizers, built in memory so that no test needs a download."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

BOS, EOS = 0, 1
VOCABULARY = 300
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
ARCHITECTURES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "llama": {**SIZES, "tie_word_embeddings": True},
    "qwen3": {**SIZES, "head_dim": 16},
    "mistral": {**SIZES, "sliding_window": 5},
    "gemma2": {
        **SIZES,
        "head_dim": 8,
        "sliding_window": 5,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 8,
    },
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 256},
}


def tiny_tokenizer():
    """Byte-level BPE with 300 ids. "ab" is one token, text starts with bos, and pad is eos."""
    specials = ["<s>", "<|im_end|>", "<|im_start|>"]
    merges = [("a", "b"), *(("Ġ", c) for c in string.ascii_lowercase)]
    merges += [tuple(pair) for pair in "th he in er an re on at en nd ti es or te".split(" ")]  # noqa: SIM905
    tokens = specials + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    assert len(tokens) == VOCABULARY
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.add_special_tokens(specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def classifier_tokenizer():
    """WordPiece over single characters: no id means what it does in `tiny_tokenizer`."""
    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *characters, *(f"##{c}" for c in characters)]
    tokenizer = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        unk_token="[UNK]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        model_max_length=256,
    )


def save_tiny_lm(folder, arch="llama", seed=0, **config_overrides):
    """Saves a causal LM and `tiny_tokenizer`. `arch` is any model type of transformers."""
    ids = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    return _save(folder, AutoModelForCausalLM, arch, seed, ids | config_overrides, tiny_tokenizer())


def save_biased_qwen2(folder, key_bias=170.0, query_bias=30.0, **config_overrides):
    """Saves a Qwen2 whose attention scores are in the thousands, as those of the released Qwen2.5 models are.

    The biases are in the pair of channels that rotates most slowly, where they add nearly the same to every score.
    """
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    path = save_tiny_lm(folder, "qwen2", **rope | config_overrides)
    model = AutoModelForCausalLM.from_pretrained(path)
    for layer in model.model.layers:
        attention = layer.self_attn
        for linear, bias in ((attention.k_proj, key_bias), (attention.q_proj, query_bias)):
            linear.bias.detach().view(-1, 2, attention.head_dim // 2)[:, :, -1] = bias
    model.save_pretrained(folder)
    return path


def save_tiny_classifier(folder, labels=("NEGATIVE", "POSITIVE"), arch="distilbert", seed=0, **overrides):
    """Saves a sequence classifier and `classifier_tokenizer`."""
    tokenizer = classifier_tokenizer()
    settings = {
        "vocab_size": len(tokenizer),
        "pad_token_id": 0,
        "bos_token_id": 2,
        "eos_token_id": 3,
        "id2label": dict(enumerate(labels)),
        "label2id": {label: i for i, label in enumerate(labels)},
    }
    return _save(folder, AutoModelForSequenceClassification, arch, seed, settings | overrides, tokenizer)


def _save(folder, auto_class, arch, seed, settings, tokenizer):
    config = AutoConfig.for_model(arch, **(ARCHITECTURES.get(arch, SIZES) | settings))
    with torch.random.fork_rng(devices=[]):
        model = auto_class.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # The default scale of 0.02 gives outputs so near uniform that they would hide a wrong mask.
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(0.2 * noise)
            else:
                parameter.copy_(0.1 * noise + (0.0 if name.endswith("bias") else 1.0))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
