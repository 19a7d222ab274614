"""Tools that are given as a JSON Schema."""

import pytest

import chatflow as cf
from chatflow.envs.tools import describe, entries_of
from chatflow.roles.episodes import check_env
from tests.envs.playing import call, play

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}, "required": ["a"]}
BARE = {"name": "join", "description": "Joins.", "parameters": PARAMETERS}
WRAPPED = {"type": "function", "function": BARE}


def join(a, b=""):
    return [a, b]


async def join_later(**arguments):
    return join(**arguments)


@pytest.mark.parametrize(
    "tool",
    [
        cf.Tool(BARE, join_later),
        cf.Tool(WRAPPED, lambda a, b: [a, b]),
        (BARE, join),
        [WRAPPED, join],
        (join, BARE),
        ({"type": "function", **BARE}, join),
        ({"name": "join", "description": "Joins.", "input_schema": PARAMETERS}, join),
        ({"name": "join", "description": "Joins.", "inputSchema": PARAMETERS}, join),
        (PARAMETERS | {"description": "Joins."}, join),
        BARE | {"function": join},
        {"schema": WRAPPED, "callable": join},
    ],
)
def test_every_form_of_a_schema_is_shown_alike_and_gives_its_types_to_unquoted_values(tool):
    env = type("Joining", (cf.Env,), {"tools": [tool]})
    check_env(env)
    assert describe(entries_of([tool])) == [WRAPPED]
    turn = "<tool_call><function=join><parameter=a>7</parameter><parameter=b>7</parameter></function></tool_call>"
    played = play("qwen3_6", f"</think>{turn}<|im_end|>", "Done.<|im_end|>", env=env)
    assert played.results == ['[7, "7"]'] and "Joins." in played.observation(0)


def test_a_schema_needs_no_description_or_parameters_and_any_name_of_an_argument_will_do():
    class Bare(cf.Env):
        tools = (({"name": "a.b-c"}, lambda **given: given),)

    played = play("qwen3", call("a.b-c", self=1, function=2), "Done.<|im_end|>", env=Bare)
    assert played.results == ['{"self": 1, "function": 2}']
    assert "a.b-c" in play("gptoss", "Done.<|return|>", env=Bare).observation(0)


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([WRAPPED], r"needs one function to call; write it as cf.Tool\(schema, function\)"),
        ([(BARE, "join")], "needs a JSON Schema and a function"),
        ([(PARAMETERS, lambda: 0)], 'needs a "name"'),
        ([(BARE | {"parameters": {"type": "array"}}, join)], "must be a JSON Schema of an object"),
        ([(BARE | {"parameters": {"properties": {"a": "integer"}}}, join)], "must be a JSON Schema of an object"),
        ([(BARE | {"parameters": PARAMETERS["properties"]}, join)], 'put it under "properties"'),
        ([(BARE | {"parameters": {"default": {1}}}, join)], "is not JSON"),
        ([(BARE, join), (WRAPPED, join)], 'two tools have the same name, "join"'),
        (["join"], "'join' is no tool"),
    ],
)
def test_a_wrong_tool_is_refused_before_the_run(tools, message):
    with pytest.raises(ValueError, match=message):
        check_env(type("Wrong", (cf.Env,), {"tools": tools}))
