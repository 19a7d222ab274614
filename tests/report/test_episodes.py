"""An agent's episode counts once, however many rows its branches have."""

from chatflow.report.excerpts import excerpts
from chatflow.report.held_out import held_out_sets, prompt_results
from chatflow.report.sample_text import excerpt, size_in_page
from scripts.harness.runs import write_rows
from tests.folders import agent_rows, write_run


def test_samples_are_ranked_and_counted_by_episode_even_if_a_prompt_comes_twice(tmp_path):
    rows = [*agent_rows(0, 0, 1.0, 5), *agent_rows(0, 0, 0.5, 2), *agent_rows(0, 1, None), *agent_rows(1, 0, 0.0, 1)]
    ((file,),) = (source["files"] for source in excerpts(write_run(tmp_path, [{}], samples=[rows])))
    assert (file["total"], file["scored"]) == (4, 3)
    assert [(row.get("rank"), row.get("branch_count")) for row in file["rows"]] == [
        (3, 5),
        (2, 2),
        (None, 3),
        (1, None),
    ]


def test_a_column_that_a_flow_named_branch_index_joins_no_samples(tmp_path):
    rows = [{"prompt_index": 0, "sample_index": index, "branch_index": index, "reward": 1} for index in range(3)]
    assert excerpts(write_run(tmp_path, [{}], samples=[rows]))[0]["files"][0]["total"] == 3


def test_a_held_out_prompts_reward_is_the_mean_of_its_episodes(tmp_path):
    silent = agent_rows(0, 0, None, 1)[0] | {"prompt": "The row's own.", "env_transcript": []}
    run, others = write_run(tmp_path), [*agent_rows(0, 1, 1.0, 7), *agent_rows(0, 2, 0.0, 1), *agent_rows(1, 0, 1.0)]
    (tmp_path / "eval/all").mkdir(parents=True)
    write_rows(tmp_path / "eval/all/step-000001.jsonl", [silent, *others])
    write_rows(tmp_path / "eval/all/step-000002.jsonl", others)
    first, second = (prompt_results(held_out_sets(run)["all"], step) for step in (1, 2))
    assert [(each.reward, each.samples, each.scored) for each in first] == [(0.5, 3, 2), (1.0, 1, 1)]
    assert [each.digest for each in first] == [each.digest for each in second]


def test_a_huge_episode_has_a_bounded_size():
    turn = {"role": "assistant", "content": "x" * 10**4, "tool_calls": [{"name": "f", "arguments": "y" * 10**4}] * 50}
    rows = [{"branch_index": index, "prompt": str(index), "env_transcript": [turn] * 100} for index in range(200)]
    assert size_in_page(excerpt(rows)) < 64 << 10
