"""What makes the CPU's sessions open sooner changes no result."""

from functools import partial
from unittest import mock

import pytest

from capkit.artifacts.manifest import Export
from capkit.decoding.search import run_search
from capkit.runtime.backends.onnx import OnnxCpuRuntime
from tests.runtime.test_onnx_cpu import PHOTOS, give_photos, open_on


@pytest.fixture(scope="module")
def export(sample_export):
    return Export.read(sample_export)


def test_sessions_that_open_in_the_background_are_those_that_the_batch_uses(export):
    runtime = open_on(export, cores=2)
    with mock.patch.object(runtime, "_new_session", wraps=runtime._new_session) as opened:
        runtime.load_in_background(["encoder", "step"], PHOTOS)
        give_photos(runtime, export)
        run_search(runtime, export.manifest.model.architecture.max_length)
    assert [call.args[1] for call in opened.call_args_list] == [1, 1]


def test_an_optimised_graph_is_kept_and_changes_no_result(export, tmp_path, monkeypatch):
    def scores():
        runtime = OnnxCpuRuntime(partial(export.graph, "int8"), "int8", PHOTOS)
        give_photos(runtime, export)
        with mock.patch.object(runtime, "_start_session", wraps=runtime._start_session) as started:
            run_search(runtime, export.manifest.model.architecture.max_length)
        return runtime.read("scores")[0].tolist(), [len(call.args) == 3 for call in started.call_args_list]

    monkeypatch.setenv("CAPKIT_CACHE", str(tmp_path))
    expected, was_optimised = scores()
    assert not any(was_optimised)
    found, was_optimised = scores()
    assert found == expected
    assert all(was_optimised)
    for file in (tmp_path / "optimized").iterdir():
        file.write_bytes(b"damaged")
    assert scores()[0] == expected
