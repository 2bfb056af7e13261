import contextlib
import io
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import hypothesis
import pytest

from capkit.cli.main import main
from capkit.utils.devices import gpus
from tests.formats.samples import STORED
from tests.windows import windows_faults

# Triton reads this when it is imported. Without a GPU its interpreter runs the kernels on CPU tensors.
os.environ.setdefault("TRITON_INTERPRET", "0" if gpus() else "1")
# The tests' models are too small for threads, and those of several pytest workers would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

SAMPLES = STORED / "release_0_2_0"
LATEST_SAMPLES = SAMPLES.with_name("release_0_3_0")  # the same model and its export, in today's formats

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start with the tests of the whole product. They are the longest, and one that came last would idle a worker."""
    items.sort(key=lambda item: item.path.parent != Path(__file__).parent)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpus():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    trust_file = tmp_path_factory.mktemp("trust") / "trusted.txt"
    with mock.patch.dict(os.environ, CAPKIT_CACHE=str(tmp_path_factory.mktemp("cache")), CAPKIT_TRUST=str(trust_file)):
        os.environ.pop("CAPKIT_MODEL", None)
        yield


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self.out

    def refused(self, *phrases):
        assert self.status == 2, self
        for phrase in phrases:
            assert str(phrase) in self.err


@pytest.fixture(scope="session")
def cli():
    """Run `capkit` in this process. An unexpected exception fails the test, as its traceback would a user."""

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch("sys.argv", ["capkit", *map(str, arguments)]),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as ending,
        ):
            main()
        return Outcome(ending.value.code or 0, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def toy_set(tmp_path_factory):
    from tests.support import write_toy_set

    return write_toy_set(tmp_path_factory.mktemp("toy set"))


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    from tests.support import write_tiny_siglip

    return write_tiny_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def toy_store(cli, toy_set, tiny_siglip, tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "features.h5"
    cli("extract", toy_set, "--out", store, "--weights", tiny_siglip, "--runtime=torch", "--device=cpu").succeeded()
    return store


@pytest.fixture(scope="session")
def train(cli, toy_set, toy_store):
    from tests.support import TINY_SETTINGS

    def run(out, *more):
        device = [] if any(str(option).startswith("--device") for option in more) else ["--device=cpu"]
        return cli("train", toy_set, "--features", toy_store, "--out", out, *device, *TINY_SETTINGS, *more)

    return run


@pytest.fixture(scope="session")
def toy_run(train, tmp_path_factory):
    train(run := tmp_path_factory.mktemp("run"), "--set=xe.epochs=16").succeeded()
    return run


@pytest.fixture(scope="session")
def toy_export_faults():
    """What Windows would have refused while `toy_export` was written."""
    return []


@pytest.fixture(scope="session")
def toy_export(cli, toy_run, toy_export_faults, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "toy"
    precisions = "--precision=fp16", "--precision=fp32", "--precision=int8"
    with windows_faults() as faults:
        cli("export", "--model", toy_run, "--out", folder, *precisions, "--max-batch=12").succeeded()
    toy_export_faults.extend(faults)
    return folder


@pytest.fixture(scope="session")
def sample_export():
    """A committed export, which needs no torch. It captions `sample_photos` by their colour. Do not write to it."""
    return LATEST_SAMPLES / "export"


@pytest.fixture(scope="session")
def oldest_export():
    """An export of capkit 0.1.0, which takes no decoding controls. Do not write to it."""
    return SAMPLES.parent / "version_1" / "export"


@pytest.fixture(scope="session")
def sample_photos():
    """48 coloured squares, named like 00-red.png, with captions.csv. Do not write to it."""
    return SAMPLES / "photos"


@pytest.fixture(scope="session")
def sample_model():
    """The model of `sample_export`. It needs `sample_weights` as --weights. Do not write to it."""
    return LATEST_SAMPLES / "model"


@pytest.fixture(scope="session")
def sample_store():
    """The features of `sample_photos`. Do not write to it."""
    return SAMPLES / "features.h5"


@pytest.fixture(scope="session")
def sample_weights():
    return SAMPLES / "siglip"
