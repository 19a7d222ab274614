"""The built-in flows on rows with several images, one and none, against plain transformers a row at a time."""

import os
import re
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoProcessor

import chatflow as cf
from chatflow.cli.main import main
from chatflow.compiler.flows import built_in_flows
from chatflow.data.batch import from_records
from chatflow.data.branches import BRANCHES, Branch, Branches
from chatflow.data.image_files import inline_image
from chatflow.data.image_tokens import placed_images
from chatflow.data.images import images_in
from chatflow.models.body import Body
from chatflow.roles.sequences import sequence_record, token_counts, token_rows
from chatflow.tokenization.tokenizer import Tokenizer
from scripts.harness.families import load_plain
from scripts.harness.runs import assert_identical_run, assert_same_update, merge, metrics, samples, write_rows
from scripts.harness.vision import IMAGE_ID, picture, plain_inputs, plain_logits, save_vision_model
from tests import plain
from tests.algorithms import test_online as papers
from tests.engines import needs_vllm
from tests.job.test_reference import clipped, gae
from tests.processors import plain_ids, plain_processor, said
from tests.rollout.with_images import wide_model
from tests.verify.verdicts import assert_agrees, verify

TEMPERATURE, LR = 0.8, 0.05
PICTURES = [picture(0, 24, 16), picture(1, 24, 16), picture(2, 16, 40)]
PROMPTS = [
    [said("user", PICTURES[0], "what?")],
    [said("user", PICTURES[1], "what?")],  # the same tokens
    [said("user", "both ", PICTURES[0], " and ", PICTURES[2])],
    [said("user", "none")],
]
ANSWERS = {"completion": "a cat", "chosen": "a cat", "rejected": "a rat or so"}


@pytest.fixture(scope="module")
def folder(vision_model, tmp_path_factory):
    """Gives a family's tiny model, or with a `seed`, another one."""
    other = cache(lambda name, seed: save_vision_model(tmp_path_factory.mktemp(name), name, seed))
    return lambda name, seed=0: other(name, seed) if seed else vision_model(name)


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    """`PROMPTS` as TRL has them: parts without an image, and a column of paths."""
    where = tmp_path_factory.mktemp("rows")
    for image in PICTURES:
        (where / f"{image.digest}.png").write_bytes(image.read())

    def row(index, prompt):
        content = prompt[0]["content"]
        parts = content if isinstance(content, str) else [{k: v for k, v in p.items() if k != "image"} for p in content]
        paths = [f"{image.digest}.png" for image in images_in(prompt)]
        return {"prompt": [{"role": "user", "content": parts}], "images": paths, "label": index % 2 == 0, **ANSWERS}

    return write_rows(where / "rows.jsonl", map(row, range(len(PROMPTS)), PROMPTS))


@pytest.fixture
def config(shelf, folder, rows_file, tmp_path):
    def build(flow, name, params=None, run="run", **changes):
        frozen, trained = shelf.policy(path=folder(name, 1)), shelf.policy(LR, folder(name), micro_batch_tokens=90)
        models = {"actor": trained, "ref": frozen, "teacher": frozen, "critic": trained | {"role": "critic"}}
        models["reward"] = {"role": "reward", "functions": [f"{__name__}:letters"]}
        base = shelf.grpo(tmp_path / run, compute_flow=flow, steps=1, data={"train": rows_file})
        return merge(base | {"params": params or {}, "models": models}, changes)

    return build


def letters(completions):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(c.isascii() and c.isalpha() for c in text) / max(len(text), 1) for text in texts]


def images_of(row):
    return [SimpleNamespace(image=image) for image in images_in(PROMPTS[row["prompt_index"]])]


def logprobs(model, rows):
    """[rows, longest - 1], as `plain.logprobs` gives them."""

    def of(row):
        ids = torch.tensor(row["prompt_ids"] + row["completion_ids"])
        scores = (plain_logits(model, ids, images_of(row))[:-1] / TEMPERATURE).log_softmax(-1)
        return scores.gather(1, ids[1:, None])[:, 0].masked_fill(ids[1:] == IMAGE_ID, 0)

    return pad_sequence(list(map(of, rows)), batch_first=True)


def sampled_rows(run, path, step=1):
    """The step's samples, whose prompts must be the processor's."""
    rows, processor = samples(run, step), plain_processor(path)
    prompts = [plain_ids(processor, prompt, add_generation_prompt=True) for prompt in PROMPTS]
    assert [row["prompt_ids"] for row in rows] == [prompts[row["prompt_index"]] for row in rows]
    assert {row["prompt_index"] for row in rows} == set(range(len(PROMPTS)))
    return rows


def examples(path, column):
    processor, rows = plain_processor(path), []
    for index, prompt in enumerate(PROMPTS):
        opening = plain_ids(processor, prompt, add_generation_prompt=True)
        whole = plain_ids(processor, [*prompt, said("assistant", ANSWERS[column])])
        rows.append({"prompt_index": index, "prompt_ids": opening, "completion_ids": whole[len(opening) : -1]})
    return rows


def in_tower(name):
    return any(part in name for part in ("vis", "connector", "projector"))


def trained(model, train_vision=False):
    return [weight for name, weight in model.named_parameters() if train_vision or not in_tower(name)]


def assert_export_is(model, export):
    before, after = load_plain(model.name_or_path), load_plain(export)
    assert type(after) is type(before)
    old, ours, theirs = map(plain.named_weights, (before, after, model))
    for tower in (False, True):
        part = [{name: each[name] for name in old if in_tower(name) == tower} for each in (old, ours, theirs)]
        if all(torch.equal(part[0][name], part[2][name]) for name in part[0]):
            assert tower
            torch.testing.assert_close(part[1], part[0], rtol=0, atol=0)
        else:
            assert_same_update(*part)


def assert_follows_paper(paper, run, actor_path, ref_path, train_vision=False):
    actor, rows = load_plain(actor_path), sampled_rows(run, actor_path)
    shape, mask, new = (len(PROMPTS), len(rows) // len(PROMPTS), -1), plain.pad(rows)[2], logprobs(actor, rows)
    with torch.no_grad():
        ref = logprobs(load_plain(ref_path), rows).double().view(shape)
    by_sampler = torch.tensor([value for row in rows for value in row["logprobs"]])
    torch.testing.assert_close(by_sampler, new.detach()[mask.bool()], atol=1e-4, rtol=0)
    rewards = torch.tensor([row["reward"] or 0 for row in rows], dtype=torch.float64).view(shape[:2])
    step = papers.Step(rows, rewards, mask.view(shape), new.detach().double().view(shape), ref, actor)
    plain.sgd(trained(actor, train_vision), paper(step, new.double().view(shape)), LR)
    assert_export_is(actor, run / "export/actor")


ONLINE = [
    (papers.grpo, "idefics3", False),
    (papers.grpo, "qwen3_vl", True),
    (papers.rloo, "smolvlm", True),
    (papers.reinforce_pp, "qwen2_5_vl", False),
    (papers.dr_grpo, "qwen3_5", False),
    (papers.gspo, "gemma3", True),
    (papers.online_dpo, "gemma3", False),
    (papers.distill, "qwen2_5_vl", True),
]


@pytest.mark.parametrize(("paper", "name", "train_vision"), ONLINE, ids=lambda value: getattr(value, "__name__", None))
def test_an_online_step_matches_the_papers_formula(config, folder, tmp_path, paper, name, train_vision):
    params, models = papers.PAPERS[paper] | {"epochs": 1}, {"actor": {"train_vision": train_vision}}
    cf.run(config(paper.__name__, name, params, models=models, schedule={"chunks": 2}), local=True)
    assert_follows_paper(paper, tmp_path / "run", folder(name), folder(name, 1), train_vision)


def assert_follows_ppo(run, path, ref_path):
    """Two steps, since the critic's head begins at 0."""
    actor, ref, critic, head = (
        load_plain(path),
        load_plain(ref_path),
        load_plain(path),
        torch.zeros(32).requires_grad_(),
    )

    def value_of(row):
        inputs = plain_inputs(critic, row["prompt_ids"] + row["completion_ids"], images_of(row))
        return critic.model(**inputs).last_hidden_state[0, :-1] @ head

    for step in (1, 2):
        rows = sampled_rows(run, path, step)
        _, attention, mask = plain.pad(rows)
        new, values = logprobs(actor, rows), pad_sequence(list(map(value_of, rows)), batch_first=True)
        with torch.no_grad():
            rewards = -0.05 * (new - logprobs(ref, rows)) * mask
            rewards[range(len(rows)), attention.sum(1) - 2] += torch.tensor([row["reward"] for row in rows])
            advantages, returns = gae(rewards, values, mask, 0.95)
        chosen = advantages[mask.bool()]
        advantages = (advantages - chosen.mean()) / (chosen.var() + 1e-8).sqrt()
        plain.sgd([*trained(critic), head], plain.masked_mean(0.5 * (values - returns) ** 2, mask), LR)
        plain.sgd(trained(actor), plain.masked_mean(clipped(new, new.detach(), advantages), mask), LR)
    assert metrics(run)[1]["critic/value"] == pytest.approx(plain.masked_mean(values, mask).item(), abs=1e-5)
    assert_export_is(actor, run / "export/actor")


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5"])
def test_ppo_matches_with_a_critic_and_a_classifier_of_the_text(config, folder, shelf, tmp_path, name):
    reward = {"path": shelf.classifier, "label": "POSITIVE", "functions": None}
    cf.run(config("ppo", name, steps=2, models={"reward": reward}), local=True)
    assert_follows_ppo(tmp_path / "run", folder(name), folder(name, 1))


@pytest.mark.usefixtures("shared_ray")
def test_ppo_matches_on_two_ranks_under_tp_and_zero(config, folder, tmp_path):
    layouts = {"actor": {"parallel": {"tp": 2}}, "critic": {"parallel": {"zero": 3}}}
    cf.run(config("ppo", "qwen3_vl", steps=2, models=layouts, pools={"main": {"devices": 2}}))
    assert_follows_ppo(tmp_path / "run", folder("qwen3_vl"), folder("qwen3_vl", 1))


@pytest.mark.parametrize(("name", "train_vision"), [("smolvlm", False), ("qwen3_5", True), ("gemma3", False)])
def test_sft_matches(config, folder, tmp_path, name, train_vision):
    cf.run(config("sft", name, models={"actor": {"train_vision": train_vision}}), local=True)
    actor, rows = load_plain(folder(name)), examples(folder(name), "completion")
    plain.sgd(trained(actor, train_vision), -plain.masked_mean(logprobs(actor, rows), plain.pad(rows)[2]), LR)
    assert_export_is(actor, tmp_path / "run/export/actor")
    chat, exported = PROMPTS[2], tmp_path / "run/export/actor"
    own = AutoProcessor.from_pretrained(exported) if name == "gemma3" else plain_processor(exported)
    assert plain_ids(own, chat) == plain_ids(plain_processor(folder(name)), chat)


def dpo_loss(actor, ref, path):
    def ratios(column):
        rows = examples(path, column)
        return ((logprobs(actor, rows) - logprobs(ref, rows).detach()) * plain.pad(rows)[2]).sum(1)

    return -logsigmoid(0.1 * (ratios("chosen") - ratios("rejected"))).mean()


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl"])
def test_dpo_matches(config, folder, tmp_path, name):
    cf.run(config("dpo", name), local=True)
    actor = load_plain(folder(name))
    plain.sgd(trained(actor), dpo_loss(actor, load_plain(folder(name, 1)), folder(name)), LR)
    assert_export_is(actor, tmp_path / "run/export/actor")


@pytest.mark.needs("peft")
def test_an_adapters_update_matches_peft(config, folder, tmp_path):
    from peft import PeftModel

    path, adapter = folder("qwen3_vl"), tmp_path / "run/export/actor/adapter"
    cf.run(config("dpo", "qwen3_vl", models={"actor": {"lora": {"rank": 4}}}), local=True)
    model = PeftModel.from_pretrained(load_plain(path), adapter, is_trainable=True)
    learned = {name: weight for name, weight in model.named_parameters() if "lora_B" in name}
    ours = {name: weight.detach().clone() for name, weight in learned.items()}
    for weight in learned.values():  # B began at 0, and so the first step left A as it was
        weight.detach().zero_()
    plain.sgd(learned.values(), dpo_loss(model.get_base_model(), load_plain(folder("qwen3_vl", 1)), path), LR)
    assert_same_update({}, ours, {name: weight.detach() for name, weight in learned.items()})


CHECKED_ABOVE = {paper.__name__ for paper, _, _ in ONLINE} | {"ppo", "sft", "dpo"}


@pytest.mark.parametrize("flow", sorted({*built_in_flows()} - CHECKED_ABOVE - {"reward_model"} | {"ppo"}))
def test_the_other_flows_give_each_pass_its_images_and_agree_with_verify(config, tmp_path, monkeypatch, flow):
    states, seen = Body.states, set()

    def noting(body, rows, reads):
        for row in rows if body.vision else ():
            places = [at for placed in row.images for at in placed.places]
            assert places == list(np.flatnonzero(row.tokens == IMAGE_ID))
            seen.add(tuple(placed.image for placed in row.images))
        return states(body, rows, reads)

    monkeypatch.setattr(Body, "states", noting)
    params = {} if flow == "kto" else {"samples_per_prompt": 2}
    settings = config(flow, "qwen2_5_vl", params, models={"actor": {"train_vision": flow == "ppo"}})
    assert_agrees(verify(settings, tmp_path, "data.prompts_per_step=4"))
    assert seen == {tuple(images_in(prompt)) for prompt in PROMPTS}


def test_a_resumed_run_is_the_straight_run(config, tmp_path):
    changes = {"steps": 3, "checkpoint": {"every": 1}, "models": {"actor": {"train_vision": True}}}
    cf.run(config("grpo", "gemma3", {"samples_per_prompt": 2}, "straight", **changes), local=True)
    resumed = config("grpo", "gemma3", {"samples_per_prompt": 2}, **changes)
    cf.run(resumed | {"steps": 2}, local=True)
    cf.run(resumed, local=True)
    assert_identical_run(tmp_path / "run", tmp_path / "straight")


def assert_sampled_by_the_first_weights(run, path):
    rows = sampled_rows(run, path)
    with torch.no_grad():
        expected = logprobs(load_plain(path), rows)[plain.pad(rows)[2].bool()]
    by_sampler = torch.tensor([value for row in rows for value in row["logprobs"]])
    torch.testing.assert_close(by_sampler, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_rollout_replica_follows_a_trained_tower(config, folder, tmp_path, staleness):
    actor = {"train_vision": True, "devices": [0, 1], "calls": {"generate": {"devices": [1, 2]}}}
    changes = {"steps": 3, "pools": {"main": {"devices": 2}}, "schedule": {"max_staleness": staleness}}
    rows = cf.run(config("grpo", "qwen3_5", {"samples_per_prompt": 2}, models={"actor": actor}, **changes), local=True)
    assert_sampled_by_the_first_weights(tmp_path / "run", folder("qwen3_5"))
    assert staleness or max(row["logprob_gap"] for row in rows) < 1e-4


@needs_vllm
@pytest.mark.usefixtures("shared_ray")
def test_two_tensor_ranks_of_vllm_follow_a_trained_tower(config, tmp_path):
    path = wide_model(tmp_path / "model", "idefics3", 0)
    call = {"engine": "vllm", "parallel": {"tp": 2}}
    models = {"actor": {"path": path, "train_vision": True, "calls": {"generate": call}}, "ref": {"path": path}}
    changes = {"steps": 3, "pools": {"main": {"devices": 2}}, "models": models}
    rows = cf.run(config("grpo", "idefics3", {"samples_per_prompt": 2}, **changes))
    assert_sampled_by_the_first_weights(tmp_path / "run", path)
    print(f"largest logprob_gap {(worst := max(row['logprob_gap'] for row in rows)):.1e}")
    assert worst < 1e-4


@cf.op(scope="row")
def as_text(text):
    return [said("user", f"judge {text}")]


@cf.op(scope="row")
def asked_again(prompt, text):
    return [
        *prompt,
        said("assistant", text),
        {"role": "user", "content": [{"type": "image", "image": PICTURES[1].open()}]},
    ]


def test_a_built_prompt_has_the_images_that_it_takes_over_or_makes_and_no_others(config):
    found = {}

    @cf.op(scope="batch")
    def note(name, seqs):
        placed = seqs["_images"] if "_images" in seqs else [None] * len(seqs)
        pairs = zip(seqs["prompt_index"], placed, strict=True)
        found[name] = {index: [each.image for each in own.each] if own else [] for index, own in pairs}

    def flow(models, batch):
        seqs = models.actor.generate(batch)
        again = models.actor.generate(seqs, prompt=asked_again(seqs.prompt, seqs.text))
        judged = models.ref.generate(seqs, prompt=as_text(seqs.text))
        note("again", again), note("judged", judged)
        for each in (again, judged):
            models.actor.train(cf.losses.nll, each)

    [row] = cf.run(config("grpo", "qwen3_vl"), flow, local=True)
    assert found["again"] == {
        index: [*images_in(prompt), inline_image(PICTURES[1].open())] for index, prompt in enumerate(PROMPTS)
    }
    assert found["judged"] == {index: [] for index in range(len(PROMPTS))}
    assert row["logprob_gap"] < 1e-4


def test_a_recorded_call_is_replayed_with_its_images(config, tmp_path, capsys):
    [row] = cf.run(config("sft", "idefics3", debug={"record": "actor.train"}), local=True)
    assert main(["replay", str(tmp_path / "run"), "actor.train"]) == 0
    loss = re.search(r"^loss: (.*)", capsys.readouterr().out, re.MULTILINE)[1]
    assert float(loss) == pytest.approx(row["actor/loss"], abs=1e-5)


def test_limits_count_an_images_tokens_before_the_run(config, folder):
    longest = len(plain_ids(plain_processor(folder("idefics3")), PROMPTS[2], add_generation_prompt=True))
    with pytest.raises(cf.Refused, match=rf"rows\.jsonl.*3: this prompt has {longest} tokens; 1 of 4"):
        cf.run(config("grpo", "idefics3", data={"max_prompt_tokens": longest - 1}), local=True)
    with pytest.raises(cf.Refused, match=r"rows\.jsonl.*1: the images and the chat template alone are over 20"):
        cf.run(config("grpo", "idefics3", data={"max_prompt_tokens": 20, "long_prompts": "truncate"}), local=True)


def test_a_setting_that_the_image_processor_lacks_is_refused(config):
    with pytest.raises(cf.Refused, match=r'no setting "image_splitting".*do_image_splitting'):
        cf.run(config("grpo", "idefics3", data={"image_processor_kwargs": {"image_splitting": False}}), local=True)


def test_a_rollout_replica_stale_samples_and_evaluation_keep_the_images(config, rows_file):
    changes = {
        "steps": 2,
        "data": {"eval": rows_file, "image_processor_kwargs": {"max_image_size": {"longest_edge": 8}}},
        "schedule": {"max_staleness": 1},
        "models": {"actor": {"calls": {"generate": {}}, "train_vision": True}},
    }
    rows = cf.run(config("grpo", "idefics3", {"samples_per_prompt": 2}, **changes), local=True)
    assert next(row for row in rows if row["step"] == 1)["logprob_gap"] < 1e-4 and "eval/reward" in rows[-1]


def test_branches_that_differ_only_in_an_image_share_only_what_precedes_it(folder):
    tokenizer = Tokenizer.load(folder("gemma3"), with_vision=True)

    def branch(prompt):
        ids = [*tokenizer.encode_prompt(prompt), 30]
        mask, none = np.arange(len(ids)) == len(ids) - 1, np.zeros(1)
        return Branch(np.array(ids), mask, len(ids) - 1, none, none, [], [], "", "stop", placed_images(ids))

    both = first, last = tuple(map(branch, PROMPTS[:2]))
    record = sequence_record({}, last.tokens, last.mask, tokenizer, last.images) | {BRANCHES: Branches(both)}
    seqs, shared = from_records([(0,)], [record]), first.images[0].places[0]
    assert (first.tokens == last.tokens).all() and token_counts(seqs) == (2 * len(last.tokens) - shared,)
    assert [row.images[0].image for row in token_rows(seqs)[0].branches] == PICTURES[:2]


@pytest.mark.skipif("CHATFLOW_SMOLVLM" not in os.environ, reason="set CHATFLOW_SMOLVLM to SmolVLM-256M-Instruct's path")
def test_the_released_smolvlm_matches_transformers_in_sampler_and_trainer(tmp_path):
    from PIL import Image, ImageDraw

    path, image, found = os.environ["CHATFLOW_SMOLVLM"], Image.new("RGB", (320, 200), "white"), []
    ImageDraw.Draw(image).ellipse((100, 40, 220, 160), fill="red")
    image.save(tmp_path / "circle.png")
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe the picture."}]}]

    @cf.loss(per="token")
    def noted(logprobs):
        found.append(logprobs.detach())
        return -logprobs

    def flow(models, batch):
        models.actor.train(noted, models.actor.generate(batch, n=2))

    data = {"train": write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "image": "circle.png"}])}
    settings = {
        "output_dir": str(tmp_path / "run"),
        "steps": 1,
        "data": data | {"prompts_per_step": 1, "image_processor_kwargs": {"do_image_splitting": False}},
        "sampling": {"max_new_tokens": 16},
        "models": {"actor": {"role": "policy", "path": path, "optimizer": {"name": "sgd", "lr": 1e-6}}},
    }
    cf.run(settings, flow, local=True)

    rows, model = samples(tmp_path / "run"), load_plain(path)
    processor = AutoProcessor.from_pretrained(tmp_path / "run/export/actor", do_image_splitting=False)
    text = AutoProcessor.from_pretrained(path).apply_chat_template(prompt, add_generation_prompt=True)
    inputs, expected = processor(text=text, images=[image], return_tensors="pt"), []
    for row in rows:
        assert row["prompt_ids"] == inputs["input_ids"][0].tolist()
        ids, pixels = torch.tensor([row["prompt_ids"] + row["completion_ids"]]), inputs["pixel_values"]
        with torch.no_grad():
            logits = model(input_ids=ids, pixel_values=pixels).logits[0, len(row["prompt_ids"]) - 1 : -1]
        logits[:, model.config.image_token_id] = -torch.inf
        expected.append(logits.log_softmax(-1).gather(1, torch.tensor(row["completion_ids"])[:, None])[:, 0])
    by_sampler = torch.tensor([value for row in rows for value in row["logprobs"]])
    for name, ours in (("sampler", by_sampler), ("trainer", torch.cat(found))):
        gap = (ours - torch.cat(expected)).abs().max().item()
        print(f"{name}: {gap:.1e} over {len(ours)} tokens")
        assert gap < 1e-3
