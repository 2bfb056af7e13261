"""Splitting a table into its header and rows."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capkit.data.table import DELIMITERS, parse_table


def parse(text):
    return parse_table(text, lambda names: "image" in names)


def cells_of(text):
    table = parse(text)
    assert not table.problems
    return [row.cells for row in table.filled_rows()]


def test_a_title_empty_rows_and_notes_are_kept_apart_and_nothing_is_lost():
    text = "My photos;;\r\nimage; caption;\r\n;;a note\r\na.jpg;A dog;blurry\r\nimage;caption\r\nb.jpg\r\n"
    table = parse(text)
    assert (table.delimiter, table.header) == (";", ["image", "caption", ""])
    assert [(row.line, row.cells) for row in table.filled_rows()] == [
        (4, ["a.jpg", "A dog", "blurry"]),
        (6, ["b.jpg", "", ""]),
    ]
    assert table.top + "".join(row.text for row in table.rows) == text


def test_quotation_marks_that_are_not_those_of_csv_are_text():
    rows = cells_of('image,caption\na.jpg,"open\n"c.jpg","Stop" sign\nd.jpg,"Big, old\nand 1,000 more"\nb.jpg,a 12"\n')
    assert [caption for _, caption in rows] == ['"open', '"Stop" sign', "Big, old\nand 1,000 more", 'a 12"']


def test_prose_of_several_lines_is_one_cell_beside_a_files_name_or_without_a_delimiter():
    assert cells_of('image,caption\na.jpg,"Two dogs.\nFirst, a pug"\n') == [["a.jpg", "Two dogs.\nFirst, a pug"]]
    assert cells_of('image\tcaption\na\t"Two dogs.\nFirst, a pug"\n') == [["a", "Two dogs.\nFirst, a pug"]]


@pytest.mark.parametrize(
    "text",
    [
        'image,caption\na,"open\nb,A cat\nc,a 12"\n',
        'image, caption\na, "open\nb, A cat\nc, a 12"\n',
        'image,caption\na,"open\nb, A cat\nc, a 12"\n',
        'image, caption\na,  "open\nb, A cat\nc, a 12"\n',
        'image,caption,by\na,"open\nb,A cat\nc,a 12"\n',
        'caption, image\n"open, a\nA cat, b\na 12", c\n',
        'image,caption\n1,"open\n2,100 cats\n3,120 x 12"\n',
        'image,caption\na.jpg,"open\nb.jpg, A cat\nc.jpg, a 12"\n',
        'image,caption\na.jpg,"open\nb,A cat\nc,a 12"\n',
        'image\tcaption\tby\na\t"open\t\nb\tA cat\t\nc\ta 12"\tAnn\n',
    ],
)
def test_a_quotation_mark_that_may_join_rows_is_refused_with_its_lines(text):
    [problem] = parse(text).problems
    assert problem.startswith("line 2: a quotation mark joins lines 2 to 4")


CELLS = st.text("ab é,;|\t\"'\n", max_size=6).map(lambda middle: f"x{middle}y")


@settings(max_examples=100)
@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=4), st.sampled_from(DELIMITERS))
def test_any_table_reads_back_the_same_or_is_refused(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["image", "caption", "notes"], *rows])
    table = parse(text.getvalue())
    assert [row.cells for row in table.rows] == rows
    assert not table.problems or any("\n" in cell for row in rows for cell in row)


SPACES = st.sampled_from(["", " ", "  "])


@settings(max_examples=100)
@given(st.sampled_from(DELIMITERS), st.sampled_from(["", ".jpg"]), st.booleans(), st.data())
def test_stray_quotation_marks_never_join_rows_silently(delimiter, extension, is_name_first, data):
    lines = []
    for number in range(4):
        caption = data.draw(st.sampled_from(["A cat", '"open', 'a 12"', "100 cats"]))
        cells = [f"p{number}{extension}", caption][:: 1 if is_name_first else -1]
        lines.append((data.draw(SPACES) + delimiter + data.draw(SPACES)).join(cells))
    table = parse("\n".join([f"image{delimiter}caption", *lines]))
    assert table.problems or len(table.rows) == 4
