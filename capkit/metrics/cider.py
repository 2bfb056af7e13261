"""CIDEr-D, as pycocoevalcap computes it."""

from collections.abc import Sequence

from pycocoevalcap.cider.cider import Cider

from capkit.errors import CapkitError
from capkit.metrics.tokenizer import tokenize


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The score times 100. Word weights come from the references, so it needs more than one photo."""
    if len(captions) < 2:
        raise CapkitError("CIDEr weighs words by how many photos share them, so it needs at least two photos.")
    candidates = {index: [" ".join(tokenize(caption))] for index, caption in enumerate(captions)}
    truths = {index: [" ".join(tokenize(each)) for each in photo] for index, photo in enumerate(references)}
    return 100 * float(Cider().compute_score(truths, candidates)[0])
