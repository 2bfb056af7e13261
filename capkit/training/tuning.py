"""Training from photos, with the extractor inside the model so that it can be tuned too."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from torch import nn

from capkit.config import TUNED, ExtractorSpec, ModelConfig
from capkit.data.dataset import Dataset
from capkit.data.photo import Photo
from capkit.data.store import STORE_FORMAT, StoreHeader
from capkit.extractors.build import load_pretrained_extractor, stable_names
from capkit.features import Features, Source
from capkit.media.images import load_pixels
from capkit.models.captioner import Captioner, Memory

PIXELS = "pixels"


class PhotoStore:
    """Stands in for a feature store, and gives pixels as the only source."""

    def __init__(self, dataset: Dataset, spec: ExtractorSpec) -> None:
        self.dataset = dataset
        self.preprocessing = spec.preprocessing
        self.header = StoreHeader(STORE_FORMAT, spec.sources, spec, "fp32")
        self._rows = {photo.name: row for row, photo in enumerate(dataset.photos)}

    def require_current(self, dataset: Dataset, photos: Sequence[Photo]) -> np.ndarray:
        """Return these photos' rows. Unlike stored features, they cannot be out of date."""
        return np.array([self._rows[photo.name] for photo in photos], np.int64)

    def read(self, rows: np.ndarray) -> Features:
        """Decode these rows' photos as captioning does, to uint8 [batch, size, size, 3]."""
        pictures = [self.dataset.picture(self.dataset.photos[row]) for row in rows]
        pixels = np.stack([load_pixels(picture, self.preprocessing) for picture in pictures])
        return {PIXELS: Source(pixels, np.ones((len(rows), 1), bool))}


class TunableCaptioner(Captioner):
    """A captioner that holds its extractor, and so takes pixels.

    The extractor stays in evaluation mode: a small batch would spoil its normalisation's statistics.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.extractor
        extractor = load_pretrained_extractor(config.extractor)
        # In a tuple, torch does not see it as a module, so its weights are stored only under their stable names.
        self._hidden_extractor = (extractor,)
        self.add_module(TUNED, nn.ParameterDict(stable_names(extractor.parameters())))

    def place(self, device: str) -> Self:
        self._hidden_extractor[0].to(device)
        return super().place(device)

    def forward_features(self, features: Features) -> Features:
        """Replace the pixels, if there are any, by the extractor's features of them."""
        if PIXELS not in features:
            return features
        others = {name: source for name, source in features.items() if name != PIXELS}
        extracted = self._hidden_extractor[0](features[PIXELS].tokens)
        return {**others, **extracted}

    def encode(self, features: Features) -> Memory:
        return super().encode(self.forward_features(features))
