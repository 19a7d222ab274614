import http.client
import time

import pytest

import chatflow as cf


def scrape(run):
    import ray
    from prometheus_client.parser import text_string_to_metric_families
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

    connection = http.client.HTTPConnection("127.0.0.1", ray.nodes()[0]["MetricsExportPort"], timeout=30)
    connection.request("GET", "/metrics", headers=get_auth_headers_if_auth_enabled({}))  # this Ray's own token
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {each.name: each.value for family in families for each in family.samples if each.labels.get("run") == run}


@pytest.mark.ray
def test_prometheus_can_scrape_the_latest_step(shared_ray, shelf, tmp_path):
    @cf.op(scope="batch")
    def count(prompts):
        cf.log("prompts", len(prompts))

    config = shelf.grpo(tmp_path / "gauged", params=None) | {"models": {}}
    last = cf.run(config, lambda models, batch: count(batch.prompt))[-1]
    expected = {
        "ray_chatflow_step": 2,
        "ray_chatflow_count_prompts": 4,
        "ray_chatflow_step_seconds": pytest.approx(last["step_seconds"]),
        "ray_chatflow_time_count": pytest.approx(last["time/count"]),
    }
    deadline = time.monotonic() + 90  # Ray reports every few seconds
    while (found := scrape("gauged")) != expected and time.monotonic() < deadline:
        time.sleep(1)
    assert found == expected
