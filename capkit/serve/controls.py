"""Turn the parameters of a request into `DecodingOptions`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException

from capkit.api import LoadedModel
from capkit.decoding.options import DEFAULTS, LIST_OPTIONS, DecodingOptions
from capkit.errors import CapkitError

# A request may set every option but `names`, which is given when the server starts.
CONTROL_NAMES = tuple(name for name in DEFAULTS if name != "names")

# These keep the check of a request's options quick, since it runs on the event loop.
_MAX_WORDS = 1000
_MAX_WORD_LENGTH = 100


def gather_controls(parameters: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Return the parameters of a query or a form by name. Only a list, such as `ban`, may be repeated."""
    controls: dict[str, Any] = {}
    for name, value in parameters:
        if name not in CONTROL_NAMES:
            raise HTTPException(
                422,
                f"There is no parameter named {name[:50]!r}. Choose from: {', '.join(CONTROL_NAMES)}. "
                "An image goes in the body, or in a form as a file.",
            )
        if name in LIST_OPTIONS:
            controls.setdefault(name, []).append(value)
        elif name in controls:
            raise HTTPException(422, f"{name} is given more than once, and takes one value. Keep one.")
        else:
            controls[name] = value
    return controls


def _within_tokens(options: DecodingOptions, max_tokens: int | None, model: LoadedModel) -> DecodingOptions:
    """Apply a limit on tokens as one on words, unless no caption could pass it."""
    longest_caption = len(options.prefix.split()) + model.config.architecture.max_length - 1  # less the end token
    if max_tokens is None or max_tokens >= longest_caption:
        return options
    return dataclasses.replace(options, max_words=min(max_tokens, options.max_words or max_tokens))


def _require_honoured(options: DecodingOptions, model: LoadedModel) -> None:
    for name in set(LIST_OPTIONS).intersection(CONTROL_NAMES):
        words = getattr(options, name)
        if len(words) > _MAX_WORDS or any(len(word) > _MAX_WORD_LENGTH for word in words):
            raise CapkitError(f"{name} takes up to {_MAX_WORDS} words of up to {_MAX_WORD_LENGTH} characters.")
    if options.needs_controls and model.pipeline.export:
        try:
            model.pipeline.export.require_controls(model.runtime.precision)
        except CapkitError:  # its message names the model's folder, which is no business of a client's
            raise CapkitError(
                "This server's model was exported by an older capkit, so it takes no ban, prefix, alternatives or "
                "limit on length. Leave them out, or have the model exported again with `capkit export`."
            ) from None
    model.check_options(options)


def checked_options(
    controls: Mapping[str, Any], defaults: DecodingOptions, model: LoadedModel, max_tokens: int | None = None
) -> DecodingOptions:
    """Return the server's `defaults`, changed by a request's controls. Refuse with 422 those that cannot all hold."""
    try:
        options = defaults
        if controls:
            asked = msgspec.convert(controls, DecodingOptions, strict=False)  # in a query, a number is text
            options = dataclasses.replace(defaults, **{name: getattr(asked, name) for name in controls})
        options = _within_tokens(options, max_tokens, model)
        if options is not defaults:
            _require_honoured(options, model)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"A parameter is wrong: {error}.") from None
    except CapkitError as error:
        raise HTTPException(422, str(error)) from None
    return options
