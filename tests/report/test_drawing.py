import itertools
import json
import random
import re
from xml.etree import ElementTree

import pytest

from chatflow.cli.main import main
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.report.drawing import mermaid, svg
from chatflow.report.outline import Box, outline

PLACED = [
    *("pools={main: {devices: 4}, gen: {devices: 2}}", "models.actor.parallel.zero=2"),
    *("models.actor.calls.generate={pool: gen, parallel: {tp: 2}}", "models.ref.devices=[3, 4]"),
]


def test_check_draws_the_flow_and_its_placement(shelf, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(json.dumps(shelf.grpo(tmp_path / "run")))
    assert main(["check", str(tmp_path / "config.yaml"), "--draw", "mermaid", *PLACED]) == 0
    text = capsys.readouterr().out
    nodes = {key: (name, seat) for key, name, seat in re.findall(r'(n\d+)\["(.*)<br/>(.*)"\]', text)}
    assert dict(nodes.values()) == {
        "batch": "4 prompts",
        "actor.generate": "gen: devices 0-1, tp 2",
        "ref.logprobs": "main: device 3",
        "reward.score": "op worker",
        "group_advantages": "op worker",
        "actor.train": "main: devices 0-3, ZeRO 2",
    }
    assert {(nodes[a][0], nodes[b][0]) for a, b in re.findall(r"(n\d+) --> (n\d+)", text)} == {
        *itertools.pairwise(["batch", "actor.generate", "reward.score", "group_advantages", "actor.train"]),
        *itertools.pairwise(["actor.generate", "ref.logprobs", "actor.train"]),
    }
    assert main(["check", str(tmp_path / "config.yaml"), *PLACED, "--draw", "svg"]) == 0
    groups = ElementTree.fromstring(capsys.readouterr().out).findall("{*}g")
    assert {group[1].text: group[3].text for group in groups} == dict(nodes.values())
    assert len({group.get("class") for group in groups}) == 3


def test_an_order_between_two_nodes_hides_no_flow_of_data(shelf, tmp_path):
    plan = preflight(load_config(shelf.grpo(tmp_path, compute_flow="dapo")))
    (box,) = [box for box in outline(plan.graph, plan.config) if box.name == "group_advantages"]
    assert (box.reads, box.follows) == (("reward.score",), ("keep_groups",))


def test_names_stay_text():
    boxes = [Box("<lambda>", None, "op worker"), Box('a"&#2', None, "op worker", follows=("<lambda>",))]
    assert [group[1].text for group in ElementTree.fromstring(svg(boxes)).findall("{*}g")] == ["<lambda>", 'a"&#2']
    assert all(part in mermaid(boxes) for part in ('"#60;lambda#62;<br/>', '"a#34;#38;#35;2<br/>', "n0 -.-> n1"))


@pytest.mark.parametrize("seed", range(10))
def test_boxes_keep_apart_and_inside_and_each_arrow_joins_its_two(seed):
    draw, boxes = random.Random(seed), []
    for index in range(20):
        reads = tuple(box.name for box in draw.sample(boxes, min(len(boxes), draw.randrange(3))))
        boxes.append(Box(f"{index}{'x' * draw.randrange(25)}", None, "op worker", reads))
    root, frames = ElementTree.fromstring(svg(boxes)), {}
    for group in root.findall("{*}g"):
        x, y = map(float, re.findall(r"-?[\d.]+", group.get("transform")))
        frames[group[1].text] = (x, y, x + float(group[0].get("width")), y + float(group[0].get("height")))
    for a in frames.values():
        assert min(a) >= 0 and a[2] <= float(root.get("width")) and a[3] <= float(root.get("height"))
    for a, b in itertools.combinations(frames.values(), 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]

    def touched(x, y):
        (name,) = [name for name, a in frames.items() if a[0] <= x <= a[2] and a[1] - 6 <= y <= a[3]]
        return name

    paths = [
        list(map(float, re.findall(r"-?[\d.]+", each.get("d")))) for each in root.findall("{*}path[@class='reads']")
    ]
    joined = [(touched(*path[:2]), touched(*path[-2:])) for path in paths]
    assert joined == [(source, box.name) for box in boxes for source in box.reads]
