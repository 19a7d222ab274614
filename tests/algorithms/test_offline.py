"""SFT, the reward model and DPO, against their papers' formulas in plain transformers."""

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import chatflow as cf
from chatflow import losses
from scripts.harness.runs import PROMPTS, assert_same_update, merge, metrics, weights, write_rows
from scripts.harness.tiny import EOS, save_tiny_classifier, save_tiny_lm, tiny_tokenizer
from tests import plain

LR = 0.05
PAIRS = [
    {"prompt": prompt, "chosen": " good" + " and fine" * (index % 3), "rejected": " bad" * (1 + index % 2)}
    for index, prompt in enumerate(PROMPTS[:6])
]


def offline(tmp_path, flow, models, rows=PAIRS, **changes):
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows), "prompts_per_step": 3, "shuffle": False}
    config = {"compute_flow": flow, "steps": 2, "output_dir": str(tmp_path / "run"), "data": data}
    return merge(config | {"models": models, "schedule": {"chunks": 2}}, changes)


def padded(rows, column):
    tokenizer = tiny_tokenizer()
    return plain.pad(
        [
            {
                "prompt_ids": tokenizer.encode(row["prompt"]),
                "completion_ids": [*tokenizer.encode(row[column], add_special_tokens=False), EOS],
            }
            for row in rows
        ]
    )


def test_sft_is_cross_entropy_on_the_completion_and_its_end_token(shelf, tmp_path):
    models = {"actor": shelf.policy(LR, micro_batch_tokens=20)}
    data = {"columns": {"completion": "chosen"}}
    rows = cf.run(offline(tmp_path, "sft", models, data=data, params={"entropy_coef": 0.1}), local=True)

    actor = plain.load_lm(shelf.lm)
    for row, batch in zip(rows, (PAIRS[:3], PAIRS[3:]), strict=True):
        ids, attention, mask = padded(batch, "chosen")
        logits = actor(input_ids=ids, attention_mask=attention).logits[:, :-1][mask.bool()]
        loss = cross_entropy(logits, ids[:, 1:][mask.bool()])
        assert row["actor/loss"] == pytest.approx(loss.item(), abs=1e-5)
        entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
        plain.sgd(actor.parameters(), loss - 0.1 * entropy, LR)
    assert_same_update(weights(shelf.lm), weights(tmp_path / "run/export/actor"), plain.named_weights(actor))


def test_dpo_steps_match_the_papers_formula(shelf, tmp_path):
    models = {"actor": shelf.policy(LR, micro_batch_tokens=20), "ref": shelf.policy(path=shelf.other_lm)}
    rows = cf.run(offline(tmp_path, "dpo", models, params={"beta": 0.2}), local=True)

    actor, ref = plain.load_lm(shelf.lm), plain.load_lm(shelf.other_lm)

    def log_ratio(batch, column):
        ids, attention, mask = padded(batch, column)
        return ((plain.logprobs(actor, ids, attention) - plain.logprobs(ref, ids, attention)) * mask).sum(1)

    for row, batch in zip(rows, (PAIRS[:3], PAIRS[3:]), strict=True):
        margins = 0.2 * (log_ratio(batch, "chosen") - log_ratio(batch, "rejected"))
        assert row["actor/accuracy"] == pytest.approx((margins > 0).double().mean().item())
        assert row["actor/margin"] == pytest.approx(margins.mean().item(), abs=1e-4)
        plain.sgd(actor.parameters(), -logsigmoid(margins).mean(), LR)
    assert_same_update(weights(shelf.lm), weights(tmp_path / "run/export/actor"), plain.named_weights(actor))


def reward_model(shelf, path, lr=LR):
    model = shelf.policy(LR, path, micro_batch_tokens=20)
    return {"reward": merge(model, {"role": "reward", "optimizer": {"lr": lr}})}


def load_scorer(folder):
    model = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager").eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return model, tokenizer, lambda ids: model(torch.tensor([ids])).logits[0, 0]


@pytest.mark.parametrize("arch", ["gpt2", "distilbert"])
def test_reward_model_steps_match_the_papers_formula(shelf, tmp_path, arch):
    if arch == "gpt2":
        start = save_tiny_lm(tmp_path / "lm", arch, pad_token_id=None)
        # A run at rate 0 exports the new head as it began.
        config = offline(tmp_path, "reward_model", reward_model(shelf, start, 0), steps=1)
        cf.run(config | {"output_dir": str(tmp_path / "untrained")}, local=True)
        untrained = tmp_path / "untrained/export/reward"
    else:
        start = untrained = save_tiny_classifier(tmp_path / "classifier", labels=["SCORE"])
    cf.run(
        offline(tmp_path, "reward_model", reward_model(shelf, start), params={"center_coef": 0.05}),
        local=True,
    )

    model, _, score = load_scorer(untrained)
    tokenizer, end = AutoTokenizer.from_pretrained(start), [EOS] if arch == "gpt2" else []
    for batch in (PAIRS[:3], PAIRS[3:]):
        chosen, rejected = (
            torch.stack([score(tokenizer.encode(row["prompt"] + row[column]) + end) for row in batch])
            for column in ("chosen", "rejected")
        )
        loss = -logsigmoid(chosen - rejected) + 0.05 * (chosen + rejected) ** 2
        plain.sgd(model.parameters(), loss.mean(), LR)
    assert_same_update(weights(untrained), weights(tmp_path / "run/export/reward"), plain.named_weights(model))


def test_a_reward_model_honours_the_margins_of_a_table_and_evaluates_without_them(shelf, tmp_path):
    start = save_tiny_classifier(tmp_path / "classifier", labels=["SCORE"])
    lines = [f"q{index}, good, bad,{margin}" for index, margin in enumerate(["1.5", "", "-2e-1"])]
    (tmp_path / "pairs.csv").write_text("\n".join(["prompt,chosen,rejected,margin", *lines]))
    data = {"train": str(tmp_path / "pairs.csv"), "eval": str(tmp_path / "rows.jsonl")}
    logged = cf.run(offline(tmp_path, "reward_model", reward_model(shelf, start), steps=1, data=data), local=True)

    model, tokenizer, score = load_scorer(start)
    gaps = [score(tokenizer.encode(f"q{i} good")) - score(tokenizer.encode(f"q{i} bad")) for i in range(3)]
    plain.sgd(model.parameters(), -logsigmoid(torch.stack(gaps) - torch.tensor([1.5, 0, -0.2])).mean(), LR)
    assert_same_update(weights(start), weights(tmp_path / "run/export/reward"), plain.named_weights(model))
    assert logged[-1]["reward/margin"] == pytest.approx(torch.stack(gaps).mean().item(), abs=1e-5)
    assert logged[-1]["eval/reward/loss"] > 0


def say(role, content):
    return [{"role": role, "content": content}]


@pytest.mark.parametrize("form", ["text", "chat", "longer than the context"])
def test_a_reward_model_sees_a_text_alike_in_training_in_scoring_and_in_its_export(shelf, tmp_path, form):
    def flow(models, batch):
        pairs = models.reward.encode(batch, "chosen", "rejected")
        models.reward.score(pairs)
        models.reward.train(losses.pairwise, pairs)

    row = PAIRS[2]
    if form == "chat":
        row = {name: say("user" if name == "prompt" else "assistant", text) for name, text in row.items()}
    elif form != "text":
        row = row | {"chosen": " z" * 300 + " good"}
    start = save_tiny_lm(tmp_path / "lm", "gpt2", pad_token_id=None)
    config = offline(tmp_path, None, reward_model(shelf, start, 0), [row], steps=1, data={"prompts_per_step": 1})
    [logged] = cf.run(config, flow, local=True)

    _, tokenizer, score = load_scorer(tmp_path / "run/export/reward")
    tokenizer.truncation_side = "left"

    def exported_score(column):
        whole = row["prompt"] + row[column]
        if form == "chat":
            return score(tokenizer.apply_chat_template(whole).input_ids).item()
        return score(tokenizer.encode(whole, truncation=True, max_length=256)).item()

    chosen, rejected = exported_score("chosen"), exported_score("rejected")
    assert logged["reward/margin"] == pytest.approx(chosen - rejected, abs=1e-5)
    assert logged["reward/score"] == pytest.approx((chosen + rejected) / 2, abs=1e-5)


def test_an_example_longer_than_the_context_loses_its_end_and_is_counted(shelf, tmp_path):
    path = save_tiny_lm(tmp_path / "lm", "gpt2")
    rows = [{"prompt": "a", "completion": " z" * 300}, {"prompt": "a", "completion": " b"}]
    config = offline(tmp_path, "sft", {"actor": shelf.policy(LR, path)}, rows, steps=1, data={"prompts_per_step": 2})
    cf.run(config, local=True)

    ids, attention, mask = padded(rows, "completion")
    logprobs = plain.logprobs(plain.load_lm(path), ids[:, :256], attention[:, :256])
    [logged] = metrics(tmp_path / "run")
    assert logged["actor/loss"] == pytest.approx(-plain.masked_mean(logprobs, mask[:, :255]).item(), abs=1e-5)
    assert logged["actor/cut_off"] == 0.5


def test_data_without_pairs_is_refused_before_any_work(shelf, tmp_path):
    models = {"actor": shelf.policy(LR), "ref": shelf.policy()}
    with pytest.raises(cf.Refused, match="chosen"):
        cf.run(offline(tmp_path, "dpo", models, [{"prompt": "a"}] * 3), local=True)
