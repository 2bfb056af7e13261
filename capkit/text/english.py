"""The little English grammar that the decoding controls need. Words of other languages match none of it."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

ARTICLES = ("a", "an", "the")

_DETERMINERS = "a an the some any each every either no this that these those another such my your his her its our their"
_PREPOSITIONS = (
    "about above across after against along alongside amid among amongst around as at atop before behind below beneath "
    "beside besides between beyond by down during for from in inside into like near next of off on onto out over past "
    "through throughout to toward towards under underneath up upon via with within without"
)
_CONJUNCTIONS = "and or but nor so than because if while whilst when where which who whom whose what how &"
_AUXILIARIES = "am is are was were be been being has have had having do does did can could will would may might not"
_OTHERS = "there he she they we i very 's 're n't -lrb- -lsb- -lcb- $"

# Words that hold a sentence together, and say nothing of their own about a photo.
FUNCTION_WORDS = frozenset(" ".join([_DETERMINERS, _PREPOSITIONS, _CONJUNCTIONS, _AUXILIARIES, _OTHERS]).split())

_NUMBERS = "one two three four five six seven eight nine ten several many few various multiple"
_QUANTITIES = "couple bunch lot lots kinds types pieces"
_ADJECTIVES = (
    "red orange yellow green blue purple pink brown black white gray grey silver gold dark bright colorful colored "
    "striped large big huge giant small little tiny tall long short high young old older new different other wooden "
    "metal plastic stuffed hot fresh ripe busy empty open grassy snowy sandy lush pretty cute clear double"
)
_PLACES = "front back top middle side close"
_VERBS = (
    "sit sitting sits laying lying stands looking holding holds wearing wears carrying using taking getting making "
    "doing says riding pulling cutting watching towering full filled covered topped surrounded made"
)

DETERMINERS = frozenset(_DETERMINERS.split())
ADJECTIVES = frozenset(_ADJECTIVES.split())
NUMBERS = frozenset(_NUMBERS.split())

# Words that usually promise more, as in "with a red", but that can end a caption, as in "the bus is red".
DOUBTFUL_ENDINGS = frozenset(" ".join([_NUMBERS, _QUANTITIES, _ADJECTIVES, _PLACES, _VERBS]).split())

_IRREGULAR_PLURALS = {
    "person": "people",
    "child": "children",
    "foot": "feet",
    "tooth": "teeth",
    "goose": "geese",
    "mouse": "mice",
    "ox": "oxen",
}
_STARTS_WITH_A_VOWEL_SOUND = re.compile(r"(?i:hour|(?!uni|uri|u[kst]|eu|ewe|one\b)[aeiou])|[AEFHILMNORSX](?![a-z])")
_INFLECTION = re.compile(r"(?<=\w{3})(ing|ed|es|s|e)$")


def article_for(text: str) -> str:
    """Return "a" or "an"."""
    return "an" if _STARTS_WITH_A_VOWEL_SOUND.match(text) else "a"


def plural_of(noun: str) -> str:
    """Return a noun's regular plural."""
    if noun.endswith(("s", "x", "z", "ch", "sh")):
        return noun + "es"
    return re.sub(r"(?<=[^aeiou])y$", "ie", noun) + "s"


def plurals(word: str) -> set[str]:
    """Return what a noun's plural may be. Some of the guesses are no words, which is harmless in a ban."""
    guesses = {word + "s"}
    if word.endswith(("s", "x", "z", "ch", "sh", "o")):
        guesses.add(word + "es")
    for ending, plural_ending in (("y", "ies"), ("f", "ves"), ("fe", "ves"), ("man", "men")):
        if word.endswith(ending):
            guesses.add(word.removesuffix(ending) + plural_ending)
    if word in _IRREGULAR_PLURALS:
        guesses.add(_IRREGULAR_PLURALS[word])
    return guesses - FUNCTION_WORDS  # "as" is not the plural of "a"


def repeated_trigrams(words: Sequence[str]) -> list[tuple[str, str, str]]:
    """Return the runs of three words that occur again, once for each repeat."""
    counts = Counter(zip(words, words[1:], words[2:], strict=False))
    return [trigram for trigram, count in counts.items() for _ in range(count - 1)]


def grammar_slips(words: Sequence[str]) -> list[str]:
    """Return the word to blame for each slip that captioners make.

    Those are a word twice in a row, three words in a row twice, "a" before a vowel, and "it's", where COCO's captions
    mostly mean "its".
    """
    slips = []
    for left, right in itertools.pairwise(words):
        if left == right or (left, right) == ("it", "'s") or (left == "a" and article_for(right) == "an"):
            slips.append(left)
    for trigram in repeated_trigrams(words):
        slips.append(next((word for word in trigram if word not in FUNCTION_WORDS), trigram[0]))
    return slips


def subject_of(words: Sequence[str]) -> str:
    """Return a caption's first noun, such as "cat" in "a close up of a small cat", or nothing."""
    before_nouns = FUNCTION_WORDS | DOUBTFUL_ENDINGS | {"group", "herd", "photo", "picture", "view"}
    return next((word for word in words if word not in before_nouns), "")


def stem(word: str) -> str:
    """Return a key that a word shares with its regular forms: `sit`, `sits` and `sitting` all give `sit`."""
    return re.sub(r"(\w)\1$", r"\1", _INFLECTION.sub("", word))
