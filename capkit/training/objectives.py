"""The two objectives. Each turns a batch into its loss and a metric to log, without waiting for a GPU."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from capkit.decoding.search import Controls
from capkit.decoding.step import Beams, BeamStep, Sampling
from capkit.features import Features, batch_size
from capkit.models.captioner import Captioner
from capkit.text.names import is_cue
from capkit.text.vocabulary import END, IMPOSSIBLE, PAD
from capkit.training.batches import Batch
from capkit.training.recipe import CrossEntropySettings, SelfCriticalSettings
from capkit.training.reward import CiderReward

_WEIGHT_OF_ORDINARY_CAPTIONS = 3.0  # in a model with a scope, where they are far fewer tokens than the taught ones


def _losses_with_fixed_shapes(
    model: Captioner, states: Tensor, captions: Tensor, label_smoothing: float, bans: Tensor | None
) -> Tensor:
    logits = model.logits(states)
    if bans is not None:
        logits = logits + bans
    losses = cross_entropy(
        logits.flatten(0, 1), captions.flatten(), ignore_index=PAD, reduction="none", label_smoothing=label_smoothing
    )
    return losses.view_as(captions)


def _losses_of_real_tokens(
    model: Captioner, states: Tensor, captions: Tensor, label_smoothing: float, bans: Tensor | None
) -> Tensor:
    is_real = captions != PAD
    logits = model.logits(states[is_real])
    if bans is not None:
        positions = is_real.nonzero()[:, 1]
        logits = logits + bans[positions]
    losses = cross_entropy(logits, captions[is_real], reduction="none", label_smoothing=label_smoothing)
    return losses.new_zeros(captions.shape).masked_scatter(is_real, losses)


def token_losses(
    model: Captioner, states: Tensor, captions: Tensor, label_smoothing: float = 0.0, bans: Tensor | None = None
) -> Tensor:
    """Return each token's cross-entropy [captions, length]. The end token has a loss, and padding has none.

    `bans` [length, vocab_size] is added to the logits. A CPU saves time by leaving the padding out of the logits. On a
    GPU that would make the host wait, and the shapes vary.
    """
    losses = _losses_with_fixed_shapes if captions.is_cuda else _losses_of_real_tokens
    return losses(model, states, captions, label_smoothing, bans)


def repeats_itself(tokens: Tensor) -> Tensor:
    """Say whether three words in a row occur twice, for each caption of tokens [..., length]."""
    same_word = (tokens[..., None] == tokens[..., None, :]) & (tokens != PAD)[..., None]  # [..., length, length]
    same_triple = same_word[..., :-2, :-2] & same_word[..., 1:-1, 1:-1] & same_word[..., 2:, 2:]
    return same_triple.triu(1).flatten(-2).any(-1)


def ends_on_a_repeat(tokens: Tensor) -> Tensor:
    """Say whether the last word also occurs earlier, as in "a sink and a sink", for each of tokens [..., length]."""
    word_count = ((tokens != PAD) & (tokens != END)).sum(-1, keepdim=True)
    last_word = tokens.gather(-1, (word_count - 1).clamp(min=0))
    return (tokens == last_word).sum(-1) > 1


def with_dropout(features: Features, share: float) -> Features:
    """Set a random share of the tokens' values to zero, so that a model cannot learn its photos by heart."""
    if not share:
        return features
    noisy = dict(features)
    for name, source in features.items():
        if source.tokens.is_floating_point():  # and not the numbers of a photo's own texts
            noisy[name] = source._replace(tokens=nn.functional.dropout(source.tokens.float(), share))
    return noisy


class Objective(nn.Module):
    """Turns a `Batch` into its loss and a metric to log."""

    metric: str  # the metric's name

    def __init__(self, model: Captioner, bf16: bool) -> None:
        super().__init__()
        self.model = model
        self.bf16 = bf16

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.bf16)


class CrossEntropy(Objective):
    """The mean negative log-likelihood of the captions' tokens, with teacher forcing."""

    metric = "loss"

    is_learned: Tensor  # [vocab_size]: false for a cue, which is given to the model and never predicted

    def __init__(self, model: Captioner, bf16: bool, label_smoothing: float, feature_dropout: float = 0.0) -> None:
        super().__init__(model, bf16)
        is_learned = torch.tensor([not is_cue(token) for token in model.config.vocabulary], device=model.device)
        self.register_buffer("is_learned", is_learned, persistent=False)
        self.label_smoothing = label_smoothing
        self.feature_dropout = feature_dropout

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.model.train()
        features = with_dropout(batch.features, self.feature_dropout)
        with self.autocast():
            states = self.model.teacher_force(features, batch.captions, batch.image_indices)
            loss = self.summed_loss(features, states, batch) * batch.weight
        return loss, loss.detach()

    def summed_loss(self, features: Features, states: Tensor, batch: Batch) -> Tensor:
        targets = batch.captions * self.is_learned[batch.captions]
        return token_losses(self.model, states, targets, self.label_smoothing).sum()


class Distillation(CrossEntropy):
    """Cross-entropy on the captions that hold a new token. On the others, the model imitates its starting model.

    So it learns the new tokens and keeps all else, even what SCST taught it, which plain cross-entropy would undo.
    """

    def __init__(self, model: Captioner, teacher: Captioner, bf16: bool, settings: CrossEntropySettings) -> None:
        super().__init__(model, bf16, settings.label_smoothing, settings.feature_dropout)
        self._hidden_teacher = (teacher,)  # in a tuple, torch does not train or store it
        self._imitation_weight = _WEIGHT_OF_ORDINARY_CAPTIONS if model.config.scope else 1.0

    def summed_loss(self, features: Features, states: Tensor, batch: Batch) -> Tensor:
        [teacher] = self._hidden_teacher
        known_tokens = len(teacher.config.vocabulary)
        length = teacher.config.architecture.max_length
        is_old = (batch.captions < known_tokens).all(1) & (batch.captions[:, length:] == PAD).all(1)
        learned = super().summed_loss(features, states, batch._replace(captions=batch.captions * ~is_old[:, None]))

        captions = (batch.captions * is_old[:, None])[:, :length]
        states = states[:, :length]
        image_indices = batch.image_indices
        if not captions.is_cuda:
            if not is_old.any():
                return learned
            captions, states, image_indices = captions[is_old], states[is_old], image_indices[is_old]
        counts = captions != PAD
        with torch.no_grad():
            teacher_states = teacher.teacher_force(features, captions, image_indices)
        if not captions.is_cuda:  # as in `token_losses`, a CPU leaves out what does not count
            states, teacher_states, counts = states[counts], teacher_states[counts], counts[counts]
        probabilities = teacher.logits(teacher_states).softmax(-1)
        log_probs = self.model.logits(states).log_softmax(-1)[..., :known_tokens]
        return learned - self._imitation_weight * ((probabilities * log_probs).sum(-1) * counts).sum()


class SelfCritical(Objective):
    """Self-critical sequence training (SCST), as in LREGT's equations 18 and 19.

    The model writes several candidates for each photo. The loss raises the log-probability of each by how far its
    reward is above their mean. That is the `reinforce` loss. It goes on lowering a poor candidate however unlikely
    that has become, and a high learning rate can then wreck the model.

    The `risk` loss (Shen et al., 2016) shares one unit of probability among the candidates, as the model would, and
    raises the expected reward. A candidate that has become unlikely is left alone. Samples need no such weights, since
    they are drawn by their probability.
    """

    metric = "reward"

    def __init__(
        self, model: Captioner, bf16: bool, settings: SelfCriticalSettings, beam: int, reward: CiderReward
    ) -> None:
        super().__init__(model, bf16)
        self.settings = settings
        self.reward = reward.to(model.device)
        self.step = BeamStep(model, beam, sample=settings.candidates == "sample")

    @torch.no_grad()
    def search(self, features: Features, controls: Controls[Tensor] | None = None) -> Beams:
        """Write the candidates. On a GPU it takes every step, since asking if all have ended makes the host wait."""
        self.model.eval()
        with self.autocast():  # its own, since weights that were cast without gradients must not be reused with them
            memory = self.model.encode(features)
            state = self.step.start(memory)
            for _ in range(self.model.config.architecture.max_length):
                state, _ = self.step(memory, state, controls)
                if not memory.bias.is_cuda and state.beams.finished.all():
                    break
        return state.beams

    def _cue_controls(self, batch: Batch) -> Controls[Tensor] | None:
        """Return controls that start each photo's candidates with its references' cue, if the model has a scope."""
        if not self.model.config.scope:
            return None
        controls = self.step.select.neutral_controls(batch_size(batch.features))
        controls.prefix[:, 0].scatter_reduce_(0, batch.image_indices, batch.captions[:, 0], "amax")
        return controls

    def _negative_log_likelihoods(self, features: Features, candidates: Tensor) -> Tensor:
        """Score candidates [photos, beam, length] in one teacher-forced pass, giving [photos, beam]."""
        photos, beam, length = candidates.shape
        captions = candidates.flatten(0, 1)
        image_indices = torch.arange(photos, device=candidates.device)[:, None].expand(photos, beam).flatten()
        # Samples are scored under the distribution that they came from. Otherwise a poor caption that was forced to
        # end would teach the model not to end.
        selection = self.step.select
        bans = selection.bans[selection.ban_at[:length]] if isinstance(selection, Sampling) else None
        self.model.train(self.settings.dropout)
        with self.autocast():
            states = self.model.teacher_force(features, captions, image_indices)
            return token_losses(self.model, states, captions, bans=bans).sum(1).view(photos, beam)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        features = with_dropout(batch.features, self.settings.feature_dropout)
        beams = self.search(features, self._cue_controls(batch))
        candidates = beams.tokens if beams.tokens.is_cuda else beams.tokens[..., : beams.position[0]]
        is_possible = beams.scores > IMPOSSIBLE / 2  # a tiny vocabulary may not fill the beam
        rewards = self.reward(candidates, batch.captions, batch.image_indices).float() * is_possible
        if not self.settings.reward_repeats:
            rewards = rewards * ~repeats_itself(candidates)
        if not self.settings.reward_repeated_endings:
            rewards = rewards * ~ends_on_a_repeat(candidates)

        candidate_counts = is_possible.sum(1, keepdim=True)
        baselines = rewards.sum(1, keepdim=True) / candidate_counts
        advantages = (rewards - baselines) * is_possible
        negative_log_likelihoods = self._negative_log_likelihoods(features, candidates)
        if self.settings.loss == "risk" and self.settings.candidates == "beam":
            shares = (IMPOSSIBLE * ~is_possible - negative_log_likelihoods).softmax(1)
            losses = -shares * advantages
            expected_rewards = shares.detach() * rewards
        else:
            losses = advantages * negative_log_likelihoods / candidate_counts
            expected_rewards = baselines
        return losses.sum() * batch.weight, expected_rewards.sum() * batch.weight
