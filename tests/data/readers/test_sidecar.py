import pytest

from capkit.data.dataset import read_dataset
from capkit.data.sidecars import SidecarRecords
from capkit.errors import CapkitError
from tests.data.support import CAPTIONS, captions_in, write, write_files


def write_set(folder, sidecar_of=lambda name: name.replace(".jpg", ".txt")):
    write_files(folder, CAPTIONS)
    for name, captions in CAPTIONS.items():
        write(folder / sidecar_of(name), "\ufeff" + "\r\n\r\n".join(captions))


@pytest.mark.parametrize("ending", [".txt", ".jpg.txt", ".TXT", ".caption"])
def test_text_beside_each_photo(tmp_path, ending):
    write_set(tmp_path, lambda name: name.replace(".jpg", ending))
    assert captions_in(tmp_path) == CAPTIONS


@pytest.mark.parametrize("text", ["**Subject:**\nA dog.\n", '{\n "scene": "A dog."\n}'])
def test_markdown_and_json_are_no_lists_of_captions(tmp_path, text):
    write_files(tmp_path, ["a.jpg"])
    write(tmp_path / "a.txt", text)
    with pytest.raises(CapkitError, match="--columns caption=whole"):
        read_dataset(tmp_path)
    assert captions_in(tmp_path, columns="caption=whole") == {"a.jpg": [text.strip()]}
    assert captions_in(tmp_path, columns="caption=lines")["a.jpg"][0] == text.partition("\n")[0]
    with pytest.raises(CapkitError, match="only caption=whole or caption=lines"):
        read_dataset(tmp_path, columns="caption=scene")


def test_two_kinds_of_sidecar_that_differ_are_refused(tmp_path):
    write_set(tmp_path)
    write(tmp_path / "dog.caption", "Another dog.")
    with pytest.raises(CapkitError, match=r"dog\.txt and .*dog\.caption"):
        read_dataset(tmp_path)


def test_empty_sidecars_are_named_and_take_no_place_in_a_split(tmp_path, messages):
    for number, text in enumerate(["", "\n", *["A photo."] * 6]):
        write_files(tmp_path, [f"{number}.jpg"])
        write(tmp_path / f"{number}.txt", text)
    dataset = read_dataset(tmp_path)
    assert [len(dataset.split(split)) for split in ("train", "val", "test")] == [2, 2, 2]
    assert "no caption: 0.jpg, 1.jpg" in messages.text


def test_capkits_own_sidecars_count_only_once_a_person_has_edited_them(tmp_path):
    write_files(tmp_path, CAPTIONS)
    for name in CAPTIONS:
        SidecarRecords().write((tmp_path / name).with_suffix(".txt"), "a photo", "a model")
    with pytest.raises(CapkitError, match="its own captions are no references"):
        read_dataset(tmp_path)
    write(tmp_path / "dog.txt", "Rex on the sofa.")
    assert captions_in(tmp_path) == {"dog.jpg": ["Rex on the sofa."]}


def test_a_linked_folder_is_read_and_a_loop_repeats_nothing(tmp_path):
    write_set(tmp_path / "elsewhere")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/more").symlink_to("../elsewhere")
    (tmp_path / "photos/again").symlink_to(".")
    assert captions_in(tmp_path / "photos") == {f"more/{name}": captions for name, captions in CAPTIONS.items()}


def test_a_captioned_picture_that_cannot_be_decoded_is_reported(tmp_path):
    write_set(tmp_path)
    write_files(tmp_path, ["dog.cr2", "logo.svg"])
    write(tmp_path / "logo.txt", "A logo.")
    [skipped] = read_dataset(tmp_path).skipped
    assert "logo.svg" in skipped
