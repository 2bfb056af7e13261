"""Sharing a batch between cores, and letting finished photos leave it, change no result."""

import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest

from capkit.artifacts.manifest import Export
from capkit.decoding.search import best_has_ended, run_search
from capkit.errors import CapkitError
from capkit.features import random_features, take
from capkit.runtime.backends.onnx import OnnxCpuRuntime, even_shares
from capkit.runtime.interface import BEAM_STATE
from tests.support import all_have_ended

PHOTOS = 7


@pytest.fixture(scope="module")
def export(sample_export):
    return Export.read(sample_export)


def open_on(export, cores):
    with mock.patch("capkit.runtime.backends.onnx.usable_cores", return_value=cores):
        return OnnxCpuRuntime(partial(export.graph, "fp32"), "fp32", PHOTOS)


def give_photos(runtime, export, rows=slice(None)):
    sources = export.manifest.model.sources
    runtime.give_features(take(random_features(sources, PHOTOS), rows), sources)


def beams_after_each_step(export, photo):
    runtime = open_on(export, cores=1)
    give_photos(runtime, export, slice(photo, photo + 1))
    runtime.encode()
    history = []
    for _ in range(export.manifest.model.architecture.max_length):
        runtime.step()
        history.append(runtime.read(*BEAM_STATE))
    return history


@pytest.fixture(scope="module")
def alone(export):
    """For each photo and step, its beams when it is searched alone."""
    return [beams_after_each_step(export, photo) for photo in range(PHOTOS)]


def test_shares_cover_every_row_once():
    assert even_shares(7, 3) == [range(2), range(2, 4), range(4, 7)]
    assert even_shares(2, 8) == [range(1), range(1, 2)]


@pytest.mark.parametrize("cores", [1, 3, 8])
def test_each_photo_keeps_the_beams_that_it_left_with(export, alone, cores):
    runtime = open_on(export, cores)
    give_photos(runtime, export)
    for last_steps in ([0, 4, 1, 4, 2, 3, 0], [4, 3, 2, 2, 1, 0, 4]):  # the second search must start afresh
        runtime.encode()
        for step in range(5):
            runtime.step()
            np.testing.assert_array_equal(runtime.finished(), runtime.read("finished")[0])
            if step < 4:
                runtime.retire(np.array(last_steps) <= step)
        beams = runtime.read(*BEAM_STATE)
        for photo, last_step in enumerate(last_steps):
            for found, expected in zip(beams, alone[photo][last_step], strict=True):
                np.testing.assert_allclose(found[photo], expected[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("all_beams", [False, True])
def test_a_search_stops_each_photo_when_it_is_done(export, all_beams):
    """The sample's captions all have one length, so its beams are said to end at other steps, the best one first."""
    ends = np.array([1, 4, 2, 2, 5, 3, 1])[:, None] + (np.arange(export.manifest.beam) > 0)
    runtime = open_on(export, cores=2)
    runtime.finished = lambda: runtime.read("position")[0][:, None] >= ends
    give_photos(runtime, export)
    run_search(runtime, export.manifest.model.architecture.max_length, all_have_ended if all_beams else best_has_ended)
    np.testing.assert_array_equal(runtime.read("position")[0], ends[:, -1 if all_beams else 0])


def test_the_end_of_a_folder_opens_no_second_session_but_lone_photos_do(export):
    runtime = open_on(export, cores=2)
    with mock.patch.object(runtime, "_new_session", wraps=runtime._new_session) as opened:
        threads_after_each_batch = []
        for batch in (PHOTOS, 1, 1, PHOTOS, 1):
            give_photos(runtime, export, slice(batch))
            runtime.encode()
            threads_after_each_batch.append([call.args[1] for call in opened.call_args_list])
    assert threads_after_each_batch == [[1], [1], [1, 2], [1, 2], [1, 2]]


def test_an_error_on_another_core_reaches_the_caller(export):
    caller = threading.current_thread()
    both_started = threading.Barrier(2, timeout=10)

    def launch():
        both_started.wait()
        if threading.current_thread() is not caller:
            raise CapkitError("out of order")

    with pytest.raises(CapkitError, match="out of order"):
        open_on(export, cores=2)._run_side_by_side([launch, launch])
