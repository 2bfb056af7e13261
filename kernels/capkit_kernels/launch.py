"""One description of a kernel call, which can be run now or compiled for a GPU that is not here."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_TRITON_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "u1",
}


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[torch.Tensor | int, ...]  # in the kernel's order; its constants follow them
    constants: dict[str, Any]
    warps: int = 4
    stages: int = 3

    def _chaining(self, capability: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The constants and options. From sm90 on, a kernel that takes `chained` is a programmatic dependent launch."""
        options = {"num_warps": self.warps, "num_stages": self.stages}
        if "chained" not in self.kernel.arg_names:
            return self.constants, options
        chained = capability >= 90
        return self.constants | {"chained": chained}, options | ({"launch_pdl": True} if chained else {})

    def __call__(self) -> None:
        first = self.arguments[0]
        on_gpu = isinstance(first, torch.Tensor) and first.is_cuda
        major, minor = torch.cuda.get_device_capability() if on_gpu else (0, 0)
        constants, options = self._chaining(10 * major + minor)
        self.kernel[self.grid](*self.arguments, **constants, **options)

    def compile(self, capability: int) -> Any:
        """Compile for any values of the integer arguments, and for pointers aligned to 16 bytes."""
        constants, options = self._chaining(capability)
        types = [f"*{_TRITON_TYPES[a.dtype]}" if isinstance(a, torch.Tensor) else "i32" for a in self.arguments]
        signature = dict(zip(self.kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind.startswith("*")}
        source = ASTSource(self.kernel, signature, constants, aligned)
        return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
