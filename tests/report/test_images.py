"""The thumbnails of a run's samples, from the workers that make them to the page."""

import base64
import io
import json

import pytest
from PIL import Image

from chatflow.cli.main import main
from chatflow.compiler.sample_images import MOST_THUMBNAILS, thumbnails, with_image_descriptions
from chatflow.data.image_files import inline_image
from chatflow.data.images import image_part
from chatflow.report import excerpts as picking
from chatflow.report.images import shown_digests
from chatflow.report.sample_text import size_in_page
from chatflow.storage.folder import Folder
from chatflow.storage.sample_files import file_name, write_thumbnails
from scripts.harness.runs import write_rows
from tests.browser import CHROMIUM, chromium
from tests.data.pictures import noise
from tests.folders import write_run


def showing(image, role="user"):
    return [{"role": role, "content": [image_part(image), {"type": "text", "text": "Look."}]}]


def store(folder, step, samples):
    write_thumbnails(Folder(folder), name := file_name(step, ""), thumbnails(samples))
    write_rows(folder / name, [with_image_descriptions(sample, []) for sample in samples])


def test_a_thumbnail_shows_its_image_and_the_extreme_samples_have_theirs():
    colours = [inline_image(Image.new("RGB", (320, 40), (red, 0, 200))) for red in range(MOST_THUMBNAILS + 10)]
    made = thumbnails([{"prompt": showing(image), "reward": at} for at, image in enumerate(colours)])
    half = MOST_THUMBNAILS // 2
    assert made.keys() == {image.digest for image in colours[:half] + colours[-half:]}
    small = Image.open(io.BytesIO(base64.b64decode(made[colours[100].digest])))
    assert (small.size, small.getpixel((5, 5))) == ((160, 20), pytest.approx((100, 0, 200), abs=3))


def test_thumbnails_count_towards_the_pages_size(tmp_path, monkeypatch):
    monkeypatch.setattr(picking, "_SHOWN_BYTES", 200 << 10)
    run = write_run(tmp_path, [{}] * 6)
    samples = [{"prompt": showing(inline_image(noise(seed, 160, 160))), "reward": seed} for seed in range(12)]
    for step in range(1, 7):
        store(tmp_path / "samples", step, samples)
    ((files,),) = [[source["files"] for source in picking.excerpts(run)]]
    assert 100 << 10 < size_in_page(files) < 201 << 10
    for file in files:
        assert file["thumbnails"].keys() == {digest for row in file["rows"] for digest in shown_digests(row)}


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_the_page_shows_the_images_of_prompts_episodes_and_compared_samples(tmp_path):
    wide, tall, lost = (inline_image(noise(0, *size)) for size in ((40, 10), (10, 30), (5, 5)))
    turns = [{"role": "assistant", "content": wide.digest}, *showing(tall, "tool")]
    for reward, run in enumerate((tmp_path / "a", tmp_path / "b")):
        write_run(run, [{}])
        sample = {"prompt": showing(wide), "prompt_index": 0, "reward": reward}
        store(run / "eval/all", 1, [sample])
        store(run / "samples", 1, [sample | {"env_transcript": turns}, {"prompt": showing(lost), "reward": -1}])
        file = run / "samples/step-000001.thumbnails.json"
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != lost.digest}))
    assert main(["report", str(tmp_path / "a"), str(tmp_path / "b"), "-o", str(tmp_path / "page.html")]) == 0
    with chromium(tmp_path / "profile") as tab:
        tab.open(tmp_path / "page.html")
        tab.evaluate("Promise.all([...document.images].map(e => e.decode()))")
        assert tab.each("#samples img", "[e.naturalWidth, e.naturalHeight]") == [[40, 10], [10, 30]]
        assert tab.each("#comparison img", "e.naturalWidth") == [40]
        assert tab.each("#samples .images span") == ["no thumbnail"]
        assert tab.each("#samples .prompt") == ["user: [image]\nLook."] * 2
