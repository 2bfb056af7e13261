"""The formats that hold little but the captions: lines of text, WebVTT subtitles and COCO's results file."""

import html
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import TextIO

from capkit.jobs.inputs import PhotoKeys
from capkit.jobs.rows import Layout, Row
from capkit.utils.display import printable

_COCO_NAME = re.compile(r"(?:COCO_(?:train|val|test)\d{4}_)?(\d{12})")


def timestamp(seconds: float) -> str:
    """Format a time as hh:mm:ss.mmm."""
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{milliseconds / 1000:06.3f}"


def write_text(rows: Iterable[Row], file: TextIO, layout: Layout) -> None:
    """Write a line for each caption, with tabs between the name, the time, the caption and the mark for review.

    Alternatives follow on lines of their own. A failed input has no line, since a reader would take its message
    for a caption.
    """
    for row in rows:
        if row.caption is None:
            continue
        fields = [] if layout.is_single_file else [row.image]
        if row.start is not None:
            fields.append(timestamp(row.start))
        lines = [[*fields, caption] for caption in (row.caption, *row.other_captions)]
        if row.review:
            lines[0].append("review")
        for line in lines:
            file.write("\t".join(map(printable, line)) + "\n")


def write_vtt(rows: Iterable[Row], file: TextIO, layout: Layout) -> None:
    """Write a cue for each frame of one video. An error becomes a comment."""
    file.write("WEBVTT\n")
    for row in rows:
        text = html.escape(printable(row.error or row.caption), quote=False)
        if row.error or row.start is None or row.end is None:
            file.write(f"\nNOTE {text}\n")
        else:
            file.write(f"\n{timestamp(row.start)} --> {timestamp(row.end)}\n{text}\n")


def coco_number(path: str) -> int | None:
    """Return the id in the name of one of COCO's photos, or None for any other name."""
    match = _COCO_NAME.fullmatch(PurePath(path).stem)
    return int(match[1]) if match else None


def coco_ids(names: Sequence[str]) -> dict[str, int | str]:
    """Give each photo an id that no other has.

    That is the number in a COCO photo's name, or else the file's name. If two photos would share one, every id is the
    photo's path instead.
    """
    key_of = PhotoKeys()
    paths: dict[str, str] = {}  # a photo that is named twice keeps its first spelling
    ids: dict[str, int | str] = {}
    for name in names:
        paths.setdefault(key_of(name), name)
        number = coco_number(name)
        ids[name] = PurePath(name).name if number is None else number
    if len({str(photo_id) for photo_id in ids.values()}) == len(paths):
        return ids
    return {name: paths[key_of(name)] for name in names}


def write_coco(rows: Iterable[Row], file: TextIO, layout: Layout) -> None:
    """Write a JSON list of `image_id` and `caption`. Scorers allow no entry for a failed photo, nor a second one."""
    ids = coco_ids(layout.names)
    written: set[int | str] = set()
    file.write("[")
    for row in rows:
        photo_id = ids.get(row.image, row.image)  # an archive's sample is known by its path
        if row.caption is None or photo_id in written:
            continue
        if written:
            file.write(",\n")
        file.write(json.dumps({"image_id": photo_id, "caption": row.caption}))
        written.add(photo_id)
    file.write("]\n")
