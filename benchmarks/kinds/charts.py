"""Draw charts of random numbers, in matplotlib's styles."""

import random

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.kinds.canvas import NOUNS, colour, label

_STYLES = ("default", "classic", "ggplot", "bmh", "dark_background", "fivethirtyeight", "grayscale", "Solarize_Light2")
_FORMS = ("bars", "bars", "rows", "lines", "lines", "curves", "areas", "points", "histogram", "pie", "boxes", "heat")


def _plot(axes: Axes, form: str, rng: random.Random) -> None:
    numbers = np.random.default_rng(rng.getrandbits(32))
    names = rng.sample(NOUNS, rng.randint(3, 8))
    series = rng.sample(NOUNS, rng.randint(1, 4))
    values = numbers.uniform(5, 100, (len(series), len(names)))
    if form == "bars":
        for index, name in enumerate(series):
            width = 0.8 / len(series)
            axes.bar(np.arange(len(names)) + index * width, values[index], width, label=name)
    elif form == "rows":
        axes.barh(names, values[0], label=series[0])
    elif form == "lines":
        length = rng.choice([6, 12, 40, 300])
        for name in series:
            marker = rng.choice(["", "o", "s"]) if length < 50 else ""
            axes.plot(numbers.normal(size=length).cumsum(), marker=marker, label=name)
    elif form == "curves":
        x = np.linspace(0, rng.uniform(1, 12), 100)
        for name in series:
            curve = rng.choice([np.sin, np.tanh, np.sqrt, np.square])
            axes.plot(x, curve(x * rng.uniform(0.5, 2)), label=name)
    elif form == "areas":
        axes.stackplot(range(len(names)), values, labels=series)
    elif form == "points":
        for name in series:
            points = numbers.normal(numbers.normal(0, 2, 2), 1, (rng.choice([10, 50, 300]), 2))
            axes.scatter(points[:, 0], points[:, 1], s=rng.choice([6, 20, 80]), label=name)
    elif form == "histogram":
        axes.hist(numbers.gamma(rng.uniform(1, 9), size=500), rng.randint(8, 40), label=series[0])
    elif form == "pie":
        ring = {"width": rng.choice([1, 1, 0.4])}
        axes.pie(values[0], labels=names, autopct=rng.choice([None, "%d%%"]), wedgeprops=ring)
    elif form == "boxes":
        axes.boxplot(numbers.normal(values[0], 20, (30, len(names))), patch_artist=rng.random() < 0.5)
    else:
        cells = numbers.normal(size=(rng.randint(3, 20), rng.randint(3, 20))).cumsum(0)
        axes.figure.colorbar(axes.imshow(cells, rng.choice(["viridis", "Blues", "coolwarm"]), aspect="auto"))


def draw_chart(rng: random.Random) -> Image.Image:
    """Draw one plot, or a few side by side."""
    with matplotlib.style.context(rng.choice(_STYLES)):
        figure = Figure((rng.uniform(4, 8), rng.uniform(3.5, 5.5)), dpi=80)
        canvas = FigureCanvasAgg(figure)
        rows, columns = rng.choice([(1, 1)] * 7 + [(1, 2), (2, 1), (2, 2)])
        form = rng.choice(_FORMS)
        for axes in figure.subplots(rows, columns, squeeze=False).flat:
            if rng.random() < 0.6:
                axes.set_prop_cycle(color=["#" + bytes(colour(rng)).hex() for _ in range(8)])
            _plot(axes, form, rng)
            if rng.random() < 0.6:
                axes.set_title(label(rng, 3))
            if rng.random() < 0.4 and form != "pie":
                axes.set(xlabel=label(rng), ylabel=label(rng))
            if rng.random() < 0.4 and axes.get_legend_handles_labels()[0]:
                axes.legend(loc="upper right")
            if rng.random() < 0.4:
                axes.spines[["top", "right"]].set_visible(False)
            if rng.random() < 0.15:
                axes.set(xticks=[], yticks=[])
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
