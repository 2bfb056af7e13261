"""The page for a browser: its files, and the row that it shows and stores for each photo."""

import base64
import io
from dataclasses import replace
from importlib.resources import files
from typing import Any

from PIL import Image
from starlette.responses import Response
from starlette.routing import Route

from capkit.api import LoadedModel, PreparedInput
from capkit.decoding.caption import Caption
from capkit.decoding.options import DecodingOptions
from capkit.jobs.rows import Row, digest_of_controls
from capkit.media.fingerprint import fingerprint
from capkit.media.images import LoadedPhoto, load_photo
from capkit.text.detokenizer import restore_case, with_capital, with_full_stop

# The page's files, by path: each one's name and media type.
FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/files.js": ("files.js", "text/javascript"),
    "/storage.js": ("storage.js", "text/javascript"),
    "/table.js": ("table.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_THUMBNAIL_SIDE = 224


def file_routes() -> list[Route]:
    """Return a route for each of the page's files."""
    folder = files("capkit.serve") / "static"
    routes = []
    for path, (name, media_type) in FILES.items():
        response = Response((folder / name).read_bytes(), headers=_HEADERS, media_type=media_type)
        routes.append(Route(path, response, methods=["GET"]))
    return routes


def _thumbnail_url(photo: LoadedPhoto) -> str:
    """Return the square that the model reads, back in the photo's proportions, as a JPEG in a `data:` URL."""
    scale = _THUMBNAIL_SIDE / max(photo.size)
    width, height = (max(1, round(side * scale)) for side in photo.size)
    jpeg = io.BytesIO()
    Image.fromarray(photo.pixels).resize((width, height)).save(jpeg, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


class PagePhoto:
    """One photo from the page, for which the server makes a row. It is decoded only once.

    The row has all that the page will need without the photo: a thumbnail, since browsers cannot show HEIC or TIFF,
    and for each style the record that `capkit caption` would write, with the checksum that `--update` reads.
    """

    def __init__(self, model: LoadedModel, options: DecodingOptions) -> None:
        self._model = model
        self._options = options

    def prepare(self, photo: io.BytesIO) -> PreparedInput:
        self._fingerprint = fingerprint(photo.getvalue())
        loaded = load_photo(photo, self._model.pipeline.require_extractor().preprocessing)
        self._thumbnail = _thumbnail_url(loaded)
        return self._model.prepare(loaded.pixels, self._options)

    def _record(self, caption: Caption, options: DecodingOptions) -> dict[str, Any]:
        """The page adds the photo's name, which the server is not told."""
        return Row.of_caption("", caption, digest_of_controls(options), self._fingerprint).as_record()

    def row(self, caption: Caption) -> dict[str, Any]:
        """Return the row, given the caption of what `prepare` returned."""
        sentence = with_capital(with_full_stop(restore_case(caption.text, self._model.config.spellings)))
        return {
            "plain": self._record(caption, self._options),
            "sentence": self._record(replace(caption, text=sentence), replace(self._options, style="sentence")),
            "thumbnail": self._thumbnail,
        }
