"""How far the small tower's features are from its teacher's, by themselves and by what a captioner makes of them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from capkit.config import POOLED
from capkit.decoding.bank import LOGIT_SCALE, PHOTO_CENTRING
from capkit.decoding.step import BeamStep
from capkit.features import Features
from capkit.models.captioner import Captioner
from capkit.text.vocabulary import PAD

WEIGHTS = {"pooled": 1.0, "names": 0.1, "grid": 0.3, "words": 0.2}
_TEMPERATURE = 2.0
_CAPTIONS_OF_A_PHOTO = 2


def _divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the Kullback-Leibler divergence of softened predictions (Hinton et al., 2015)."""
    log_probs = (logits / _TEMPERATURE).log_softmax(-1)
    teacher_log_probs = (teacher_logits / _TEMPERATURE).log_softmax(-1)
    return _TEMPERATURE**2 * functional.kl_div(log_probs, teacher_log_probs, log_target=True, reduction="batchmean")


def _set_distance(tokens: Tensor, teacher_tokens: Tensor) -> Tensor:
    """Return the mean cosine distance from each token to the other side's nearest. The two towers merge differently."""
    cosines = functional.normalize(tokens, dim=-1) @ functional.normalize(teacher_tokens, dim=-1).mT
    return 1 - (cosines.amax(1).mean() + cosines.amax(2).mean()) / 2


class Loss:
    """Compares features through a frozen captioner that has names, so that the captioner can read either tower."""

    def __init__(self, captioner: Captioner) -> None:
        bank = captioner.config.names
        assert bank
        self._captioner = captioner
        self._step = BeamStep(captioner, _CAPTIONS_OF_A_PHOTO)
        embeddings = np.frombuffer(bank.embeddings, np.int8).reshape(len(bank.names), -1)
        directions = functional.normalize(torch.tensor(embeddings).float())
        self._names = functional.normalize(directions - directions.mean(0))
        self._mean_photo = torch.tensor(np.frombuffer(bank.mean_photo, "<f2")).float()

    def _name_logits(self, pooled: Tensor) -> Tensor:
        """Do what `Bank.look` does, with a gradient."""
        return LOGIT_SCALE * (functional.normalize(pooled) - PHOTO_CENTRING * self._mean_photo) @ self._names.T

    @torch.no_grad()
    def _captions(self, features: Features) -> Tensor:
        memory = self._captioner.encode(features)
        state = self._step.start(memory)
        for _ in range(self._captioner.config.architecture.max_length):
            state, _ = self._step(memory, state)
            if state.beams.finished.all():
                break
        return state.beams.tokens[..., : state.beams.position[0]].flatten(0, 1)

    def _word_logits(self, features: Features, captions: Tensor) -> Tensor:
        image_indices = torch.arange(len(captions)) // _CAPTIONS_OF_A_PHOTO
        states = self._captioner.teacher_force(features, captions, image_indices)
        return self._captioner.logits(states[captions != PAD])

    def __call__(self, found: Features, teacher: Features) -> dict[str, Tensor]:
        """Return each of the losses that WEIGHTS names."""
        pooled = found[POOLED].tokens[:, 0]
        teacher_pooled = teacher[POOLED].tokens[:, 0]
        captions = self._captions(teacher)
        return {
            "pooled": 1 - functional.cosine_similarity(pooled, teacher_pooled).mean(),
            "names": _divergence(self._name_logits(pooled), self._name_logits(teacher_pooled)),
            "grid": _set_distance(found["grid"].tokens, teacher["grid"].tokens),
            "words": _divergence(self._word_logits(found, captions), self._word_logits(teacher, captions)),
        }
