"""`POST /v1/captions`, and the small routes."""

import base64
import io
import re
from dataclasses import replace

import pytest
from PIL import ExifTags, Image

from tests.serve.support import FORM, caption_of, form


@pytest.mark.parametrize("content_type", [None, "image/png", "image/jpeg", "application/x-www-form-urlencoded"])
def test_a_raw_image_is_read_by_its_content(server, model, photos, content_type):
    expected = model.caption(photos["red"])
    assert server.post(photos["red"], headers={"Content-Type": content_type}).json() == {
        "caption": caption_of("red"),
        "log_prob": pytest.approx(expected.log_prob),
        "confidence": pytest.approx(expected.confidence),
        "keywords": [],
    }


def test_a_form_gets_a_result_or_an_error_for_each_file_in_order(server, photos):
    files = [
        ("notes.txt", b"some notes"),
        ("rouge é.png", photos["red"]),
        ("cut.png", photos["blue"][:60]),
        ("empty.png", b""),
        ("rouge é.png", photos["yellow"]),
    ]
    results = server.post(form(files), headers=FORM).json()["results"]
    assert [result["image"] for result in results] == [name for name, _ in files]
    assert [result.get("caption") for result in results] == [None, caption_of("red"), None, None, caption_of("yellow")]
    assert results[0]["error"].startswith("Cannot read notes.txt: it is not a photo")
    assert results[2]["error"].startswith("Cannot read cut.png: ")


def test_keywords_come_with_the_caption(start, watched, model, photos):
    watched.caption_prepared = lambda rows: [replace(one, keywords=("tiger",)) for one in model.caption_prepared(rows)]
    server = start()
    assert server.post(photos["red"]).json()["keywords"] == ["tiger"]
    assert server.post(form([("a.png", photos["red"])]), headers=FORM).json()["results"][0]["keywords"] == ["tiger"]


def test_a_form_of_only_bad_files_is_answered(server):
    [result] = server.post(form([("notes.txt", b"some notes")]), headers=FORM).json()["results"]
    assert result.keys() == {"image", "error"}


def test_a_path_is_never_opened(server, sample_photos):
    path = str(sample_photos / "00-red.png")
    server.post(path.encode()).refused(415)
    server.post(form([], [("image", path)]), headers=FORM).refused(422, "in a form as a file")
    [result] = server.post(form([(path, b"")]), headers=FORM).json()["results"]
    assert "caption" not in result


def test_each_kind_of_bad_upload_has_its_status(server, photos):
    too_wide = io.BytesIO()
    Image.new("1", (100_001, 1)).save(too_wide, "PNG")
    server.post(b"").refused(400, "empty")
    server.post(b"%PDF-1.7").refused(415, "not a photo")
    server.post(photos["red"][:60]).refused(422, "Cannot read the image")
    server.post(too_wide.getvalue()).refused(422, "100,001 by 1 pixels")
    server.post(form([]), headers=FORM).refused(400, "no file")
    server.post(b"no form", headers=FORM).refused(400, "Cannot read the form")
    server.post(b"no form", headers={"Content-Type": "multipart/form-data"}).refused(400, "boundary")
    server.post(form([("a.png", photos["red"])] * 2)[:-40], headers=FORM).refused(400, "ends before")
    assert server.post(photos["red"]).json()["caption"] == caption_of("red")
    assert server.metric("capkit_queued_photos") == 0
    assert server.metric("capkit_upload_bytes") == 0


@pytest.mark.parametrize("path", ["/docs", "/chat/completions", "/api/generate", "/static/../app.py", "/health/"])
def test_any_other_path_is_told_the_routes(server, path):
    server.get(path).refused(404, "/v1/responses")


def test_a_wrong_method_is_refused(server):
    server.get("/v1/captions").refused(405, "POST")


def test_the_pages_row_has_both_styles_and_an_upright_thumbnail_of_any_format(server, model, photos):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # it is stored on its side
    tiff = io.BytesIO()
    Image.open(io.BytesIO(photos["red"])).resize((80, 40)).save(tiff, "TIFF", exif=exif)
    row = server.post(tiff.getvalue(), "/page/row").json()
    for style in ("plain", "sentence"):
        expected = model.caption(tiff.getvalue(), style=style)
        assert row[style]["caption"] == expected.text
    assert row["plain"]["log_prob"] == round(expected.log_prob, 4)
    thumbnail = Image.open(io.BytesIO(base64.b64decode(row["thumbnail"].removeprefix("data:image/jpeg;base64,"))))
    assert thumbnail.size == (112, 224)


def test_the_page_may_load_only_from_this_server(server):
    page = server.get("/")
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    links = set(re.findall(r'(?:src|href)="([^"]*)"', page.body.decode()))
    assert links == {"data:,", "page.css", "page.js"}
    assert server.get("/page.js").headers.get_content_type() == "text/javascript"
    assert server.get("/page.css").headers.get_content_type() == "text/css"
