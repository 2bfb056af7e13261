"""Captions as spreadsheets save them and as people type them."""

import pytest

from capkit.data.dataset import read_dataset
from capkit.errors import CapkitError
from tests.data.support import CAPTIONS, captions_in, splits_in, write, write_files, write_table

EXPECTED = {"a b.jpg": ['Un café, "chaud"', "second"], "猫.png": ["猫 на столе"]}
TABLES = {
    "plain.csv": 'image,caption\na b.jpg,"Un café, ""chaud"""\na b.jpg,second\n猫.png,猫 на столе\n',
    "excel.CSV": (
        "\ufeffsep=;\r\nMy photos;;\r\n;;\r\nCaption ;Notes; File Name\r\n"
        '"Un café, ""chaud""";x;a b.jpg\r\n;;\r\nsecond;;a b.jpg\r\n猫 на столе;;猫.png\r\n'
    ),
    "raw.tsv": (
        'image_id\tfilename\ttext\n1\ta b.jpg\tUn café, "chaud"\n1\t./a b.jpg\tsecond\n\n2\t猫.png\t猫 на столе'
    ),
    "captions.txt": 'image, caption\ra b.jpg, Un café, "chaud"\ra b.jpg, second\rimage, caption\r猫.png, 猫 на столе\r',
    "results.csv": (
        'image_name| comment_number| comment\na b.jpg| 0| Un café, "chaud"\n'
        "a b.jpg| 1   second\n猫.png| 0| 猫 на столе\n"
    ),
    "wide.csv": 'Photo,Caption 1,Caption 2,\na b.jpg,"Un café, ""chaud""",second,\n猫.png,猫 на столе,,\n',
}


@pytest.mark.parametrize("name", TABLES)
def test_every_table_gives_the_same_captions(tmp_path, name):
    write(tmp_path / name, TABLES[name])
    assert captions_in(tmp_path) == EXPECTED


def test_a_short_row_and_a_note_beside_the_table_change_no_caption(tmp_path):
    assert captions_in(write(tmp_path / "a.csv", "image|caption|source\nb.jpg|A cat sleeps\n")) == {
        "b.jpg": ["A cat sleeps"]
    }
    assert captions_in(write(tmp_path / "a.csv", "image,caption,\nc.jpg,Two boats,blurry\n")) == {
        "c.jpg": ["Two boats"]
    }


@pytest.mark.parametrize(
    "text",
    [
        "image,caption\nc.jpg,Two boats,blurry\n",
        "image,caption,\nb.jpg,A cat, asleep\n",
        "image,caption,year\nb.jpg,A fair on May 5, 2019\n",
        "image, by, caption\nb.jpg, Smith, John, A cat\n",
        'image,caption\na,"open\nb,A cat\nc,a 12"\n',
    ],
)
def test_a_row_that_has_two_readings_is_refused_with_its_line(tmp_path, text):
    with pytest.raises(CapkitError, match=r"a\.csv, line 2: "):
        read_dataset(write(tmp_path / "a.csv", text))


@pytest.mark.parametrize("last_column", ["photographer", "comment", "caption 2"])
def test_a_caption_that_a_comma_may_have_cut_is_refused_by_line(tmp_path, last_column):
    table = write(tmp_path / "a.csv", f"image,caption,{last_column}\na.jpg,A dog,Ann\nb.jpg,A cat, asleep\n")
    with pytest.raises(CapkitError, match=r"a\.csv, line 3: 'asleep' may be the rest of the caption"):
        read_dataset(table)


def test_with_a_space_after_every_comma_the_user_says_whether_captions_are_whole(tmp_path):
    with pytest.raises(CapkitError, match=r"line 2: 'asleep'.*--columns ignore=photographer"):
        read_dataset(write(tmp_path / "a.csv", "image, caption, photographer\nb.jpg, A cat, asleep\n"))
    table = write(tmp_path / "a.csv", "image, caption, photographer\na.jpg, A dog, Ann\n")
    assert captions_in(table, columns="ignore=photographer") == {"a.jpg": ["A dog"]}


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (["caption", "comment"], ["first"]),
        (["prompt", "caption"], ["second"]),
        (["prompt", "response"], ["second"]),
        (["text", "negative_prompt"], ["first"]),
        (["caption_en", "caption_id"], ["first"]),
        (["caption_de", "Caption (English)"], ["second"]),
        (["caption", "caption_fr"], ["first"]),
        (["caption_de", "output"], ["first"]),
        (["caption", "generated_caption"], ["first"]),
        (["caption", "from"], ["first"]),
    ],
)
def test_only_the_columns_of_captions_are_read(tmp_path, header, expected):
    table = write_table(tmp_path / "a.csv", ["image", *header], [["a.jpg", "first", "second"]])
    assert captions_in(table) == {"a.jpg": expected}


def test_the_file_and_columns_that_were_read_are_named(tmp_path, messages):
    write_table(tmp_path / "mine.csv", ["photo", "text", "comment"], [["a.jpg", "A dog.", "blurred"]])
    read_dataset(tmp_path)
    assert "mine.csv: table, files from `photo`, captions from `text`" in messages.text


@pytest.mark.parametrize(
    "as_cell",
    [
        repr,
        lambda captions: repr(tuple(captions)),
        lambda captions: '["' + '","'.join(captions) + '"]',
        lambda captions: "['" + "'\n '".join(captions) + "']",  # NumPy's
        lambda captions: repr([{"id": 1, "caption": caption} for caption in captions]),
    ],
)
def test_a_cell_that_holds_a_list_is_several_captions(tmp_path, as_cell):
    rows = [(name, as_cell(captions)) for name, captions in CAPTIONS.items()]
    assert captions_in(write_table(tmp_path / "a.csv", ["image", "captions"], rows)) == CAPTIONS


@pytest.mark.parametrize("caption", ["[trigger] a dog", '["Home"] on a sign', "(a dog)", "{style} a dog"])
def test_a_caption_may_start_with_a_bracket(tmp_path, caption):
    table = write_table(tmp_path / "a.csv", ["image", "caption"], [["a.jpg", caption]])
    assert captions_in(table) == {"a.jpg": [caption]}


@pytest.mark.parametrize("header", ["split", "data_split", "Split Name", "set", "phase", "purpose"])
def test_a_split_column_is_kept_under_any_usual_name(tmp_path, header):
    rows = [["a.jpg", "A", "TRAIN"], ["b.jpg", "B", "Validation"], ["c.jpg", "C", "test2014"]]
    table = write_table(tmp_path / "a.csv", ["image", "caption", header], rows)
    assert splits_in(table) == {"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}


def test_a_column_of_classes_is_no_split_column(tmp_path):
    rows = [["a.jpg", "A", "train", "trip"], ["b.jpg", "B", "bus", "home"], ["c.jpg", "C", "car", "home"]]
    dataset = read_dataset(write_table(tmp_path / "a.csv", ["image", "caption", "label", "set"], rows))
    assert (len(dataset.photos), dataset.has_splits) == (3, False)


def test_rejected_and_missing_captions_are_no_references(tmp_path):
    rows = [["a.jpg", "A dog.", "False"], ["a.jpg", "Buy now", "True"], ["a.jpg", "nan", ""], ["a.jpg", "#N/A", "0"]]
    table = write_table(tmp_path / "a.csv", ["image", "caption", "is_rejected"], rows)
    assert captions_in(table) == {"a.jpg": ["A dog."]}


def test_a_row_without_a_photo_costs_only_itself(tmp_path, messages):
    dataset = read_dataset(write(tmp_path / "a.csv", "image,caption\na.jpg,A dog\n,A cat\nb.jpg,A bird\n"))
    assert [photo.name for photo in dataset.photos] == ["a.jpg", "b.jpg"]
    assert dataset.skipped == [f"{tmp_path / 'a.csv'}, line 3: the file name is empty"]
    assert "line 3" in messages.text


def test_problems_come_together_with_file_and_line(tmp_path):
    rows = "title\ncaption,image,split\na,a.jpg,train\nb,,train\nc,a.jpg,val\nd,d.jpg,later\ne, f,e.jpg,val"
    with pytest.raises(CapkitError, match="4 problems") as error:
        read_dataset(write(tmp_path / "mine.csv", rows))
    assert all(f"mine.csv, line {line}:" in str(error.value) for line in (4, 5, 6, 7))


def test_missing_photos_come_with_the_other_problems_and_a_near_name(tmp_path):
    write_files(tmp_path, ["a.jpg", "IMG_3.jpg"])
    write(tmp_path / "mine.csv", "image,caption,split\na.jpg,a,later\n,b,val\nimg_3.png,c,val")
    with pytest.raises(CapkitError, match=r"(?s)3 problems.*line 2.*line 3.*line 4: img_3.png .* IMG_3.jpg"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("row", ['"b.jpg",A cat, asleep', 'b.jpg,A "big" cat, asleep'])
def test_quotation_marks_elsewhere_do_not_hide_a_cut_caption(tmp_path, row):
    with pytest.raises(CapkitError, match="'asleep' may be the rest of the caption"):
        read_dataset(write(tmp_path / "a.csv", f"image,caption,photographer\n{row}\n"))


def test_a_quoted_caption_is_whole(tmp_path):
    table = write(tmp_path / "a.csv", 'image,caption,by\na.jpg,"A cat, asleep", Ann\nb.jpg,"A dog, big\nand old",Bo\n')
    assert captions_in(table) == {"a.jpg": ["A cat, asleep"], "b.jpg": ["A dog, big\nand old"]}


def test_a_caption_that_goes_on_in_the_next_line_is_refused(tmp_path):
    with pytest.raises(CapkitError, match="line 3: 'that runs' may be the rest of the caption above"):
        read_dataset(write(tmp_path / "a.csv", "image,caption\na.jpg,A dog\nthat runs\nb.jpg,A cat\n"))


def test_a_flickr_token_file_may_have_been_through_a_spreadsheet(tmp_path):
    file = write(tmp_path / "a.txt", '"a.jpg#0"\t"A dog."\nb.jpg#0\t"A ""Stop"" sign."\nc.jpg#0\t" Go "\n')
    assert captions_in(file) == {"a.jpg": ["A dog."], "b.jpg": ['A "Stop" sign.'], "c.jpg": ['" Go "']}
