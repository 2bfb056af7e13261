"""Embed words and phrases with the text tower of a CLIP or SigLIP checkpoint."""

import importlib.util
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from capkit.errors import CapkitError
from capkit.utils.cache import cache_entry, key_of
from capkit.utils.devices import has_bf16
from capkit.utils.files import atomic
from capkit.utils.progress import progress

_BATCH = 64
_BATCH_ON_A_GPU = 512
_CLASSES = {"siglip": "SiglipTextModel", "clip": "CLIPTextModelWithProjection"}


def _load_tokenizer(file: Path, length: int) -> Any:
    """Load a tokenizer that gives exactly `length` ids, padded as in the tower's training.

    SigLIP reads its last position, so both the length and the padding matter. SigLIP 2's tokenizer names its padding.
    Those of SigLIP and CLIP name none, and they pad with their end token.
    """
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    pad_id = tokenizer.padding["pad_id"] if tokenizer.padding else tokenizer.encode("").ids[-1]
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=pad_id)
    return tokenizer


def _load(checkpoint: str) -> tuple[Any, Any]:
    """Return a checkpoint's text tower and its tokenizer."""
    from capkit.extractors.hub import checkpoint_file, load_pretrained

    tokenizer_file = checkpoint_file(checkpoint, "tokenizer.json")
    tower = load_pretrained(checkpoint, _CLASSES)
    return tower, _load_tokenizer(tokenizer_file, tower.config.max_position_embeddings)


def _embed(tower: Any, tokenizer: Any, texts: Sequence[str], device: str) -> np.ndarray:
    import torch

    tower.to(device, torch.bfloat16 if has_bf16(device) else torch.float32)
    batch_size = _BATCH if device == "cpu" else _BATCH_ON_A_GPU
    embeddings = []
    with torch.no_grad(), progress("Embedding text", len(texts)) as advance:
        for start in range(0, len(texts), batch_size):
            batch = [text.lower() for text in texts[start : start + batch_size]]
            ids = [encoding.ids for encoding in tokenizer.encode_batch(batch)]
            output = tower(input_ids=torch.from_numpy(np.array(ids, np.int64)).to(device))
            embedding = output.get("text_embeds", output.get("pooler_output"))  # CLIP's, or else SigLIP's
            embeddings.append(embedding.float().cpu())
            advance(len(batch))
    return torch.nn.functional.normalize(torch.cat(embeddings)).numpy()


def embed_texts(checkpoint: str, texts: Sequence[str], device: str = "cpu", fingerprint: str = "") -> np.ndarray:
    """Embed texts in the space of the checkpoint's image embeddings: float32 [texts, width], of unit length.

    The result is kept in the cache. With the `fingerprint` that a model has of the checkpoint, it is found there
    without loading the tower, and so without torch.
    """
    load = cache(partial(_load, checkpoint))
    if fingerprint:
        key = key_of(fingerprint, texts)
    else:
        from capkit.extractors.base import fingerprint_of

        tower, tokenizer = load()
        key = key_of(fingerprint_of(tower), tokenizer.padding["pad_id"], texts)

    def is_complete(file: Path) -> bool:
        try:
            return len(np.load(file)) == len(texts)
        except (OSError, ValueError, EOFError):
            return False

    with cache_entry("texts", f"{key}.npy", is_complete) as (file, is_ready):
        if not is_ready:
            if not importlib.util.find_spec("transformers"):
                raise CapkitError(
                    "A new list of --names needs the full install, with torch. Run it there once, and copy the "
                    f"cache's `texts` folder to {file.parent}."
                )
            embeddings = _embed(*load(), texts, device)
            with atomic(file) as temporary, temporary.open("wb") as out:
                np.save(out, embeddings)
    return np.load(file)
