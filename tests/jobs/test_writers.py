"""Each format keeps users' text as text, and capkit recognises what it wrote."""

import csv
import io
import json
import pkgutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.data.table import is_own_output
from capkit.errors import CapkitError
from capkit.jobs.rows import Layout, Row
from capkit.jobs.writers import FORMATS, choose_format
from capkit.jobs.writers.tables import from_cell
from capkit.jobs.writers.text import coco_ids
from tests.media.support import square

CAPTIONED = Row("a.jpg", "a dog", -1.5, confidence=0.6, checksum="c7-bc2fe6b1")
FAILED = Row("b.jpg", error="Cannot read b.jpg: it is damaged.", checksum="c8-00000000")


def written(format_name, *rows, file=None, **layout):
    file = file or io.StringIO(newline="")
    write = pkgutil.resolve_name(f"capkit.jobs.writers.{FORMATS[format_name].writer}")
    write(rows, file, Layout([row.image for row in rows], **layout))
    return file.getvalue()


def test_a_failed_input_has_a_row_wherever_the_format_allows_one():
    assert written("csv", CAPTIONED, FAILED).splitlines() == [
        "image,caption,log_prob,confidence,error,checksum,kind,keywords",
        "a.jpg,a dog,-1.5,0.6,,c7-" + written("jsonl", CAPTIONED)[-11:-3] + ",,",
        "b.jpg,,,,Cannot read b.jpg: it is damaged.,c8-00000000,,",
    ]
    assert json.loads(written("jsonl", FAILED)) == {"image": "b.jpg", "error": FAILED.error, "checksum": "c8-00000000"}
    assert written("text", CAPTIONED, FAILED) == "a.jpg\ta dog\n"
    assert json.loads(written("coco", FAILED, CAPTIONED)) == [{"image_id": "a.jpg", "caption": "a dog"}]
    assert written("vtt", FAILED) == f"WEBVTT\n\nNOTE {FAILED.error}\n"


def test_a_videos_times_follow_the_first_three_columns():
    assert written("csv", has_times=True).startswith("image,caption,log_prob,start,end,")


@given(name=st.text(" \t\r\n\",;'=+-@\x1b\u2028aé", min_size=1).filter(lambda name: not name.startswith("'")))
def test_any_name_stays_one_cell_that_is_no_formula(name):
    _, cells = csv.reader(io.StringIO(written("csv", Row(name, "a dog")), newline=""))
    assert from_cell(cells[0]) == name
    assert not cells[0].lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))


def test_a_terminal_gets_no_control_characters():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    row = Row("\x1b[2J\tx\n\udcff.png", "a dog")
    assert written("text", row) == "\\x1b[2J\\tx\\n\\udcff.png\ta dog\n"
    assert "\x1b" not in written("csv", row, file=Terminal())
    assert json.loads(written("jsonl", row).encode("ascii"))["image"] == row.image


def test_a_cue_is_not_markup():
    cue = written("vtt", Row("a.mp4", "<b> & -->", -1, 0, 3661.5))
    assert cue == "WEBVTT\n\n00:00:00.000 --> 01:01:01.500\n&lt;b&gt; &amp; --&gt;\n"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_contact_sheet_is_sorted_self_contained_and_keeps_text_as_text():
    markup = '<script>alert("é")</script>'
    rows = [
        Row("sure.png", "a sure one", confidence=0.9, photo=square("red")),
        Row(markup, markup, confidence=0.95, review=True, keywords=[markup], photo=square("blue")),
        FAILED,
    ]
    page = Page(written("html", *rows, has_review=True))
    in_order = [text for text in page.texts if text in ("a sure one", markup, "b.jpg")]
    assert in_order == ["b.jpg", markup, markup, "a sure one"]
    assert "script" not in {tag for tag, _ in page.tags}
    assert [attributes.get("class") for tag, attributes in page.tags if tag == "figure"] == ["error", "review", None]
    sources = [attributes["src"][:16] for _, attributes in page.tags if "src" in attributes]
    assert sources == ["data:image/jpeg;"] * 2


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["a/COCO_val2014_000000000042.jpg", "a/dog.png"], [42, "dog.png"]),
        (["a/1.png", "b/1.png", "b/2.png"], ["a/1.png", "b/1.png", "b/2.png"]),
        (["000000000042.jpg", "000000000042.png"], ["000000000042.jpg", "000000000042.png"]),
        (["a/1.png", "./a/1.png"], ["1.png", "1.png"]),
    ],
)
def test_two_photos_never_share_a_coco_id(names, ids):
    assert list(coco_ids(names).values()) == ids


@pytest.mark.parametrize(
    ("requested", "name", "chosen"),
    [
        (None, "o.CSV", "csv"),
        (None, "o.json", "coco"),
        (None, "o", "text"),
        ("csv", "o.txt", "csv"),
        ("csv", "o.v2", "csv"),
    ],
)
def test_the_name_suggests_the_format(requested, name, chosen):
    assert choose_format(requested, Path(name)) == chosen


@pytest.mark.parametrize(
    ("requested", "name"),
    [
        (None, "o.arrow"),
        ("csv", "o.parquet"),
        (None, "o.jsonl.gz"),
        ("csv", "o.jsonl"),
        ("csv", "o.tsv"),
        (None, "o.v2"),
    ],
)
def test_a_name_that_promises_another_format_is_refused(requested, name):
    with pytest.raises(CapkitError, match=Path(name).suffix):
        choose_format(requested, Path(name))


@pytest.mark.parametrize(
    ("content", "is_own"),
    [
        (written("csv", CAPTIONED), True),
        (written("jsonl", Row("gone.jpg", error="No such file."), CAPTIONED), True),
        ("image,caption,log_prob\na.jpg,a dog,-1.5\n", True),
        ('\ufeff"caption";"image";"log_prob"\r\n', True),
        ('{"image_id": 1, "image": "a.jpg", "caption": "a dog", "scores": {}}\n', True),
        ("image,caption\na.jpg,log_prob\n", False),
        ('{"image": "a.jpg", "caption": "a sign that says \\"log_prob\\": 1"}\n', False),
        ('[{"image_id": 1, "caption": "a dog", "image": "a.jpg"}]', False),
        ('{"images": [], "annotations": [{"image_id": 1, "caption": "a dog"}]}', False),
    ],
)
def test_capkits_own_output_is_told_from_peoples_captions(tmp_path, content, is_own):
    (tmp_path / "captions").write_text(content, encoding="utf-8")
    assert is_own_output(tmp_path / "captions") == is_own
