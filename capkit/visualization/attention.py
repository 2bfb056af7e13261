"""Measure where a model looks as it writes a caption."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capkit.api import LoadedModel
from capkit.config import ModelConfig, SourceSpec
from capkit.decoding.caption import Caption
from capkit.decoding.search import neutral_controls, stack_controls
from capkit.errors import CapkitError
from capkit.features import Features, Source
from capkit.runtime.interface import DECODER_ATTENTION, ENCODER_ATTENTION, Runtime


class Place(NamedTuple):
    """The part of a photo that a token describes."""

    box: np.ndarray  # x0, y0, x1, y1 as shares of the photo's sides
    label: str | None = None  # a region's class
    patches: np.ndarray | None = None  # [side, side], true where a merged token covers the photo. `box` bounds them


@dataclass(frozen=True)
class Attention:
    """Attention to the tokens that have a place in the photo: regions, grid cells and merged patches."""

    places: list[Place]  # one for each token
    by_word: np.ndarray  # [words, tokens]: the last decoder layer's, averaged over its heads and streams
    received: np.ndarray  # [tokens]: the last encoder layer's, averaged over its heads and all real tokens


class _Weights(NamedTuple):
    """One photo's attention to all its tokens in the model's last layers, averaged over the heads."""

    decoder: np.ndarray  # [the caption's tokens, tokens]
    encoder: np.ndarray  # [tokens, tokens]
    bias: np.ndarray  # [1, 1, 1, tokens], which is 0 where a token is real


def _place_of(spec: SourceSpec, source: Source, token: int) -> Place | None:
    """Return the place of a token of one photo's source, or None if it describes the whole photo."""
    if spec.boxes:
        label = spec.classes[source.labels[token]] if spec.classes else None
        return Place(source.boxes[token], label)
    if spec.patches:
        side = math.isqrt(spec.patches)
        covered = source.patches[token].reshape(side, side).astype(bool)
        rows, columns = np.nonzero(covered)
        box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / side
        return Place(box, patches=covered)
    if spec.name.endswith("grid"):
        side = math.isqrt(spec.tokens)
        row, column = divmod(token, side)
        return Place(np.array([column, row, column + 1, row + 1]) / side)
    return None


def _find_places(sources: tuple[SourceSpec, ...], features: Features) -> dict[int, Place]:
    """Return the place of each real token that has one, by its index among all of the encoder's tokens."""
    places = {}
    first_token = 0
    for spec in sources:
        source = features[spec.name].map(lambda part: part[0])
        for token in np.flatnonzero(source.mask).tolist():
            place = _place_of(spec, source, token)
            if place is not None:
                places[first_token + token] = place
        first_token += spec.tokens
    return places


def _read_weights(runtime: Runtime, config: ModelConfig, features: Features, token_ids: tuple[int, ...]) -> _Weights:
    """Make a runtime write these tokens, and read the weights that its graphs output."""
    controls = stack_controls([neutral_controls(config)])
    controls.prefix[0, : len(token_ids)] = token_ids
    runtime.give_features(features, config.sources)
    runtime.encode()
    by_encoder, bias = runtime.read(ENCODER_ATTENTION, "memory_bias")
    by_token = []
    for _ in token_ids:
        runtime.step(controls)
        [by_beam] = runtime.read(DECODER_ATTENTION)
        by_token.append(by_beam[0, :, 0].mean(0))
    return _Weights(np.stack(by_token), by_encoder[0].mean(0), bias)


def _compute_weights(folder: Path, features: Features, token_ids: tuple[int, ...]) -> _Weights:
    """Run a model in torch. Its fused attention gives no weights, so they are computed from each layer's inputs."""
    import torch

    from capkit.models.layers import split_heads
    from capkit.models.storage import load_model
    from capkit.runtime.backends.eager import to_tensor

    model = load_model(folder, has_run=True)
    self_attention: Any = model.encoder.layers[-1].attention
    cross_attention = model.decoder_layers[-1].cross_attention
    inputs: dict[torch.nn.Module, tuple[torch.Tensor, ...]] = {}
    for module in (self_attention, cross_attention):
        module.register_forward_pre_hook(inputs.__setitem__)
    tensors = {name: source.map(to_tensor) for name, source in features.items()}
    model.teacher_force(tensors, torch.tensor([token_ids]), torch.tensor([0]))
    word_states, memory_keys, _, bias = inputs[cross_attention]

    def weights(query: torch.Tensor, keys: torch.Tensor) -> np.ndarray:
        scores = query @ keys.mT / math.sqrt(query.shape[-1]) + bias
        return scores.softmax(-1)[0].mean(0).numpy()

    word_query = split_heads(cross_attention.query(word_states), cross_attention.head_width)
    projected = self_attention.query_key_value(inputs[self_attention][0])
    query, keys, _ = split_heads(projected, self_attention.head_width).chunk(3, dim=1)
    return _Weights(weights(word_query, memory_keys), weights(query, keys), bias.numpy())


def measure_attention(model: LoadedModel, features: Features, caption: Caption) -> Attention:
    """Measure a model's attention as it writes a caption. `features` are one photo's, with a batch axis.

    The model must have written that caption already, and no other thread may be using it.
    """
    config = model.config
    places = _find_places(config.extractor.sources, features) if config.extractor else {}
    if not places:
        raise CapkitError("This model reads neither regions nor a grid, so its attention has no place in the photo.")
    if model.runtime.has_buffer(DECODER_ATTENTION):  # which saves importing torch
        weights = _read_weights(model.runtime, config, features, caption.token_ids)
    else:
        weights = _compute_weights(model.pipeline.require_model(), features, caption.token_ids)
    tokens = list(places)
    by_word = weights.decoder[-len(caption.words) :]  # a cue before them is no word
    received = weights.encoder[weights.bias.flatten() == 0].mean(0)
    return Attention(list(places.values()), by_word[:, tokens], received[tokens])
