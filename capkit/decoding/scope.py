"""Decide whether a photo is like those that a model was fine-tuned on, and which of their subjects it shows.

Fine-tuning gives each subject of a set, such as a product, a cue token, and the set's other photos one more. After a
cue the model writes as it was taught, and without one as its starting model did. The host chooses the cue, by comparing
the photo with prototypes of the training photos, so this is the same on every runtime.
"""

import numpy as np

from capkit.config import ModelConfig
from capkit.decoding.rules import Cue
from capkit.text.names import SLOTS, is_cue
from capkit.text.vocabulary import IMPOSSIBLE, Vocabulary

# How similar a photo must be to a prototype. Unrelated photos reach it about once in 25 times, with five subjects.
MIN_SIMILARITY = 0.33
_SOFTENING = 0.8  # of the names' logits, so that two breeds of dog still overlap


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scale vectors [..., width] to a length of 1."""
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def describe(pooled: np.ndarray, name_logits: np.ndarray, mean_photo: np.ndarray) -> np.ndarray:
    """Return a unit vector [width + names] for a photo, from its pooled token and the logits of the bank's names.

    The dot product of two is the mean of two similarities: the cosine of the centred pooled tokens, which tells one
    shoe from another, and the Bhattacharyya coefficient of the names' probabilities, which ignores the background.
    """
    appearance = unit(unit(np.nan_to_num(np.asarray(pooled, np.float32))) - mean_photo)
    names = unit(np.exp((name_logits - name_logits.max()) * _SOFTENING / 2))
    return unit(np.concatenate([appearance, names]))


class ScopeChooser:
    """Chooses the cues of one fine-tuned model. Any thread may use it."""

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary) -> None:
        assert config.scope
        assert config.names
        subjects = config.scope.subjects
        self._scope = config.scope
        self._mean_photo = np.frombuffer(config.names.mean_photo, "<f2").astype(np.float32)
        width = config.names.width + len(config.names.names)
        prototypes = [np.frombuffer(subject.prototypes, "<f2").reshape(-1, width) for subject in subjects]
        self._prototypes = np.concatenate(prototypes).astype(np.float32)
        self._subject_of_prototype = np.repeat(np.arange(len(subjects)), [len(rows) for rows in prototypes])

        ids = vocabulary.ids
        # After a cue, no other cue or slot is written, nor a token that belongs to another subject.
        reserved = {index for token, index in ids.items() if is_cue(token) or token in SLOTS}
        reserved |= {ids[token] for subject in subjects for token in subject.own_tokens}
        self._cues = [
            Cue(
                token_id=ids[subject.cue],
                penalties=dict.fromkeys(reserved - {ids[token] for token in subject.own_tokens}, IMPOSSIBLE),
                closing_ids=[ids[token] for token in subject.closing],
            )
            for subject in subjects
        ]

    def choose(self, pooled: np.ndarray, name_logits: np.ndarray, has_name: bool) -> Cue | None:
        """Return a photo's cue, or None if it gets an ordinary caption. `has_name` says that this would have a name."""
        # A matmul would wake BLAS's threads, which then spin on the cores that the model needs.
        similarities = np.vecdot(self._prototypes, describe(pooled, name_logits, self._mean_photo))
        nearest = self._cues[self._subject_of_prototype[similarities.argmax()]]
        if similarities.max() >= MIN_SIMILARITY:
            return nearest
        if self._scope.reach == "similar" or (self._scope.reach == "unnamed" and has_name):
            return None
        return self._cues[-1] if self._scope.has_rest else nearest
