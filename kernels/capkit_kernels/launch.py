"""One description of a kernel call, which can be run now or compiled for a GPU that is not here."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

# What one block may use, in bytes, by compute capability.
SHARED_MEMORY_LIMITS = {80: 163 * 1024, 90: 227 * 1024}

_TRITON_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "i1",
}


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[torch.Tensor | int, ...]  # in the kernel's order; its constants follow them
    constants: dict[str, Any]
    warps: int = 4
    stages: int = 3

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants, num_warps=self.warps, num_stages=self.stages)

    def compile(self, capability: int) -> Any:
        """Compile for any values of the integer arguments, and for pointers aligned to 16 bytes."""
        types = [f"*{_TRITON_TYPES[a.dtype]}" if isinstance(a, torch.Tensor) else "i32" for a in self.arguments]
        signature = dict(zip(self.kernel.arg_names, types + ["constexpr"] * len(self.constants), strict=True))
        aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind.startswith("*")}
        return triton.compile(
            ASTSource(self.kernel, signature, self.constants, aligned),
            target=GPUTarget("cuda", capability, 32),
            options={"num_warps": self.warps, "num_stages": self.stages},
        )
