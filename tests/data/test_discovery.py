"""Which file of a folder is read, and what is said of a file that cannot be."""

import pytest

from capkit.data.dataset import read_dataset
from capkit.errors import CapkitError
from tests.data.support import CAPTIONS, PAIRS, captions_in, splits_in, write, write_files, write_table

OWN_OUTPUTS = {
    "captions.csv": "image,caption,log_prob\ndog.jpg,a dog,-1.5\n",
    "metadata.jsonl": '{"image": "dog.jpg", "caption": "a dog", "log_prob": -1.5}\n',
    "captions.json": '[{"image_id": "dog.jpg", "caption": "a dog"}]\n',
    "scores.jsonl": '{"image_id": 1, "image": "dog.jpg", "caption": "a dog", "scores": {"CIDEr": 1.0}}\n',
}


def write_sidecars(folder):
    write_files(folder, CAPTIONS)
    for name, captions in CAPTIONS.items():
        write(folder / f"{name}.txt", "\n".join(captions))


def write_human_table(folder):
    return write_table(folder / "mine.csv", ["image", "caption"], PAIRS)


@pytest.mark.parametrize("write_human_captions", [write_sidecars, write_human_table])
@pytest.mark.parametrize("name", OWN_OUTPUTS)
def test_capkits_own_output_never_replaces_peoples_captions(tmp_path, name, write_human_captions):
    write_human_captions(tmp_path)
    write(tmp_path / name, OWN_OUTPUTS[name])
    assert captions_in(tmp_path) == CAPTIONS


@pytest.mark.parametrize("name", OWN_OUTPUTS)
def test_capkits_own_output_is_read_only_when_it_is_named(tmp_path, name):
    output = write(tmp_path / name, OWN_OUTPUTS[name])
    with pytest.raises(CapkitError, match="hold a model's captions"):
        read_dataset(tmp_path)
    assert captions_in(output) == {"dog.jpg": ["a dog"]}


def test_two_caption_files_are_refused_and_other_files_ignored(tmp_path):
    write_human_table(tmp_path)
    write(tmp_path / "labels.csv", "image,label\ndog.jpg,3\n")
    write(tmp_path / "README.txt", "Voilà".encode("cp1252"))
    write(tmp_path / "settings.json", '{"epochs": 3}')
    assert captions_in(tmp_path) == CAPTIONS
    write(tmp_path / "captions.jsonl", '{"image": "dog.jpg", "text": "Rex"}')
    with pytest.raises(CapkitError, match=r"several caption files: captions\.jsonl, mine\.csv"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("write_human_captions", [write_sidecars, write_human_table])
def test_a_file_that_describes_no_photos_is_passed_over(tmp_path, write_human_captions):
    write_human_captions(tmp_path)
    write(tmp_path / "dataset_infos.json", '{"default": {"description": "My photos"}}')
    write(tmp_path / "classes.csv", "name,description\nanimal,Any pet\n")
    assert captions_in(tmp_path) == CAPTIONS


def test_a_table_and_sidecars_are_refused_unless_they_agree(tmp_path):
    table = write_human_table(tmp_path)
    write_sidecars(tmp_path)
    assert captions_in(tmp_path) == CAPTIONS
    write(tmp_path / "dog.jpg.txt", "Rex")
    with pytest.raises(CapkitError, match=r"both .*mine\.csv and side-car files"):
        read_dataset(tmp_path)
    assert captions_in(table) == CAPTIONS


def test_a_file_for_each_split_may_use_the_same_names_in_different_folders(tmp_path):
    for split in ("train", "val", "test"):
        write_files(tmp_path / split, ["0.jpg"])
        write(tmp_path / f"{split}.csv", f"image,caption\n0.jpg,In {split}")
    assert splits_in(tmp_path) == {"train/0.jpg": "train", "val/0.jpg": "val", "test/0.jpg": "test"}


def test_a_folders_unclear_table_is_not_said_to_be_missing(tmp_path):
    write(tmp_path / "mine.csv", "Photo;My words\ndog.jpg;A dog")
    with pytest.raises(CapkitError, match="--columns caption='My words'") as error:
        read_dataset(tmp_path)
    assert "no caption file" not in str(error.value)


def test_a_photo_in_two_split_files_is_refused(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / f"{split}.csv", "image,caption\n0.jpg,A dog")
    with pytest.raises(CapkitError, match=r"0\.jpg is in train here, and in test"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.csv", "image,caption\na.jpg,café".encode("cp1252"), "Save it as UTF-8.*Excel"),
        ("a.json", '{"images": [{"id": 1, "file_name": "é.jpg"}]}'.encode("cp1252"), "Save it as UTF-8"),
        ("a.tsv", "image\tcaption".encode("utf-16"), "Save it as UTF-8"),
        ("a.csv", b"a.jpg,a dog", "no header row"),
        ("a.xlsx", b"PK\x03\x04\xff", "is a workbook"),
        ("a.parquet", b"PAR1\x15\x04\xff\x00PAR1", "Parquet"),
        ("a.json", b"[" * 200_000, "nested|truncated"),  # how deep is too deep depends on the Python
        ("a.json", b'{"images": ' + b"[" * 200_000, "nested|truncated"),
        ("a.json", b'{"epochs": 3}', "Its keys are: epochs"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_names_its_cause(tmp_path, name, content, phrase):
    file = write(tmp_path / name, content)
    for path in (file, tmp_path):
        with pytest.raises(CapkitError, match=phrase):
            read_dataset(path)
