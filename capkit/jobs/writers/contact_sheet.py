"""One self-contained HTML page that shows each photo with its caption, least sure first."""

import base64
import html
import io
from collections.abc import Iterable
from typing import TextIO

from capkit.errors import PhotoError
from capkit.jobs.rows import Layout, Row
from capkit.jobs.writers.text import timestamp
from capkit.media.images import PhotoLike, thumbnail
from capkit.utils.display import printable

_THUMBNAIL_SIDE = 320
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Captions</title>
<style>
:root { color-scheme: light dark }
body { font: 16px/1.4 system-ui, sans-serif; margin: 1.5em auto; max-width: 80em; padding: 0 1em }
h1 { margin-bottom: 0 }
main { display: grid; gap: 1.25em; grid-template-columns: repeat(auto-fill, minmax(15em, 1fr)) }
figure { margin: 0; border: 1px solid #8886; border-radius: 6px; overflow: hidden; overflow-wrap: anywhere }
figure.review { border: 2px solid #c77700 }
figure.error { border: 2px solid #d03030 }
img { display: block; width: 100%; aspect-ratio: 4 / 3; object-fit: contain; background: #8882 }
figcaption { padding: .6em .8em }
figcaption p { margin: 0 0 .4em }
small { display: block; opacity: .75 }
meter { width: 5em }
</style>
"""


def as_text(text: object) -> str:
    """Return text as HTML that shows it unchanged, in ASCII, so that no output's encoding can spoil it."""
    return html.escape(printable(text)).encode("ascii", "xmlcharrefreplace").decode()


def image_tag(photo: PhotoLike) -> str:
    """Return an <img> that holds a small copy of a photo, or nothing if the photo cannot be read."""
    try:
        image = thumbnail(photo, _THUMBNAIL_SIDE)
    except PhotoError:
        return ""
    encoded = io.BytesIO()
    image.save(encoded, "JPEG")
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}">'


def _card(row: Row) -> str:
    place = row.image if row.start is None else f"{row.image} at {timestamp(row.start)}"
    name = f"<small>{as_text(place)}</small>"
    if row.caption is None:
        message = f"<p><b>No caption.</b> {as_text(row.error)}</p>"
        return f'<figure class="error"><figcaption>{message}{name}</figcaption></figure>\n'
    opening = '<figure class="review">' if row.review else "<figure>"
    mark = " <b>Review</b>" if row.review else ""
    confidence = f'<meter aria-hidden="true" value="{row.confidence}"></meter> confidence {row.confidence:.2f}{mark}'
    others = "".join(f"<small>Or: {as_text(caption)}</small>" for caption in row.other_captions)
    keywords = f"<small>Keywords: {as_text(', '.join(row.keywords))}</small>" if row.keywords else ""
    text = f"<p>{as_text(row.caption)}</p>{others}{keywords}<small>{confidence}</small>{name}"
    image = "" if row.photo is None else image_tag(row.photo)
    return f"{opening}{image}<figcaption>{text}</figcaption></figure>\n"


def write_contact_sheet(rows: Iterable[Row], file: TextIO, layout: Layout) -> None:
    """Write a card for each row: failed inputs, those marked for review, and then the rest from the least sure."""
    failed = []
    captioned = []  # each card after what it is sorted by
    to_review = 0
    for row in rows:
        if row.confidence is None:
            failed.append(_card(row))
        else:
            captioned.append(((not row.review, row.confidence), _card(row)))
        if row.review:
            to_review += 1
    captioned.sort(key=lambda entry: entry[0])

    summary = f"{len(captioned)} written by a model, least sure first."
    if layout.has_review:
        summary += f" Marked for review: {to_review}."
    if failed:
        summary += f" Inputs without a caption: {len(failed)}."
    file.write(f"{_HEAD}<h1>Captions</h1>\n<p>{summary}</p>\n<main>\n")
    file.writelines(failed)
    file.writelines(card for _, card in captioned)
    file.write("</main>\n</html>\n")
