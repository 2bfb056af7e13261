"""The figures that `eval` prints."""

from collections.abc import Sequence

import msgspec

from capkit.metrics.scores import Scores, bootstrap_interval, ends_badly, repeats_itself


class Summary(msgspec.Struct, omit_defaults=True):
    scores: dict[str, float]
    skipped: dict[str, str]
    cider_interval: tuple[float, float]
    bad_endings: float  # per cent of captions
    repetitions: float
    photos: int
    signature: str
    word_categories: dict[str, dict[str, float]] | None = None  # per cent of the generated and the reference words

    @classmethod
    def of(cls, scores: Scores, captions: Sequence[str], signature: str) -> "Summary":
        shares = (100 * sum(map(test, captions)) / len(captions) for test in (ends_badly, repeats_itself))
        interval = bootstrap_interval(scores.per_photo["CIDEr"])
        return cls(scores.overall, scores.skipped, interval, next(shares), next(shares), len(captions), signature)

    def __str__(self) -> str:
        note = "  (CIDEr-D; 95% interval {:.1f} to {:.1f})".format(*self.cider_interval)
        lines = [f"{name:<12}{value:6.1f}{note * (name == 'CIDEr')}" for name, value in self.scores.items()]
        lines += [f"{name:<12}skipped" for name in self.skipped]
        lines += [f"{'Bad endings':<12}{self.bad_endings:6.1f}%", f"{'Repetitions':<12}{self.repetitions:6.1f}%"]
        if shares := self.word_categories:
            lines.append(f"{'Category':<20}generated  reference")
            lines += [
                f"{name:<20}{share:8.2f}% {shares['reference'][name]:9.2f}%"
                for name, share in shares["generated"].items()
            ]
        return "\n".join([*lines, f"{'Signature':<13}{self.signature}"])
