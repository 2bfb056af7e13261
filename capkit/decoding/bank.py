"""See which names of a bank a photo shows. This is done on the host, and so is the same on every runtime.

The extractor's pooled token lies in the same space as the names' text embeddings, so a softmax over their cosines gives
each name a probability. A broader name also gets the probabilities of its narrower ones. So a dog whose breed is in
doubt is still surely a dog.

All photos point roughly one way in that space, and all names another. Both are centred first, or a few names would be
near every photo.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from capkit.config import Name, NameBank
from capkit.text.names import NameFinder

LOGIT_SCALE = 55.0
PHOTO_CENTRING = 0.5  # how much of the mean photo is taken away
# Bonuses are added to logits. People and familiar things are commoner than the rest, and so are a user's own names.
_KNOWN_BONUS = 1.0
_OWN_NAME_BONUS = 3.0
_MIN_OWN_PROBABILITY = 0.5


class _Certainty(NamedTuple):
    """How sure the bank must be before it gives a name."""

    probability: float
    share: float  # of the broader name's probability


# Without a name, the model calls a hammer a remote control, so a fair guess is better than none. The wrong species or
# landmark misleads more, and the model describes most places well by itself.
_USUAL_CERTAINTY = _Certainty(0.2, 0.4)
_CERTAINTY_BY_ROLE = {"animal": _Certainty(0.5, 0.75), "place": _Certainty(0.85, 0.85)}
_MIN_SHARE_OF_A_FAMILIAR_NAME = 0.85  # "a dog" is right, and is what the model would say, so "a beagle" must be sure
_SHARE_THAT_LEAVES_IT_TO_THE_MODEL = 0.3


class OwnNames(NamedTuple):
    """A user's names. Their role is a placeholder, since each photo gives its own."""

    names: list[Name]
    embeddings: np.ndarray  # [names, width], of unit length


class Sighting(NamedTuple):
    """What the bank sees in one photo."""

    logits: np.ndarray  # [names]
    probabilities: np.ndarray  # [names], each with those of its narrower names
    names: list[Name]  # those that it is sure of, from the narrowest to the broadest
    sureness: list[float]  # the probability of each of `names`
    own_name: Name | None = None  # the first of `names`, if that is one of the user's
    own_logit: float = 0.0
    is_left_to_the_model: bool = False  # whether the narrowest of `names` may well be a familiar kind, such as a cow


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


class _Embeddings:
    """Names' embeddings [names, width], which are compared as if they had been centred and scaled to unit length.

    Doing that to the products saves passes over the matrix at start-up. No product here is a matmul, which would wake
    BLAS's threads to spin on the cores that the model needs.
    """

    def __init__(self, vectors: np.ndarray, mean: np.ndarray | None = None) -> None:
        self._vectors = vectors.astype(np.float32)
        self._scales = 1 / (np.sqrt(np.vecdot(self._vectors, self._vectors)) + 1e-12)
        self.mean = np.einsum("n,nw->w", self._scales, self._vectors) / len(vectors) if mean is None else mean
        squared_distances = 1 - 2 * self._products(self.mean) + np.vecdot(self.mean, self.mean)
        self._distances = np.sqrt(np.maximum(squared_distances, 1e-6))

    def _products(self, vector: np.ndarray) -> np.ndarray:
        return np.vecdot(self._vectors, vector) * self._scales

    def logits(self, direction: np.ndarray) -> np.ndarray:
        return LOGIT_SCALE * (self._products(direction) - np.vecdot(self.mean, direction)) / self._distances


class Bank:
    """A bank of names, ready to look at photos."""

    def __init__(self, stored: NameBank, known_bonus: float = _KNOWN_BONUS) -> None:
        self.names = stored.names
        self.familiar = frozenset(stored.familiar) - {"animal"}  # of an animal that it lacks, a model says "a bear"
        self.find_names = NameFinder(stored.names)
        self._mean_photo = np.frombuffer(stored.mean_photo, "<f2").astype(np.float32)
        self._embeddings = _Embeddings(np.frombuffer(stored.embeddings, np.int8).reshape(len(self.names), -1))
        self._broader = np.array([name.broader for name in self.names])
        is_known = [name.text in self.familiar or name.role == "silent" for name in self.names]
        self._bonuses = known_bonus * np.array(is_known, np.float32)
        self._own: tuple[OwnNames, _Embeddings] | None = None  # the list that was used last

    def _with_narrower(self, probabilities: np.ndarray) -> np.ndarray:
        """Pass each name's probability up to all its broader names."""
        total = probabilities.copy()
        while probabilities.any():
            probabilities = np.bincount(self._broader + 1, probabilities, len(total) + 1)[1:]
            total += probabilities
        return total

    def _needed(self, name: Name, probabilities: np.ndarray) -> float:
        """Return the probability that a name needs."""
        certainty = _CERTAINTY_BY_ROLE.get(name.role, _USUAL_CERTAINTY)
        if name.broader < 0:
            return certainty.probability
        is_refinement = self.names[name.broader].text in self.familiar
        share = _MIN_SHARE_OF_A_FAMILIAR_NAME if is_refinement else certainty.share
        return max(certainty.probability, share * probabilities[name.broader])

    def _sighting(self, logits: np.ndarray) -> Sighting:
        """Go down from the likeliest broad name, for as long as one narrower name stands out."""
        probabilities = self._with_narrower(_softmax(logits + self._bonuses))
        sure: list[int] = []
        while True:
            candidates = np.where(self._broader == (sure[0] if sure else -1), probabilities, 0)
            best = int(candidates.argmax())
            if not candidates[best] >= self._needed(self.names[best], probabilities):
                break
            sure.insert(0, best)
        is_plausible = bool(sure) and candidates[best] > _SHARE_THAT_LEAVES_IT_TO_THE_MODEL * probabilities[sure[0]]
        return Sighting(
            logits=logits,
            probabilities=probabilities,
            names=[self.names[index] for index in sure],
            sureness=probabilities[sure].tolist(),
            is_left_to_the_model=is_plausible and self.names[best].text in self.familiar,
        )

    def _with_own_name(self, sighting: Sighting, direction: np.ndarray, own: OwnNames) -> Sighting:
        """Put a user's name first, if it is likelier than all other names together."""
        latest = self._own
        if latest is None or latest[0] is not own:
            latest = self._own = (own, _Embeddings(own.embeddings, self._embeddings.mean))
        own_logits = latest[1].logits(direction)
        logits = np.concatenate([own_logits + _OWN_NAME_BONUS, sighting.logits + self._bonuses])
        probabilities = _softmax(logits)[: len(own.names)]
        best = int(probabilities.argmax())
        if probabilities[best] < _MIN_OWN_PROBABILITY:
            return sighting
        role = self.names[int(sighting.logits.argmax())].role
        name = replace(own.names[best], role="thing" if role == "silent" else role)
        sureness = [float(probabilities[best]), *sighting.sureness]
        names = [name, *sighting.names]
        return Sighting(sighting.logits, sighting.probabilities, names, sureness, name, float(own_logits[best]))

    def look(self, pooled: np.ndarray, own: OwnNames | None = None) -> Sighting:
        """Compare one photo's pooled token [width] with the bank, and with the user's own names."""
        token = np.nan_to_num(np.asarray(pooled, np.float32), posinf=0, neginf=0)
        direction = token / (np.linalg.norm(token) + 1e-12) - PHOTO_CENTRING * self._mean_photo
        sighting = self._sighting(self._embeddings.logits(direction))
        return self._with_own_name(sighting, direction, own) if own else sighting
