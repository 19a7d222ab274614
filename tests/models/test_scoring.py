import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from chatflow.models.scoring import Classifier, ValueModel
from chatflow.records.errors import Refused
from scripts.harness.tiny import save_tiny_classifier, save_tiny_lm
from tests.models.reference import (
    CPU,
    assert_close,
    assert_same_gradients,
    count_fed_tokens,
    distinct_prefixes,
    mixed_rows,
    row,
    share_every_prefix,
    tree_rows,
    weighted,
)

VOCABULARY = 100


def plain_classifier(path):
    return AutoModelForSequenceClassification.from_pretrained(path, attn_implementation="eager").eval()


def plain_logits(model, rows):
    return torch.cat([model(input_ids=torch.from_numpy(one.tokens)[None]).logits for one in rows])


def plain_values(body, head, rows):
    states = [body(input_ids=torch.from_numpy(one.tokens)[None]).last_hidden_state[0] for one in rows]
    return torch.cat([head(all_[:-1])[one.mask[1:], 0] for all_, one in zip(states, rows, strict=True)])


def export(model, folder):
    model.export(folder, {name: parameter.detach() for name, parameter in model.named_parameters()})
    return str(folder)


@pytest.mark.parametrize("arch", ["gpt2", "llama", "qwen3", "mistral", "bloom"])
def test_values_and_gradients_match_plain_transformers(tmp_path, arch):
    path, rows = save_tiny_classifier(tmp_path, ["REWARD"], arch), mixed_rows(VOCABULARY)
    model, plain = ValueModel.load(path, **CPU, activation_checkpointing=True).train(), plain_classifier(path)
    ours, theirs = model(rows), plain_values(plain.base_model, plain.score, rows)
    weighted(ours).backward()
    weighted(theirs).backward()
    assert model.packed == (arch != "bloom")
    assert_close(ours, theirs)
    assert_same_gradients(model.model, plain)


@pytest.mark.parametrize("network", [ValueModel, Classifier])
def test_a_critic_and_a_reward_model_compute_each_common_prefix_once(tmp_path, monkeypatch, network):
    path, rows = save_tiny_classifier(tmp_path, ["REWARD"], "llama"), tree_rows(0, vocabulary=VOCABULARY)
    model, plain = network.load(path, **CPU), plain_classifier(path)
    share_every_prefix(monkeypatch)
    fed, ours = count_fed_tokens(model.model), model(rows)
    if network is ValueModel:
        theirs, needed = plain_values(plain.base_model, plain.score, rows), distinct_prefixes(rows)
    else:
        theirs, needed = plain_logits(plain, rows), distinct_prefixes(rows, [[len(one.tokens) - 1] for one in rows])
    weighted(ours).backward()
    weighted(theirs).backward()
    assert fed == [needed]
    assert_close(ours, theirs)
    assert_same_gradients(model.model, plain)


@pytest.mark.parametrize("arch", ["gpt2", "llama", "granite"])  # transformers has no Granite classifier
def test_a_critic_starts_at_zero_and_its_export_keeps_the_head(tmp_path, arch):
    model = ValueModel.load(save_tiny_lm(tmp_path / "lm", arch), **CPU)
    assert not model(mixed_rows()).any()
    model.model.score.weight.detach().copy_(torch.linspace(-1, 1, 32))
    path = export(model, tmp_path / "critic")
    expected = plain_values(AutoModel.from_pretrained(path), model.model.score, mixed_rows())
    assert_close(ValueModel.load(path, **CPU)(mixed_rows()), expected)


def test_a_two_label_head_is_no_value_head(tmp_path):
    assert not ValueModel.load(save_tiny_classifier(tmp_path, arch="llama"), **CPU)(mixed_rows(VOCABULARY)).any()


def test_an_encoder_is_no_critic(tmp_path):
    with pytest.raises(Refused, match="causal language model"):
        ValueModel.load(save_tiny_classifier(tmp_path), **CPU)


@pytest.mark.parametrize(
    ("arch", "pad_id", "packed"),
    [
        ("distilbert", 0, False),
        ("roberta", 0, False),
        ("convbert", 0, False),  # its convolution reads the padding
        ("gpt2", None, True),
        ("gpt2", 1, True),  # the id that ends a row
        ("mistral", 0, True),
        ("bloom", None, False),
        ("bloom", 1, False),
    ],
)
def test_each_row_scores_as_it_does_alone(tmp_path, arch, pad_id, packed):
    path = save_tiny_classifier(tmp_path, arch=arch, pad_token_id=pad_id)
    model, plain = Classifier.load(path, **CPU, activation_checkpointing=True).train(), plain_classifier(path)
    rows = [*mixed_rows(VOCABULARY), row([5, 6, 1], [1]), row([5, 6, 1], [7])]
    ours, theirs = model(rows), plain_logits(plain, rows)
    weighted(ours).backward()
    weighted(theirs).backward()
    assert (model.packed, model.model.config.pad_token_id) == (packed, pad_id)
    assert_close(ours, theirs)
    assert_same_gradients(model.model, plain)


@pytest.mark.parametrize("arch", ["bert", "distilbert", "electra", "roberta", "xlm-roberta"])
@torch.no_grad()
def test_an_encoders_last_layer_multiplies_only_what_its_head_reads(tmp_path, arch):
    path, rows = save_tiny_classifier(tmp_path, arch=arch), mixed_rows(VOCABULARY)
    model = Classifier.load(path, **CPU)
    with torch.profiler.profile(record_shapes=True) as profile:
        ours = model(rows)
    assert_close(ours, plain_logits(plain_classifier(path), rows))
    heights = [event.input_shapes[1][0] for event in profile.events() if event.name == "aten::addmm"]
    projects_embeddings = arch == "electra"
    assert sum(height > len(rows) for height in heights) == 6 + 2 + projects_embeddings  # a layer, keys and values


def test_an_untrained_head_is_refused(tmp_path):
    with pytest.raises(Refused, match="no trained classification head"):
        Classifier.load(save_tiny_lm(tmp_path), **CPU)


def test_a_new_head_is_seeded_and_exports(tmp_path):
    path = save_tiny_lm(tmp_path / "lm")
    first, again, other = (Classifier.load(path, **CPU, new_head=True, seed=seed) for seed in (0, 0, 1))
    logits = first(mixed_rows())
    assert logits.shape == (len(mixed_rows()), 1)
    assert torch.equal(logits, again(mixed_rows())) and not torch.equal(logits, other(mixed_rows()))
    exported = export(first, tmp_path / "reward")
    assert_close(logits, plain_logits(plain_classifier(exported), mixed_rows()))
    assert_close(Classifier.load(exported, **CPU, new_head=True, seed=1)(mixed_rows()), logits)
