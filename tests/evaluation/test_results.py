import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capkit.errors import CapkitError
from capkit.evaluation.results import Result, read_results


def read(folder, text, choices=None):
    path = folder / ("results.json" if text.startswith("[") else "results")
    path.write_bytes(text.encode())
    return read_results(path, choices or {})


@pytest.mark.parametrize(
    "text",
    [
        '[{"image_id": 42, "caption": "a dog"}, {"image_id": "=b.jpg", "caption": "a cat, asleep"}]',
        '\ufeff[{"image_id": 42.0, "caption": "a dog"},\r\n{"image": "=b.jpg", "caption": "a cat, asleep"}]',
        '{"42": "a dog", "=b.jpg": ["a cat, asleep"]}',
        '{"image": "42", "caption": "a dog", "log_prob": -1}\n\n{"image": "=b.jpg", "caption": "a cat, asleep"}\n',
        'image,caption,start,error\r\n42,a dog,,\r\n\'=b.jpg,"a cat, asleep",,\r\n\r\n',
        "My results;\nFile Name;Caption;\n42.0;a dog;\n=b.jpg;a cat, asleep;\n",
        "image_id\tcaption\n42\ta dog\n=b.jpg\ta cat, asleep",
    ],
    ids=["coco", "from a data frame", "object", "json lines", "csv", "from a spreadsheet", "tsv"],
)
def test_every_layout_gives_the_same_results(tmp_path, text):
    assert read(tmp_path, text) == [Result("42", "a dog"), Result("=b.jpg", "a cat, asleep")]


def test_frames_failed_photos_and_names_that_are_not_utf8(tmp_path):
    rows = [{"image": "v.mp4", "start": 1.5, "caption": "a dog"}, {"image": "caf\udce9.jpg", "error": "cut off"}]
    results = read(tmp_path, "\n".join(map(json.dumps, rows)))
    assert results == [Result("v.mp4#t=1.500", "a dog"), Result("caf\udce9.jpg", None)]


def test_the_user_can_say_which_columns_to_score(tmp_path):
    choices = {"results.image": ["Photo"], "results.caption": ["Model Output"]}
    text = "Photo,image_id,caption,Model Output,\nb.jpg,7,A person's words.,<start> a cat <end>,a note"
    assert read(tmp_path, text, choices) == [Result("b.jpg", "a cat")]


def test_a_repeated_key_is_not_lost(tmp_path):
    assert read(tmp_path, '{"a.jpg": "one", "a.jpg": "two"}') == [Result("a.jpg", "one"), Result("a.jpg", "two")]


FAULTS = {
    "lists no photos": "[]",
    "nested|truncated": "[" * 200_000,
    "cannot be read as JSON": '[{"image_id": 1, "caption": "a d',
    "no caption": '[{"image_id": 1, "caption": null}]',
    "one piece of text": '{"a.jpg": ["one", "two"]}',
    "no `image_id`": '[{"image_id": null, "caption": "a dog"}]',
    "line 2: it has 3 cells": "image,caption\nb.jpg,A cat,asleep",
    "caption or prediction": "image,caption,prediction\nb.jpg,A person's words.,a cat",
    "caption or Caption": "image,caption,Caption\nb.jpg,a dog,a cat",
    "results.caption=generated": "image,generated,text\nb.jpg,2024-05-01,a cat",
    "no header row": "b.jpg\ta cat",
    "1,000 words": json.dumps({"a.jpg": "dog " * 3000}),
}


@pytest.mark.parametrize("phrase", FAULTS)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, phrase):
    with pytest.raises(CapkitError, match=phrase):
        read(tmp_path, FAULTS[phrase])


keys = st.sampled_from(["image_id", "image", "caption", "start", "error", "a.jpg"])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner),
    max_leaves=8,
)
tables = st.lists(st.sampled_from(["image,caption", ",start", "\n", "\r", ",", '"', "a", "1", "\0"])).map("".join)


@settings(max_examples=100)
@given(json_values.map(json.dumps) | tables)
def test_any_file_gives_results_or_an_expected_error(tmp_path_factory, text):
    try:
        results = read(tmp_path_factory.getbasetemp(), text)
    except CapkitError as error:
        assert "results" in str(error)
    else:
        assert results
        assert all(result.id and isinstance(result.caption, str | None) for result in results)


def test_a_rows_number_is_not_taken_for_its_photo(tmp_path):
    assert read(tmp_path, "id,file,caption\n2,1.jpg,a dog\n") == [Result("1.jpg", "a dog")]


def test_a_caption_that_a_comma_may_have_cut_is_refused(tmp_path):
    with pytest.raises(CapkitError, match=r"line 3: .* quotation marks"):
        read(tmp_path, "image,caption,source\na.jpg,a dog,web\nb.jpg,a cat, asleep\n")
    with pytest.raises(CapkitError, match=r"line 2: .* quotation marks$"):
        read(tmp_path, "image, caption, source\nb.jpg, a cat, asleep\n")


@pytest.mark.parametrize(("key", "value"), [("Prediction", "a cat"), ("pred", ["a cat"]), ("model_output", "a cat")])
def test_references_beside_a_prediction_are_not_scored_in_its_place(tmp_path, key, value):
    text = json.dumps([{"image": "a.jpg", "caption": "a dog", key: value}])
    with pytest.raises(CapkitError, match=f"--columns results.caption={key}"):
        read(tmp_path, text)
    assert read(tmp_path, text, {"results.caption": [key]}) == [Result("a.jpg", "a cat")]
