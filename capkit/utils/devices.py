"""Find the NVIDIA GPUs, choose a device, and check that the installed libraries suit the driver.

Everything here but `torch_device` and `has_bf16` asks the driver directly, so it is quick and needs no torch.
"""

import ctypes
import importlib.util
import logging
import re
import runpy
import sys
import warnings
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from capkit.errors import CapkitError, UnavailableError

log = logging.getLogger(__name__)

CudaLibrary = Literal["torch", "cuda-bindings", "onnxruntime", "tensorrt", "tensorrt_rtx"]

# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76

# The first driver release that runs each major version of CUDA, which is all the versions that capkit supports.
_FIRST_DRIVER = {12: 525, 13: 580}

# What to do when a library was built for CUDA 13 and the driver runs CUDA 12.
_FIX_FOR_CUDA_12: dict[CudaLibrary, str] = {
    "torch": (
        "Install torch's CUDA 12 build: "
        "pip install uv && uv pip install --torch-backend=cu126 "
        "--reinstall-package torch --reinstall-package torchvision torch torchvision"
    ),
    "cuda-bindings": "Install the CUDA 12 bindings: pip install 'cuda-bindings>=12.9.4,<13'",
    "onnxruntime": "Use --runtime trt, --runtime fused (for a model, not an export) or --device cpu",
    "tensorrt": (
        "Install its CUDA 12 build: "
        "pip uninstall -y tensorrt tensorrt-cu13 tensorrt-cu13-bindings tensorrt-cu13-libs && "
        "pip install tensorrt-cu12"
    ),
    "tensorrt_rtx": (
        "Install TensorRT's CUDA 12 build in its place: "
        "pip uninstall -y tensorrt-rtx-cu13 tensorrt-rtx-cu13-bindings tensorrt-rtx-cu13-libs && "
        "pip install tensorrt-cu12"
    ),
}


class Gpu(NamedTuple):
    """An NVIDIA GPU, as its driver describes it."""

    name: str
    capability: int  # 80 for an A100


class CudaVersion(NamedTuple):
    """A version of CUDA, such as 12.4."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@cache
def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _describe_gpu(driver: ctypes.CDLL, index: int) -> Gpu:
    device = ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), index)
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    major = ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    minor = ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), 10 * major.value + minor.value)


@cache
def _ask_driver() -> tuple[Gpu, ...]:
    driver = _load_driver()
    count = ctypes.c_int()
    # Each call returns 0 on success.
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(_describe_gpu(driver, index) for index in range(count.value))


def gpus() -> tuple[Gpu, ...]:
    """List the GPUs that this process may use, in CUDA's order."""
    return _ask_driver()


def driver_cuda_version() -> CudaVersion | None:
    """Return the newest CUDA version that the driver runs, as `nvidia-smi` shows it. None without a driver."""
    driver = _load_driver()
    version = ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return CudaVersion(version.value // 1000, version.value % 1000 // 10)  # 12040 is 12.4


def _installed_version(distribution: str) -> str | None:
    import importlib.metadata  # it is slow to import, and a CPU never gets here

    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _build_constant(package: str, file: str, name: str) -> str | None:
    """Read a constant from one of a package's generated files, without the seconds that importing it takes."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).parent / file
    return runpy.run_path(str(path)).get(name) if path.is_file() else None


def built_for_cuda(library: CudaLibrary) -> int | None:
    """Return the major CUDA version of the installed library. None if it is missing or was built without CUDA."""
    if library == "torch":
        version = _build_constant("torch", "version.py", "cuda")
    elif library == "onnxruntime":
        version = _build_constant("onnxruntime", "capi/build_and_package_info.py", "cuda_version")
    elif library == "cuda-bindings":
        version = _installed_version(library)
    else:  # TensorRT's wheels carry the CUDA version in their names
        installed = [major for major in _FIRST_DRIVER if _installed_version(f"{library}-cu{major}-bindings")]
        return max(installed, default=None)
    return int(version.partition(".")[0]) if version else None


def driver_problem(library: CudaLibrary) -> str | None:
    """Say why the driver cannot run the installed build of a library, and how to fix that. None if it can.

    A driver runs whatever was built for its own major version of CUDA or an older one. With no driver or no such
    library there is no mismatch, so the answer is None: the caller reports what is missing.
    """
    driver = driver_cuda_version()
    if driver is None:
        return None
    needed = built_for_cuda(library)
    if needed is None or needed <= driver.major:
        return None
    cause = f"The installed {library} needs CUDA {needed}, and this machine's driver runs up to CUDA {driver}."
    release = f"{_FIRST_DRIVER[needed]} or newer" if needed in _FIRST_DRIVER else f"one that runs CUDA {needed}"
    if driver.major == 12:
        return f"{cause} {_FIX_FOR_CUDA_12[library]} (or update NVIDIA's driver to {release})."
    return f"{cause} Update NVIDIA's driver to {release}."


def require_driver_for(*libraries: CudaLibrary) -> None:
    """Raise an UnavailableError that names every fix, unless the driver can run all of these libraries."""
    problems = [problem for problem in map(driver_problem, libraries) if problem]
    if problems:
        raise UnavailableError("\n".join(problems))


def resolve_device(device: str | None) -> str:
    """Turn the user's choice into `cpu` or `cuda:N`. By default it is the first GPU, if there is one."""
    if device is None or device == "auto":
        return "cuda:0" if gpus() else "cpu"
    if device == "cpu":
        return device
    match = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not match:
        raise CapkitError(f"There is no device named {device!r}. Use cpu, cuda or cuda:N.")
    index = int(match[1] or 0)
    if index >= len(gpus()):
        found = f"only {len(gpus())}" if gpus() else "no NVIDIA GPU or driver"
        raise UnavailableError(f"Cannot use {device}: this machine has {found}. Leave out --device.")
    return f"cuda:{index}"


def gpu_index(device: str) -> int:
    """Return the N of a resolved `cuda:N`."""
    return int(device.removeprefix("cuda:"))


def _torch_problem() -> str | None:
    """Say why torch cannot use the GPU, and how to fix that. None if it can."""
    mismatch = driver_problem("torch")
    if mismatch:
        return mismatch
    import torch

    if torch.cuda.is_available():
        return None
    return f"torch {torch.__version__} cannot use this GPU. Install a build for its driver's CUDA version."


def torch_device(device: str | None) -> str:
    """Resolve a device for torch. If torch cannot use the GPU, one that was named is refused; else the CPU is used."""
    resolved = resolve_device(device)
    problem = None if resolved == "cpu" else _torch_problem()
    if problem is None:
        return resolved
    if device not in (None, "auto"):
        raise UnavailableError(problem)
    log.warning("Using the CPU. %s", problem)
    # The first backward pass looks for a GPU even on the CPU, and would say the same again without the fix.
    warnings.filterwarnings("ignore", "CUDA initialization: The NVIDIA driver on your system is too old")
    return "cpu"


def has_bf16(device: str) -> bool:
    """Say whether torch's bfloat16 matmuls are fast on a device."""
    import torch

    if device == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_features() -> list[str]:
    """Return the names of this CPU's instruction sets, as `numpy.show_runtime` prints them."""
    from numpy._core._multiarray_umath import __cpu_features__

    return [name for name, is_present in __cpu_features__.items() if is_present]


def has_fast_int8() -> bool:
    """Say whether this CPU has wide int8 multiplications: x86 with AVX2, or ARM with dot products."""
    return any(name in cpu_features() for name in ("AVX2", "ASIMDDP"))
