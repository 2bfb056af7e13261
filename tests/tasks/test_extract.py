import shutil

import numpy as np
import pyarrow.parquet
import pytest

from capkit.data.dataset import read_dataset
from capkit.data.store import FeatureStore
from capkit.errors import CapkitError
from capkit.tasks.extract import Extraction, extract
from tests.media.archive_support import picture, write_img2dataset_parquet, write_img2dataset_tar, write_tar
from tests.support import write_tiny_siglip


@pytest.fixture
def photos(sample_photos, tmp_path):
    return shutil.copytree(sample_photos, tmp_path / "photos")


def test_extract_returns_a_record_and_prints_nothing(oldest_export, tmp_path, capsys):
    sample_photos, sample_weights = (oldest_export.parent / name for name in ("photos", "siglip"))
    out = tmp_path / "store.h5"
    options = {"weights": str(sample_weights), "runtime": "torch", "device": "cpu"}
    result = extract(sample_photos, out, extractor="siglip", **options)
    assert extract(sample_photos, out, **options) == result  # a store that exists keeps its own extractor
    assert result == Extraction(out, 48, 48, (), "siglip", "torch", "cpu", "fp32")
    assert capsys.readouterr().out == ""
    released = FeatureStore(sample_photos.parent / "features.h5")
    rows = released.rows(released.names)
    for name, source in FeatureStore(out).read(rows).items():
        np.testing.assert_allclose(source.tokens, released.read(rows)[name].tokens, atol=0.01)


def test_a_damaged_photo_or_row_costs_only_itself(cli, photos, sample_photos, sample_weights, tmp_path):
    (photos / "03-yellow.png").write_bytes((sample_photos / "03-yellow.png").read_bytes()[:60])
    command = ["extract", photos, "--out", tmp_path / "store.h5", "--weights", sample_weights, "--runtime=torch"]
    outcome = cli(*command)
    assert outcome.status == 1
    assert "03-yellow.png" in outcome.err
    assert "47 of 48" in outcome.out

    shutil.copy(sample_photos / "03-yellow.png", photos)
    assert "48 of 48" in cli(*command).succeeded()

    with (photos / "captions.csv").open("a") as table:
        table.write(",A caption of nothing\n")
    outcome = cli(*command)
    assert outcome.status == 1
    assert "the file name is empty" in outcome.err


def test_a_store_is_not_mixed_with_another_extractors_features(cli, sample_photos, tmp_path):
    store = shutil.copy(sample_photos.parent / "features.h5", tmp_path)
    other = write_tiny_siglip(tmp_path / "other", seed=1)
    cli("extract", sample_photos, "--out", store, "--weights", other, "--runtime=torch").refused("another extractor")


@pytest.mark.parametrize(
    ("option", "phrase"),
    [
        ("--set=extractor=resnet", "Choose the extractor with --extractor"),
        ("--set=xe.epochs=3", "does not use --set xe.epochs"),
        ("--set=vision.regions=5", "siglip2_fast extractor takes no settings"),
        ("--fps=1", "--fps is for videos"),
        ("--columns=caption=Text", "no column 'Text'"),
        ("--images=nowhere", "Cannot find the photos"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(cli, sample_photos, tmp_path, option, phrase):
    cli("extract", sample_photos, "--out", tmp_path / "store.h5", option).refused(phrase)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("file", "out", "phrase"),
    [
        ("captions.csv", "captions.csv", "is an input"),
        ("00-red.png", "00-red.png", "is an input"),
        ("notes.h5", "notes.h5", "is not a store"),
        ("notes.h5.partial", "notes.h5", "is not a store"),
    ],
)
def test_out_replaces_nothing_but_a_store(cli, photos, file, out, phrase):
    (photos / file).touch()
    before = {path: path.read_bytes() for path in photos.iterdir()}
    cli("extract", photos, "--out", photos / out).refused(phrase)
    assert {path: path.read_bytes() for path in photos.iterdir()} == before


def test_archives_are_extracted_in_one_pass_and_a_replaced_sample_is_noticed(sample_weights, tmp_path, monkeypatch):
    def run(dataset, name):
        return extract(dataset, tmp_path / name, weights=str(sample_weights), runtime="torch", device="cpu", batch=4)

    shards = tmp_path / "shards"
    write_img2dataset_tar(shards / "0.tar", [0, 1])
    write_img2dataset_parquet(shards / "1.parquet", range(24), failed=[5], row_group_size=12)  # row 10 sorts before 2
    picture_reads = []
    iter_batches = pyarrow.parquet.ParquetFile.iter_batches

    def counting(file, size, groups, columns, **options):
        if columns == ["jpg"]:
            picture_reads.extend(groups)
        return iter_batches(file, size, groups, columns, **options)

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", counting)
    result = run(shards, "store.h5")
    assert (result.stored, len(result.failures)) == (25, 1)
    assert picture_reads == [0, 1, 0, 1]  # once to list the samples, and once to extract them

    def features(name):
        return FeatureStore(result.store)[name]["pooled"].tokens

    red = features("0.tar/000000000.jpg").copy()
    np.testing.assert_allclose(features("1.parquet/12/000000012"), red, atol=0.01)
    assert not np.allclose(features("1.parquet/13/000000013"), red, atol=0.01)

    write_tar(
        shards / "0.tar",
        {
            f"00000000{n}.{suffix}": content
            for n in (0, 1)
            for suffix, content in (("jpg", picture(0)), ("txt", "A square"))
        },
    )
    dataset = read_dataset(shards)
    with pytest.raises(CapkitError, match=r"other versions of 0\.tar/000000001\.jpg\. "):
        FeatureStore(result.store).require_current(dataset, dataset.photos)
    run(shards, "store.h5")
    np.testing.assert_allclose(features("0.tar/000000001.jpg"), red, atol=0.01)
