"""What all extractors share: the `Backbone` that each one implements, and the `Extractor` that combines them.

Resizing and pooling are matmuls with fixed matrices, because every runtime can do those.
"""

import hashlib
from abc import ABC, abstractmethod

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from capkit.config import SourceSpec
from capkit.features import Features, Source
from capkit.utils.cache import fingerprint_of_arrays

GRID_SIDE = 7
GRID_TOKENS = GRID_SIDE * GRID_SIDE
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def tensor_digest(tensor: Tensor) -> bytes:
    """Return the SHA-256 of a CPU tensor's values."""
    return hashlib.sha256(tensor.detach().contiguous().numpy().data).digest()


def fingerprint_of(module: nn.Module) -> str:
    """Return the fingerprint of a module's weights."""
    tensors = module.state_dict().values()
    return fingerprint_of_arrays(tensor.contiguous().numpy() for tensor in tensors if tensor.is_floating_point())


def resize_matrix(source: int, target: int, start: float = 0, end: float = 1) -> Tensor:
    """Return antialiased bicubic weights [target, source] that resize one axis of an image.

    Only the span from `start` to `end`, as shares of the axis, is read.
    """
    first = round(start * source)
    last = round(end * source)
    span = torch.eye(source)[None, None, first:last]
    return nn.functional.interpolate(span, (target, source), mode="bicubic", antialias=True)[0, 0]


def resize(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Resize images [..., height, width] with a `resize_matrix` for each axis."""
    narrowed = (across @ images.to(across.dtype).mT).mT
    return down @ narrowed


def unmasked(tokens: Tensor) -> Source:
    """Make a source from tokens [batch, tokens, width] that are all real."""
    return Source(tokens, torch.ones_like(tokens[..., 0], dtype=torch.bool))


class Backbone(nn.Module, ABC):
    """One network, usually pretrained, from images to named sources of tokens.

    A subclass is built as `Subclass(checkpoint, settings)`, from where its weights are and the recipe's
    `VisionSettings`. It sets `size` and `sources`, and implements `forward`. Its shapes may depend on nothing but the
    batch size, so that it can be exported. Tensors other than its pretrained weights must be buffers with
    `persistent=False`, or they would become part of its fingerprint.
    """

    size: int  # the side of the square image that it reads
    sources: tuple[SourceSpec, ...]  # what `forward` returns

    def __init__(self, mean: tuple[float, ...] = (0, 0, 0), std: tuple[float, ...] = (1, 1, 1)) -> None:
        """Set what `normalise` applies: each channel's mean and deviation in training, on values from 0 to 1."""
        super().__init__()
        self.mean = mean
        self.std = std

    def fingerprint(self) -> str:
        """Return a digest of the pretrained weights, which a model stores so as to refuse any others."""
        return fingerprint_of(self)

    def normalise(self, images: Tensor) -> Tensor:
        """Scale images [batch, 3, size, size] from 0 to 255 to what the network expects, in its dtype."""
        channels = []
        for channel, (mean, std) in enumerate(zip(self.mean, self.std, strict=True)):
            channels.append((images[:, channel] - 255 * mean) / (255 * std))
        dtype = next(self.parameters(), images).dtype  # a backbone may have no weights
        return torch.stack(channels, dim=1).to(dtype)

    @abstractmethod
    def forward(self, images: Tensor) -> Features:
        """Compute the features of images [batch, 3, size, size], whose values run from 0 to 255."""


class Extractor(nn.Module):
    """Runs one or more backbones on a photo, which arrives at the largest size that any of them reads.

    A source whose name an earlier backbone has taken gets its own backbone's name as a prefix.
    """

    def __init__(self, backbones: dict[str, Backbone]) -> None:
        super().__init__()
        self.backbones = backbones
        self.parts = nn.ModuleDict(backbones)  # the same, where torch finds their weights
        self.size = max(backbone.size for backbone in backbones.values())
        self._output_names: dict[tuple[str, str], str] = {}  # by the backbone's name and its name for the source
        sources = []
        for name, backbone in backbones.items():
            if backbone.size != self.size:
                self.register_buffer(f"to_{name}", resize_matrix(self.size, backbone.size), persistent=False)
            for source in backbone.sources:
                is_taken = source.name in self._output_names.values()
                output_name = f"{name}_{source.name}" if is_taken else source.name
                self._output_names[name, source.name] = output_name
                sources.append(replace(source, name=output_name))
        self.sources = tuple(sources)

    def forward(self, pixels: Tensor) -> Features:
        """Compute the features of uint8 pixels [batch, size, size, 3]."""
        images = pixels.float().permute(0, 3, 1, 2)
        features = {}
        for name, backbone in self.backbones.items():
            resized = images
            if backbone.size != self.size:
                matrix = self.get_buffer(f"to_{name}")
                resized = resize(images, matrix, matrix)
            for source_name, source in backbone(resized).items():
                features[self._output_names[name, source_name]] = source
        return features
