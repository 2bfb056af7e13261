"""Models travel by name: a run's `share/` folder goes up with `hf upload`, and `hf:OWNER/NAME` brings it down."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub.constants
import pytest

import capkit
from capkit.hub import download_model
from tests.conftest import SAMPLES
from tests.doubles.hub import running_hub

PHOTO = SAMPLES / "photos" / "00-red.png"
CAPTION = "a red square on grey"


def files_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub, to which the client is pointed without its token, and an empty cache."""
    with running_hub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "client"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("CAPKIT_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        yield hub


def caption(cli, *options):
    return cli("caption", PHOTO, "--device=cpu", *options)


def test_an_export_brings_only_the_graphs_that_run_and_then_works_without_the_hub(cli, hub, sample_export, monkeypatch):
    commit = hub.commit("me/squares", files_of(sample_export) | {"setup.py": b"raise SystemExit(1)"})
    assert CAPTION in caption(cli, "--model=hf:me/squares", "--precision=fp32").succeeded()
    graphs = [f"fp32/{stage}.{kind}" for stage in ("encoder", "extractor", "step") for kind in ("onnx", "weights")]
    assert sorted(hub.downloads) == [*graphs, "manifest.json"]

    hub.is_up = False
    monkeypatch.setenv("CAPKIT_MODEL", "hf:me/squares")
    outcome = caption(cli, "--precision=fp32")
    assert CAPTION in outcome.succeeded()
    assert commit in outcome.err

    hub.requests.clear()
    assert capkit.load(f"hf:me/squares@{commit}", device="cpu", precision="fp32").caption(PHOTO).text == CAPTION
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    caption(cli, "--precision=int8").refused("int8/", "HF_HUB_OFFLINE")
    assert hub.requests == []


def test_each_command_takes_a_name(cli, hub, sample_export, sample_photos):
    hub.commit("me/squares", files_of(sample_export))
    name = "hf:me/squares@main"
    scoring = ["--device=cpu", "--no-meteor", "--json"]
    scores = json.loads(cli("eval", sample_photos, "--model", name, *scoring).succeeded())["scores"]
    comparison = json.loads(cli("compare", name, sample_export, "--data", sample_photos, *scoring).succeeded())
    assert comparison["a"] == name
    assert comparison["metrics"]["CIDEr"]["b"] == scores["CIDEr"] > 0
    cli("bench", "latency", "--model", name, "--device=cpu", "--seconds=0").succeeded()
    cli("export", "--model", name, "--out=copy").succeeded()
    assert CAPTION in caption(cli, "--model=copy").succeeded()


def test_a_branch_is_followed_and_a_commit_stays(hub, sample_model):
    files = files_of(sample_model)
    first = hub.commit("me/squares", files | {"checkpoint.safetensors": b"large", "code.py": b""})
    hub.commit("me/squares", files | {"model.safetensors": b"proposed"}, "refs/pr/1")
    download_model("hf:me/squares")
    assert hub.downloads == ["config.json", "model.safetensors"]

    hub.commit("me/squares", files | {"model.safetensors": b"newer"})
    expected = {"": b"newer", f"@{first}": files["model.safetensors"], "@refs/pr/1": b"proposed"}
    for hub.is_up in (True, False):
        for revision, weights in expected.items():
            assert (download_model(f"hf:me/squares{revision}") / "model.safetensors").read_bytes() == weights


def test_what_is_no_name_on_the_hub_is_never_sent_there(cli, hub, sample_export, tmp_path):
    caption(cli, "--model=me/squares").refused("no such folder", "hf:OWNER/NAME")
    for name in ("hf:squares", "hf:../squares", "hf:me/squares/more", "hf:me/squares@", "hf:me/.."):
        caption(cli, "--model", name).refused("hf:OWNER/NAME")
    shutil.copytree(sample_export, tmp_path / "hf:me" / "squares")
    assert CAPTION in caption(cli, "--model=hf:me/squares").succeeded()
    assert hub.requests == []


def test_each_failure_names_its_cause(cli, hub, sample_export):
    hub.commit("me/other", {"config.json": b'{"model_type": "bert"}', "model.safetensors": b"large"})
    hub.commit("me/empty", {"README.md": b""})
    caption(cli, "--model=hf:me/absent").refused("me/absent", "private")
    caption(cli, "--model=hf:me/other@v9").refused("v9", "not been uploaded")
    caption(cli, "--model=hf:me/empty").refused("not a capkit model")
    caption(cli, "--model=hf:me/other").refused("me/other", "not written by capkit")
    assert hub.downloads == ["config.json"]

    files = files_of(sample_export)
    hub.commit("me/part", {"manifest.json": files["manifest.json"]})
    hub.commit("me/changed", files | {"fp32/step.weights": files["fp32/step.weights"][::-1]})
    caption(cli, "--model=hf:me/part").refused("not been uploaded")
    caption(cli, "--model=hf:me/changed", "--precision=fp32").refused("step.weights", "manifest.json")
    hub.is_up = False
    caption(cli, "--model=hf:me/new").refused("Cannot get me/new")


def test_the_checkpoint_that_a_model_names_still_needs_consent(cli, hub, sample_model):
    files = files_of(sample_model)
    config = json.loads(files["config.json"])
    config["extractor"]["parts"][0]["checkpoint"] = "stranger/tower"
    hub.commit("me/squares", files | {"config.json": json.dumps(config).encode()})
    caption(cli, "--model=hf:me/squares", "--runtime=torch").refused("stranger/tower", "--weights")
    assert not any("stranger" in path for path in hub.requests)


def hf_upload(hub, home, *arguments):
    """Run the real command, with no token, and with its reports and its look for updates turned off."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(home)}
    environment |= {f"HF_HUB_DISABLE_{what}": "1" for what in ("TELEMETRY", "UPDATE_CHECK", "XET", "IMPLICIT_TOKEN")}
    subprocess.run([sys.executable, "-m", "huggingface_hub.cli.hf", "upload", *arguments], env=environment, check=True)


@pytest.mark.slow
def test_a_run_is_published_with_nothing_private_and_can_be_trained_on(cli, hub, tmp_path, sample_photos):
    weights = ["--weights", SAMPLES / "siglip"]
    training = ["train", sample_photos, "--features", SAMPLES / "features.h5", *weights, "--device=cpu"]
    first_run = [*training, "--config", SAMPLES / "settings.toml", "--out=run"]
    cli(*first_run, "--max-steps=5").succeeded()
    card = tmp_path / "run" / "share" / "README.md"
    card.write_bytes(card.read_bytes().replace(b"---\n", b"---\nlicense: mit\n", 1) + b"From caf\xc3\xa9 photos.\r\n")
    cli(*first_run, "--max-steps=10").succeeded()

    hf_upload(hub, tmp_path / "home", "me/squares", "run/share")
    _, files = hub.revisions["me/squares"]["main"]
    assert sorted(files) == ["README.md", "config.json", "model.safetensors"]
    assert files["model.safetensors"] == (tmp_path / "run" / "model.safetensors").read_bytes()
    assert str(SAMPLES) in (tmp_path / "run" / "config.json").read_text()
    for private in (str(SAMPLES), str(tmp_path), ".png"):
        assert private.encode() not in b"".join(files.values())
    published_card = huggingface_hub.ModelCard(files["README.md"].decode())
    assert (published_card.data.license, published_card.data.library_name) == ("mit", "capkit")
    for phrase in ("From café photos.", "| Steps | 10 of ", "| Parameters | 0.05 M |", capkit.__version__):
        assert published_card.text.count(phrase) == 1

    by_name, by_folder = (
        capkit.load(model, "torch", device="cpu", weights=weights[1]).caption(PHOTO).log_prob
        for model in ("hf:me/squares", "run")
    )
    assert by_name == by_folder
    cli(*training, "--from=hf:me/squares", "--out=next", "--max-steps=1").succeeded()
