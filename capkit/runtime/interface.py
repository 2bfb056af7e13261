"""The interface of every runtime: three stages that read and write named buffers, which the runtime owns.

    extractor   pixels                          ->  <source>_tokens, <source>_mask
    encoder     <source>_tokens, <source>_mask  ->  memory_*, and the search's first state
    step        memory_*, the state             ->  next_<name> for each part of the state, and logits

The encoder's `memory_*` include the neutral values of `Controls`, which a steered search overwrites.

Every buffer has the batch as its first axis. A stage is loaded when it is first needed. A runtime serves one thread at
a time; `capkit.api.LoadedModel` shares one between threads.
"""

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np

from capkit.config import POOLED, Precision, SourceSpec
from capkit.decoding.search import Array, Controls
from capkit.features import Features, batch_size, flat_names, flatten, unflatten

Stage = Literal["extractor", "encoder", "step"]

DEFAULT_BEAM = 5
MAX_BEAM = 64
BeamWidth = Annotated[int, msgspec.Meta(ge=1, le=MAX_BEAM)]

MEMORY = "memory_"  # starts the names of the step's inputs that stay the same throughout a search
NEXT = "next_"  # starts the name of a step's output that replaces one of its inputs
CACHE = "cache_"  # starts the names of the decoder's cached keys and values
# Outputs that only int8 graphs have: the last layer's attention to the photo's tokens, [batch, heads, queries, tokens].
ENCODER_ATTENTION = "encoder_attention"
DECODER_ATTENTION = "decoder_attention"
# The fields of `capkit.decoding.step.Beams`, for code that must not import torch.
BEAM_STATE = ("position", "last", "tokens", "word_log_probs", "scores", "finished", "ancestors")
CONTROL_BUFFERS = tuple(MEMORY + field for field in Controls._fields)


def name_controls(controls: Controls[Array]) -> dict[str, Array]:
    """Return the controls under their buffers' names."""
    return dict(zip(CONTROL_BUFFERS, controls, strict=True))


def bucket(batch: int, max_batch: int) -> int:
    """Round a batch size up to a power of two, or to `max_batch`.

    A CUDA graph has one batch size, so this limits how many are captured. The spare rows are computed and ignored.
    """
    return min(max_batch, 1 << (batch - 1).bit_length())


class Runtime(ABC):
    """Runs the three stages on one device, at one precision. A backend implements `load`, `run` and `read`."""

    name: ClassVar[str]

    def __init__(self, device: str, precision: Precision, max_batch: int) -> None:
        self.device = device
        self.precision = precision
        self.max_batch = max_batch
        self.batch = 0  # the size of the current batch
        self._encoder_inputs: dict[str, np.ndarray] = {}  # what waits on the host for the next `encode`
        self._given_features: dict[str, np.ndarray] = {}  # the same, until the next batch

    @abstractmethod
    def load(self, stage: Stage) -> None:
        """Load a stage now, rather than when it is first run."""

    @abstractmethod
    def run(self, stage: Stage, inputs: dict[str, np.ndarray] | None = None) -> None:
        """Overwrite the buffers named in `inputs`, then run the stage. A GPU may still be working when this returns.

        After a step, each output next_<name> has become the buffer <name>.
        """

    @abstractmethod
    def read(self, *names: str) -> list[np.ndarray]:
        """Wait for all work so far, and return copies of these buffers on the host."""

    def has_buffer(self, name: str) -> bool:
        """Whether a stage that is loaded has this optional output."""
        return False

    def finished(self) -> np.ndarray:
        """Return which beams have ended, as bool [batch, beam].

        A GPU answers for the step before the last, so that it has work while the host waits.
        """
        return self.read("finished")[0]

    def retire(self, is_done: np.ndarray) -> None:  # noqa: B027 (a GPU's shapes are fixed)
        """Say which photos, as bool [batch], need no more steps in this search.

        This is a hint: their beams may stay as they are now. Until the next `encode`, steps may be given no inputs,
        and of the step's buffers only those in `BEAM_STATE` may be read.
        """

    def prefetch(self, pixels: np.ndarray) -> None:  # noqa: B027 (a CPU has nothing to upload)
        """Get the next batch ready for its upload while the device works on the current one.

        This is a hint. It saves time if the next `extract` is given this same array, unchanged.
        """

    def synchronize(self) -> None:  # noqa: B027 (a CPU has nothing to wait for)
        """Wait until all work so far is done."""

    def _begin_batch(self, batch: int) -> None:
        if not 1 <= batch <= self.max_batch:
            raise ValueError(f"a batch holds 1 to {self.max_batch} photos, not {batch}")
        self.batch = batch
        self._encoder_inputs = {}
        self._given_features = {}

    def extract(self, pixels: np.ndarray) -> None:
        """Begin a batch from pixels, uint8 [batch, size, size, 3]. The features stay on the device."""
        self._begin_batch(len(pixels))
        self.run("extractor", {"pixels": pixels})

    def give_features(self, features: Features, sources: tuple[SourceSpec, ...]) -> None:
        """Begin a batch from features that were extracted earlier."""
        self._begin_batch(batch_size(features))
        self._encoder_inputs = dict(zip(flat_names(sources), flatten(features, sources), strict=True))
        self._given_features = self._encoder_inputs

    def read_features(self, sources: tuple[SourceSpec, ...]) -> Features:
        """Return the features that `extract` computed."""
        return unflatten(self.read(*flat_names(sources)), sources)

    def read_pooled(self) -> np.ndarray:
        """Return the batch's pooled tokens [batch, 1, width], whether they were extracted or given."""
        name = f"{POOLED}_tokens"
        return self._given_features[name] if self._given_features else self.read(name)[0]

    def encode(self) -> None:
        """Start a search. The features stay on the device, so another search can start from them."""
        self.run("encoder", self._encoder_inputs)
        self._encoder_inputs = {}

    def step(self, controls: Controls[np.ndarray] | None = None) -> None:
        """Add one token to every beam. Controls hold from this step until the next `encode`."""
        self.run("step", name_controls(controls) if controls else None)
