"""Captions in JSON: records as lines or in lists, and objects that are keyed by photo."""

import json
from typing import Any

import msgspec

from capkit.data.columns import ColumnChooser, NoCaptionsError, Row
from capkit.data.photo import Photo, without_extension
from capkit.data.readers.base import CaptionFile, Contents
from capkit.data.readers.rows import flatten, read_rows
from capkit.data.split_names import splits_among
from capkit.errors import some_of
from capkit.utils.files import decode_json


def _decode(text: str) -> Any:
    """Decode JSON as Python writes it: with NaN for a missing value, and escapes for a name that is not UTF-8."""
    try:
        return decode_json(text)
    except msgspec.DecodeError as error:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise error from None


def _decode_line(line: str) -> Any:
    """Decode a line of JSON, or return None. One that was copied from a list may keep its comma."""
    try:
        return _decode(line.rstrip().removesuffix(","))
    except msgspec.DecodeError:
        return None


def _row(origin: str, record: Any) -> Row:
    return Row(origin, flatten(record) if isinstance(record, dict) else {})


def json_rows(file: CaptionFile) -> list[Row]:
    """Return the rows of JSON lines, of a JSON list, or of an object. What is no record gives a row without cells."""
    path = str(file.path)
    if file.is_json_lines:
        lines = enumerate(file.text.split("\n"), 1)  # not splitlines: U+2028 ends no line
        return [_row(f"{path}, line {number}", _decode_line(line)) for number, line in lines if line.strip()]
    try:
        value = _decode(file.text)
    except msgspec.DecodeError as error:
        raise NoCaptionsError(f"{path} cannot be read as JSON: {error}.") from None
    if isinstance(value, dict):
        return _rows_of_object(file, value)
    records = value if isinstance(value, list) else [value]
    return [_row(f"{path}, record {number}", record) for number, record in enumerate(records, 1)]


def _rows_of_object(file: CaptionFile, whole: dict[str, Any]) -> list[Row]:
    """An object has one list of records, a list for each split, or an entry for each photo."""
    lists = [key for key, value in whole.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    splits = splits_among(lists)
    rows = []
    if len(lists) == 1 or (lists and len(splits) == len(lists)):
        for key in lists:
            for number, record in enumerate(whole[key], 1):
                if key in splits and isinstance(record, dict):
                    record["split"] = splits[key]
                rows.append(_row(f"{file.path}, record {number} of {key}", record))
        return rows

    is_of_records = all(isinstance(entry, dict) for entry in whole.values())
    if "annotations" in whole or not (is_of_records or all(isinstance(entry, str | list) for entry in whole.values())):
        raise NoCaptionsError(
            f"{file.path} is in no JSON layout that capkit reads, such as Karpathy's, COCO's, or a list of records "
            f"with `image` and `caption`. Its keys are: {some_of(whole)}."
        )
    if not is_of_records:
        pairs = json.loads(file.text, object_pairs_hook=list)  # a dict would keep only the last of a repeated key
        entries = pairs if len(pairs) > len(whole) else whole.items()
        return [_row(f"{file.path}, at {key}", {"image_id": key, "caption": captions}) for key, captions in entries]
    for key, record in whole.items():
        if isinstance(record.get("caption"), str):  # kohya's scripts take each line as another caption
            record["caption"] = record["caption"].split("\n")
        rows.append(_row(f"{file.path}, at {key}", {"image": key, **record}))
    return rows


def read_json(file: CaptionFile) -> Contents:
    """Read any JSON that `json_rows` does."""
    rows = json_rows(file)
    columns = ColumnChooser(file.path, rows, file.choices).choose()
    contents = read_rows(rows, columns, Contents("JSON records", [file.path]))
    contents.may_be_results = not file.is_json_lines and rows[0].cells.keys() == {"image_id", "caption"}
    if "image/key" in columns["image"]:  # Crossmodal-3600, whose photos are all JPEGs
        for photo in contents.photos.values():
            if without_extension(photo.name) == photo.name:
                photo.name += ".jpg"
    return contents


class _TextCapsRecord(msgspec.Struct, gc=False):
    image_id: str | int
    caption_str: str | None = None  # the test server keeps its captions
    reference_strs: list[str] | None = None


def read_textcaps(file: CaptionFile) -> Contents | None:
    """Read TextCaps: `data` has a record for each caption, and each repeats all of its photo's in `reference_strs`."""
    keys = file.first_item("data")
    if "image_id" not in keys or keys.keys().isdisjoint({"caption_str", "set_name"}):
        return None
    contents = Contents("TextCaps", [file.path])
    for record in file.decode(file.json_object["data"], list[_TextCapsRecord]):
        photo = contents.add_photo(Photo(f"{record.image_id}.jpg", record.image_id, origin=str(file.path)))
        if not (photo.captions and record.reference_strs):
            contents.add_captions(photo, record.reference_strs or [record.caption_str or ""], file.path)
    return contents
