"""Start the word embeddings from the extractor's text tower, which knows words that a small set shows only rarely."""

import torch

from capkit.data.vocabulary import SPECIAL_TOKENS
from capkit.errors import CapkitError
from capkit.models.captioner import Captioner
from capkit.vision.text import embed_texts


def start_from_text_tower(model: Captioner, weights: str | None, device: str) -> None:
    if (extractor := model.config.extractor) is None:
        raise CapkitError("pretrained_words needs features from a CLIP or SigLIP extractor. Set it to false.")
    words, table = model.config.vocabulary[len(SPECIAL_TOKENS) :], model.embedding.weight.data
    vectors = torch.from_numpy(embed_texts(weights or extractor.checkpoint, words, device))
    left, strengths, _ = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    # Half-way to whitening, so that a few strong directions do not drown the rest.
    components = (left * strengths.sqrt())[:, : table.shape[1]]
    length = 1 if model.output is None else table.shape[1] ** 0.5  # tied to the output, longer ones give huge logits
    table[len(SPECIAL_TOKENS) :, : components.shape[1]] = length * torch.nn.functional.normalize(components)
