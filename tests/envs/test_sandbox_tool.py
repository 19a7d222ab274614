import math

import chatflow as cf
from chatflow.sandbox import sandbox
from tests.envs.playing import play

CALL = '<tool_call>\n{"name": "run_python", "arguments": {"code": "print(6 * 7)"}}\n</tool_call><|im_end|>'


def test_a_sandbox_is_a_tool_and_its_own_failure_leaves_the_episode_unscored(monkeypatch):
    class Solve(cf.Env):
        tools = (cf.Sandbox(),)

    played = play("qwen2_5", CALL, "42<|im_end|>", env=Solve)
    prompt = played.tokenizer.decode(played.fed[0])
    assert '"name": "run_python"' in prompt and "The program's source." in prompt
    assert played.result.transcript[1]["content"] == "42" and played.result.error is None

    def failing(*_):
        raise cf.SandboxFailed("no more namespaces")

    monkeypatch.setattr(sandbox, "launch", failing)
    result = play("qwen2_5", CALL, "42<|im_end|>", env=Solve).result
    assert math.isnan(result.reward) and "no more namespaces" in result.error
