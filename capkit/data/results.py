"""Captions as text, JSON lines, CSV or a COCO results file, written as they come."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import TextIO

from capkit.decoding.search import Caption

_COCO_NAME = re.compile(r"(?:COCO_(?:train|val|test)\d{4}_)?(\d{12})")


def image_id(path: str) -> int | str:
    """The id in a COCO photo's name, or else the file's name."""
    file = PurePath(path)
    return int(match[1]) if (match := _COCO_NAME.fullmatch(file.stem)) else file.name


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


@contextmanager
def result_writer(out: TextIO, kind: str, named: bool = True) -> Iterator[Callable[[str, Caption], None]]:
    """Yield a function that writes one photo's caption. Without `named`, text is the caption alone."""
    table, count = csv.writer(out, lineterminator="\n"), 0

    def write(image: str, caption: Caption) -> None:
        nonlocal count
        if kind == "text":
            print(f"{image}\t{caption.text}" if named else caption.text, file=out)
        elif kind == "jsonl":
            print(
                json.dumps({"image": image, "caption": caption.text, "log_prob": round(caption.log_prob, 4)}), file=out
            )
        elif kind == "csv":
            table.writerow([_cell(image), _cell(caption.text), f"{caption.log_prob:.4f}"])
        else:
            out.write(",\n" * bool(count) + json.dumps({"image_id": image_id(image), "caption": caption.text}))
        count += 1
        out.flush()

    out.write({"csv": "image,caption,log_prob\n", "coco": "["}.get(kind, ""))
    yield write
    out.write("]\n" if kind == "coco" else "")
