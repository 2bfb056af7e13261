"""Scripts that are written without spaces, whose words the scorer's tokenizer cannot find."""

import re
from collections.abc import Iterable, Sequence

from capkit.errors import CapkitError

_CHINESE_AND_HIRAGANA = "\u3005\u3040-\u309f\u3400-\u9fff\U00020000-\U0003134f"
_KATAKANA = "\u30a0-\u30ff\uff66-\uff9f"
_SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer
UNSPACED_LETTER = re.compile(f"[{_CHINESE_AND_HIRAGANA}{_KATAKANA}{_SOUTHEAST_ASIAN}]")

# How many of a script's characters between spaces, on average, are too many to be a word. Katakana is not counted,
# since it spells long loan words.
_SCRIPTS = ((re.compile(f"[{_CHINESE_AND_HIRAGANA}]"), 5), (re.compile(f"[{_SOUTHEAST_ASIAN}]"), 12))
_TOLERATED_SHARE = 0.25  # of captions. A few may be one long name.


def space_out(text: str) -> str:
    """Make a word of each letter of these scripts, so that text in them can be scored without being segmented."""
    return UNSPACED_LETTER.sub(r" \g<0> ", text)


def _is_unsegmented(caption: str) -> bool:
    if caption.isascii():
        return False
    word_count = max(1, len(caption.split()))
    return any(len(script.findall(caption)) / word_count >= too_many for script, too_many in _SCRIPTS)


def are_unsegmented(captions: Sequence[str]) -> bool:
    """Whether, in many of these captions, a whole sentence would count as a single word."""
    return sum(map(_is_unsegmented, captions)) > _TOLERATED_SHARE * len(captions)


def require_segmented(captions: Iterable[str], origin: object, advice: str = "") -> None:
    """Refuse captions in which whole sentences would count as single words. `origin` is the file that holds them."""
    captions = list(captions)
    if are_unsegmented(captions):
        example = next(filter(_is_unsegmented, captions))
        raise CapkitError(
            f"The captions in {origin} have no spaces between words, as in {example[:40]!r}, so each would "
            "count as one word. They must be segmented first: put spaces between the words, with a tool such as jieba "
            "for Chinese, MeCab for Japanese or PyThaiNLP for Thai." + advice
        )
