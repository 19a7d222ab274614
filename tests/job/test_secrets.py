"""Runs with a distinct canary in each place that can hold a secret. None may be in a file or in what is printed."""

import json
import os
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

import chatflow as cf
from chatflow.cli.main import main
from chatflow.job import fingerprint, run
from scripts.harness.runs import metrics, samples

CODE = """
import logging, os
import chatflow as cf
from chatflow.algorithms.grpo import compute_flow as grpo

def judge(completions, trainer_state, api_key, client, max_tokens, fails=False):
    assert api_key.endswith("7f3a9b") and client["note"] == "x " + os.environ["NOTE"]
    logging.getLogger("chatflow").warning("the judge has %r", client)
    if fails:
        raise PermissionError(13, f"bad key {api_key}", client["note"])
    return [len(text) for text in completions]

def flow(models, batch, service_token):
    return grpo(models, batch, samples_per_prompt=2)
"""


def canary(name):
    return f"CANARY{name}7f3a9b"


def leaks(*folders):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [path for path in files if b"CANARY" in path.read_bytes()]


@pytest.fixture
def server():
    """A reward server that refuses every request, and quotes it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.server.paths.append(self.path)
            self.send_response(403)
            self.end_headers()
            self.wfile.write(f"no access to {self.path}".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def planted(shelf, tmp_path, monkeypatch, server):
    monkeypatch.setenv("NOTE", canary("note"))
    (tmp_path / "code.py").write_text(CODE)
    url = f"http://me:{canary('login')}@127.0.0.1:{server.server_port}/{canary('path')}/a?code={canary('option')}"
    params = {
        "api_key": canary("key"),
        "client": {"note": "x ${env:NOTE}", "password": canary("deep")},
        "max_tokens": 7,
    }
    monkeypatch.setenv("URL", url.replace("7f3a9b", "9b3a7f"))
    functions = [
        {"function": f"{tmp_path}/code.py:judge", "params": params},
        {"function": url + "&n=${env:NOTE}", "weight": 0, "retries": 0, "on_error": "unscored"},
        {"function": "${env:URL}", "name": "other", "weight": 0, "retries": 0, "on_error": "unscored"},
    ]
    env = {"OWN": canary("env"), "BY_NAME": "${env:NOTE}", "NCCL_DEBUG": "INFO"}
    return shelf.grpo(
        tmp_path / "out/run",
        compute_flow=f"{tmp_path}/code.py:flow",
        params={"samples_per_prompt": None, "service_token": canary("flow")},
        steps=1,
        models={"reward": {"functions": functions, "env": env}},
        debug={"record": ["reward.score", "actor.train"]},
    )


@pytest.mark.needs("ray")
def test_no_command_writes_or_prints_a_secret(planted, server, tmp_path, capfd, monkeypatch):
    out, file, printed = tmp_path / "out", tmp_path / "config.yaml", []
    file.write_text(yaml.safe_dump(planted))
    judge = "models.reward.functions.0.params"

    def command(status, *words):
        assert main(list(map(str, words))) == status
        printed.append("".join(capfd.readouterr()))
        return printed[-1]

    command(0, "check", file, "--json")
    assert "no access to /<masked>/a?code=<masked>&n=${env:NOTE}" in command(0, "run", file, "--local")
    assert server.paths[0] == f"/{canary('path')}/a?code={canary('option')}&n={canary('note')}"
    stored = yaml.safe_load((out / "run/config.yaml").read_text())["models"]["reward"]
    assert stored["env"] == {"OWN": "<masked>", "BY_NAME": "${env:NOTE}", "NCCL_DEBUG": "INFO"}

    assert f"pass {judge}.api_key=" in command(2, "run", out / "run/config.yaml", "--local")
    refusal = command(2, "run", file, "--local", f"{judge}.max_tokens=8", f"{judge}.api_key={canary('new')}")
    assert "max_tokens was 7 and is now 8" in refusal and "api_key" not in refusal
    monkeypatch.setenv("NOTE", canary("rotated"))
    changed = [f"{judge}.api_key={canary('new')}", f"params.service_token={canary('newer')}"]
    assert "Resuming after step 1" in command(0, "run", file, "--local", "steps=2", *changed)
    failing = ["--local", f"output_dir={out}/failed", f"{judge}.fails=true"]
    assert "bad key <masked>: 'x ${env:NOTE}'" in command(1, "run", file, *failing)
    assert "bad key <masked>" in (out / "failed/run.log").read_text()
    assert "bad key <masked>" in command(1, "verify", file, "--json", *failing)

    command(0, "report", out / "run")
    command(0, "replay", out / "run", "actor.train")
    assert f"pass {judge}.api_key=" in command(2, "replay", out / "run", "reward.score")
    command(0, "replay", out / "run", "reward.score", "--config", file)
    monkeypatch.delenv("NOTE")
    assert "models.reward.env.BY_NAME: the environment variable NOTE is not set" in command(2, "check", file)
    command(0, "plan", file, "--device", "h100-80gb", "--as-is", "-o", out / "planned.yaml")
    assert "${env:MODELS_REWARD_ENV_OWN}" in command(0, "kuberay", file, "--image", "a:1")
    command(2, "report", f"nostore://id:{canary('store')}@bucket/run")
    assert not leaks(out) and not [text for text in printed if "CANARY" in text]


def test_workers_on_ray_get_what_only_the_driver_has_and_ray_logs_none_of_it(shared_ray, planted, tmp_path, capfd):
    import ray

    @cf.op(scope="row")
    def needs_variables(answer, note):
        raise KeyError(note, *(os.environ[name] for name in ("OWN", "BY_NAME", "NCCL_DEBUG")), "NOTE" in os.environ)

    def flow(models, batch, note):
        needs_variables(batch.answer, note)

    with pytest.raises(cf.RunFailed) as failure:
        cf.run(planted | {"params": {"note": "${env:NOTE}"}, "debug": None}, flow)
    assert "('${env:NOTE}', '<masked>', '${env:NOTE}', 'INFO', False)" in str(failure.value)
    assert "CANARY" not in "".join([*traceback.format_exception(failure.value), *capfd.readouterr()])
    assert not leaks(tmp_path / "out", ray._private.worker.global_worker.node.get_logs_dir_path())


@pytest.mark.parametrize("steps", [1, 2])
def test_a_secret_that_the_first_release_stored_may_change_and_is_removed(shelf, tmp_path, monkeypatch, steps):
    @cf.op(scope="row")
    def ask(answer, token):
        return answer

    def flow(models, batch, token, url):
        ask(batch.answer, token)

    def job(token, url="http://judge/v1", **changes):
        config = shelf.grpo(tmp_path / "run", params=None, **changes) | {"params": {"token": token, "url": url}}
        cf.run(config, flow, local=True)

    with monkeypatch.context() as as_released:
        as_released.setattr(fingerprint, "concealed", lambda identity, _: identity)
        as_released.setattr(run, "redacted", lambda config: config)
        job(canary("old"), steps=1)
    status = json.loads((tmp_path / "run/run.json").read_text())
    del status["contents"]  # which that release did not record
    (tmp_path / "run/run.json").write_text(json.dumps(status))
    assert {path.name for path in leaks(tmp_path)} >= {"run.json", "config.yaml"}
    with pytest.raises(cf.Refused, match=r"otherwise:\n  params.url was 'http://judge/v1' and is now 'http://b/v1'\nC"):
        job(canary("new"), "http://b/v1", steps=steps)
    job(canary("new"), steps=steps)
    assert not leaks(tmp_path)
    monkeypatch.setenv("TOKEN", canary("newest"))
    job("${env:TOKEN}", f"http://{canary('login')}@judge/v1", steps=3)
    monkeypatch.setenv("TOKEN", canary("last"))
    job("${env:TOKEN}", steps=4)
    assert len(metrics(tmp_path / "run")) == 4 and not leaks(tmp_path)


def test_an_environments_error_is_stored_without_its_secret(shelf, tmp_path):
    class Failing(cf.Env):
        def step(self, text):
            raise ValueError(canary("env"))

    def flow(models, batch, token):
        models.actor.generate(batch, env=Failing)

    cf.run(shelf.grpo(tmp_path, steps=1, params=None) | {"params": {"token": canary("env")}}, flow, local=True)
    assert "ValueError: <masked>" in json.dumps(samples(tmp_path)) and not leaks(tmp_path)
