"""Which values count as secrets, how a config refers to one, and how messages lose them."""

import base64
import json
import logging
import random
import traceback
from urllib.parse import quote, unquote, urlsplit

import pytest

from chatflow.config.load import dump_config, load_config
from chatflow.config.redaction import by_reference, hidden, redacted, secret_keys
from chatflow.config.scrubbing import remember, scrub, scrubbing
from chatflow.records.errors import Refused, RunFailed

PARAMS = ("models", "reward", "functions", 0, "params")
ENV = ("models", "reward", "env")
SERVER = ("models", "reward", "functions", 0, "function")
CANARY = "c4n4ry-7f3a9b"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n')

    def build(function="math", params=None, env=None, **keys):
        reward = {"role": "reward", "functions": [{"function": function, "params": params or {}}], "env": env or {}}
        data = {"train": str(tmp_path / "rows.jsonl")}
        return {"steps": 1, "output_dir": str(tmp_path / "run"), "data": data, "models": {"reward": reward}} | keys

    return build


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((PARAMS, {name: "hunter"}) for name in ("api_key", "apiKey", "token", "judge_key", "password", "auth")),
        *((PARAMS, {name: "hunter"}) for name in ("client_secret", "OPENAI_API_KEY_2", "aws_access_key_id", "pwd")),
        (PARAMS, {"key": "hunter-22x"}),
        (PARAMS, {"reward_key": "hunter-7f3a9b", "signature": "hunter7f3a9b"}),
        (PARAMS, {"keys": ["hunter-22x"]}),
        (PARAMS, {"judges": [{"client": {"credentials": {"a": "hunter"}}}]}),
        (PARAMS, {"headers": {"Authorization": "Bearer hunter", "X-Own": "hunter-22x"}}),
        (PARAMS, {"judge": "sk-hunter0123456789abcdef", "other": "hunter9Xk2Lm8Qp4Zr7Tv1B"}),
        (PARAMS, {"base_url": "https://me:hunter@host/v1", "note": "see https://host/a?code=hunter, then"}),
        (PARAMS, {"command": "judge --api-key hunter --fast", "store": "Host=a;Password=hunter;Port=1"}),
        (ENV, {"HF_TOKEN": "hunter", "ANYTHING": "hunter-22x", "https_proxy": "http://me:hunter@proxy:1"}),
        (ENV, {"NCCL_SECRET": "hunter", "VLLM_API_KEY": "hunter", "DATABASE_URL": "postgres://me:hunter@db/a"}),
        (PARAMS, {"command": ["judge", "--api-key", "hunter", "--fast"], "headers": [["X-Own", "hunter-22x"]]}),
        (PARAMS, {"proxy": "me:hunter@proxy:3128", "url": "judge.example/score?key=hunter", "passcode": "hunter"}),
        (PARAMS, {"signer": "-----BEGIN RSA PRIVATE KEY-----\nhunter\n-----END RSA PRIVATE KEY-----"}),
        (PARAMS, {"reward_server_key": "hunter", "reward_token": "hunter-secret", "openaikey": "hunter7f3a9b"}),
        (PARAMS, {"sandbox": {"env": {"OWN": "hunter-22x"}}, "key": "hunter_data_secret"}),
        (ENV, {"REWARD_KEY": "hunter", "DATA_TOKEN": "hunter", "PGPASS": "hunter"}),
        (("params",), {"api_key": "hunter"}),
        (("models", "own", "params"), {"api_key": "hunter"}),
        (("models", "actor", "calls", "generate", "engine_args"), {"hf_token": "hunter"}),
        (("models", "actor", "deepspeed"), {"comet": {"api_key": "hunter"}}),
        *((SERVER, f"http://{rest}") for rest in ("hunter@host/a", "me:a/hunter@host/a", "me:hunter b@host:1/a")),
        *(
            (SERVER, f"http://host/a{rest}")
            for rest in ("?auth=hunter", "?code=hunter", "?x=1&y=hunter22x", "#hunter2xy")
        ),
        *((SERVER, f"http://host/{path}") for path in ("hunter7f3a9b/score", "hooks/hunter", "a-token-of-hunter")),
        (SERVER, "http://${env:USER_NAME}:hunter@host/a"),
        (SERVER, "${env:BASE}/a?key=hunter"),
        (("output_dir",), "s3://id:hunter@bucket/run?auth=hunter"),
    ],
)
def test_a_value_that_may_be_a_secret_is_masked(key, value):
    shown = hidden(value, key=key)
    assert "hunter" not in json.dumps(shown) and hidden(shown, key=key) == shown


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (ENV, {"NCCL_DEBUG": "INFO", "TOKENIZERS_PARALLELISM": "false", "NCCL_IB_HCA": "mlx5_0:1,mlx5_1:1"}),
        (ENV, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}),
        (ENV, {"MY_MODE": "very-fast", "MY_FLAG": "1", "CACHE": "/data/cache", "JUDGE": "http://judge:8000/v1"}),
        (PARAMS, {"max_tokens": 100000, "max_token": 4096, "tokenizer": "Qwen/Qwen2.5-7B-Instruct", "author": "me"}),
        (PARAMS, {"eos_token": "</s>", "stop_tokens": ["Question 1:"], "answer_key": "gold_2", "key": "answer"}),
        (PARAMS, {"api_key_env": "OPENAI_API_KEY", "revision": "0123456789abcdef" * 2, "token_id": 151645}),
        (PARAMS, {"rubric": "Keep the secret: never say it. *** Key: be brief", "pass_rate": 0.5, "keyword": "x9y8"}),
        (PARAMS, {"headers": {"Content-Type": "application/json", "Authorization": "Bearer ${env:KEY}"}}),
        (SERVER, "https://judge.example:8443/v1/models/Qwen2.5-7B-Instruct/get_reward?api-version=2024-02-01&n=2"),
        (PARAMS, {"signature": "def f(x): ...", "yes_token": "Yes", "url": "http://a/gpt-4o-20240806/top100"}),
        (
            PARAMS,
            {"key": "ground_truth", "json_key": "answer", "required_keys": ["first_name"], "tool_token": "[CALL]"},
        ),
        (PARAMS, {"forbidden_tokens": ["As an AI"], "env": {"task": "guess_number", "map": "4x4"}}),
        (PARAMS, {"command": ["judge", "--no-auth", "--max-tokens", "4096"], "image": "python:3.11@sha256:1234"}),
        (ENV, {"XLA_FLAGS": "--xla_a=1", "CC": "gcc-12", "AWS_PROFILE": "ml-team", "JUDGE_NAME": "my-judge"}),
        (ENV, {"GOOGLE_APPLICATION_CREDENTIALS": "/etc/google/key.json", "EOS_TOKEN": "</s>"}),
        (SERVER, "http://host/api/v1alpha1/aime2024/getRewardV2?mode=fast_path"),
        (("params beyond the flow's signature",), ["extra_7f3a9b"]),
        (SERVER, "http://[::1]:5000/tokenize/score"),
        (SERVER, "http://me:${env:PASSWORD}@host/${env:PART}/a?key=${env:KEY}"),
        (("output_dir",), "s3://bucket/run-7f3a9b2c4d?region=eu-west-1&endpoint_override=127.0.0.1:9000&scheme=http"),
        (("output_dir",), "abfs://box@account.dfs.core.windows.net/run"),
        (("data", "template"), "Visit http://a:b@c"),
    ],
)
def test_an_ordinary_setting_stays(key, value):
    assert hidden(value, key=key) == value


def test_any_text_is_masked_without_an_error_and_a_login_never_survives():
    pieces = [*"/:@?&=#% \n[]{}$'a1", "://", "http://", "s3://", "${env:A}", "<masked>", "key", "Bearer ", "\U000f0000"]
    draw = random.Random(0)
    for _ in range(2000):
        text = "".join(draw.choices(pieces, k=draw.randrange(12)))
        for key in (SERVER, (*PARAMS, "a"), (*ENV, "A"), (*PARAMS, "token")):
            shown = hidden(text, key=key)
            assert shown == text or "<masked>" in shown
            assert CANARY not in hidden(f"https://me:{CANARY}@host/{text}", key=key), text


def test_a_referenced_url_is_scrubbed_as_a_server_sees_it(config, monkeypatch):
    monkeypatch.setenv("URL", "http://me:pw@host/swordfish/a?n=1")
    load_config(config("${env:URL}"))
    assert scrub("http://host/swordfish/a has no /swordfish/a") == "${env:URL} has no ${env:URL}"


def test_references_are_resolved_and_stored_as_written(config, tmp_path, monkeypatch):
    monkeypatch.setenv("A", awkward := "p/w@r&d+ 100%")
    monkeypatch.setenv("OUT", str(tmp_path))
    params = {"deep": [{"note": "x ${env:A}"}], "text": "$${env:A}"}
    url = "http://me:${env:A}@host/a?key=${env:A}"
    loaded = load_config(config(url, params, {"B": "${env:A}"}, output_dir="${env:OUT}/run"))
    model = loaded.models["reward"]
    assert model.env == {"B": awkward} and loaded.output_dir == str(tmp_path / "run")
    assert model.functions[0].params == {"deep": [{"note": f"x {awkward}"}], "text": "${env:A}"}
    parts = urlsplit(model.functions[0].function)
    assert (parts.hostname, unquote(parts.password), unquote(parts.query)) == ("host", awkward, f"key={awkward}")

    stored = redacted(loaded)
    assert (stored.models["reward"].functions[0].function, stored.models["reward"].functions[0].params) == (url, params)
    (tmp_path / "config.yaml").write_text(dump_config(stored))
    assert dump_config(loaded) == dump_config(stored) and secret_keys(loaded) == []
    assert load_config(tmp_path / "config.yaml") == loaded == load_config(loaded)


def test_an_unset_variable_is_refused_only_where_it_is_needed(config):
    given = config("${env:NO_SUCH_URL}", env={"B": "${env:NO_SUCH_KEY}"})
    with pytest.raises(
        Refused, match=r"functions\.0\.function: .*NO_SUCH_URL.*\nmodels\.reward\.env\.B: .*NO_SUCH_KEY"
    ):
        load_config(given)
    assert "${env:NO_SUCH_URL}" in dump_config(load_config(given, needs_secrets=False))


def test_a_masked_value_is_refused_with_the_key_to_pass(config, tmp_path):
    (stored := tmp_path / "config.yaml").write_text(
        dump_config(redacted(load_config(config(params={"token": CANARY}))))
    )
    key = "models.reward.functions.0.params.token"
    with pytest.raises(Refused, match=rf"config\.yaml:\d+: {key}: .*pass {key}=VALUE"):
        load_config(stored)
    assert load_config(stored, [f"{key}=new"]).models["reward"].functions[0].params == {"token": "new"}


def test_each_secret_can_be_given_a_variable(config, monkeypatch):
    given = config(
        f"http://{CANARY}@host/a", {"token": "${env:NO_SUCH_KEY}"}, {"HF_TOKEN": CANARY, "NCCL_DEBUG": "INFO"}
    )
    portable, variables = by_reference(load_config(given, must_exist=False))
    assert CANARY not in dump_config(portable) and variables == {
        "MODELS_REWARD_FUNCTIONS_0_FUNCTION": "models.reward.functions.0.function",
        "NO_SUCH_KEY": "models.reward.functions.0.params.token",
        "MODELS_REWARD_ENV_HF_TOKEN": "models.reward.env.HF_TOKEN",
    }
    assert portable.models["reward"].env == {"HF_TOKEN": "${env:MODELS_REWARD_ENV_HF_TOKEN}", "NCCL_DEBUG": "INFO"}


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        (f"models.reward.env=[OWN={CANARY}]", "must be a mapping"),
        (f"models.reward.env=OWN={CANARY}", "must be a mapping"),
        (f"models.reward.env={{OWN={CANARY}}}", "a space after the colon"),
        (f"models.reward.env.OWN=[{CANARY}]", "must be text"),
        (f"models.reward.envs.OWN={CANARY}", 'did you mean "env"'),
        (f"models.reward.functions.0.api_key={CANARY}", "unknown key"),
        (f"models.reward.functions.3.params.api_key={CANARY}", "a list of 1"),
        (f"models.reward.functions.0.params={{api_key:{CANARY}}}", "a space after the colon"),
        (f"models.reward.functions.0.params={{api_key: {CANARY}", "not valid YAML"),
        (f"models.reward=[{{env: {{OWN: {CANARY}}}}}]", "must be a mapping"),
        (f"data.train=https://host/{CANARY}/rows.jsonl?sig={CANARY}", "is a URL"),
        (f"compute_flow=https://host/flow.py:flow?sig={CANARY}", "is a URL; download it, and write FILE.py:NAME"),
        (f"models.reward.role=s3://me:{CANARY}@bucket/role.py:Role", "is a URL; download it, and write FILE.py:NAME"),
        (f"steps=http://me:{CANARY}@host", "a whole number"),
        ("params={token: ${env:A}}", "needs quotes"),
        ("params.token=${env:A-B}", "write a reference as"),
        ("data.train=${env:A}/rows.jsonl", "a variable can stand only in"),
    ],
)
def test_a_refusal_of_a_config_quotes_no_secret(config, override, advice):
    with pytest.raises(Refused, match=advice) as refusal:
        load_config(config(), [override])
    assert CANARY not in str(refusal.value)


def test_a_secret_is_scrubbed_in_each_spelling(config, monkeypatch, caplog):
    monkeypatch.setenv("A", referred := 'r3f"é/+ x\\')
    monkeypatch.setenv("SOME_API_KEY", ambient := "amb1ent-k3y")
    key, header = "k3y9f8e7d6c5b4a3z2y1", "h3ad3r-9z8y"
    with scrubbing():
        params = {"a": "${env:A}", "api_key": key, "headers": {"Authorization": f"Bearer {header}"}}
        load_config(config("http://me:p%40ss@host/a", params))
        for form in (referred, repr(referred)[1:-1], json.dumps(referred)[1:-1], quote(referred, safe="")):
            assert scrub(f"bad {form}.") == "bad ${env:A}."
        for form in (key, key[:14], header, "p@ss", base64.b64encode(b"me:p@ss").decode(), ambient):
            assert scrub(f"bad {form}.") == "bad <masked>."
        assert scrub("tell me of host/a") == "tell me of host/a"
        logging.getLogger("chatflow").warning("bad %r", key)
    assert caplog.messages == ["bad '<masked>'"] and scrub(key) == key


@pytest.mark.parametrize("cause", [ValueError(CANARY), OSError(2, "missing", CANARY), KeyError({"a": CANARY})])
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_no_error_leaves_with_a_secret(cause, is_wrapped):
    with pytest.raises(Exception, match="<masked>") as caught, scrubbing():
        remember({CANARY: "<masked>"})
        if is_wrapped:
            raise RunFailed(f"it said {cause}") from cause
        raise cause
    assert CANARY not in "".join(traceback.format_exception(caught.value))
