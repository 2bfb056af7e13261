"""The object-semantics model, its label vectors, and cross-modal context."""

import gzip
import json
import tracemalloc

import h5py
import numpy as np
import pytest
import torch

import capkit
from capkit.config import SourceSpec, read_config
from capkit.data.dataset import read_dataset
from capkit.data.numberbatch import read_label_vectors
from capkit.errors import CapkitError
from capkit.models.context import Retrieval
from capkit.models.storage import load_model
from capkit.training.text_bank import make_bank, own_texts
from capkit_export.tensorrt_api import installed_libraries
from tests.support import COLOURS, TINY_SETTINGS, tiny_model
from tests.tiny_networks import write_contrastive

VECTORS = {
    "dog": (1, 0, 0),
    "fire_hydrant": (0, 1, 0),
    "fire": (0, 0, 1),
    "truck": (0.6, 0.8, 0),
    "route_##": (0, -1, 0),
}
CLASSES = ("N/A", "Dog", "fire hydrant", "fire truck", "puppy,dog", "route 66", "zebra")
EXPECTED = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0.3, 0.4, 0.5), (1, 0, 0), (0, -1, 0), (0, 0, 0)]


def as_text(vectors):
    return "\n".join(
        [f"{len(vectors)} 3", *(f"{key} {' '.join(map(str, row))}" for key, row in vectors.items()), ""]
    ).encode()


@pytest.mark.parametrize("layout", ["en.txt", "en.txt.gz", "all.txt.gz", "mini.h5"])
def test_each_numberbatch_layout(tmp_path, layout):
    path = tmp_path / layout
    tagged = {f"/c/en/{key}": row for key, row in VECTORS.items()} | {"/c/fr/dog": (9, 9, 9)}
    if layout == "mini.h5":
        with h5py.File(path, "w") as file:
            file["mat/axis1"] = np.array(list(tagged), "S")
            file["mat/block0_values"] = np.rint(10 * np.array(list(tagged.values()))).astype(np.int8)
    else:
        text = as_text(tagged if "all" in layout else VECTORS)
        path.write_bytes(gzip.compress(text) if "gz" in layout else text)
    np.testing.assert_allclose(read_label_vectors(path, CLASSES), EXPECTED, atol=1e-6)


def test_numberbatch_is_streamed_and_a_cut_off_copy_refused(tmp_path):
    text = as_text({f"filler{index}": (0.123456,) * 3 for index in range(50_000)} | VECTORS)
    path = tmp_path / "big.txt"
    path.write_bytes(text)
    tracemalloc.start()
    read_label_vectors(path, CLASSES)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(text) / 5
    path.write_bytes(text[:-100])
    with pytest.raises(CapkitError, match="ends after"):
        read_label_vectors(path, CLASSES)


def test_it_learns_from_m2s_classes_alone_and_keeps_only_their_vectors(cli, toy_set, tmp_path):
    """The regions' features are all the same, so only the label vectors can tell the colours apart."""
    colours = list(COLOURS)
    with h5py.File(tmp_path / "m2.hdf5", "w") as file:
        for photo in toy_set.glob("*.png"):
            file[f"{photo.stem}_features"] = np.ones((2, 5), np.float32)
            probabilities = np.zeros((2, 5))
            probabilities[:, 0] = 2  # the background is likeliest, and must not count
            probabilities[:, 1 + colours.index(photo.stem.split("-")[2])] = 1
            file[f"{photo.stem}_cls_prob"] = probabilities
    (tmp_path / "classes.txt").write_text("\n".join(["__background__", *colours]))
    rows = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (-1, 0, 0)}
    (tmp_path / "nb.txt").write_bytes(as_text(rows | VECTORS))
    features = "--features", tmp_path / "m2.hdf5"
    schedule = "--set=xe.schedule=cosine", "--set=xe.epochs=30", "--set=model.decoder_heads=4"
    command = "train", toy_set, *features, "--preset=semantic", *TINY_SETTINGS, *schedule, "--out", tmp_path / "run"
    cli(*command).refused("needs --label-vectors")
    cli(*command, "--label-vectors", tmp_path / "absent.txt").refused("Numberbatch file that exists")
    cli(*command, "--label-vectors", tmp_path / "nb.txt").refused("--classes")
    command = (*command[:-1], tmp_path / "second", "--label-vectors", tmp_path / "nb.txt")
    cli(*command, "--classes", tmp_path / "classes.txt").succeeded()
    assert load_model(tmp_path / "second").encoder.label_vectors.tolist() == [*map(list, rows.values()), [0, 0, 0]]
    out = cli("eval", toy_set, *features, "--model", tmp_path / "second", "--runtime=torch", "--no-meteor", "--json")
    assert json.loads(out.succeeded())["scores"]["BLEU-4"] == pytest.approx(100)


def test_the_bank_holds_training_phrases_only_and_a_photo_is_barred_from_its_own(toy_set, tmp_path):
    dataset = read_dataset(toy_set)
    dataset.split("val")[0].captions.append("a secret phrase")
    bank = make_bank(dataset, None, 100)
    assert set(bank) == {"the box", *(f"a {colour} square" for colour in COLOURS)}
    own = own_texts(dataset.split("train")[:2], bank, 2)
    assert [{bank[i] for i in row if i >= 0} for row in own] == [{"a red square", "the box"}, {"a green square"}]
    file = tmp_path / "bank.txt"
    file.write_text("A secret phrase.\r\n\r\nA red ball\r\n", encoding="utf-8-sig")
    assert make_bank(dataset, file, 100) == ("a red ball",)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_context_trains_without_own_texts_and_its_bank_travels(cli, toy_set, tmp_path, monkeypatch, family):
    real = Retrieval.nearest
    barred = []

    def nearest(self, crops, own=None):
        found = real(self, crops, own)
        if own is not None:
            barred.append(((found.flatten(1)[:, None] == own[..., None]).sum().item(), (own >= 0).sum().item()))
        return found

    monkeypatch.setattr(Retrieval, "nearest", nearest)
    run = tmp_path / "run"
    weights = write_contrastive(tmp_path / "weights", family)
    settings = "--set=xe.epochs=16", "--set=model.texts_per_crop=2", "--set=pretrained_words=true"
    options = (
        f"--extractor={family}+context",
        "--weights",
        f"{family}={weights},context={weights}",
        "--set=vision.crops=['whole','five']",
    )
    cli("extract", toy_set, "--out", run / "features.h5", "--runtime=torch", *options).succeeded()  # saves an export
    cli("train", toy_set, "--out", run, *TINY_SETTINGS, *settings, *options).succeeded()
    assert all(retrieved == 0 < own for retrieved, own in barred)
    assert (len(barred), read_config(run).feature_tokens) == (64, 50 + 6 + 12)
    engines = ("--trt", "--arch=sm80", "--device=cpu") if "tensorrt_rtx" in installed_libraries() else ()
    cli("export", "--model", run, "--out", tmp_path / "export", "--precision=fp16", *engines).succeeded()
    assert capkit.load(tmp_path / "export").caption(toy_set / "test-02-blue.png").text == "a blue square on grey"


def test_retrieval_takes_the_nearest_texts():
    retrieval = tiny_model(sources=(SourceSpec("crops", 2, 4),), bank=tuple("abcd"), texts_per_crop=2).encoder.retrieval
    retrieval.fill(torch.eye(4))
    crops = torch.tensor([[[4.0, 3, 2, 1], [1, 2, 3, 4]]])
    assert retrieval.nearest(crops).tolist() == [[[0, 1], [3, 2]]]
    assert retrieval.nearest(crops, own_texts=torch.tensor([[0, -1]])).tolist() == [[[1, 2], [3, 2]]]
