"""Rows with images, as users of TRL, verl and OpenAI have them."""

import base64
import csv
import gzip
import json
import os
import pickle
import re
import tracemalloc

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from trl.data_utils import prepare_multimodal_messages

from chatflow.config.objects import only_objects
from chatflow.config.schema import DataConfig
from chatflow.data.dataset import read_dataset
from chatflow.data.images import ImageRef, images_in, parts_of
from chatflow.flow.leaves import replace_leaves
from chatflow.records.errors import Refused, RunFailed
from tests.chats import message
from tests.data.pictures import data_url, encoded, noise

FILES = {name: encoded(noise(seed)) for seed, name in enumerate("ab")}
NAMES = {noise(seed).tobytes(): name for seed, name in enumerate("ab")}
SLOT, ANSWER, OTHER = {"type": "image"}, message("assistant", "yes"), message("assistant", "no")


def text(words):
    return {"type": "text", "text": words}


def image(name):
    return {"type": "image", "image": name}


def user(*parts):
    return message("user", parts[0] if isinstance(parts[0], str) else list(parts))


def named(value):
    """With each image's name, by its pixels, in its place."""
    return replace_leaves(value, ImageRef, lambda ref: NAMES[ref.open().tobytes()])


def read(path, **settings):
    return read_dataset(DataConfig(train=str(path), **settings), "train")


def assert_without_pixels(rows):
    sent = pickle.dumps(rows)
    assert not any(form[40:80] in sent for data in FILES.values() for form in (data, base64.b64encode(data)))


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, data in FILES.items():
        (tmp_path / f"{name}.png").write_bytes(data)


A, B = data_url(FILES["a"]), data_url(FILES["b"])
BOTH = [user(image("a"), text("or"), image("b"))]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user(SLOT, text("or"), SLOT)], "images": ["a.png", "b.png"]},
        {"prompt": [user(SLOT | {"text": None}, text("or") | {"image": None}, SLOT)], "Images": [A, B]},
        {"prompt": [user("<image>or<image>")], "images": [{"bytes": None, "path": "a.png"}, {"image": "file://b.png"}]},
        {"prompt": "<image>or<image>", "image": ["./a.png", base64.b64encode(FILES["b"]).decode()]},
        {"prompt": [user(image("a.png"), text("or"), SLOT)], "image": "b.png"},
        {"prompt": [user(image("a.png"), text("or"), image("b.png"))], "images": ["a.png", "b.png"]},
        {"prompt": [user(SLOT | {"path": "a.png"}, text("or"), SLOT | {"url": B})]},
        {"prompt": [user({"image": A}, {"text": "or"}, {"type": "image", "source": {"data": B.partition(",")[2]}})]},
        {"messages": [user(*({"type": "image_url", "image_url": {"url": u}} if u else text("or") for u in (A, 0, B)))]},
        {"messages": json.dumps([user({"type": "input_image", "image_url": A}, text("or"), image(B))])},
        {"conversations": [{"from": "human", "value": "<image>or<image>"}], "image_paths": "['a.png', 'b.png']"},
        {"instruction": "<image>or<image>", "images": ["a.png", "b.png"]},
    ],
    ids=range(12),
)
def test_every_form_gives_the_same_prompt(dataset_of, row):
    dataset = dataset_of(row, {"prompt": [user("plain")]})
    first, second = rows = dataset.rows([0, 1])
    assert (dataset.has_images, dataset.notes, named(first["prompt"])) == (True, [], BOTH)
    assert (sorted(named(first["images"])), second["images"], second["prompt"]) == (["a", "b"], [], [user("plain")])
    assert_without_pixels(rows)


@pytest.mark.parametrize(
    "prompt",
    [
        [message("system", "Look."), user("one"), ANSWER, user("two")],
        [user(text("one"), SLOT), ANSWER, user(SLOT, text("two"))],
    ],
)
def test_images_stand_where_trl_puts_them(dataset_of, prompt):
    (row,) = named(dataset_of({"prompt": prompt, "images": ["a.png", "b.png"]}).rows([0]))
    as_parts = [each | {"content": parts_of(each["content"])} for each in row["prompt"]]
    assert as_parts == prepare_multimodal_messages(prompt, ["a", "b"])


def test_text_prompts_beside_images_are_all_chats(dataset_of):
    rows = [{"prompt": "p", "completion": "no"}, {"prompt": "q", "completion": "yes", "image": "a.png"}]
    assert named(dataset_of(*rows).rows([0, 1])) == [
        {"prompt": [user("p")], "completion": [OTHER], "image": None, "images": []},
        {"prompt": [user(image("a"), text("q"))], "completion": [ANSWER], "image": "a", "images": ["a"]},
    ]


def test_a_prompt_beside_its_conversation_has_the_conversations_image(dataset_of):
    (row,) = dataset_of({"prompt": "q", "messages": [user(SLOT, text("q")), ANSWER], "image": "a.png"}).rows([0])
    assert named(row["prompt"]) == [user(image("a"), text("q"))]


@pytest.mark.parametrize("end", [[], [user("And?")]])
def test_a_later_turn_of_an_example_takes_the_next_image(dataset_of, end):
    chat = [user("<image>one"), ANSWER, user("two<image>"), message("assistant", "an <image> tag"), *end]
    dataset = dataset_of({"messages": chat, "images": ["a.png", "b.png"]})
    dataset.require(["completion"])
    (row,) = named(dataset.rows([0]))
    assert row["prompt"] == [user(image("a"), text("one"))]
    assert row["completion"] == [ANSWER, user(text("two"), image("b")), *chat[3:]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user(SLOT, text("q"))], "chosen": [ANSWER], "rejected": [OTHER], "images": ["a.png"]},
        {"prompt": "q", "chosen": "yes", "rejected": "no", "image": "a.png"},
        {"chosen": [user("<image>q"), ANSWER], "rejected": [user("<image>q"), OTHER], "images": [A]},
        {"prompt": "q", "chosen": [user(image(A), text("q")), ANSWER], "rejected": [user(image(A), text("q")), OTHER]},
        {
            "input": {"messages": [user(image(A), text("q"))]},
            "preferred_output": [ANSWER],
            "non_preferred_output": [OTHER],
        },
    ],
    ids=range(5),
)
def test_a_pair_has_its_image_in_its_prompt(dataset_of, row):
    (pair,) = (dataset := dataset_of(row)).rows([0])
    assert named([pair["prompt"], pair["chosen"], pair["rejected"]]) == [
        [user(image("a"), text("q"))],
        [ANSWER],
        [OTHER],
    ]
    assert (named(pair["images"]), dataset.notes) == (["a"], [])
    assert_without_pixels(pair)


def test_every_container_gives_the_same_rows(tmp_path):
    prompts = [[user("<image>or<image>")], [user("plain")]]

    def rows(value):
        return [{"prompt": prompts[0], "images": [value("a"), value("b")]}, {"prompt": prompts[1], "images": []}]

    def parquet(name, value):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(value)), tmp_path / name)
        return tmp_path / name

    with gzip.open(tmp_path / "a.jsonl.gz", "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows(lambda name: data_url(FILES[name])))
    with open(tmp_path / "a.csv", "w") as file:
        csv.writer(file).writerows([("prompt", "images"), ("<image>or<image>", '["a.png", "b.png"]'), ("plain", "")])
    opened = rows(lambda name: Image.open(tmp_path / f"{name}.png"))
    features = datasets.Dataset.from_list(rows(lambda name: noise("ab".index(name))))
    features = features.cast_column("images", datasets.List(datasets.Image()))
    features.save_to_disk(tmp_path / "saved")
    paths = [tmp_path / name for name in ("a.csv", "a.jsonl.gz", "saved")]
    paths += [parquet("bytes.pq", FILES.get), parquet("verl.pq", lambda name: {"bytes": FILES[name], "path": "x.png"})]
    objects = [opened, rows(lambda name: noise("ab".index(name))), features, features.with_transform(lambda rows: rows)]
    with only_objects(given := {f"<rows given in Python>:rows{at}": each for at, each in enumerate(objects)}):
        found = [read(path) for path in (*paths, *given)]
    for dataset in found:
        assert named(dataset.rows([0, 1])) == [
            {"prompt": BOTH, "images": ["a", "b"]},
            {"prompt": prompts[1], "images": []},
        ]
        assert_without_pixels(dataset.rows([0]))
    assert len({dataset.fingerprint for dataset in found[1:6]}) == 1
    for each in opened[0]["images"]:
        assert each.tile, "the caller's image must not be left decoded"
        each.close()


def test_no_other_column_keeps_pixels(tmp_path):
    row = {"q": "q", "photo": {"bytes": FILES["a"], "path": None}, "masks": [{"bytes": FILES["b"], "path": None}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.pq")
    (row,) = named(read(tmp_path / "a.pq", columns={"image": "photo"}, template="{q}<image>").rows([0]))
    prompt = [user(text("q"), image("a"))]
    assert row == {"q": "q", "prompt": prompt, "photo": "a", "image": "a", "images": ["a"], "masks": ["b"]}


@pytest.mark.parametrize(
    ("row", "refusal"),
    [
        ({"prompt": "q", "images": ["a.png", "c.png"]}, r"image 2, /.*/c\.png: there is no such file"),
        ({"prompt": "q", "images": ["coco/17"]}, "coco/17: there is no such file"),
        ({"prompt": "<image>", "image": "."}, "it is not a file"),
        ({"prompt": "<image>", "image": 17}, "it is 17; give its path"),
        ({"prompt": "q", "image": "a.jsonl"}, "cannot be read as an image"),
        ({"prompt": "q", "image": A[:-200]}, "image 1: .*damaged or cut short"),
        ({"prompt": "q", "image": data_url(encoded(noise(0, 13, 8)))}, "13 × 8 pixels, over data.max_image_pixels"),
        (
            {"prompt": [user({"type": "image_url", "image_url": {"url": "https://x/a?sig=1"}})]},
            r"URL \(https://\.\.\.\)",
        ),
        ({"prompt": [user(SLOT, SLOT)], "images": ["a.png"]}, '2 empty "image" parts, but "images" holds 1 image;'),
        ({"prompt": [user(SLOT)]}, '1 empty "image" part, but the row has no images'),
        ({"prompt": [user(image("a.png"))], "images": ["b.png"]}, '0 empty "image" parts, but "images" holds 1'),
        ({"prompt": "<image>", "images": ["a.png", "b.png"]}, '1 <image> tag, but "images" holds 2 images'),
        ({"prompt": "<image>", "images": []}, "1 <image> tag, but the row has no images"),
        ({"prompt": "<image>"}, "<image> tag, but the row has no images"),
        ({"messages": [user("q"), message("assistant", [image(A)])]}, "the assistant's and has an image"),
        ({"prompt": [message("system", "q")], "image": "a.png"}, "no message of the user"),
        ({"prompt": [user(image(A), {"type": "video", "video": "a.mp4"})]}, 'holds "video"'),
        ({"prompt": "q", "images": ["a.png"] * 1001}, "over 1,000 images"),
    ],
    ids=range(18),
)
def test_a_bad_image_is_refused_with_its_line(dataset_of, row, refusal):
    with pytest.raises(Refused, match=rf"a\.jsonl:2: .*{refusal}"):
        dataset_of({"prompt": "<image>q", "images": ["a.png"]}, row, max_image_pixels=96)


def test_a_path_may_be_spelled_as_on_windows_or_macos(dataset_of, tmp_path):
    os.renames(tmp_path / "a.png", tmp_path / "caf\xe9/a.png")
    os.renames(tmp_path / "b.png", tmp_path / "ne\u0301e.png")
    (row,) = dataset_of({"prompt": "q", "images": [" cafe\u0301\\a.png ", "n\xe9e.png"]}).rows([0])
    assert named(row["images"]) == ["a", "b"]


def test_a_label_in_a_column_of_that_name_stays_data(dataset_of):
    dataset = dataset_of(row := {"prompt": "q", "image": "cat", "images": 3})
    assert (dataset.has_images, dataset.rows([0]), dataset.fingerprint) == (False, [row], dataset.released_fingerprint)
    assert re.search(r'a\.jsonl:1: the column "image" holds \'cat\', which is no image', *dataset.notes)
    assert "which is no image" in dataset_of({"prompt": "q", "image": [[0, 255], [255, 0]]}).notes[0]


def test_an_image_that_changes_is_noticed(dataset_of, tmp_path):
    row = {"prompt": "q", "image": "a.png"}
    before = dataset_of(row)
    (ref,) = images_in(before.rows([0])[0]["prompt"])
    (tmp_path / "a.png").write_bytes(FILES["b"])
    assert dataset_of(row).fingerprint != before.fingerprint
    with pytest.raises(RunFailed, match=r"a\.png has changed since the job began"):
        ref.open()
    (tmp_path / "a.png").unlink()
    with pytest.raises(RunFailed, match=r"cannot read an image in .*a\.png"):
        ref.open()


def test_an_image_in_a_jobs_working_directory_is_found_in_each_nodes_copy(tmp_path, monkeypatch):
    here, there = (tmp_path / node / "working_dir_files/job" for node in ("driver", "worker"))
    here.mkdir(parents=True)
    os.rename(tmp_path / "a.png", here / "a.png")
    (here / "a.jsonl").write_text('{"prompt": "q", "image": "a.png"}')
    monkeypatch.chdir(here)
    (row,) = read(here / "a.jsonl").rows([0])
    os.renames(here, there)
    monkeypatch.chdir(there)
    assert named(row["image"]) == "a"


def test_memory_does_not_grow_with_the_images(tmp_path):
    with open(tmp_path / "a.jsonl", "w") as file:
        for seed in range(200):
            print(json.dumps({"prompt": "q", "image": data_url(encoded(noise(seed, 200, 200), "BMP"))}), file=file)
    tracemalloc.start()
    try:
        dataset = read(tmp_path / "a.jsonl")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < dataset.images.embedded_bytes / 3
    assert dataset.rows([137])[0]["image"].open().tobytes() == noise(137, 200, 200).tobytes()
