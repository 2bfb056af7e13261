"""A picture with its own random numbers, and the colours, fonts and words that drawings are made from."""

import colorsys
import random
from functools import cache
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
Box = tuple[float, float, float, float]  # left, top, right and bottom

WHITE = (255, 255, 255)
BLACK = (0, 0, 0)

# These come with matplotlib, so every machine draws the same pictures.
_FONT_FOLDER = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
SANS = ("DejaVuSans", "cmss10")
SERIF = ("DejaVuSerif", "STIXGeneral", "cmr10")
MONO = ("DejaVuSansMono", "cmtt10")
DISPLAY = ("DejaVuSans-Bold", "DejaVuSerif-Bold", "DejaVuSans-BoldOblique", "STIXGeneralBolIta", "cmb10", "cmti10")

_NOUNS = (
    "account address amount analysis answer archive balance budget change chapter client cloud company contact cost "
    "country customer data date design device document energy error event export file folder format garden group "
    "growth help history home house image income index input item language letter level library market member message "
    "method model money month music name network news number office option order output page people period plan "
    "policy price process product profile project quality question rate record region report request result review "
    "river sales sample school score search section server service settings share source speed start status step "
    "storage story student summary support system table task team test time tools total travel update user value "
    "version view water weather week window work world year"
)
NOUNS = _NOUNS.split()
_SMALL_WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "with", "as", "was", "a", "by", "this", "which"]


@cache
def font(name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_FONT_FOLDER / f"{name}.ttf", size, layout_engine=ImageFont.Layout.BASIC)


def colour(rng: random.Random, lightness: tuple[float, float] = (0.3, 0.6)) -> Colour:
    """Return a colour of any hue, with a lightness in this range."""
    red, green, blue = colorsys.hls_to_rgb(rng.random(), rng.uniform(*lightness), rng.uniform(0.2, 1))
    return round(255 * red), round(255 * green), round(255 * blue)


def paper_and_ink(rng: random.Random, dark_share: float = 0.2) -> tuple[Colour, Colour]:
    """Return a background, and a colour that can be read on it."""
    if rng.random() < dark_share:
        return colour(rng, (0, 0.18)), colour(rng, (0.85, 1))
    return rng.choice([WHITE, WHITE, colour(rng, (0.9, 1))]), rng.choice([BLACK, colour(rng, (0.05, 0.25))])


def label(rng: random.Random, most_words: int = 2) -> str:
    return " ".join(rng.sample(NOUNS, rng.randint(1, most_words))).capitalize()


def prose(rng: random.Random, characters: int) -> str:
    """Return about this many characters that look like running text."""
    words = [rng.choice(rng.choice([NOUNS, _SMALL_WORDS])) + rng.choice(["", "", "", "", "", ",", "."])]
    while sum(len(word) + 1 for word in words) < characters:
        words.append(rng.choice(rng.choice([NOUNS, _SMALL_WORDS])))
    return " ".join(words)


class Canvas:
    """A picture that is being drawn, with a background, an ink and a typeface."""

    def __init__(self, size: tuple[int, int], paper: Colour, ink: Colour, typeface: str) -> None:
        self.image = Image.new("RGB", size, paper)
        self.draw = ImageDraw.Draw(self.image)
        self.width, self.height = size
        self.paper = paper
        self.ink = ink
        self.typeface = typeface

    def write(self, x: float, y: float, text: str, size: int, ink: Colour | None = None, anchor: str = "la") -> None:
        """Write one line. `anchor` is Pillow's: "la" puts its top left at the point, and "mm" its middle."""
        self.draw.text((x, y), text, ink or self.ink, font(self.typeface, size), anchor)

    def write_lines(self, rng: random.Random, box: Box, size: int, spacing: float = 1.4) -> None:
        """Fill a box with paragraphs."""
        left, top, right, bottom = box
        characters = int((right - left) / font(self.typeface, size).getlength("the order") * 9)
        while top + size < bottom:
            ends_paragraph = rng.random() < 0.15
            length = rng.randint(characters // 4, characters) if ends_paragraph else characters
            self.write(left, top, prose(rng, length)[:length], size)
            top += size * spacing * (2 if ends_paragraph else 1)
