"""Saves PEFT adapters that change a tiny model, with plain peft."""

import warnings

import peft
import torch
from transformers import AutoModelForCausalLM

IDS = torch.arange(5, 25)[None]


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings)


def save_adapter(base, folder, settings=None, kind=AutoModelForCausalLM, rows=None, **options):
    """Returns the adapted model, in which nothing is merged. With `rows`, its vocabulary is resized first."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        model = kind.from_pretrained(base, dtype=torch.float32, **options)
        if rows:
            model.resize_token_embeddings(rows, mean_resizing=False)
        model = peft.get_peft_model(model, settings or lora())
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.detach().add_(0.1 * torch.randn_like(parameter))
        model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def assert_same_logits(ours, theirs, ids=IDS):
    torch.testing.assert_close(ours(input_ids=ids).logits, theirs(input_ids=ids).logits, rtol=0, atol=1e-4)
