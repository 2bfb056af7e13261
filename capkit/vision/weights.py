"""Find an extractor's public weights, and hold them to the ones that a model was trained on."""

import hashlib
import logging
from pathlib import Path
from typing import Any

from torch import nn

from capkit.config import ExtractorSpec
from capkit.errors import CapkitError
from capkit.vision.extractors.siglip import DEFAULT_CHECKPOINT, SiglipExtractor

log = logging.getLogger(__name__)

EXTRACTORS = ("siglip",)
_FILES = ("config.json", "model.safetensors")


def _download(checkpoint: str, file: str) -> Path:
    import huggingface_hub

    try:
        # A cached copy is used without asking the hub, so that offline runs do not wait.
        if not isinstance(path := huggingface_hub.try_to_load_from_cache(checkpoint, file), str):
            log.info("Downloading %s of %s.", file, checkpoint)
            path = huggingface_hub.hf_hub_download(checkpoint, file)
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise CapkitError(
            f"Cannot get {checkpoint} from the Hugging Face Hub ({type(error).__name__}), and it is not a folder. "
            f"Check the connection, or copy its {' and '.join(_FILES)} to a folder and give that with --weights."
        ) from error
    return Path(path)


def _load_tower(checkpoint: str) -> Any:
    folder = Path(checkpoint)
    if not folder.is_dir():
        for file in _FILES:
            folder = _download(checkpoint, file).parent
    import transformers

    transformers.logging.set_verbosity_error()  # it would list the text tower's weights as unused
    transformers.logging.disable_progress_bar()
    try:
        tower, report = transformers.SiglipVisionModel.from_pretrained(
            folder, use_safetensors=True, dtype="float32", output_loading_info=True
        )
    except Exception as error:  # transformers and safetensors share no error class
        raise CapkitError(f"Cannot load SigLIP from {folder}: {str(error).splitlines()[0]}") from error
    if report["missing_keys"]:
        raise CapkitError(f"{checkpoint} is not a SigLIP checkpoint: it lacks {min(report['missing_keys'])}.")
    return tower


def fingerprint(module: nn.Module) -> str:
    """A digest of the weights' values alone, since their names change between versions of transformers."""
    digests = sorted(hashlib.sha256(weight.detach().contiguous().numpy()).digest() for weight in module.parameters())
    return hashlib.sha256(b"".join(digests)).hexdigest()


def new_extractor(name: str, weights: str | None = None) -> tuple[ExtractorSpec, nn.Module]:
    """Load an extractor by name, and describe it. `weights` is a hub name or a folder."""
    if name not in EXTRACTORS:
        raise CapkitError(f"There is no extractor named {name!r}. Choose from: {', '.join(EXTRACTORS)}.")
    checkpoint = weights or DEFAULT_CHECKPOINT
    if Path(checkpoint).is_dir():
        checkpoint = str(Path(checkpoint).resolve())
    module = SiglipExtractor(_load_tower(checkpoint)).eval().requires_grad_(False)
    return ExtractorSpec("siglip", checkpoint, fingerprint(module), module.preprocessing, module.sources), module


def load_extractor(spec: ExtractorSpec) -> nn.Module:
    found, module = new_extractor(spec.name, spec.checkpoint)
    if found.identity != spec.identity:
        raise CapkitError(
            f"The weights in {spec.checkpoint} are not those whose features this model was trained on, so its "
            "captions would be nonsense. Give the original checkpoint with --weights."
        )
    return module
