"""The rows that a product reads, described rather than computed, so that its kernel can compute them on the way in."""

from typing import NamedTuple

from torch import Tensor


class Embedded(NamedTuple):
    """words[tokens] + positions[position]."""

    words: Tensor  # [vocabulary, width]
    positions: Tensor  # [length, width]
    tokens: Tensor  # [batch, beam]
    position: Tensor  # [batch]


class Normed(NamedTuple):
    """LN(residual + branch), for each of the branch's streams.

    With `branch_bias`, the residual is float32 and was `Shrunk` on its way into the branch, which is scaled back up.
    """

    residual: Tensor  # [rows, width]
    branch: Tensor  # [streams, rows, width]
    weight: Tensor  # [streams, width], or [width]
    bias: Tensor
    branch_bias: Tensor | None = None  # [width]


class Shrunk(NamedTuple):
    """Float32 rows divided by max(1, their largest magnitude), to fit a half. A product's bias is divided too."""

    wide: Tensor  # [rows, width]


Rows = Embedded | Normed | Shrunk
