"""The real clients in a whole run, on a model whose weights are set by hand so that it calls a tool and answers."""

import copy

import pytest
from transformers import LlamaConfig, LlamaForCausalLM

import chatflow as cf
from scripts.harness.runs import samples
from scripts.harness.tiny import SIZES
from tests.agents.api.tool_loops import LOOPS, NO_TRACING
from tests.agents.clients import agent_config, training
from tests.chats import chat_tokenizer

CALL = '<think>\nAdd.\n</think>\n\nI add.\n<tool_call>\n{"name":"add","arguments":{"b":3,"a":2}}\n</tool_call>'
ANSWER = "It is five."


def save_caller(folder):
    """Each of its turns is one token: `CALL` if the context does not yet hold that token, and otherwise `ANSWER`.

    A template writes the call with other spaces. So the model answers only if its context has the ids that it sampled.
    """
    tokenizer = copy.deepcopy(chat_tokenizer("qwen3"))
    tokenizer.add_tokens([CALL, ANSWER])
    call, answer, end = *tokenizer.convert_tokens_to_ids([CALL, ANSWER]), tokenizer.eos_token_id
    sizes = SIZES | {"num_hidden_layers": 1, "max_position_embeddings": 2048}
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=len(tokenizer), eos_token_id=end)).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    plain, is_call, is_answer, saw_call = range(4)  # channels
    embedding, attention = model.model.embed_tokens.weight, model.model.layers[0].self_attn
    embedding[:, plain] = embedding[call, is_call] = embedding[answer, is_answer] = 1
    attention.v_proj.weight[0, is_call], attention.o_proj.weight[saw_call, 0] = 1, 250  # Attention is uniform.
    head = model.lm_head.weight
    head[call, plain], head[answer, saw_call], head[end, is_call], head[end, is_answer] = 10, 100, 5000, 5000
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), call, answer


@pytest.mark.needs("trl", *{module for _, module in LOOPS.values()})
def test_every_client_s_tool_loop_is_one_branch(shelf, tmp_path, monkeypatch):
    for name, value in NO_TRACING.items():
        monkeypatch.setenv(name, value)
    cases = [(name, stream) for name in LOOPS for stream in (False, True)]

    async def agent(row, endpoint):
        name, stream = cases[row["sample_index"]]
        return await LOOPS[name][0](endpoint, stream) == ANSWER

    path, call, answer = save_caller(tmp_path / "model")
    changes = {"data": {"prompts_per_step": 1}, "sampling": {"stop_ids": None}, "episodes": {"max_turns": 2}}
    config = agent_config(shelf, tmp_path / "run", **changes)
    config["models"]["actor"]["path"] = path
    cf.run(config, training(agent, len(cases)), local=True)

    rows = samples(tmp_path / "run")
    assert [(cases[row["sample_index"]], row["reward"]) for row in rows] == [(case, 1) for case in cases]
    for row in rows:
        trained = [token for token, mask in zip(row["completion_ids"], row["completion_mask"], strict=True) if mask]
        assert trained[::2] == [call, answer] and len(trained) == 4
        assert [message["content"] for message in row["env_transcript"] if message["role"] == "tool"] == ["5"]
