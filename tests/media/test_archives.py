"""Reading samples from tar and Parquet files, whole, in spans and damaged."""

import gzip
import random
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from capkit.errors import PhotoError
from capkit.jobs.inputs import ArchiveInput, find_inputs
from capkit.jobs.sharding import Shard, take_shard
from capkit.media.archives import parquet, webdataset
from capkit.media.archives.base import WHOLE
from tests.media.archive_support import (
    picture,
    write_hugging_face,
    write_img2dataset_parquet,
    write_img2dataset_tar,
    write_parquet,
    write_tar,
)


def read(path, span=WHOLE):
    """Return each sample's name below the archive, its key, and its bytes or its error's text."""
    samples = []
    for found in ArchiveInput(str(path), span).pictures(0):
        content = str(found.content) if isinstance(found.content, PhotoError) else found.content
        samples.append((found.source.name.removeprefix(str(path)), found.source.key, content))
    return samples


def test_a_key_ends_at_the_first_dot_and_a_repeated_name_is_another_sample(tmp_path):
    members = [("./a/1.left.jpg", b"L"), ("./a/1.right.JPG", b"R"), ("._2.jpg", b"fork"), ("README.md", "Hello")]
    members += [("\udcff.png", b"odd"), ("a/1.left.jpg", b"again")]
    *samples, repeated = read(write_tar(tmp_path / "a.tar", members))
    assert samples == [
        ("/a/1.left.jpg", "a/1", b"L"),
        ("/a/1.right.JPG", "a/1", b"R"),
        ("/\udcff.png", "\udcff", b"odd"),
    ]
    assert repeated[1:] == ("a/1", b"again")
    assert repeated[0] != samples[0][0]


def test_a_sample_that_has_no_picture_to_read_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(webdataset, "MAX_SAMPLE_BYTES", 10)
    members = {"late.txt": "x", "ok.jpg": b"1", "ok.txt": "x", "lost.txt": "x", "late.jpg": b"2", "info.json": "{}"}
    path = write_tar(tmp_path / "a.tar", members | {"empty.jpg": b"", "logo.svg": b"<svg/>", "big.jpg": b"x" * 11})
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("link.jpg")
        link.type = tarfile.SYMTYPE
        link.linkname = str(path)
        archive.addfile(link)
    found = {key: content for _, key, content in read(path)}
    assert (found.pop("ok"), found.pop("late")) == (b"1", b"2")
    causes = {"empty": "is empty", "logo": ".svg", "big": "limit", "link": "a link", "lost": "has no picture"}
    assert found.keys() == causes.keys()
    assert all(cause in found[key] for key, cause in causes.items())


def test_a_tar_that_is_cut_anywhere_gives_what_it_has_and_then_an_error(tmp_path):
    whole = write_tar(tmp_path / "a.tar", {f"{number}.jpg": b"x" * 600 for number in range(3)}).read_bytes()
    for length in range(0, 3 * 1536 + 512, 128):
        (tmp_path / "cut.tar").write_bytes(whole[:length])
        contents = [content for _, _, content in read(tmp_path / "cut.tar")]
        assert contents.count(b"x" * 600) == (length + 1536 - 1112) // 1536
        assert "cut off" in contents[-1]


def test_a_damaged_header_costs_one_sample_and_joined_tars_are_both_read(tmp_path):
    options = {"pax_headers": {"comment": "as git archive writes"}}
    whole = bytearray(
        write_tar(tmp_path / "a.tar", {"0.jpg": b"0", "1.jpg": b"1", "2.jpg": b"2"}, **options).read_bytes()
    )
    whole[2048 + 148 : 2048 + 156] = b"garbage!"
    (tmp_path / "a.tar").write_bytes(whole + write_tar(tmp_path / "b.tar", {"3.jpg": b"3"}).read_bytes())
    first, damage, *rest = [content for _, _, content in read(tmp_path / "a.tar")]
    assert [first, *rest] == [b"0", b"2", b"3"]
    assert "damaged" in damage


def test_an_archive_that_cannot_be_used_names_the_cause(tmp_path):
    tar = write_tar(tmp_path / "code.tar", {"main.py": "pass"})
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(tar.read_bytes()))
    write_parquet(tmp_path / "urls.parquet", [{"url": "x", "md5": b"1"}])
    write_parquet(tmp_path / "two.parquet", [{"jpg": b"1", "png": b"2"}])
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "two.parquet").read_bytes()[:-9])
    causes = {"code.tar": "no photos", "a.tar.gz": "Decompress", "urls.parquet": "no image column, only url, md5"}
    for name, cause in (causes | {"two.parquet": "jpg or png", "cut.parquet": "cut off"}).items():
        [(_, key, error)] = read(tmp_path / name)
        assert key is None
        assert cause in error


def test_parquet_rows_have_their_keys_and_failed_downloads_their_reason(tmp_path):
    good, failed = read(write_img2dataset_parquet(tmp_path / "a.parquet", [7, 8], failed=[8]))
    assert good == ("/0/000000007", "000000007", picture(7))
    assert failed[1] == "000000008"
    assert "failed_to_download: HTTP Error 404" in failed[2]

    images = [{"bytes": b"1", "path": "a.png"}, {"bytes": b"2", "path": "a.png"}, {"bytes": b"3", "path": None}]
    images += [{"bytes": None, "path": str(tmp_path / "a.parquet")}, None]
    path = write_parquet(tmp_path / "b.parquet", [{"mask": images[2], "image": image} for image in images])
    *samples, only_a_path, null = read(path)
    assert samples == [("/0/a.png", "a.png", b"1"), ("/1/a.png", "a.png", b"2"), ("/2", "2", b"3")]
    assert "holds no picture" in only_a_path[2]
    assert "holds no picture" in null[2]


def test_a_damaged_row_group_costs_only_its_rows_and_is_not_read_by_other_shards(tmp_path):
    path = write_img2dataset_parquet(tmp_path / "a.parquet", range(6), row_group_size=2, use_dictionary=False)
    column = pyarrow.parquet.read_metadata(path).row_group(1).column(5)
    with path.open("r+b") as file:
        file.seek(column.data_page_offset)
        file.write(b"\xff" * 40)
    samples = read(path)
    assert [key for _, key, _ in samples] == [f"{number:09}" for number in range(6)]
    assert [content == picture(number) for number, (_, _, content) in enumerate(samples)] == [1, 1, 0, 0, 1, 1]
    assert read(path, WHOLE.piece(2, 3)) == samples[4:]


@pytest.mark.parametrize("write", [write_img2dataset_tar, write_hugging_face])
def test_random_damage_gives_samples_or_errors_with_distinct_names(tmp_path, write):
    path = write(tmp_path / ("a.tar" if write is write_img2dataset_tar else "a.parquet"), range(3))
    whole = path.read_bytes()
    draw = random.Random(0)
    for _ in range(150):
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[draw.randrange(len(whole))] = draw.randrange(256)
        path.write_bytes(damaged)
        names = [name for name, _, _ in read(path)]
        assert names
        assert len(set(names)) == len(names)


@pytest.mark.parametrize("jobs", [1, 2, 3, 5, 40])
def test_shards_cover_each_sample_and_fault_once_wherever_the_data_is(tmp_path, jobs):
    folder = tmp_path / "here"
    write_img2dataset_tar(folder / "0.tar", range(9))
    write_hugging_face(folder / "1.parquet", range(11), row_group_size=4)
    (folder / "2.tar").write_bytes((folder / "0.tar").read_bytes()[:9000])
    (folder / "3.parquet").write_bytes(b"PAR1")
    for number in range(20):
        (folder / f"{number}.jpg").write_bytes(b"x")
    (tmp_path / "there").symlink_to(folder)

    def names(place, shard):
        inputs = take_shard(find_inputs([str(tmp_path / place)], None), shard)
        found = [picture.source.name for source in inputs for picture in source.pictures(0)]
        return [Path(name).relative_to(tmp_path / place) for name in found]

    everything = names("here", Shard())
    assert len(everything) == len(set(everything)) > 42
    shards = [names("there" if index % 2 else "here", Shard(index, jobs)) for index in range(jobs)]
    assert sorted(name for shard in shards for name in shard) == sorted(everything)
    assert jobs == 1 or max(map(len, shards)) < len(everything)


def test_a_shard_opens_only_its_own_archives_in_whatever_order_they_are_given():
    archives = [ArchiveInput(f"{number}.tar") for number in range(6)]
    assert take_shard(archives, Shard(1, 3)) == archives[2:4]
    assert take_shard(archives[::-1], Shard(1, 3)) == archives[2:4][::-1]


def test_a_large_row_group_is_never_in_memory_whole(tmp_path):
    draw = random.Random(0)
    rows = [{"key": str(row), "jpg": draw.randbytes(20_000)} for row in range(1500)]
    path = write_parquet(tmp_path / "a.parquet", rows, write_batch_size=16)
    assert pyarrow.parquet.read_metadata(path).num_row_groups == 1
    before = pyarrow.total_allocated_bytes()
    held = [pyarrow.total_allocated_bytes() - before for _ in parquet.samples(path, WHOLE)]
    assert len(held) == 1500
    assert 0 < max(held) < path.stat().st_size / 3
