"""Fit the classifier that `capkit train` gives to new models, and write it into the package.

    python -m benchmarks.kinds.fit DATASET --work FOLDER

It is a logistic regression on siglip2's pooled token. It learns from the data set's training photos, from drawn
pictures of every other kind, and from the text tower's embeddings of descriptions of all kinds.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.kinds.examples import Embedder, training_pictures
from benchmarks.kinds.prompts import PROMPTS
from capkit.config import KINDS, KindClassifier
from capkit.data.dataset import read_dataset
from capkit.extractors.build import new_extractor
from capkit.extractors.text_tower import embed_texts
from capkit.training.kinds import CLASSIFIER_FILE, FittedClassifier
from capkit.utils.files import write_json

_EXTRACTOR = "siglip2"
_PHOTO_WEIGHT = 5  # against 1 for each other kind: taking a photo for a chart is the worse mistake
_WEIGHT_DECAY = 1e-5
_ITERATIONS = 300


class Examples(NamedTuple):
    vectors: Tensor  # [examples, width]
    labels: Tensor  # [examples], indices into KINDS

    @classmethod
    def of(cls, embeddings: list[np.ndarray]) -> "Examples":
        """Join the embeddings of each kind, scaled to unit length."""
        vectors = functional.normalize(torch.from_numpy(np.concatenate(embeddings)))
        return cls(vectors, torch.tensor([label for label, rows in enumerate(embeddings) for _ in rows]))

    @property
    def centre(self) -> Tensor:
        """The mean of the kinds' means."""
        return torch.stack([self.vectors[self.labels == label].mean(0) for label in range(len(KINDS))]).mean(0)

    def loss(self, weights: Tensor, biases: Tensor) -> Tensor:
        """Return the cross-entropy, in which a kind counts the same however many examples it has."""
        importance = torch.tensor([_PHOTO_WEIGHT if kind == "photo" else 1 for kind in KINDS])
        logits = functional.linear(self.vectors, weights, biases)
        return functional.cross_entropy(logits, self.labels, importance / torch.bincount(self.labels))


def fit(picture_embeddings: list[np.ndarray], text_embeddings: list[np.ndarray]) -> KindClassifier:
    """Fit a classifier. Each list has an array [examples, width] for each of KINDS."""
    pictures = Examples.of(picture_embeddings)
    texts = Examples.of(text_embeddings)
    # Texts and pictures lie in separate parts of their shared space, so the texts are moved onto the pictures.
    texts = texts._replace(vectors=texts.vectors - texts.centre + pictures.centre)

    weights = torch.zeros(len(KINDS), pictures.vectors.shape[1], requires_grad=True)
    biases = torch.zeros(len(KINDS), requires_grad=True)
    optimizer = torch.optim.LBFGS([weights, biases], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        loss = pictures.loss(weights, biases) + texts.loss(weights, biases) + _WEIGHT_DECAY * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(evaluate)
    packed = weights.detach().numpy().astype("<f2").tobytes()
    return KindClassifier(packed, tuple(round(bias, 4) for bias in biases.tolist()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, help="photos with English captions, such as COCO's")
    parser.add_argument("--work", type=Path, required=True, help="a folder to keep the pictures' embeddings in")
    parser.add_argument("--out", type=Path, default=CLASSIFIER_FILE)
    arguments = parser.parse_args()

    dataset = read_dataset(arguments.dataset)
    extractor, _ = new_extractor(_EXTRACTOR)
    [tower] = extractor.parts
    embed_pictures = Embedder(extractor, arguments.work)
    pictures = [embed_pictures(training_pictures(dataset, kind)) for kind in KINDS]
    prompts = [prompt for kind in KINDS for prompt in PROMPTS[kind]]
    embedded = dict(zip(prompts, embed_texts(tower.checkpoint, prompts), strict=True))
    texts = [np.stack([embedded[prompt] for prompt in PROMPTS[kind]]) for kind in KINDS]

    write_json(arguments.out, FittedClassifier(tower.name, tower.fingerprint, fit(pictures, texts)))
    print(f"Fitted to {sum(map(len, pictures))} pictures and {len(prompts)} descriptions: {arguments.out}")


if __name__ == "__main__":
    main()
