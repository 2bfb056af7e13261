"""Which column is which: by its name where one fits, and otherwise by --columns."""

import shlex

import pytest

from capkit.data.dataset import read_dataset
from capkit.errors import CapkitError
from tests.data.support import (
    CAPTIONS,
    PAIRS,
    captions_in,
    splits_in,
    write,
    write_files,
    write_json,
    write_json_lines,
    write_table,
)

SPLITS = {"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}


def table_of_splits(folder, header, *columns):
    rows = [[name, f"photo {name}", *cells] for name, *cells in zip(SPLITS, *columns, strict=True)]
    return write_table(folder / "a.csv", ["image", "caption", *header], rows)


def printed_columns(path):
    """Return the value of the --columns that a refusal prints, as a shell would pass it."""
    with pytest.raises(CapkitError) as error:
        captions_in(path)
    [value] = shlex.split(str(error.value).rpartition("--columns ")[2])
    return value


@pytest.mark.parametrize(
    ("other", "cell", "captions"),
    [
        ("text", "What is {}?", "caption"),
        ("Caption", "Photo by Ann", "Alt Text"),
        ("description", "From my phone.", "caption"),
        ("text", "What is {}?", "answer"),
        ("prompt", "Describe {}.", "label"),
        ("comment", "blurry {}", "What it's of, briefly"),
        ("negative_prompt", "blurry, {}", "prompt"),
        ("question", "What is {}?", "answer"),
        ("caption_de", "Bild {}", "caption_fr"),
    ],
)
def test_a_doubt_is_refused_and_the_printed_option_settles_it(tmp_path, other, cell, captions):
    rows = [[name, cell.format(number), caption] for number, (name, caption) in enumerate(PAIRS)]
    table = write_table(tmp_path / "a.csv", ["image", other, captions], rows)
    assert captions_in(table, columns=printed_columns(table)) == CAPTIONS


@pytest.mark.parametrize(("header", "cell"), [("Caption #", "{}"), ("alt", ""), ("caption (中文)", "照片 {}")])
def test_numbers_an_empty_column_and_a_translation_are_no_rivals(tmp_path, header, cell):
    rows = [[name, cell.format(number), caption] for number, (name, caption) in enumerate(PAIRS)]
    assert captions_in(write_table(tmp_path / "a.csv", ["image", header, "caption"], rows)) == CAPTIONS


@pytest.mark.parametrize("header", ["output", "prompt", "Comments", "fr_caption", "Caption (中文)", "text_zh"])
def test_a_tables_only_text_may_have_a_vaguer_name(tmp_path, header):
    rows = [[name, number, "euler", caption] for number, (name, caption) in enumerate(PAIRS)]
    write_table(tmp_path / "a.csv", ["image", "caption_id", "sampler", header], rows)
    assert captions_in(tmp_path) == CAPTIONS


@pytest.mark.parametrize("prompt", ["Describe this photo.", "What is in corner {}?"])
def test_a_stock_prompt_or_a_question_is_no_caption(tmp_path, prompt):
    rows = [[name, prompt.format(number)] for number, name in enumerate(CAPTIONS)]
    assert printed_columns(write_table(tmp_path / "a.csv", ["image", "prompt"], rows)) == "caption=prompt"


@pytest.mark.parametrize("header", ["reference", "message", "report", "output", "answer"])
def test_a_column_called_caption_goes_before_one_that_is_only_sometimes_a_caption(tmp_path, header):
    rows = [[name, caption, "AB 12"] for name, caption in PAIRS]
    assert captions_in(write_table(tmp_path / "a.csv", ["image", "caption", header], rows)) == CAPTIONS


def test_an_empty_caption_column_gives_way_to_a_full_one(tmp_path):
    rows = [[name, caption, ""] for name, caption in PAIRS]
    assert captions_in(write_table(tmp_path / "a.csv", ["filename", "alt", "caption"], rows)) == CAPTIONS


def test_the_user_can_say_what_every_column_is(tmp_path):
    header = ["Datei", "Text A", "Text B", "caption", "Teil", "Müll"]
    rows = [["a.jpg", "One", "Two", "credit", "test", "no"], ["a.jpg", "Buy now", "", "", "test", "yes"]]
    table = write_table(tmp_path / "a.csv", header, rows, ";")
    columns = 'image=datei, caption="Text A",caption=Text B,split=Teil,rejected=Müll'
    for path in (table, tmp_path):
        [photo] = read_dataset(path, columns=columns).photos
        assert (photo.name, photo.captions, photo.split) == ("a.jpg", ["One", "Two"], "test")


@pytest.mark.parametrize(
    ("columns", "phrase"),
    [("caption=Txt", "no column 'Txt'. It has image, caption"), ("photo=image", "The roles are"), ("caption", "ROLE=")],
)
def test_a_mistake_in_the_option_is_named(tmp_path, columns, phrase):
    with pytest.raises(CapkitError, match=phrase):
        read_dataset(write_table(tmp_path / "a.csv", ["image", "caption"], PAIRS), columns=columns)


@pytest.mark.parametrize(
    ("header", "row", "name"),
    [
        (["id", "image_id"], [1, 42], "42"),
        (["id", "captioning"], [1, "/upload/a.jpg"], "/upload/a.jpg"),
        (["image", "mask"], ["a", "a-mask.png"], "a"),
    ],
)
def test_a_rows_number_or_mask_is_not_taken_for_its_photo(tmp_path, header, row, name):
    assert list(captions_in(write_table(tmp_path / "a.csv", [*header, "caption"], [[*row, "A dog."]]))) == [name]


def test_names_and_captions_that_mention_splits_are_no_split_column(tmp_path):
    rows = [["train_1.jpg", "A train"], ["test_1.jpg", "A test"]]
    assert not read_dataset(write_table(tmp_path / "a.csv", ["image", "caption"], rows)).has_splits


def test_two_columns_that_name_different_photos_are_refused(tmp_path):
    table = write_table(tmp_path / "a.csv", ["image", "file_name", "caption"], [["a.jpg", "other.jpg", "A dog."]])
    assert printed_columns(table) == "image=image"
    assert list(captions_in(table, columns="image=file_name")) == ["other.jpg"]


def test_nested_keys_give_the_split_and_can_be_chosen(tmp_path):
    records = [{"image": name, "notes": [{"en": "A dog."}], "meta": {"split": split}} for name, split in SPLITS.items()]
    file = write_json_lines(tmp_path / "a.jsonl", records)
    assert splits_in(file, columns="caption=notes.en") == SPLITS
    assert captions_in(file, columns="caption=notes.en")["a.jpg"] == ["A dog."]
    images = [{"id": name, "file_name": name, "meta": {"split": split}} for name, split in SPLITS.items()]
    assert splits_in(write_json(tmp_path / "coco.json", {"images": images, "annotations": []})) == SPLITS


@pytest.mark.parametrize("wrapped", ["<start> {} <end>", "startseq {} endseq", "[CLS] {} [SEP]", "<s>{}</s>"])
def test_another_trainers_markers_are_no_words(tmp_path, wrapped):
    rows = [[name, wrapped.format(caption)] for name, caption in PAIRS]
    assert captions_in(write_table(tmp_path / "a.csv", ["image", "caption"], rows)) == CAPTIONS


@pytest.mark.parametrize("caption", ["a photo of sks dog", "Is that a dog?"])
def test_the_only_text_may_be_the_same_for_all_photos_or_a_question(tmp_path, caption):
    table = write_table(tmp_path / "a.csv", ["image", "text"], [[name, caption] for name in CAPTIONS])
    assert captions_in(table) == {name: [caption] for name in CAPTIONS}


@pytest.mark.parametrize(
    ("header", "kept", "rejected"),
    [("rejected", "", "x"), ("is_rejected", "FALSCH", "WAHR"), ("status", "ok", "Rejected"), ("approved", "t", "f")],
)
def test_a_rejected_caption_is_left_out_however_it_is_marked(tmp_path, header, kept, rejected):
    rows = [["a.jpg", "A dog.", kept], ["a.jpg", "Buy now", rejected]]
    assert captions_in(write_table(tmp_path / "a.csv", ["image", "caption", header], rows)) == {"a.jpg": ["A dog."]}


def test_a_flag_that_is_neither_true_nor_false_is_refused(tmp_path):
    table = write_table(tmp_path / "a.csv", ["image", "caption", "rejected"], [["a.jpg", "A dog.", "maybe"]])
    with pytest.raises(CapkitError, match="line 2: 'maybe' is neither true nor false"):
        captions_in(table)


def test_flags_count_in_coco_and_karpathy_files_and_as_text(tmp_path):
    flagged = [("A dog.", "false"), ("Buy now", "true")]
    annotations = [{"image_id": 1, "caption": text, "is_rejected": flag} for text, flag in flagged]
    sentences = [{"raw": text, "is_rejected": flag} for text, flag in flagged]
    coco = {"images": [{"id": "1.0", "file_name": "a.jpg"}], "annotations": annotations}
    karpathy = {"images": [{"filename": "a.jpg", "cocoid": 1.0, "sentences": sentences}]}
    for content in (coco, karpathy):
        assert captions_in(write_json(tmp_path / "set.json", content)) == {"a.jpg": ["A dog."]}


def test_missing_values_and_failed_formulas_are_no_captions(tmp_path):
    cells = ["A dog.", "NA", "n/a", "-", "#NAME?", "\\N", "quality issues are too severe to recognize visual content"]
    table = write_table(tmp_path / "a.csv", ["image", "caption"], [["a.jpg", cell] for cell in cells])
    assert captions_in(table) == {"a.jpg": ["A dog."]}


def test_a_users_turn_is_no_caption(tmp_path):
    turns = [{"role": "user", "text": "Look."}, {"role": "assistant", "text": "A dog."}]
    file = write_json_lines(tmp_path / "a.jsonl", [{"image": {"path": "a.jpg"}, "text": turns}])
    assert captions_in(file) == {"a.jpg": ["A dog."]}


@pytest.mark.parametrize(("header", "cell"), [("file_path", "{}/1.jpg"), ("folder", "{}")])
def test_photos_of_one_name_are_told_apart_by_another_column(tmp_path, header, cell):
    rows = [["1.jpg", cell.format(day), f"on {day}"] for day in ("monday", "tuesday")]
    table = write_table(tmp_path / "a.csv", ["file_name", header, "caption"], rows)
    assert captions_in(table) == {"monday/1.jpg": ["on monday"], "tuesday/1.jpg": ["on tuesday"]}


def test_both_spellings_of_an_accent_are_one_photo(tmp_path):
    table = write_table(tmp_path / "a.csv", ["image", "caption"], [["caf\xe9.jpg", "one"], ["cafe\u0301.jpg", "two"]])
    assert captions_in(table) == {"caf\xe9.jpg": ["one", "two"]}


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        (["is_val", "is_test"], [[0, 1, 0], [0, 0, 1]]),
        (["is_train", "is_val"], [[True, False, False], [False, True, False]]),
        (["split"], [["train", "dev", "eval"]]),
        (["Usage"], [["train", "qual_dev", "qual_test"]]),
        (["karpathy_split", "split"], [["test", "test", "test"], ["train", "val", "test"]]),
    ],
)
def test_splits_are_kept_from_flags_and_other_spellings(tmp_path, header, columns):
    assert splits_in(table_of_splits(tmp_path, header, *columns)) == SPLITS


@pytest.mark.parametrize(
    ("header", "columns", "phrase"),
    [
        (["split_id"], [[0, 1, 2]], "'0' is not a split"),
        (["Split code"], [[0, 1, 2]], "'0' is not a split"),
        (["group"], [["train", "test", "unused"]], "'unused' is not a split"),
        (["split1", "split2"], [["train", "val", "test"], ["test", "val", "train"]], "put it in test and train"),
        (["is_valid"], [[0, 1, 0]], "--columns split=is_valid"),
    ],
)
def test_splits_that_cannot_be_understood_are_refused_and_not_drawn_again(tmp_path, header, columns, phrase):
    with pytest.raises(CapkitError, match=phrase):
        splits_in(table_of_splits(tmp_path, header, *columns))


def test_json_layouts_keep_splits_under_other_keys(tmp_path):
    images = [{"id": name, "file_name": name, "subset": split} for name, split in SPLITS.items()]
    coco = {"images": images, "annotations": [{"image_id": name, "caption": "A dog."} for name in SPLITS]}
    kohya = {name: {"caption": "A dog.", "split": split} for name, split in SPLITS.items()}
    turns = [{"from": "gpt", "value": "A dog."}]
    llava = [{"image": name, "conversations": turns, "data_split": split} for name, split in SPLITS.items()]
    for content in (coco, kohya, llava):
        assert splits_in(write_json(tmp_path / "set.json", content)) == SPLITS


def test_rows_in_several_languages_are_not_each_others_references(tmp_path):
    header = ["image", "caption", "language"]
    rows = [["a.jpg", "A dog.", "en-GB"], ["b.jpg", "Eine Katze.", "de"]]
    assert captions_in(write_table(tmp_path / "a.csv", header, rows)) == {"a.jpg": ["A dog."], "b.jpg": ["Eine Katze."]}
    rows.append(["b.jpg", "A cat.", "en"])
    assert captions_in(write_table(tmp_path / "a.csv", header, rows)) == {"a.jpg": ["A dog."], "b.jpg": ["A cat."]}


def test_a_missing_value_is_no_caption_in_a_sidecar_or_a_coco_file(tmp_path):
    write_files(tmp_path / "set", ["a.jpg"])
    write(tmp_path / "set/a.txt", "A dog.\nnan")
    annotations = [{"image_id": "a.jpg", "caption": text} for text in ("A dog.", "nan")]
    for path in (tmp_path / "set", write_json(tmp_path / "coco.json", {"annotations": annotations})):
        assert captions_in(path) == {"a.jpg": ["A dog."]}
