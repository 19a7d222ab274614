import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from chatflow.records.errors import Refused
from chatflow.tokenization.examples import encode_example, encode_text
from chatflow.tokenization.tokenizer import Tokenizer
from scripts.harness.tiny import BOS, CHAT_TEMPLATE, EOS, classifier_tokenizer, tiny_tokenizer

LONG = " ".join(f"word{i}" for i in range(40))


def message(role, content):
    return {"role": role, "content": content}


def with_template(template=CHAT_TEMPLATE):
    hf = tiny_tokenizer()
    hf.chat_template = template
    return Tokenizer(hf)


@pytest.fixture(scope="module")
def tokenizer():
    return with_template()


def learned(tokenizer, example):
    return tokenizer.decode([token for token, counts in zip(*example, strict=True) if counts], special=True)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, CHAT_TEMPLATE.removeprefix("{{ bos_token }}")])
def test_every_kind_of_prompt_starts_with_one_start_token(template):
    tokenizer, chat = with_template(template), [message("user", "hi")]
    expected = tiny_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode_prompt(chat) == tokenizer.encode_prompt(tokenizer.render(chat)) == expected
    assert expected.count(BOS) == 1
    assert tokenizer.encode_prompt("hi") == tiny_tokenizer()("hi")["input_ids"]


def test_a_model_without_a_start_token_gets_none():
    hf = tiny_tokenizer()
    hf.add_bos_token = False
    assert BOS not in Tokenizer(hf).encode_prompt("hi")


def test_a_chat_that_ends_with_the_assistant_is_continued(tokenizer):
    chat = [message("user", "q"), message("assistant", "So")]
    assert tokenizer.decode(tokenizer.encode_prompt(chat), special=True).endswith("assistant\nSo")
    assert learned(tokenizer, encode_example(tokenizer, chat, " yes")) == " yes<|im_end|>"


def test_what_cannot_be_encoded_is_refused(tokenizer):
    with pytest.raises(Refused, match="no chat template"):
        with_template(None).encode_prompt([message("user", "q")])
    with pytest.raises(Refused, match="empty"):
        tokenizer.encode_prompt("")
    with pytest.raises(Refused, match="template alone"):
        tokenizer.encode_prompt([message("user", LONG)], max_tokens=5)


def test_truncated_text_keeps_its_start_token_and_its_end(tokenizer):
    assert tokenizer.encode_prompt(LONG, 10) == [BOS, *tokenizer.encode_prompt(LONG)[-9:]]


@pytest.mark.parametrize("rendered", [False, True])
def test_a_truncated_chat_keeps_its_template(tokenizer, rendered):
    chat = [message("system", "Be kind."), message("user", LONG)]
    ids = tokenizer.encode_prompt(tokenizer.render(chat) if rendered else chat, 60)
    text = tokenizer.decode(ids, special=True)
    assert 58 <= len(ids) <= 60
    assert text.startswith("<s><|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\n")
    assert text.endswith("word39<|im_end|>\n<|im_start|>assistant\n")


def test_the_oldest_turns_go_first(tokenizer):
    system, recent = (
        [message("system", "s")],
        [message("user", "b"), message("assistant", "c"), message("user", "d")],
    )
    expected = tokenizer.encode_prompt(system + recent)
    old = [message("user", "a"), message("assistant", "a")]
    assert tokenizer.encode_prompt(system + old + recent, len(expected) + 3) == expected


def test_a_text_example_is_tokenised_whole_and_ends_with_the_end_token(tokenizer):
    example = encode_example(tokenizer, "it is", " a cab")
    assert example[0] == [*tiny_tokenizer()("it is a cab")["input_ids"], EOS]
    assert learned(tokenizer, example) == " a cab<|im_end|>"
    assert learned(tokenizer, encode_example(tokenizer, "1a", "b")) == "ab<|im_end|>"
    assert learned(tokenizer, encode_example(tokenizer, "", "done<|im_end|>")) == "done<|im_end|>"
    tokens, mask = encode_example(tokenizer, LONG, " end", max_prompt_tokens=10)
    assert tokens[: mask.index(True)] == tokenizer.encode_prompt(LONG, 10)


THINKING = CHAT_TEMPLATE.replace(
    "{{ message['content'] }}",
    "{% if loop.last and message['role'] == 'assistant' %}<think></think>{% endif %}{{ message['content'] }}",
)
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}.{% endfor %}{{ '[assistant]' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_TEMPLATE, "one<|im_end|>two<|im_end|>"),
        (THINKING, "one<|im_end|><think></think>two<|im_end|>"),
        (PLAIN, "one.two.<|im_end|>"),
    ],
    ids=["usual", "last turn differs", "no end token"],
)
def test_only_the_assistants_turns_of_the_completion_are_learned(template, expected):
    prompt = [message("user", "p"), message("assistant", "given"), message("user", "q")]
    completion = [message("assistant", "one"), message("user", "r"), message("assistant", "two")]
    tokenizer = with_template(template)
    assert learned(tokenizer, encode_example(tokenizer, prompt, completion)) == expected


def test_a_classifier_sees_the_text_as_on_its_own_and_keeps_the_end():
    hf = classifier_tokenizer()
    tokenizer, whole = Tokenizer(hf), hf("it was good")["input_ids"]
    assert encode_text(tokenizer, "it was go", "od", 100) == whole
    assert encode_text(tokenizer, [message("user", "it was")], "good", 100) == whole
    assert encode_text(tokenizer, "it was go", "od", 6) == [hf.cls_token_id, *whole[-5:]]
    assert encode_example(tokenizer, "it was", " good")[0] == whole


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, PLAIN], ids=["usual", "no end token"])
def test_an_exported_reward_model_sees_what_it_was_trained_on(tmp_path, template):
    trained = with_template(template)
    trained.save(tmp_path, append_end=True)
    exported = Tokenizer.load(tmp_path)
    for prompt in ("it was", [message("user", "it was")]):
        assert encode_text(exported, prompt, " good", 100) == encode_example(trained, prompt, " good")[0]
        assert exported.encode_prompt(prompt) == trained.encode_prompt(prompt)
    assert AutoTokenizer.from_pretrained(tmp_path)("ab")["input_ids"] == encode_example(trained, "", "ab")[0]
    assert encode_text(trained, "a", "b")[-1] != EOS


def test_stop_ids_come_from_tokenizer_and_model(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama", "eos_token_id": 5}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 1]}')
    loaded = Tokenizer.load(tmp_path)
    assert loaded.stop_ids == (EOS, 5, 7)
    assert loaded.vocabulary_digest == tokenizer.vocabulary_digest
    assert loaded.vocabulary_digest != Tokenizer(classifier_tokenizer()).vocabulary_digest


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(Refused, match="tokenizer"):
        Tokenizer.load(tmp_path)


def test_a_completion_keeps_the_space_that_sentencepiece_drops():
    backend = Backend(models.WordLevel({"▁a": 0, "▁b": 1}, unk_token="▁a"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert (tokenizer.decode([1]), tokenizer.decode([1], after=[0])) == ("b", " b")
