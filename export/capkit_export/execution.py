"""Load a TensorRT engine, and bind it to addresses."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from capkit_export.engine import profiles
from capkit_export.tensorrt_api import TensorRT, TensorRTError, read_cache, write_cache

Tensor = tuple[str, str, tuple[int, ...], int]  # name, element type, shape, address


class Engine:
    """`kernel_cache` is where TensorRT-RTX keeps the kernels that it compiles when an engine first runs."""

    def __init__(self, trt: TensorRT, plan: Path, max_batch: int, kernel_cache: Path) -> None:
        self.trt, self.name, self.max_batch, self._kernel_cache = trt, plan.name, max_batch, kernel_cache
        # Each of these must outlive what is made from it.
        self._runtime = trt.require(trt.api.Runtime(trt.logger), "start")
        self._engine = trt.require(self._runtime.deserialize_cuda_engine(plan.read_bytes()), f"load {plan}")
        self._config = trt.require(self._engine.create_runtime_config(), "create a runtime configuration")
        self._config.set_execution_context_allocation_strategy(trt.api.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._kernels: Any = None
        if trt.is_rtx:
            # By default it would start on slow general kernels, and a CUDA graph would keep those for ever.
            eager = trt.api.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager
            self._kernels = trt.require(self._config.create_runtime_cache(), "create a runtime cache")
            if stored := read_cache(kernel_cache):
                self._kernels.deserialize(stored)  # a refused cache stays empty, which only costs time
            trt.require(self._config.set_runtime_cache(self._kernels), "use a runtime cache")
        self._contexts: list[Any] = []

    def __del__(self) -> None:
        for part in ("_contexts", "_config", "_kernels", "_engine", "_runtime"):
            self.__dict__.pop(part, None)

    @property
    def scratch_size(self) -> int:
        return max(1, int(self._engine.device_memory_size_v2))

    def save_kernels(self) -> None:
        if self._kernels is not None:
            write_cache(self._kernel_cache, self.trt.require(self._kernels.serialize(), "save its kernels"))

    def _require_names(self, names: Iterable[str]) -> None:
        own = {self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)}
        if differing := own ^ set(names):
            raise TensorRTError(f"{self.name} and its graph differ in {', '.join(sorted(map(str, differing)))}.")

    def bind(self, inputs: list[Tensor], outputs: list[Tensor], scratch: int, stream: int) -> Callable[[], None]:
        """A function that puts one run on the stream.

        Each has its own context: a CUDA graph captures a context's state, which may not change afterwards. Contexts
        can share `scratch`, since they run one after another.
        """
        trt, batch = self.trt, inputs[0][2][0]
        self._require_names(name for name, *_ in inputs + outputs)
        context = trt.require(self._engine.create_execution_context(self._config), f"make a context for {self.name}")
        self._contexts.append(context)
        profile = next(index for index, (_, _, most) in enumerate(profiles(self.max_batch)) if batch <= most)
        trt.require(context.set_optimization_profile_async(profile, stream), f"choose a profile for batch {batch}")
        context.set_device_memory(scratch, self.scratch_size)
        for name, _, shape, _ in inputs:
            trt.require(context.set_input_shape(name, shape), f"give {name} the shape {list(shape)}")
        for name, dtype, shape, address in inputs + outputs:
            found = self._engine.get_tensor_dtype(name), tuple(context.get_tensor_shape(name))
            if found != (getattr(trt.api, dtype), shape):  # it would write past the buffer
                raise TensorRTError(
                    f"{self.name} has {name} as {found[0]} {list(found[1])}, not {dtype} {list(shape)}."
                )
            trt.require(context.set_tensor_address(name, address), f"bind {name}")
        index = len(self._contexts) - 1

        def enqueue() -> None:
            trt.require(self._contexts[index].execute_async_v3(stream), f"run {self.name}")

        return enqueue
