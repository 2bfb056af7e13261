"""The layouts that public data sets and training tools ship."""

import pytest

from capkit.data.dataset import read_dataset
from capkit.errors import CapkitError
from tests.data.support import CAPTIONS, PAIRS, captions_in, write, write_files, write_json, write_json_lines

IDS = {name: number for number, name in enumerate(CAPTIONS, 1)}
IMAGES = [{"id": image_id, "file_name": name} for name, image_id in IDS.items()]
ANNOTATIONS = [{"image_id": IDS[name], "caption": caption} for name, caption in PAIRS]


def write_coco(folder, images=IMAGES, annotations=ANNOTATIONS):
    return write_json(folder / "captions.json", {"images": images, "annotations": annotations})


def karpathy_image(name, split, *captions, **more):
    return {"filename": name, "split": split, "sentences": [{"raw": caption} for caption in captions]} | more


def test_karpathy_json(tmp_path):
    images = [
        karpathy_image("a.jpg", "restval", "One.", " Two \n", filepath="val2014", cocoid=42),
        karpathy_image("b.jpg", "test", sentences=[{"tokens": ["a", "dog"]}], imgid=7),
    ]
    first, second = read_dataset(write_json(tmp_path / "dataset_coco.json", {"images": images})).photos
    assert (first.name, first.id, first.split, first.captions) == ("val2014/a.jpg", 42, "train", ["One.", "Two"])
    assert (second.id, second.number, second.split, second.captions) == ("b.jpg", 7, "test", ["a dog"])


def test_karpathy_files_of_one_name_get_different_ids(tmp_path):
    images = [karpathy_image("1.jpg", "test", "One", filepath=folder) for folder in "ab"]
    dataset = read_dataset(write_json(tmp_path / "dataset.json", {"images": images}))
    assert [photo.id for photo in dataset.photos] == ["a/1.jpg", "b/1.jpg"]


@pytest.mark.parametrize(("second_name", "phrase"), [("a.jpg", "a.jpg more than once"), ("b.jpg", "share the id 1")])
def test_karpathy_photos_that_repeat_a_name_or_id_are_refused(tmp_path, second_name, phrase):
    images = [karpathy_image("a.jpg", "train", "One", cocoid=1), karpathy_image(second_name, "val", "Two", cocoid=1)]
    with pytest.raises(CapkitError, match=phrase):
        read_dataset(write_json(tmp_path / "dataset.json", {"images": images}))


def test_coco_may_repeat_an_image_but_not_give_its_id_to_another(tmp_path):
    assert captions_in(write_coco(tmp_path, IMAGES * 2)) == CAPTIONS
    with pytest.raises(CapkitError, match=r"truck\.jpg and other\.jpg share the id 1"):
        read_dataset(write_coco(tmp_path, [*IMAGES, {"id": 1, "file_name": "other.jpg"}]))


@pytest.mark.parametrize("written", [float, str])
def test_coco_ids_match_however_they_are_written(tmp_path, written):
    images = [image | {"id": float(image["id"])} for image in IMAGES]
    annotations = [annotation | {"image_id": written(annotation["image_id"])} for annotation in ANNOTATIONS]
    dataset = read_dataset(write_coco(tmp_path, images, annotations))
    assert [(repr(photo.id), photo.captions) for photo in dataset.photos] == [
        (str(IDS[name]), captions) for name, captions in CAPTIONS.items()
    ]


def test_coco_without_file_names_has_references_and_says_that_it_has_no_photos(tmp_path):
    dataset = read_dataset(write_coco(tmp_path, [{"id": image_id} for image_id in IDS.values()]))
    assert {photo.id: photo.captions for photo in dataset.photos} == {IDS[name]: CAPTIONS[name] for name in IDS}
    with pytest.raises(CapkitError, match="Cannot find the photos"):
        dataset.picture(dataset.photos[0])


def test_rejected_canned_and_null_captions_are_no_references(tmp_path, messages):
    unusable = [
        {"image_id": 1, "caption": "Buy now", "is_rejected": True},
        {"image_id": 2, "caption": None},
        {"image_id": 4, "caption": "Too dark to tell.", "is_precanned": True},
        {"image_id": 4, "caption": "Quality issues are too severe to recognize visual content."},
    ]
    dataset = read_dataset(write_coco(tmp_path, [*IMAGES, {"id": 4, "file_name": "dark.jpg"}], ANNOTATIONS + unusable))
    assert {photo.name: photo.captions for photo in dataset.photos} == CAPTIONS
    assert [photo.id for photo in dataset.left_out] == [4]
    assert "4 captions that are rejected" in messages.text
    assert "dark.jpg" in messages.text


def test_cocos_instances_file_is_named_as_the_mistake(tmp_path):
    with pytest.raises(CapkitError, match="not instances"):
        read_dataset(write_coco(tmp_path, annotations=[{"image_id": 1, "bbox": [0, 0, 1, 1]}]))


def test_a_test_servers_photos_are_kept_without_captions(tmp_path):
    assert captions_in(write_json(tmp_path / "image_info.json", {"images": IMAGES})) == {name: [] for name in IDS}


def test_flickr_token_file_as_windows_saves_it(tmp_path):
    lines = ['\ufeffa.jpg#0\tA "dog", #1 .', "a.jpg#1\tSecond", "", "b.jpg#0\tOther", "c.jpg.1#0\tIn no list"]
    write(tmp_path / "Flickr8k.token.txt", "\r\n".join(lines))
    write(tmp_path / "Flickr8k.lemma.token.txt", "a.jpg#0\tdog")
    write(tmp_path / "Flickr_8k.trainImages.txt", "a.jpg\r\n")
    write(tmp_path / "Flickr_8k.devImages.txt", "b.jpg")
    found = [(photo.name, photo.split, photo.captions) for photo in read_dataset(tmp_path).photos]
    assert found == [("a.jpg", "train", ['A "dog", #1 .', "Second"]), ("b.jpg", "val", ["Other"])]


def test_a_token_file_may_have_a_language_tag_and_a_space(tmp_path):
    assert captions_in(write(tmp_path / "a.txt", "a.jpg#zh#0 一只 狗\na.jpg#zh#1 狗 #2\n")) == {
        "a.jpg": ["一只 狗", "狗 #2"]
    }


def test_a_fixed_layout_refuses_columns(tmp_path):
    with pytest.raises(CapkitError, match="Leave out --columns"):
        read_dataset(write_coco(tmp_path), columns="caption=text")


def test_a_third_column_in_a_token_file_does_not_join_the_caption(tmp_path):
    with pytest.raises(CapkitError, match=r"line 1: .*one tab"):
        read_dataset(write(tmp_path / "a.token", "a.jpg#0\tA dog .\tchecked\n"))


def test_textcaps_gives_each_caption_once(tmp_path):
    write_files(tmp_path / "train_images", CAPTIONS)
    data = [
        {"image_id": name.removesuffix(".jpg"), "caption_str": caption, "reference_strs": CAPTIONS[name]}
        for name, caption in PAIRS
    ]
    write_json(tmp_path / "TextCaps_0.1_val.json", {"dataset_name": "textcaps", "data": data})
    dataset = read_dataset(tmp_path)
    assert {photo.name: photo.captions for photo in dataset.photos} == CAPTIONS
    assert (dataset.photos[0].id, dataset.path(dataset.photos[0])) == ("truck", tmp_path / "train_images/truck.jpg")


def test_crossmodal_gives_english_and_never_mixes_languages(tmp_path):
    def write_languages(first, second):
        records = [
            {"image/key": name.removesuffix(".jpg"), first: {"caption": ["Ein Bild."]}, second: {"caption": captions}}
            for name, captions in CAPTIONS.items()
        ]
        return write_json_lines(tmp_path / "captions.jsonl", records)

    assert captions_in(write_languages("de", "en")) == CAPTIONS
    with pytest.raises(CapkitError, match="de, fr"):
        read_dataset(write_languages("de", "fr"))


def test_llava_gives_the_answers_and_refuses_a_dialogue(tmp_path):
    question = {"from": "human", "value": "<image>\nWhat is this?"}
    chats = [{"image": name, "conversations": [question, {"from": "gpt", "value": text}]} for name, text in PAIRS]
    assert captions_in(write_json(tmp_path / "chats.json", chats)) == CAPTIONS
    chats[1]["conversations"] += [{"from": "human", "value": "Is it red?"}, {"from": "gpt", "value": "No."}]
    with pytest.raises(CapkitError, match="record 2: it has 2 answers"):
        read_dataset(write_json(tmp_path / "chats.json", chats))


def test_kohya_metadata_finds_each_extension_and_ignores_tags(tmp_path):
    write_files(tmp_path, ["a.png", "pets/v1.2.webp", "c.jpg"])
    entries = {key: {"caption": f"Photo {key}", "tags": "no people"} for key in ("a", "pets/v1.2", "c.jpg")}
    write_json(tmp_path / "meta_cap.json", entries)
    expected = {"a.png": ["Photo a"], "pets/v1.2.webp": ["Photo pets/v1.2"], "c.jpg": ["Photo c.jpg"]}
    assert captions_in(tmp_path) == expected
    write_files(tmp_path, ["a.jpg"])
    assert "a" in captions_in(tmp_path)  # which is reported as missing, since it fits two files


def test_blips_karpathy_files_give_the_splits_whatever_the_photos_folders(tmp_path):
    write_files(tmp_path / "images/val2014", CAPTIONS)
    train = [{"image": "val2014/truck.jpg", "image_id": "coco_1", "caption": text} for text in CAPTIONS["truck.jpg"]]
    write_json(tmp_path / "coco_karpathy_train.json", train)
    for split, name in (("val", "dog.jpg"), ("test", "fruit.jpg")):
        write_json(tmp_path / f"coco_karpathy_{split}.json", [{"image": f"val2014/{name}", "caption": CAPTIONS[name]}])
    dataset = read_dataset(tmp_path)
    assert {photo.split: (dataset.path(photo), photo.captions) for photo in dataset.photos} == {
        split: (tmp_path / "images/val2014" / name, CAPTIONS[name])
        for split, name in zip(("train", "val", "test"), CAPTIONS, strict=True)
    }
    assert [photo.split for photo in read_dataset(tmp_path / "coco_karpathy_test.json").photos] == ["test"]
