"""Turn a table's cell, or a record's value, into captions or a time. What cannot be read raises a ValueError."""

import ast
import math
import re
import warnings
from typing import Any

from capkit.data.columns import VERDICT_KINDS, kind_of, text_of
from capkit.data.readers.base import MAX_CAPTION_CHARACTERS, is_placeholder

# As programs, people and spreadsheets in some languages write a flag.
_TRUE = frozenset({"true", "t", "1", "1.0", "yes", "y", "x", "wahr", "vrai", "verdadero"})
_FALSE = frozenset({"false", "f", "0", "0.0", "no", "n", "falsch", "faux", "falso"})
_REJECTING_STATUSES = ("rejected", "reject", "spam")
_ANSWERERS = ("gpt", "assistant", "model")  # whose turn in a conversation is the caption
_ASKERS = ("user", "human", "system")
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# Python and JSON put commas between a list's strings, and NumPy only spaces.
_LIST_OF_STRINGS = re.compile(rf"[\[(]\s*+(?:(?:{_STRING})[\s,]*+)*+[\])]", re.DOTALL)
_STARTS_AS_A_STRUCTURE = re.compile(r"""\[\s*['"].*['"]\s*,\s*['"]|\[\s*\[\s*['"]|(\[\s*)?\{\s*['"]""", re.DOTALL)
_MAX_LIST_CHARACTERS = 20 * MAX_CAPTION_CHARACTERS
_MAX_NESTING = 4
_MAX_UNSPACED_WORD = 6  # of Chinese or Japanese, whose sentences have no spaces either


class Lines(list[str]):
    """A text file's lines. Each is a caption, even if it is a single word."""


def is_true(value: Any) -> bool:
    """Whether a flag is set. One that is missing is not."""
    text = text_of(value).lower()
    if text and text not in _TRUE | _FALSE and not is_placeholder(text):
        raise ValueError(f"{text[:40]!r} is neither true nor false")
    return text in _TRUE


def rejects(column: str, value: Any) -> bool:
    """Whether a cell of a column such as `status`, `approved` or `is_rejected` rejects the caption beside it."""
    kind = kind_of(column)
    if kind == "status":
        return text_of(value).lower() in _REJECTING_STATUSES
    if kind == "accepted":
        return text_of(value).lower() in _FALSE
    return is_true(value)


def seconds_in(text: str) -> float:
    """Read a time such as 12.5, 12,5, 1:02.5 or 00:01:02,500."""
    if not re.fullmatch(r"([0-9]{1,9}:){0,2}[0-9]{1,12}([.,][0-9]+)?", text):
        raise ValueError(f"{text!r} is not a time, in seconds or as h:mm:ss")
    parts = reversed(text.replace(",", ".").split(":"))
    return math.fsum(float(part) * 60**power for power, part in enumerate(parts))


def unpack(value: Any) -> Any:
    """Return the list or object that a data frame wrote into a cell as text. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text.startswith(("[", "(", "{")) or len(text) > _MAX_LIST_CHARACTERS:
        return value
    is_list_of_strings = _LIST_OF_STRINGS.fullmatch(text)
    if not is_list_of_strings and not _STARTS_AS_A_STRUCTURE.match(text[:MAX_CAPTION_CHARACTERS]):
        return value
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes that only JSON has
            if is_list_of_strings:
                return [
                    ast.literal_eval(string.replace("\n", r"\n")) for string in re.findall(_STRING, text, re.DOTALL)
                ]
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError("its caption looks like a list, but cannot be read as one") from None


def _is_word(item: Any) -> bool:
    if not isinstance(item, str) or len(item.split()) > 1:
        return False
    return len(item) <= _MAX_UNSPACED_WORD or item[0] < "\u0e00"


def captions_in(value: Any, depth: int = 0) -> list[str]:
    """Return the captions in a text, a list of them, or objects that have them under a caption's key.

    A list of single words is one caption that was split into words.
    """
    if isinstance(value, str):
        if is_placeholder(value):
            return []
        # JSON's escapes can spell half of a character, or a whole one in two halves.
        return [value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")]
    if isinstance(value, Lines):
        return value
    if depth > _MAX_NESTING:
        raise ValueError("its caption is nested too deeply")
    if isinstance(value, dict):
        return _captions_in_object(value, depth)
    if isinstance(value, list):
        answers = [item for item in value if _speaker_of(item) in _ANSWERERS]
        if len(answers) > 1:
            raise ValueError(f"it has {len(answers)} answers, so it is a dialogue and no caption; keep one exchange")
        is_sentence = len(value) > 1 and all(map(_is_word, value))
        captions = [caption for item in answers or value for caption in captions_in(item, depth + 1)]
        return [" ".join(captions)] if is_sentence else captions
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return [text_of(value)]
    raise ValueError(f"its caption is {value!r}, which is no text")


def _speaker_of(turn: Any) -> str:
    return text_of(turn.get("role", turn.get("from"))).lower() if isinstance(turn, dict) else ""


def _captions_in_object(record: dict[Any, Any], depth: int) -> list[str]:
    keys = [key for key in record if isinstance(key, str)]
    verdicts = [key for key in keys if kind_of(key) in VERDICT_KINDS]
    if any(rejects(key, record[key]) for key in verdicts) or _speaker_of(record) in _ASKERS:
        return []
    text_keys = [key for key in keys if key in ("raw", "value", "content") or kind_of(key) == "caption"]
    if len(text_keys) > 1 and "raw" not in text_keys:
        raise ValueError(f"its caption may be in {' or '.join(text_keys)}; name the nested key with --columns")
    if text_keys:
        return captions_in(record["raw" if "raw" in text_keys else text_keys[0]], depth + 1)
    found = ", ".join(keys[:10]) or "nothing"
    raise ValueError(f"its caption is an object with no `caption` or `text`, only {found}; name one with --columns")
