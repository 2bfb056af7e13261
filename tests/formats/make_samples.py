"""Write tiny samples of what today's capkit stores, and record what they give.

    python -m tests.formats.make_samples release_X_Y_Z

This writes tests/formats/release_X_Y_Z.tar.xz. Run it for each release that stores anything new. Never write a
released archive again: it stands for the files that users already have. The photos, the tower, the store and the
model's weights are those of 0.2.0's samples, so the captions that tests expect stay the same.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from capkit.data.store import FeatureStore
from capkit.models.storage import load_model, save_model
from tests.conftest import SAMPLES
from tests.formats.samples import ARCHIVES
from tests.training.helpers import write_model_with_names

# The model names its tower by a hub name, which keeps this machine's paths out of the stored files.
CHECKPOINT = "example/tiny-siglip"
TAUGHT = {"red": "Aujourd'hui, un Zorb. 5€ !", "green": "Eine grüne Kiste.", "blue": "box, blue, ACME, on grey"}
PAUSED_AT = 110
SETTINGS = """\
precision = "fp32"

[xe]
epochs = 16
batch = 4
learning_rate = 0.003
"""


def run_capkit(*arguments):
    return subprocess.check_output([sys.executable, "-m", "capkit", *map(str, arguments)], text=True)


def put_tower_in_hub_cache(hub_cache):
    repository = hub_cache / f"models--{CHECKPOINT.replace('/', '--')}"
    revision = "0" * 40
    shutil.copytree(SAMPLES / "siglip", repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)


def read_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def write_model_and_export():
    save_model(load_model(SAMPLES / "model"), Path("model"), "fp16")
    precisions = ["--precision=fp32", "--precision=fp16", "--precision=int8"]
    run_capkit("export", "--model=model", "--out=export", "--weights", CHECKPOINT, *precisions)


def write_paused_run(scratch):
    """Fine-tune a model that has names on verbatim captions, so that the run has a scope. Return what it gives."""
    write_model_with_names(Path("model"), FeatureStore(SAMPLES / "features.h5"), Path("model_with_names"))
    Path("settings.toml").write_text(SETTINGS)
    photos = sorted(photo.name for photo in (SAMPLES / "photos").glob("*.png"))
    rows = [(name, text) for name in photos for colour, text in TAUGHT.items() if colour in name]
    with Path("taught.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])

    data = ["taught.csv", "--images", SAMPLES / "photos", "--features", SAMPLES / "features.h5"]
    train = ["train", *data, "--from=model_with_names", "--config=settings.toml"]
    run_capkit(*train, "--out=run", "--max-steps", PAUSED_AT)
    shutil.rmtree("run/tensorboard")  # its files are named after the machine
    shutil.rmtree("run/share")  # it is a copy of the model
    finished = shutil.copytree("run", scratch / "finished")
    run_capkit(*train, "--out", finished)

    captions = run_capkit("caption", SAMPLES / "photos", "--model=run", "--format=jsonl", "--runtime=torch")
    expected = {
        "run": {Path(row["image"]).name: [row["caption"], row["log_prob"]] for row in read_json_lines(captions)},
        "log": read_json_lines((finished / "log.jsonl").read_text()),
    }
    options = ["--no-meteor", "--runtime=torch"]
    for split in ("val", "test"):
        scores = scratch / f"{split}.jsonl"
        run_capkit("eval", *data, "--model=run", "--split", split, *options, "--per-image", scores)
        expected[split] = sorted(row["image"] for row in read_json_lines(scores.read_text()))
    return expected


def write_tables_and_sidecars():
    """Caption two photos with keywords, and correct each table's first caption as a person would."""
    Path("photos").mkdir()
    for name in ("00-red.png", "02-blue.png"):
        shutil.copy(SAMPLES / "photos" / name, "photos")
    caption = ["caption", "photos", "--model=model_with_names", "--runtime=torch"]
    run_capkit(*caption, "--xmp", "--sidecar")
    for table in (Path("table.csv"), Path("table.jsonl")):
        run_capkit(*caption, "--out", table, "--update")
        table.write_bytes(table.read_bytes().replace(b"a red square on grey", b"my own words", 1))


def write_samples(scratch):
    put_tower_in_hub_cache(scratch / "hub")
    os.environ.update(HF_HUB_CACHE=str(scratch / "hub"), HF_HUB_OFFLINE="1")
    os.environ.update(CAPKIT_CACHE=str(scratch / "cache"), CAPKIT_TRUST=str(scratch / "trusted.txt"))
    write_model_and_export()
    expected = write_paused_run(scratch)
    expected["model"] = json.loads((SAMPLES / "expected.json").read_text())["model"]
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    write_tables_and_sidecars()


def write_archive(name):
    if (ARCHIVES / f"{name}.tar.xz").exists():
        sys.exit(f"The samples of {name} exist already.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / name
        folder.mkdir()
        with chdir(folder):
            write_samples(Path(temporary))
        shutil.make_archive(ARCHIVES / name, "xztar", root_dir=temporary, base_dir=name)


if __name__ == "__main__":
    write_archive(sys.argv[1])
