"""Draw each word with its probability, its heat map and its three most attended places, as in LREGT's figure 2."""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from capkit.decoding.caption import Caption
from capkit.utils.files import atomic
from capkit.visualization.attention import Attention, Place

_COLOURS = ("#ff2020", "#2060ff", "#00c000")  # most attended first
_LINE_WIDTH = 1.8
_COLUMNS = 5
_OBJECTS_SHOWN = 10
_HEAT_SIDE = 28  # cells along a side of a heat map
_GRID_SIDE = 7
_HEAT_OPACITY = 0.55
_DPI = 100
# Sizes in pixels. They are fixed, since matplotlib's own layout draws everything twice.
_PANEL_WIDTH = 200
_MARGIN = 5
_TITLE_HEIGHT = 30
_BARS_HEIGHT = 200


def _coverage(place: Place) -> np.ndarray:
    """Return which cells of a heat map a place covers: bool [_HEAT_SIDE, _HEAT_SIDE]."""
    centres = (np.arange(_HEAT_SIDE) + 0.5) / _HEAT_SIDE
    if place.patches is not None:
        patch_of_cell = (centres * len(place.patches)).astype(int)
        return place.patches[np.ix_(patch_of_cell, patch_of_cell)]
    left, top, right, bottom = place.box
    columns = (left <= centres) & (centres <= right)
    rows = (top <= centres) & (centres <= bottom)
    return rows[:, None] & columns


def heat_map(places: list[Place], weights: np.ndarray) -> np.ndarray:
    """Spread each token's weight evenly over its place. Return [_HEAT_SIDE, _HEAT_SIDE], with a peak of 1."""
    least_cells = (_HEAT_SIDE / _GRID_SIDE) ** 2  # so that a tiny box does not outshine all the rest
    heat = np.zeros((_HEAT_SIDE, _HEAT_SIDE), np.float32)
    for place, weight in zip(places, weights, strict=True):
        covered = _coverage(place)
        heat[covered] += weight / max(covered.sum(), least_cells)
    return heat / max(float(heat.max()), 1e-12)


def _outline(place: Place) -> np.ndarray:
    """Return a place's edges: [edges, 2 ends, x and y], as shares of the photo's sides."""
    if place.patches is None:
        left, top, right, bottom = place.box
        return np.array(list(pairwise([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)])))
    padded = np.pad(place.patches, 1)
    edges = []
    for row, column in np.argwhere(padded[1:-1, 1:] != padded[1:-1, :-1]):
        edges.append([(column, row), (column, row + 1)])
    for row, column in np.argwhere(padded[1:, 1:-1] != padded[:-1, 1:-1]):
        edges.append([(column, row), (column + 1, row)])
    return np.array(edges) / len(place.patches)


def _with_heat(photo: Image.Image, places: list[Place], weights: np.ndarray) -> Image.Image:
    heat = Image.fromarray(heat_map(places, weights))
    is_plain_grid = all(place.label is None and place.patches is None for place in places)
    if is_plain_grid:  # one value for each cell, which is then drawn smoothly and not as squares
        heat = heat.resize((_GRID_SIDE, _GRID_SIDE), Image.Resampling.BOX)
    smooth = np.asarray(heat.resize(photo.size, Image.Resampling.BICUBIC))
    colours = Image.fromarray(colormaps["inferno"](smooth, bytes=True)).convert("RGB")
    return Image.blend(photo, colours, _HEAT_OPACITY)


def _draw_word(axes: Axes, corner: np.ndarray, photo: Image.Image, places: list[Place], weights: np.ndarray) -> None:
    """Draw one word's heat and places on the photo, whose top left corner goes to `corner`."""
    left, top = corner
    extent = (left, left + photo.width, top + photo.height, top)
    axes.imshow(_with_heat(photo, places, weights), extent=extent, interpolation="none")
    most_attended = list(zip(np.argsort(-weights), _COLOURS, strict=False))
    for token, colour in reversed(most_attended):  # the first lies on top
        edges = corner + _outline(places[token]) * photo.size
        axes.add_collection(LineCollection(list(edges), colors=colour, linewidths=_LINE_WIDTH), autolim=False)


def _draw_objects(axes: Axes, attention: Attention) -> None:
    """Draw a bar for each of the objects that the encoder attends to most."""
    labels = [place.label or "" for place in attention.places]
    tokens = [token for token in np.argsort(-attention.received) if labels[token]][:_OBJECTS_SHOWN]
    axes.bar(range(len(tokens)), attention.received[tokens])
    axes.set_xticks(range(len(tokens)), [labels[token] for token in tokens], parse_math=False)
    axes.set_title("The encoder's attention to each object", fontsize=11)


def draw_attention(path: Path, photo: Image.Image, caption: Caption, attention: Attention, with_objects: bool) -> None:
    """Write a picture with a panel for each word, in the format that `path` names. `photo` should be a thumbnail."""
    photo = ImageOps.contain(photo.convert("RGB"), (_PANEL_WIDTH - 2 * _MARGIN, 2 * _PANEL_WIDTH))
    panel_height = _TITLE_HEIGHT + photo.height + _MARGIN
    width = _COLUMNS * _PANEL_WIDTH
    height = _TITLE_HEIGHT + math.ceil(len(caption.words) / _COLUMNS) * panel_height + with_objects * _BARS_HEIGHT
    figure = Figure(figsize=(width / _DPI, height / _DPI))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))  # in pixels from the top left
    axes.set_axis_off()

    def write_above(text: str, x: float, y: float, size: int) -> None:
        axes.text(x, y - 2 * _MARGIN, text, fontsize=size, horizontalalignment="center", parse_math=False)

    write_above(caption.text, width / 2, _TITLE_HEIGHT, size=12)
    for index, (word, log_prob) in enumerate(zip(caption.words, caption.word_log_probs, strict=True)):
        row, column = divmod(index, _COLUMNS)
        centre = (column + 0.5) * _PANEL_WIDTH
        top = 2 * _TITLE_HEIGHT + row * panel_height
        write_above(f"{word}  {math.exp(log_prob):.2f}", centre, top, size=11)
        _draw_word(axes, np.array([centre - photo.width // 2, top]), photo, attention.places, attention.by_word[index])
    if with_objects:
        bars_box = (0.06, _TITLE_HEIGHT / height, 0.92, (_BARS_HEIGHT - 2 * _TITLE_HEIGHT) / height)
        _draw_objects(figure.add_axes(bars_box), attention)
    with atomic(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=_DPI)
