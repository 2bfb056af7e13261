"""What a model is: its architecture, its extractor and its vocabulary, as stored in `config.json`."""

from pathlib import Path
from typing import Annotated, Literal, cast, get_args

import msgspec

from capkit.errors import CapkitError
from capkit.files import decode_versioned

MODEL_FORMAT = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
BUNDLED_MODEL = Path(__file__).parent / "bundled"
SAMPLE_PHOTO = BUNDLED_MODEL / "sample.jpg"

Precision = Literal["fp32", "fp16", "bf16", "int8"]
Count = Annotated[int, msgspec.Meta(ge=1)]
Size = Annotated[int, msgspec.Meta(ge=1, le=65_536)]
Depth = Annotated[int, msgspec.Meta(ge=1, le=256)]
Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]


def parse_precision(name: str) -> Precision:
    if name not in get_args(Precision):
        raise CapkitError(f"There is no precision named {name!r}. Choose from: {', '.join(get_args(Precision))}.")
    return cast(Precision, name)


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A typed record in which an unknown key is an error."""


class SourceSpec(Settings):
    """One named kind of feature. `varying` says that photos fill different numbers of its `tokens`."""

    name: Annotated[str, msgspec.Meta(pattern="^[a-z][a-z0-9_]*$")]
    tokens: Size
    width: Size
    varying: bool = False


class Preprocessing(Settings):
    """The upright RGB photo is squashed to `size` squared, scaled to 0..1, then normalised per channel."""

    size: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    resample: Literal["bilinear", "bicubic"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class ExtractorSpec(Settings):
    """`checkpoint` says where to find the weights, and `fingerprint` which weights they must be."""

    name: Literal["siglip"]
    checkpoint: str
    fingerprint: str
    preprocessing: Preprocessing
    sources: tuple[SourceSpec, ...]

    @property
    def identity(self) -> tuple[object, ...]:
        """All that decides the features. Where the weights are kept does not."""
        return self.name, self.fingerprint, self.preprocessing, self.sources


class Architecture(Settings):
    """LREGT at the paper's size by default. A plain encoder with a plain decoder is the standard Transformer."""

    width: Size = 512
    heads: Depth = 8
    encoder_layers: Depth = 3
    decoder_layers: Depth = 3
    feed_forward: Size = 2048
    dropout: Share = 0.1
    max_length: Annotated[int, msgspec.Meta(ge=2, le=512)] = 20  # tokens, the end token included
    positions: Literal["sinusoidal", "learned"] = "sinusoidal"
    tied_embeddings: bool = False
    encoder: Literal["lrem", "plain"] = "lrem"
    lcpm: Literal["mlp", "mixer"] = "mlp"
    lgfm: bool = True
    decoder: Literal["dmgd", "plain"] = "dmgd"
    dlgm_levels: Literal[0, 1, 2] = 2

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"width {self.width} must be even and a multiple of heads {self.heads}")

    @property
    def streams(self) -> int:
        """How many streams the encoder hands to the decoder."""
        return 3 if self.decoder == "dmgd" else 1

    @property
    def has_dlgm(self) -> bool:
        return self.decoder == "dmgd" and self.dlgm_levels > 0

    @property
    def has_lcpm(self) -> bool:
        return self.encoder == "lrem" and self.lcpm == "mlp"

    @property
    def mixes_tokens(self) -> bool:
        return self.encoder == "lrem" and self.lcpm == "mixer"


class ModelConfig(Settings):
    format_version: int
    architecture: Architecture
    sources: Annotated[tuple[SourceSpec, ...], msgspec.Meta(min_length=1)]
    extractor: ExtractorSpec | None  # None when the features came from elsewhere
    vocabulary: Annotated[tuple[str, ...], msgspec.Meta(min_length=5)]  # four special tokens, then words

    def __post_init__(self) -> None:
        if self.architecture.mixes_tokens and any(source.varying for source in self.sources):
            raise CapkitError("lcpm=mixer needs the same number of tokens for every photo. Use model.lcpm=mlp.")

    @property
    def feature_tokens(self) -> int:
        return sum(source.tokens for source in self.sources)


def read_config(folder: Path) -> ModelConfig:
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            cause = f"it has no {name}" if folder.is_dir() else "there is no such folder"
            raise CapkitError(
                f"{folder} is not a capkit model: {cause}. Give a folder written by `capkit train` or `capkit export`."
            )
    return decode_versioned((folder / CONFIG_FILE).read_bytes(), ModelConfig, MODEL_FORMAT, folder / CONFIG_FILE)
