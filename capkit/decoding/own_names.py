"""Embed the names that a user adds with --names. That needs the text tower once, and the cache keeps the result."""

from typing import NamedTuple

import numpy as np

from capkit.config import ExtractorSpec, Name
from capkit.text.english import plural_of
from capkit.text.names import prompt_for


class OwnNames(NamedTuple):
    """A user's names. Their role is a placeholder, since each photo gives its own."""

    names: list[Name]
    embeddings: np.ndarray  # [names, width], of unit length


def _as_name(text: str) -> Name:
    """Return a text as a name. One that starts with "the" takes no other article, and "a" is the model's to write."""
    first_word, _, rest = text.partition(" ")
    if rest and first_word in ("a", "an"):
        text = rest
    is_phrase = bool(rest) and first_word.lower() == "the"
    return Name(text, "" if is_phrase else plural_of(text), "thing")


def embed_own_names(entries: tuple[str, ...], extractor: ExtractorSpec | None) -> OwnNames:
    """Embed each "NAME" or "NAME = DESCRIPTION". The text tower reads the description, if there is one."""
    from capkit.extractors.text_tower import embed_texts

    assert extractor  # only a model with an extractor gets a bank
    names = []
    prompts = []
    for entry in entries:
        text, _, description = (part.strip() for part in entry.partition("="))
        names.append(_as_name(text))
        prompts.append(prompt_for(_as_name(description or text)))

    tower = extractor.parts[0]
    return OwnNames(names, embed_texts(tower.checkpoint, prompts, fingerprint=tower.fingerprint))
