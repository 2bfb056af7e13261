"""How batches reach a GPU, against the CUDA double, whose stream runs only when somebody waits for it."""

import ctypes
import gc
import threading
from unittest import mock

import numpy as np
import pytest

import capkit
from tests.doubles import cuda_runtime
from tests.doubles.gpu_runtime import double_device, load_on_the_double


@pytest.fixture(scope="module")
def photos(sample_photos):
    """Red, blue and yellow by turns. The sample model does not know green."""
    return [photo for photo in sorted(sample_photos.glob("*.png")) if "green" not in photo.name]


@pytest.fixture
def model(sample_export):
    return load_on_the_double(sample_export, max_batch=3)


def expected_text(photo):
    return f"a {photo.stem.partition('-')[2]} square on grey"


def test_every_caller_shares_the_models_one_thread(model, photos):
    texts = {}

    def caption(photo):
        texts[photo] = model.caption(photo).text
        model.features(photo)

    callers = [threading.Thread(target=caption, args=[photo]) for photo in photos[:5]]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    caption(photos[5])
    assert texts == {photo: expected_text(photo) for photo in photos[:6]}
    [model_thread] = model.runtime.threads
    assert model_thread not in (*callers, threading.current_thread())


def test_the_models_thread_ends_with_the_model(sample_export):
    model = load_on_the_double(sample_export, max_batch=1).warm_up()
    [model_thread] = model.runtime.threads
    del model
    gc.collect()
    model_thread.join(timeout=30)
    assert not model_thread.is_alive()


def test_a_failure_on_the_models_thread_reaches_the_caller_and_the_model_goes_on(model, photos):
    with (
        mock.patch.object(model.runtime, "step", side_effect=capkit.CapkitError("the GPU fell off the bus")),
        pytest.raises(capkit.CapkitError, match="fell off"),
    ):
        model.caption(photos[0])
    assert model.caption(photos[1]).text == expected_text(photos[1])


def test_a_batch_copies_only_through_pinned_memory_and_waits_for_the_stream_once(model, photos):
    model.warm_up([3])
    cuda_runtime.calls.clear()
    words = max(len(caption.words) for caption in model.caption(photos[:3]))
    steps = words + 2  # the end token, and one more while the host learns of it
    assert +cuda_runtime.calls == {
        "copy from pinned memory": 1,
        "copy to pinned memory": steps + 3,  # which beams have ended; then tokens, log-probabilities and scores
        "wait for the stream": 1,
    }


def test_a_stream_keeps_its_order_and_its_errors(model, photos, sample_export):
    inputs = [*photos[:7], b"not a photo", *photos[7:17]]
    outcomes = list(model.stream(inputs))
    assert isinstance(outcomes.pop(7), capkit.PhotoError)
    on_cpu = capkit.load(sample_export, device="cpu", precision="fp32").caption(photos[:17])
    assert [caption.text for caption in outcomes] == [expected_text(photo) for photo in photos[:17]]
    assert [caption.log_prob for caption in outcomes] == pytest.approx([c.log_prob for c in on_cpu], abs=1e-4)


def test_the_next_batch_is_made_ready_while_the_gpu_has_work(model, photos):
    """The first batch is held back until all three are queued, as they would be behind a busy GPU."""
    memory = model.runtime.memory
    stream = cuda_runtime.streams[memory.stream]
    queued = threading.Semaphore(0)
    gpu_was_busy = []

    def search(*arguments, real=model._search):
        future = real(*arguments)
        queued.release()
        return future

    def prefetch(arrays, real=memory.prefetch):
        if not gpu_was_busy:
            assert all(queued.acquire(timeout=30) for _ in range(3))
        gpu_was_busy.append(bool(stream.pending))
        real(arrays)

    model.warm_up([3])
    with mock.patch.object(model, "_search", search), mock.patch.object(memory, "prefetch", prefetch):
        texts = [caption.text for caption in model.stream(photos[:9])]
    assert texts == [expected_text(photo) for photo in photos[:9]]
    assert gpu_was_busy == [False, True, True]  # each batch is copied once, and only the first holds the GPU up


def read_bytes(device, address, count):
    array = np.empty(count, np.uint8)
    device.download({address: array})
    return array.tolist()


def test_uploads_that_queue_up_do_not_overwrite_each_other():
    device = double_device()
    array = np.zeros(5000, np.uint8)
    addresses = [device.allocate(5000) for _ in range(5)]
    for value, address in enumerate(addresses, 1):
        array.fill(value)
        device.upload({address: array[: 1000 * value]})
    for value, address in enumerate(addresses, 1):
        assert read_bytes(device, address, 1000 * value) == [value] * 1000 * value


def test_a_prefetch_that_goes_unused_changes_nothing():
    device = double_device()
    address = device.allocate(4)
    hinted = np.full(4, 1, np.uint8)
    device.prefetch([hinted])
    device.upload({address: np.full(4, 2, np.uint8)})
    assert read_bytes(device, address, 4) == [2] * 4
    hinted.fill(3)
    device.upload({address: hinted})
    device.synchronize()
    assert ctypes.string_at(address, 4) == bytes([3] * 4)
