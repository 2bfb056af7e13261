"""Draw diagrams, pages of text, screenshots, logos and blanks, and make photos look more like them."""

import math
import random

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from benchmarks.kinds.canvas import (
    BLACK,
    DISPLAY,
    MONO,
    NOUNS,
    SANS,
    SERIF,
    WHITE,
    Box,
    Canvas,
    Colour,
    colour,
    font,
    label,
    paper_and_ink,
    prose,
)

Point = tuple[float, float]

# Stars, flowers, arrows, weather, chess pieces and other signs that DejaVu Sans has.
_SYMBOLS = [chr(code) for code in (*range(0x2600, 0x2670), *range(0x2690, 0x269C), *range(0x2729, 0x274C))]


def _with_grain(image: Image.Image, rng: random.Random, strength: float) -> Image.Image:
    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, strength, (image.height, image.width, 1))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


# Diagrams.


def _draw_arrow(canvas: Canvas, start: Point, end: Point, width: int) -> None:
    """Join two nodes' centres. The head is part of the way along, where the node will not cover it."""
    canvas.draw.line([start, end], canvas.ink, width)
    angle = math.atan2(end[1] - start[1], end[0] - start[0])
    tip = (0.35 * start[0] + 0.65 * end[0], 0.35 * start[1] + 0.65 * end[1])
    barbs = [(tip[0] - 14 * math.cos(angle + turn), tip[1] - 14 * math.sin(angle + turn)) for turn in (-0.4, 0.4)]
    canvas.draw.polygon([tip, *barbs], canvas.ink)


def _draw_node(canvas: Canvas, shape: str, box: Box, fill: Colour, width: int) -> None:
    left, top, right, bottom = box
    if shape == "ellipse":
        canvas.draw.ellipse(box, fill, canvas.ink, width)
    elif shape == "diamond":
        x = (left + right) / 2
        y = (top + bottom) / 2
        canvas.draw.polygon([(left, y), (x, top), (right, y), (x, bottom)], fill, canvas.ink, width)
    else:
        canvas.draw.rounded_rectangle(box, 10 if shape == "rounded" else 0, fill, canvas.ink, width)


def draw_diagram(rng: random.Random) -> Image.Image:
    """Draw labelled nodes in rows, each joined to some earlier ones."""
    paper, ink = paper_and_ink(rng, 0.12)
    canvas = Canvas((rng.randint(400, 800), rng.randint(350, 650)), paper, ink, rng.choice(SANS + SERIF))
    counts = [rng.randint(1, 4) for _ in range(rng.randint(2, 5))]
    jitter = rng.choice([0, 0, 20])
    centres: list[Point] = []
    for row, count in enumerate(counts):
        for column in range(count):
            x = canvas.width * (column + 0.5) / count + rng.uniform(-jitter, jitter)
            y = canvas.height * (row + 0.5) / len(counts) + rng.uniform(-jitter, jitter)
            centres.append((x, y))

    line_width = rng.randint(1, 3)
    for index, centre in enumerate(centres[1:], 1):
        for earlier in rng.choices(centres[max(0, index - 4) : index], k=rng.choice([1, 1, 2])):
            _draw_arrow(canvas, earlier, centre, line_width)
    shapes = rng.sample(["box", "box", "rounded", "ellipse", "diamond"], rng.randint(1, 3))
    lightness = (0.6, 0.9) if sum(paper) > sum(ink) else (0.2, 0.4)
    fills = [paper] if rng.random() < 0.4 else [colour(rng, lightness) for _ in range(rng.randint(1, 4))]
    half_width = canvas.width / max(*counts, 3) * rng.uniform(0.25, 0.4)
    half_height = min(half_width, canvas.height / len(counts) * rng.uniform(0.15, 0.28))
    has_letters = rng.random() < 0.2
    for index, (x, y) in enumerate(centres):
        box = (x - half_width, y - half_height, x + half_width, y + half_height)
        _draw_node(canvas, rng.choice(shapes), box, rng.choice(fills), line_width)
        canvas.write(x, y, chr(ord("A") + index) if has_letters else label(rng, 1), int(half_width / 3), anchor="mm")
    return canvas.image


# Pages.


def _draw_table(canvas: Canvas, rng: random.Random, box: Box, size: int) -> None:
    left, top, right, bottom = box
    columns = rng.randint(2, 5)
    for y in range(int(top), int(bottom) - 2 * size, 2 * size):
        canvas.draw.line([(left, y), (right, y)], (150, 150, 150))
        for column in range(columns):
            text = label(rng, 1) if column == 0 or y == int(top) else f"{rng.uniform(0, 999):.2f}"
            canvas.write(left + (right - left) * column / columns, y + size / 2, text, size)


def draw_page(rng: random.Random) -> Image.Image:
    """Draw a page or a cutting, with headings, columns and perhaps a table. Some look scanned."""
    paper, ink = paper_and_ink(rng, 0.08)
    is_cutting = rng.random() < 0.3
    shape = (rng.randint(400, 700), rng.randint(200, 450)) if is_cutting else (510, rng.randint(660, 720))
    canvas = Canvas(shape, paper, ink, rng.choice(SERIF + SERIF + SANS + MONO))
    size = rng.randint(13, 26) if is_cutting else rng.randint(8, 14)
    margin = rng.randint(10, 30) if is_cutting else rng.randint(30, 90)
    top = margin
    if rng.random() < 0.6:
        canvas.write(margin, top, label(rng, 3), int(size * rng.uniform(1.3, 2.2)))
        top += 3 * size
    bottom = canvas.height - margin
    if not is_cutting and rng.random() < 0.3:
        bottom = rng.randint(top + 5 * size, bottom)
    columns = 1 if is_cutting else rng.choice([1, 1, 1, 2, 3])
    column_width = (canvas.width - 2 * margin) / columns
    if columns == 1 and rng.random() < 0.15:
        middle = (2 * top + bottom) // 3
        _draw_table(canvas, rng, (margin, middle, canvas.width - margin, bottom), size)
        bottom = middle
    for column in range(columns):
        left = margin + column * column_width
        canvas.write_lines(rng, (left, top, left + column_width - size, bottom), size, rng.uniform(1.2, 1.7))
    if rng.random() < 0.7:
        return canvas.image
    askew = canvas.image.rotate(rng.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor=paper)
    return _with_grain(ImageEnhance.Brightness(askew).enhance(rng.uniform(0.85, 1)), rng, 6)


# Screenshots.


def _draw_form(canvas: Canvas, rng: random.Random, box: Box, size: int, accent: Colour) -> None:
    left, top, right, bottom = box
    middle = left + 0.35 * (right - left)
    for y in range(int(top), int(bottom) - 5 * size, int(2.6 * size)):
        if rng.random() < 0.35:
            canvas.draw.rectangle((left, y, left + size, y + size), rng.choice([accent, None]), canvas.ink)
            canvas.write(left + 2 * size, y, label(rng, 3), size)
        else:
            canvas.write(left, y, label(rng, 1) + ":", size)
            canvas.draw.rounded_rectangle((middle, y - 3, right, y + size + 6), 3, outline=(140, 140, 140))
            canvas.write(middle + 6, y, rng.choice(["", label(rng)]), size)
    for index, text in enumerate(rng.choice([("OK", "Cancel"), ("Save", "Close"), ("Sign in",), ("Next", "Back")])):
        x = right - (index + 1) * 7 * size
        canvas.draw.rounded_rectangle((x, bottom - 2 * size, x + 6 * size, bottom), 4, accent)
        canvas.write(x + 3 * size, bottom - size, text, size, WHITE, "mm")


def _draw_terminal(canvas: Canvas, rng: random.Random, box: Box, size: int) -> None:
    left, top, _, bottom = box
    canvas.draw.rectangle(box, colour(rng, (0, 0.12)))
    for y in range(int(top) + 4, int(bottom) - size, int(1.4 * size)):
        first, second, third = rng.sample(NOUNS, 3)
        line = rng.choice([f"$ {first} --{second} {third}.txt", f"def {first}({second}):", f"    {first} = {third}()"])
        canvas.draw.text((left + 6, y), line, colour(rng, (0.6, 1)), font("DejaVuSansMono", size))


def _draw_cards(canvas: Canvas, rng: random.Random, box: Box, size: int, photo: Image.Image) -> None:
    left, top, right, bottom = box
    canvas.write(left, top, label(rng, 3), 2 * size)
    count = rng.randint(1, 3)
    width = (right - left) / count
    picture_bottom = top + 3 * size + (bottom - top) * rng.uniform(0.2, 0.4)
    for index in range(count):
        x = left + index * width
        picture = ImageOps.fit(photo, (int(width) - 8, int(picture_bottom - top) - 3 * size))
        canvas.image.paste(picture, (int(x), int(top) + 3 * size))
        canvas.write_lines(rng, (x, picture_bottom + size, x + width - 12, bottom), size)


def draw_screenshot(rng: random.Random, photo: Image.Image) -> Image.Image:
    """Draw a program's window, a web page or a phone's screen. `photo` may be in the page, or the wallpaper."""
    paper, ink = paper_and_ink(rng, 0.3)
    shape = rng.choice([(800, 500), (800, 450), (640, 480), (420, 340), (340, 680)])
    canvas = Canvas(shape, paper, ink, rng.choice(SANS))
    size = rng.randint(10, 14)
    accent = colour(rng)
    canvas.draw.rectangle((0, 0, canvas.width, 2 * size), rng.choice([accent, (60, 60, 60), (150, 150, 150)]))
    canvas.write(canvas.width / 2, size, label(rng), size, WHITE, "mm")
    if rng.random() < 0.5:
        for index, light in enumerate(("tomato", "gold", "limegreen")):
            canvas.draw.circle((14 + 18 * index, size), 5, light)
    else:
        canvas.draw.text((canvas.width - 8, size), "_  \u25a1  \u2715", WHITE, font("DejaVuSans", size), "rm")
    if rng.random() < 0.5:
        canvas.write(8, 2.5 * size, "File    Edit    View    Tools    Help", size)
    else:
        canvas.draw.rounded_rectangle((40, 2.3 * size, canvas.width - 40, 4 * size), 9, outline=(140, 140, 140))
        canvas.write(52, 2.5 * size, f"www.{rng.choice(NOUNS)}.example/{rng.choice(NOUNS)}", size)
    canvas.draw.line([(0, 4.4 * size), (canvas.width, 4.4 * size)], (160, 160, 160))

    left = 12
    if canvas.width > 500 and rng.random() < 0.6:
        left = rng.randint(140, 190)
        canvas.draw.line([(left - 10, 4.4 * size), (left - 10, canvas.height)], (160, 160, 160))
        for y in range(6 * size, rng.randint(canvas.height // 2, canvas.height), 2 * size):
            canvas.draw.text((8, y), rng.choice(_SYMBOLS), accent, font("DejaVuSans", size))
            canvas.write(12 + 1.5 * size, y, label(rng, 1), size)
    box = (left, 5.5 * size, canvas.width - 12, canvas.height - 12)
    content = rng.choice(["form", "form", "terminal", "table", "cards", "cards"])
    if content == "form":
        _draw_form(canvas, rng, box, size, accent)
    elif content == "terminal":
        _draw_terminal(canvas, rng, box, size)
    elif content == "table":
        _draw_table(canvas, rng, box, size)
    else:
        _draw_cards(canvas, rng, box, size, photo)
    if canvas.width < 400 or rng.random() < 0.75:
        return canvas.image

    desktop = ImageOps.fit(photo, (int(canvas.width * 1.3), int(canvas.height * 1.3)))
    desktop.paste(canvas.image, (rng.randint(10, canvas.width // 4), rng.randint(10, canvas.height // 6)))
    ImageDraw.Draw(desktop).rectangle((0, desktop.height - 26, *desktop.size), (35, 35, 45))
    return desktop


# Logos and blanks.


def _draw_mark(canvas: Canvas, rng: random.Random, centre: Point, radius: float, initial: str) -> None:
    """Draw a symbol, a letter or a few shapes, perhaps on a badge."""
    x, y = centre
    ink = colour(rng)
    if rng.random() < 0.55:
        badge = (x - radius, y - radius, x + radius, y + radius)
        if rng.random() < 0.25:
            canvas.draw.regular_polygon((x, y, radius), rng.choice([5, 6, 8]), rng.choice([0, 30]), ink)
        else:
            canvas.draw.rounded_rectangle(badge, int(radius * rng.choice([0.1, 0.4, 0.95])), ink)
        ink = canvas.paper
        radius *= 0.65
    form = rng.random()
    if form < 0.55:
        canvas.draw.text(centre, rng.choice(_SYMBOLS), ink, font("DejaVuSans-Bold", int(2 * radius)), "mm")
    elif form < 0.75:
        canvas.write(x, y, initial, int(1.8 * radius), ink, "mm")
    else:
        count = rng.randint(2, 6)
        sides = rng.choice([3, 4, 6, 40])
        for index in range(count):
            angle = 2 * math.pi * index / count
            circle = (x + 0.5 * radius * math.cos(angle), y + 0.5 * radius * math.sin(angle), 0.45 * radius)
            canvas.draw.regular_polygon(circle, sides, -math.degrees(angle), rng.choice([ink, colour(rng)]))


def draw_logo(rng: random.Random) -> Image.Image:
    """Draw a mark, a made-up name, or both."""
    paper, ink = paper_and_ink(rng)
    layout = rng.choice(["mark", "mark", "name", "beside", "above"])
    shape = (400, 400) if layout in ("mark", "above") else (640, rng.choice([180, 260, 400]))
    canvas = Canvas(shape, paper, rng.choice([ink, colour(rng)]), rng.choice(DISPLAY + DISPLAY + SANS))
    first, second = rng.sample(NOUNS, 2)
    name = rng.choice([str.upper, str.lower, str.capitalize])(first[:4] + second[-3:])
    middle = canvas.height / 2
    if layout == "mark":
        _draw_mark(canvas, rng, (200, middle), rng.uniform(110, 198), name[0])
    elif layout == "name":
        canvas.write(320, middle, name, rng.randint(80, 115), anchor="mm")
    elif layout == "beside":
        _draw_mark(canvas, rng, (100, middle), rng.uniform(55, 85), name[0])
        canvas.write(200, middle, name, rng.randint(60, 80), anchor="lm")
    else:
        _draw_mark(canvas, rng, (200, 155), rng.uniform(70, 120), name[0])
        canvas.write(200, 325, name, rng.randint(40, 65), anchor="mm")
    return canvas.image


def draw_blank(rng: random.Random) -> Image.Image:
    """Draw one colour, perhaps with a little grain or shading."""
    grey = rng.randint(0, 255)
    fill = rng.choice([WHITE, BLACK, (grey, grey, grey), colour(rng, (0.85, 1)), colour(rng), colour(rng, (0, 1))])
    image = Image.new("RGB", (rng.randint(200, 600), rng.randint(200, 600)), fill)
    if rng.random() < 0.25:
        shading = Image.linear_gradient("L").rotate(rng.choice([0, 90, 180, 270])).resize(image.size)
        shaded = Image.composite(image, Image.new("RGB", image.size, rng.choice([WHITE, BLACK])), shading)
        image = Image.blend(image, shaded, rng.uniform(0.05, 0.3))
    return _with_grain(image, rng, rng.choice([0, 0, 0, 1, 3, 6]))


# Photos that are easily taken for something else.


def cut_out(rng: random.Random, photo: Image.Image) -> Image.Image:
    """Put the middle of a photo on a plain background, in the outline of a logo, as a product's picture has it."""
    side = rng.randint(100, 300)
    detail = ImageOps.fit(photo, (side, side), bleed=rng.uniform(0.1, 0.35))
    outline = Image.new("L", detail.size)
    draw = ImageDraw.Draw(outline)
    middle = side / 2
    shape = rng.choice(["disc", "disc", "polygon", "bar", "blob"])
    if shape == "disc":
        draw.circle((middle, middle), middle, 255)
    elif shape == "polygon":
        draw.regular_polygon((middle, middle, middle), rng.choice([3, 4, 6, 8]), rng.choice([0, 45, 180]), 255)
    elif shape == "bar":
        draw.rounded_rectangle((0, 0.3 * side, side, 0.7 * side), side // 8, 255)
        outline = outline.rotate(rng.uniform(0, 180))
    else:
        for _ in range(4):
            draw.circle((side * rng.uniform(0.3, 0.7), side * rng.uniform(0.3, 0.7)), side * rng.uniform(0.2, 0.3), 255)
    background = rng.choice([WHITE] * 5 + [BLACK])
    piece = Image.composite(detail, Image.new("RGB", detail.size, background), outline)
    return ImageOps.expand(piece, rng.choice([0, 0, side // 10, side // 3]), background)


def hang_in_photo(rng: random.Random, drawing: Image.Image, photo: Image.Image) -> Image.Image:
    """Put a drawing into a photo, framed and seen at an angle, like a screen or a poster in a room."""
    side = int(min(photo.size) * rng.uniform(0.5, 0.8))
    lit = ImageEnhance.Brightness(ImageOps.contain(drawing, (side, side))).enhance(rng.uniform(0.65, 0.95))
    framed = ImageOps.expand(lit, rng.randint(3, 10), colour(rng, (0, 0.3))).convert("RGBA")
    width, height = framed.size
    slant = rng.uniform(0.05, 0.2) * height
    corners = (0, 0, 0, height, width, height + slant, width, -slant)
    seen = framed.transform(framed.size, Image.Transform.QUAD, corners, Image.Resampling.BILINEAR)
    seen = seen.rotate(rng.uniform(-12, 12), Image.Resampling.BILINEAR, expand=True)
    place = (rng.randint(0, max(0, photo.width - seen.width)), rng.randint(0, max(0, photo.height - seen.height)))
    scene = photo.copy()
    scene.paste(seen, place, seen)
    return _with_grain(scene, rng, 2)


def disguise_photo(rng: random.Random, photo: Image.Image) -> Image.Image:
    """Give a photo a plain surround or some lettering, or take away its colour, light or sharpness."""
    change = rng.choice(["cut out", "cut out", "border", "lettering", "grey", "dim", "blur"])
    if change == "cut out":
        outline = Image.new("L", photo.size)
        ImageDraw.Draw(outline).ellipse((0.1 * photo.width, 0.1 * photo.height, *photo.size), 255)
        backdrop = Image.new("RGB", photo.size, rng.choice([WHITE, WHITE, WHITE, BLACK]))
        return Image.composite(photo, backdrop, outline)
    if change == "border":
        return ImageOps.expand(photo, (rng.randint(0, 120), rng.randint(0, 120)), rng.choice([WHITE, BLACK]))
    if change == "lettering":
        lettered = photo.copy()
        place = (photo.width / 2, photo.height * rng.choice([0.1, 0.5, 0.9]))
        typeface = font(rng.choice(DISPLAY), photo.width // rng.randint(10, 22))
        ImageDraw.Draw(lettered).text(place, prose(rng, 14), WHITE, typeface, "mm", stroke_width=1, stroke_fill=BLACK)
        return lettered
    if change == "grey":
        return ImageEnhance.Contrast(photo.convert("L")).enhance(rng.uniform(0.4, 3)).convert("RGB")
    if change == "dim":
        return ImageEnhance.Brightness(photo).enhance(rng.uniform(0.12, 0.3))
    return photo.filter(ImageFilter.GaussianBlur(rng.uniform(2, 6)))
