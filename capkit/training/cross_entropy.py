"""The cross-entropy objective."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from capkit.data.features import Features
from capkit.data.vocabulary import PAD
from capkit.models.captioner import Captioner


def cross_entropy_loss(
    model: Captioner, features: Features, captions: Tensor, owners: Tensor, label_smoothing: float
) -> Tensor:
    """The mean over all tokens, the end token included. Padding does not even get logits."""
    real = captions != PAD
    states = model.teacher_force(features, captions, owners)
    return cross_entropy(model.logits(states[real]), captions[real], label_smoothing=label_smoothing)
