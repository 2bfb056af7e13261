"""The options that control decoding, and --ban's words and files."""

import inspect

import pytest

from capkit.cli.caption import caption
from capkit.cli.controls import read_controls
from capkit.decoding.options import DEFAULTS
from capkit.errors import CapkitError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_control_has_an_option():
    assert DEFAULTS.keys() <= inspect.signature(caption).parameters.keys()


@pytest.mark.parametrize(
    "content",
    [
        b"man\nwoman\n",
        b"\xef\xbb\xbfman \r\n\r\nwoman",
        b"man\rwoman",
        b'"man","woman",\n',
        b"# people\nman; woman # too",
    ],
)
def test_a_file_gives_its_words_however_it_was_saved(folder, content):
    (folder / "words.txt").write_bytes(content)
    decoding, files = read_controls(ban=["words.txt", "boy"])
    assert decoding.ban == ("boy", "man", "woman")
    assert [file.name for file in files] == ["words.txt"]


def test_words_may_be_listed_with_commas():
    assert read_controls(ban=["man, woman", "t.v.", "and/or,"]).decoding.ban == ("and/or", "man", "t.v.", "woman")
    assert read_controls(ban=["word," * 2000]).decoding.ban == ("word",)


@pytest.mark.parametrize(
    ("value", "content", "message"),
    [
        ("typo.txt", None, "no such file"),
        ("banned", b"man", "Write ./banned for the file"),
        ("words.txt", b"# none yet\n", "holds no word"),
        ("words.txt", "man".encode("utf-16"), "Save it as UTF-8"),
        ("", None, "holds no word"),
    ],
)
def test_a_ban_that_would_have_no_effect_is_refused(folder, value, content, message):
    if content:
        (folder / value).write_bytes(content)
    with pytest.raises(CapkitError, match=message):
        read_controls(ban=[value])
