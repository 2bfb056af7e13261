"""Read and write a model folder, which holds `config.json` and `model.safetensors`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from capkit.config import CONFIG_FILE, TUNED, WEIGHTS_FILE, ModelConfig, read_config
from capkit.errors import CapkitError
from capkit.models.captioner import Captioner
from capkit.utils.files import atomic, write_json

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], notes: dict[str, str] | None = None) -> None:
    """Write a safetensors file atomically, with `notes` as its metadata."""
    with atomic(path) as temporary:
        # `save_file` would make the file readable by its owner alone.
        temporary.write_bytes(safetensors.torch.save(tensors, notes))


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except safetensors.SafetensorError as error:
        raise CapkitError(f"{path} is damaged or cut off ({error}). Copy it again.") from None


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Read all tensors of a safetensors file."""
    with _naming_damage(path):
        return safetensors.torch.load_file(path)


def read_notes(path: Path) -> dict[str, str]:
    """Read a safetensors file's metadata, without its tensors."""
    with _naming_damage(path), safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def save_model(model: Captioner, folder: Path, precision: str = "fp32", notes: dict[str, str] | None = None) -> None:
    """Write a model folder, with the weights rounded to `precision`."""
    write_json(folder / CONFIG_FILE, model.config)
    weights = {}
    for name, tensor in model.state_dict().items():
        # Tuning moves an extractor's weights by less than half precision can hold.
        dtype = torch.float32 if name.startswith(TUNED) else DTYPES[precision]
        weights[name] = tensor.to("cpu", dtype).contiguous()
    write_tensors(folder / WEIGHTS_FILE, weights, notes)


def _shapes(weights: Mapping[str, torch.Tensor]) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in weights.items()}


def _require_fitting_weights(folder: Path, config: ModelConfig, weights: Mapping[str, torch.Tensor]) -> None:
    """Compare shapes before a wrong config.json can allocate anything."""
    with torch.device("meta"):
        expected = Captioner(config).state_dict()
    mismatches = _shapes(expected) ^ _shapes(weights)
    if mismatches:
        name, _ = min(mismatches)
        raise CapkitError(f"{folder / WEIGHTS_FILE} does not fit {CONFIG_FILE} (at {name}). Copy both from one model.")


def load_model(folder: Path, has_run: bool = False) -> Captioner:
    """Load a folder's captioner in float32, ready for inference. A tuned extractor's weights are left out.

    `has_run` says that a runtime has just run this model, so that its files fit. That saves a check which imports
    torch's compiler, and takes over a second.
    """
    config = read_config(folder)
    weights = read_tensors(folder / WEIGHTS_FILE)
    if config.extractor and config.extractor.tuning:
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith(TUNED)}
    if not has_run:
        _require_fitting_weights(folder, config, weights)
    model = seeded_model(config)
    model.load_state_dict(weights)
    return model.eval().requires_grad_(False)


def seeded_model(config: ModelConfig, seed: int = 0, kind: type[Captioner] = Captioner) -> Captioner:
    """Build a model with fresh weights, without disturbing the caller's random numbers."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return kind(config)
