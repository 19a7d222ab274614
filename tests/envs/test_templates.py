"""Episodes in each chat template that trl ships, against what transformers renders for the same messages."""

import copy
import itertools
import json
import re
from contextlib import suppress

import pytest
from jinja2 import TemplateError
from transformers.utils import get_json_schema

from tests.chats import TEMPLATES, message, tool_call
from tests.envs.playing import QUESTION, Desk, play, tokenizer_for

pytestmark = pytest.mark.needs("trl")

CODE = '  if a < 1:\n\tprint(\'it\\\'s\', "é 😀\\n", {"name": "ping", "arguments": {}})  # <think>\n'
WRITE = ("write", {"code": CODE, "count": -7, "digits": "007", "note": None, "on": False, "ratio": 0.5})
STORE = ("store", {"items": [1, "2", True, None, [1.5]], "table": {"a b": {"c": "true"}, "d": []}})
DIGITS = ("write", {"code": "[1, 2]", "digits": "12"})
PING = ("ping", {})
RESULTS = {"write": "written", "store": '{"stored": 5}', "ping": "pong"}
ROUNDS = {"single": [[WRITE], [STORE], [PING]], "parallel": [[DIGITS, PING, STORE]]}
SCHEMAS = [get_json_schema(tool) for tool in Desk.tools]
THOUGHT = 'Not {"name": "ping", "arguments": {}} yet.'


def render(hf, chat, **options):
    """None if the template rejects the chat. Some take a call's arguments only as JSON text."""
    as_text = copy.deepcopy(chat)
    for call in (call for each in as_text for call in each.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    for messages in (chat, as_text):
        with suppress(TypeError, TemplateError):
            return hf.apply_chat_template(messages, SCHEMAS, tokenize=False, **options)
    return None


def script(rounds, thinking):
    """The messages of an episode: rounds of calls, and an answer."""
    thought = dict.fromkeys(["reasoning_content", "thinking"] if thinking else [], THOUGHT)
    chat, numbers = [], itertools.count()
    for calls in rounds:
        made = [tool_call(name, next(numbers), **arguments) for name, arguments in calls]
        chat.append(message("assistant", "", tool_calls=made, **thought))
        for (name, _), call in zip(calls, made, strict=True):
            chat.append(message("tool", RESULTS[name], name=name, tool_call_id=call["id"]))
    return [*chat, message("assistant", "Done.", **thought)]


def turns_of(tokenizer, chat, variables):
    """Each turn as a model that follows the template would sample it, and whether the template only ever appends."""
    hf, turns, appends, so_far = tokenizer.hf, [], True, ""
    ends = hf.convert_ids_to_tokens(list(tokenizer.stop_ids))
    for at in (at for at, each in enumerate(chat) if each["role"] == "assistant"):
        for earlier in (chat[:at], []):  # a template that rewrites earlier turns shows this one alone
            before = render(hf, QUESTION + earlier, add_generation_prompt=True, **variables)
            ended = render(hf, [*QUESTION, *earlier, chat[at]], **variables)
            if ended.startswith(before):
                break
            appends = False
        # Some prompts end with reasoning, open or empty, that the finished turn does not show.
        lead = "" if ended.startswith(before) else re.search(r"(<think>|<\|channel>thought)[^.]{0,15}$", before)[0]
        turn = ended.removeprefix(before.removesuffix(lead))
        turn = "</think>" + turn if lead.strip() == "<think>" else turn
        finished = re.match(f".*?({'|'.join(map(re.escape, ends))})", turn, re.DOTALL)
        # GLM's turn ends with the token that opens the next message.
        turns.append(finished[0] if finished else turn + ends[-1 if "tool_calls" in chat[at] else 0])
        appends &= before.startswith(so_far)
        so_far = before + turns[-1]
    return turns, appends


def writes(hf, count):
    """Whether the template writes so many calls of one turn."""
    calls = [tool_call("write", at, code=f"CODE{at}") for at in range(count)]
    return f"CODE{count - 1}" in (render(hf, [*QUESTION, message("assistant", "", tool_calls=calls)]) or "")


def check_native(tokenizer, rounds, thinking):
    """Returns whether the whole sequence could be compared."""
    hf, chat, variables = tokenizer.hf, script(rounds, thinking), {"enable_thinking": thinking}
    turns, appends = turns_of(tokenizer, chat, variables)
    played = play(tokenizer, *turns, row={"chat_template_kwargs": variables})
    transcript = played.result.transcript
    assert played.result.finish_reason == "stop" and played.count("tool_errors") == 0
    # As JSON, so that False is not 0.
    assert json.dumps(played.calls, sort_keys=True) == json.dumps([*itertools.chain(*rounds)], sort_keys=True)
    assert all(not each["content"].rpartition("think>")[2] for each in transcript if "tool_calls" in each)
    starts = [at for at, each in enumerate(chat) if each["role"] == "assistant"]
    for at, turn, observation in zip(starts[1:], played.sampled, played.fed[1:], strict=False):
        expected = render(hf, QUESTION + chat[:at], add_generation_prompt=True, **variables)
        assert expected.endswith(hf.decode([turn[-1], *observation]))
    if not appends or "Pings." not in render(hf, QUESTION):
        return False
    whole = render(hf, QUESTION + transcript, **variables).rstrip()
    whole += hf.eos_token if whole.endswith("Done.") else ""  # GLM's end token is the next message's
    assert played.ids == hf.encode(whole, add_special_tokens=False)
    return True


def check_json(tokenizer):
    """Any model may write a call in JSON, and is shown the tools and the result."""
    end = tokenizer.hf.eos_token
    call = json.dumps({"name": WRITE[0], "arguments": WRITE[1]})
    played = play(tokenizer, f"Hm.</think><tool_call>\n{call}\n</tool_call>{end}", f"</think>Done.{end}")
    assert (played.calls, played.results, played.result.reward) == ([WRITE], ["written"], 1)
    assert "Pings." in played.observation(0) and "written" in played.observation(1)


# With reasoning or without it, these templates show a finished turn otherwise than it was sampled.
REWRITE_WITHOUT_REASONING = re.compile(r"gemma4_v([6-9]|10)|lfm2_2_5_v3|qwen3(_v2|_instruct_2507_v2|_thinking_2507)?")
REWRITE_WITH_REASONING = re.compile(r"diffusion_gemma.*|gptoss.*|lfm2_2_5_(v4|vl_v2)")


@pytest.mark.parametrize("template", TEMPLATES)
def test_calls_are_read_back_and_the_episode_is_what_the_template_renders(template):
    tokenizer = tokenizer_for(template)
    check_json(tokenizer)
    for rounds, thinking in itertools.product(ROUNDS.values(), (False, True)):
        if writes(tokenizer.hf, len(rounds[0])):
            compared = check_native(tokenizer, rounds, thinking)
            rewrites = (REWRITE_WITH_REASONING if thinking else REWRITE_WITHOUT_REASONING).fullmatch(template)
            assert compared or rewrites or template.startswith("deepseekv3")  # which is never shown the tools
