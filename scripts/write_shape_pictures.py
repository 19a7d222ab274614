"""Draws the pictures of the `shapes` recipe, and writes its rows to configs/shapes/.

    python -m scripts.write_shape_pictures

A picture has one to five shapes in a few hundred bytes, so its row holds it as a data URL.
"""

import base64
import io
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).parents[1] / "configs" / "shapes"
SIDE, CELLS = 144, 3  # pixels, and places for a shape along a side
COLOURS = ("red", "blue", "green", "orange", "purple")
COUNTS = range(1, 6)
QUESTION = "How many shapes are there? Answer with a number."


def draw(choices, count):
    """So many circles and squares on white, of which none touches another."""
    picture, cell = Image.new("P", (SIDE, SIDE), "white"), SIDE // CELLS
    pen = ImageDraw.Draw(picture)
    for place in choices.sample(range(CELLS**2), count):
        size = choices.randint(cell // 2, 3 * cell // 4)
        left, top = (cell * index + choices.randint(2, cell - size - 2) for index in divmod(place, CELLS))
        choices.choice([pen.ellipse, pen.rectangle])([left, top, left + size, top + size], choices.choice(COLOURS))
    return picture


def row(choices, count):
    draw(choices, count).save(file := io.BytesIO(), "PNG", optimize=True)
    return {
        "prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}],
        "images": [f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"],
        "count": count,
    }


def main():
    FOLDER.mkdir(exist_ok=True)
    for name, each in (("train", 12), ("held_out", 20)):
        choices = random.Random(name)
        rows = [row(choices, count) for _ in range(each) for count in COUNTS]
        (FOLDER / f"{name}.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in rows))


if __name__ == "__main__":
    main()
