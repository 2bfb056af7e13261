"""The `onnx` runtime: ONNX Runtime with every buffer on the device, and what a CPU does differently."""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import redirect_stdout, suppress
from itertools import pairwise
from typing import Any

import numpy as np

from capkit.artifacts.manifest import GraphFile
from capkit.config import Precision
from capkit.errors import CapkitError, OutOfMemoryError, UnavailableError
from capkit.runtime.backends.graph import Binding, Device, GraphRuntime, HostDevice, Launch, bytes_per_row
from capkit.runtime.interface import BEAM_STATE, Stage
from capkit.utils.cache import cache_folder, key_of
from capkit.utils.devices import cpu_features, require_driver_for
from capkit.utils.files import atomic
from capkit.utils.prefetch import usable_cores

REINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu, then install capkit again"

_INSTALL_CUDA = "It needs CUDA 13 and cuDNN 9: pip install 'onnxruntime-gpu[cuda,cudnn]', or pass --device cpu."
_CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_FATAL_ONLY = 4
# Packing an extractor's weights once, for its matmuls, takes longer than packing them on the fly for this many photos.
_MAX_PHOTOS_UNPACKED = 4
_WEIGHTS_FOLDER_OPTION = "session.model_external_initializers_file_folder_path"
# On a CPU, SkipLayerNormalization takes six times as long as the Add and LayerNormalization that it replaces.
_SLOW_CPU_FUSIONS = {"SkipLayerNormFusion"}
# ONNX's codes for element types. They are written out because importing `onnx` would slow down start-up.
_ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "bfloat16": 16}


def load_onnxruntime() -> Any:
    """Import ONNX Runtime, or say how to repair it."""
    try:
        import onnxruntime

        onnxruntime.set_default_logger_severity(_LOG_FATAL_ONLY)  # what goes wrong is raised, and need not be logged
    except (ImportError, AttributeError) as error:
        raise UnavailableError(f"ONNX Runtime does not load ({error}). Run: {REINSTALL}.") from None
    return onnxruntime


def _failure(action: str, device: str, error: Exception) -> CapkitError:
    """Turn one of ONNX Runtime's errors, which share no base class, into capkit's."""
    message = str(error).strip()
    if device != "cpu" and ("out of memory" in message or "Failed to allocate memory" in message):
        return OutOfMemoryError(device)
    if "cuDNN is unavailable" in message:
        return UnavailableError(f"ONNX Runtime cannot find cuDNN. {_INSTALL_CUDA}")
    return UnavailableError(f"ONNX Runtime cannot {action} on {device}: {message}")


class OnnxRuntime(GraphRuntime):
    """Runs each stage in its own session. On CUDA, every launch is the replay of a CUDA graph."""

    name = "onnx"
    cache_in_place = True  # ScatterND copies its input only when the output is elsewhere

    def __init__(
        self, graphs: Callable[[Stage], GraphFile], memory: Device, precision: Precision, max_batch: int
    ) -> None:
        super().__init__(graphs, memory, precision, max_batch)
        self._sessions: dict[Stage, Any] = {}
        self._graph_ids = itertools.count(1)
        self.api = load_onnxruntime()
        if memory.kind == "cuda":
            if _CUDA_PROVIDER not in self.api.get_available_providers():
                raise UnavailableError(f"This ONNX Runtime is the CPU build. For CUDA, run: {REINSTALL}.")
            require_driver_for("onnxruntime")
            with redirect_stdout(sys.stderr):  # it prints what it cannot find, which is no result
                self.api.preload_dlls()

    def __del__(self) -> None:
        self.close()  # before the memory and the stream that the sessions use are freed

    def close(self) -> None:
        """Close the sessions, which map their graphs' weights. Windows neither moves nor removes a mapped file."""
        self._launches.clear()
        self._sessions.clear()

    def _providers(self) -> list[Any]:
        if self.memory.kind == "cpu":
            return ["CPUExecutionProvider"]
        options = {
            "device_id": str(self.memory.index),
            "user_compute_stream": str(self.memory.stream),
            "enable_cuda_graph": "1",
            "use_tf32": "0",  # fp32 means the plain model's captions
        }
        return [(_CUDA_PROVIDER, options)]

    def _session_options(self, threads: int) -> Any:
        options = self.api.SessionOptions()
        options.intra_op_num_threads = threads
        # Each stage has its own threads, which would otherwise spin on the cores that the next stage needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # A thread that spins for longer gains nothing on idle cores, and on busy ones delays the thread it waits for.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "100")
        return options

    def _start_session(self, graph: GraphFile, options: Any, optimized: bytes | None = None) -> Any:
        """Load a graph, or else the `optimized` form of it that an earlier session saved."""
        if optimized:
            options.graph_optimization_level = self.api.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry(_WEIGHTS_FOLDER_OPTION, str(graph.path.parent))
        disabled = _SLOW_CPU_FUSIONS if self.memory.kind == "cpu" else None
        try:
            session = self.api.InferenceSession(
                optimized or graph.path, options, self._providers(), enable_fallback=0, disabled_optimizers=disabled
            )
        except Exception as error:
            raise _failure(f"load {graph.path}", self.device, error) from None
        if self.memory.kind == "cuda" and _CUDA_PROVIDER not in session.get_providers():
            raise UnavailableError(f"ONNX Runtime could not start CUDA, and would have used the CPU. {_INSTALL_CUDA}")
        return session

    def _open(self, stage: Stage, graph: GraphFile) -> None:
        # Left to itself, it would count all the machine's cores, even those denied to us.
        self._sessions[stage] = self._start_session(graph, self._session_options(usable_cores()))

    def _prepare(self, stage: Stage, inputs: list[Binding], outputs: list[Binding]) -> Launch:
        return self._launch_of(self._sessions[stage], stage, inputs, outputs)

    def _launch_of(self, session: Any, stage: Stage, inputs: list[Binding], outputs: list[Binding]) -> Launch:
        io_binding = session.io_binding()
        for name, dtype, shape, address in inputs:
            io_binding.bind_input(name, self.memory.kind, self.memory.index, _ELEMENT_TYPES[dtype], shape, address)
        for name, dtype, shape, address in outputs:
            io_binding.bind_output(name, self.memory.kind, self.memory.index, _ELEMENT_TYPES[dtype], shape, address)

        options = None  # with options that name no CUDA graph, ONNX Runtime throws and catches an error in each run
        if self.memory.kind == "cuda":
            options = self.api.RunOptions()
            # A CUDA graph holds shapes and addresses, so each set of them gets its own.
            options.add_run_config_entry("gpu_graph_id", str(next(self._graph_ids)))
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        device = self.device  # if `launch` held `self`, only the cycle collector could free its GPU memory

        def launch() -> None:
            try:
                session.run_with_iobinding(io_binding, options)
            except Exception as error:
                raise _failure(f"run the {stage}", device, error) from None

        return launch


def even_shares(rows: int, cores: int) -> list[range]:
    """Cut rows into one run for each core, or for each row if those are fewer. Their lengths differ by at most 1."""
    count = min(rows, cores)
    edges = [rows * index // count for index in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def _run_until_empty(queue: deque[Launch]) -> None:
    while True:
        try:
            launch = queue.popleft()
        except IndexError:
            return
        launch()


class OnnxCpuRuntime(OnnxRuntime):
    """Runs a large batch's photos side by side, each on one core, and a small batch's on all cores together.

    ONNX Runtime's own threads share out each operator. They leave the small ones to one core, and they wait for each
    other after every large one, so that a single busy core stalls them all. Whole photos need no such waits. Finished
    photos leave the batch.

    Each way needs its own session, with its own copy of the weights, so a session is opened only when it is needed.
    """

    memory: HostDevice

    def __init__(self, graphs: Callable[[Stage], GraphFile], precision: Precision, max_batch: int) -> None:
        self._sessions_by_threads: dict[tuple[Stage, int], Future[Any]] = {}
        self._row_launches: dict[tuple[Stage, int, range, int], Launch] = {}  # by stage, threads, rows and odd step
        super().__init__(graphs, HostDevice(), precision, max_batch)
        self._cores = usable_cores()
        self._helpers = ThreadPoolExecutor(self._cores, thread_name_prefix="capkit-core")  # they start when needed
        self._is_side_by_side = False
        self._searching: list[int] = []  # the photo in each row that the step still runs on
        self._retired_beams: dict[str, np.ndarray] = {}  # the whole batch's beams, as when a photo last left

    def close(self) -> None:
        wait(self._sessions_by_threads.values())
        self._row_launches.clear()
        self._sessions_by_threads.clear()

    def _is_large(self, batch: int) -> bool:
        return batch > 1 and 2 * batch > self._cores

    def _begin_batch(self, batch: int) -> None:
        # A small batch just after a large one is mostly the end of a folder, and not worth opening other sessions.
        is_remainder = self._is_large(self.batch) and not self._has_threaded_session()
        super()._begin_batch(batch)
        self._is_side_by_side = self._is_large(batch) or is_remainder

    def _has_threaded_session(self) -> bool:
        return any(threads > 1 for _, threads in self._sessions_by_threads)

    @property
    def _threads(self) -> int:
        """How many threads each of this batch's launches has."""
        return 1 if self._is_side_by_side else self._cores

    def _new_session(self, graph: GraphFile, threads: int, runs_seldom: bool = False) -> Any:
        """Load a graph. Optimising it takes half of that time, so the result is kept in the cache for the next process.

        That is done for int8, whose optimised graphs are small, because they still read nearly all the same weights.
        """
        if self.precision == "int8" and graph.digest:
            file = cache_folder() / "optimized" / key_of(graph.digest, self.api.__version__, cpu_features())
            with suppress(Exception):  # the cache is damaged or out of reach. A fault of the graph is raised below
                options = self._session_options(threads)
                if file.is_file():
                    optimized = file.read_bytes()
                    if runs_seldom and b"MatMulNBits" not in optimized:  # only that operator's results would change
                        options.add_session_config_entry("session.disable_prepacking", "1")
                    return self._start_session(graph, options, optimized)
                with atomic(file) as temporary:
                    options.optimized_model_filepath = str(temporary)
                    return self._start_session(graph, options)
        return self._start_session(graph, self._session_options(threads))

    def load_in_background(self, stages: Sequence[Stage], photos: int) -> None:
        """Begin to open the sessions for the first batch of so many photos, while those are still being decoded."""
        threads = 1 if self._is_large(min(photos, self.max_batch)) else self._cores
        for stage in stages:
            graph = self._find_graph(stage)
            runs_seldom = stage == "extractor" and photos <= _MAX_PHOTOS_UNPACKED
            opening = self._helpers.submit(self._new_session, graph, threads, runs_seldom)
            self._sessions_by_threads[stage, threads] = opening

    def _session(self, stage: Stage, graph: GraphFile) -> Any:
        key = (stage, self._threads)
        if key not in self._sessions_by_threads:
            opened: Future[Any] = Future()
            opened.set_result(self._new_session(graph, self._threads))
            self._sessions_by_threads[key] = opened
        return self._sessions_by_threads[key].result()

    def _open(self, stage: Stage, graph: GraphFile) -> None:
        self._session(stage, graph)

    def _shares(self, stage: Stage) -> list[range]:
        """Return the rows of each launch of a stage.

        A step has only a few rows of arithmetic for each photo, so a core takes many photos for each pass over the
        weights. In the other stages one photo is enough, fits the core's cache, and lets a free core take the next.
        The extractor never gets more than one, so on no CPU can the rest of its batch change a photo's rounding.
        """
        rows = len(self._searching)
        if not self._is_side_by_side and stage != "extractor":
            return [range(rows)]
        return even_shares(rows, self._cores if stage == "step" else rows)

    def _launch_on_rows(self, stage: Stage, rows: range) -> Launch:
        key = (stage, self._threads, rows, self._steps % 2)
        if key not in self._row_launches:
            graph = self._graphs[stage]
            inputs = self._bind(graph.inputs, len(rows), rows.start)
            outputs = self._bind(graph.outputs, len(rows), rows.start)
            self._row_launches[key] = self._launch_of(self._session(stage, graph), stage, inputs, outputs)
        return self._row_launches[key]

    def _run_side_by_side(self, launches: Sequence[Launch]) -> None:
        """Run the launches on this thread and on helpers. Nothing is still running when it returns or raises."""
        queue = deque(launches)
        helper_count = min(len(launches), self._cores) - 1
        helpers = [self._helpers.submit(_run_until_empty, queue) for _ in range(helper_count)]
        try:
            _run_until_empty(queue)
        finally:
            queue.clear()
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()

    def _launch(self, stage: Stage) -> None:
        if stage != "step":
            self._searching = list(range(self.batch))
            self._retired_beams = {}
        launches = [self._launch_on_rows(stage, rows) for rows in self._shares(stage)]
        if self._is_side_by_side and len(launches) > 1:
            self._run_side_by_side(launches)
            return
        for launch in launches:
            launch()

    def _copy_row(self, source: int, target: int) -> None:
        """Copy all that the step knows of a photo from one row to another."""
        for spec in self._graphs["step"].inputs:
            size = bytes_per_row(spec)
            address = self._address(spec.name)
            self.memory.copy(address + source * size, address + target * size, size)

    def retire(self, is_done: np.ndarray) -> None:
        """Keep these photos' beams aside, and fill their rows with the last of the photos that are still searched."""
        done_rows = np.flatnonzero(is_done[self._searching]).tolist()
        if not done_rows:
            return
        self._retired_beams = dict(zip(BEAM_STATE, self.read(*BEAM_STATE), strict=True))
        for row in reversed(done_rows):
            last_photo = self._searching.pop()
            last_row = len(self._searching)
            if row < last_row:
                self._copy_row(last_row, row)
                self._searching[row] = last_photo

    def _in_photo_order(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name not in self._retired_beams:
            return rows
        by_photo = self._retired_beams[name].copy()
        by_photo[self._searching] = rows[: len(self._searching)]
        return by_photo

    def read(self, *names: str) -> list[np.ndarray]:
        return [self._in_photo_order(name, rows) for name, rows in zip(names, super().read(*names), strict=True)]

    def finished(self) -> np.ndarray:
        return self._in_photo_order("finished", super().finished())
