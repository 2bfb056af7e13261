"""What a model is: its architecture, its extractor and its vocabulary, as stored in `config.json`.

The fields' names are the keys of stored files, so they cannot change.
"""

from pathlib import Path, PureWindowsPath
from typing import Annotated, Literal, cast, get_args

import msgspec
from msgspec.structs import replace

from capkit.errors import CapkitError
from capkit.migrations import decode_stored, format_version
from capkit.registry import REGISTRY, default_checkpoint, locate_weights
from capkit.utils.files import require_inside

MODEL_FORMAT = format_version("model")
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
MANIFEST_FILE = "manifest.json"  # an export has it in place of those two
HUB_PREFIX = "hf:"  # marks a model's name on the Hugging Face Hub
BUNDLED_MODEL = Path(__file__).parent / "bundled"
SAMPLE_PHOTO = BUNDLED_MODEL / "sample.jpg"
TUNED = "extractor"  # a tuned extractor's weights are stored under this prefix
POOLED = "pooled"  # the source that holds one token for the whole picture

Precision = Literal["fp32", "fp16", "bf16", "int8"]
Crop = Literal["whole", "five", "nine"]
Kind = Literal["photo", "chart", "diagram", "text", "screenshot", "logo", "blank"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Role = Literal[
    "animal", "plant", "food", "instrument", "vehicle", "clothing", "thing", "place", "picture", "view", "silent"
]
Reach = Literal["similar", "unnamed", "all"]
Count = Annotated[int, msgspec.Meta(ge=1)]
Size = Annotated[int, msgspec.Meta(ge=1, le=65_536)]
Depth = Annotated[int, msgspec.Meta(ge=1, le=256)]
Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]


def parse_precision(name: str) -> Precision:
    """Check that a user's word names a precision."""
    if name not in get_args(Precision):
        raise CapkitError(f"There is no precision named {name!r}. Choose from: {', '.join(get_args(Precision))}.")
    return cast(Precision, name)


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A typed record in which an unknown key is an error."""


class SourceSpec(Settings, frozen=True):
    """The shape of one named kind of feature, such as `grid` or `regions`."""

    name: Annotated[str, msgspec.Meta(pattern="^[a-z][a-z0-9_]*$")]
    tokens: Size  # the most that a photo has
    width: Size
    varying: bool = False  # whether photos fill different numbers of the tokens
    boxes: bool = False  # whether each token has a box
    classes: tuple[str, ...] = ()  # the names of its labels, if it has any
    patches: Annotated[int, msgspec.Meta(ge=0, le=65_536)] = 0  # how many the photo has, if its tokens are merged

    @property
    def parts(self) -> tuple[str, ...]:
        """The fields of `features.Source` that this source fills."""
        parts = ["tokens", "mask"]
        if self.boxes:
            parts.append("boxes")
        if self.classes:
            parts.append("labels")
        if self.patches:
            parts.append("patches")
        return tuple(parts)

    def as_input(self, labels: bool) -> "SourceSpec":
        """Return what a captioner reads of this source: no boxes or patches, and classes only if it uses `labels`."""
        return replace(self, boxes=False, patches=0, classes=self.classes if labels else ())


class Preprocessing(Settings, frozen=True):
    """How a photo becomes an extractor's input.

    The upright RGB photo is resized to `size` by `size`, whatever its shape. The extractor normalises the bytes itself.
    """

    size: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    resample: Literal["bilinear", "bicubic"]


class VisionSettings(Settings, frozen=True):
    """The `vision.*` settings, which the detectors and cross-modal context read."""

    detector_size: Annotated[int, msgspec.Meta(ge=32, le=2048, multiple_of=32)] | None = None  # by default its own
    regions: Annotated[int, msgspec.Meta(ge=1, le=300)] = 36
    threshold: Share = 0.1  # regions with a lower score are masked
    least_regions: Count = 10  # how many regions are kept whatever their score
    proposals: Annotated[int, msgspec.Meta(ge=300, le=3000)] = 1000  # Faster R-CNN's
    crops: Annotated[tuple[Crop, ...], msgspec.Meta(min_length=1)] = ("whole", "five", "nine")


class PartSpec(Settings, frozen=True):
    """One backbone of an extractor."""

    name: str  # its name in the registry
    checkpoint: str  # where to find its weights
    fingerprint: str  # which weights they must be

    def __post_init__(self) -> None:
        if self.name not in REGISTRY:
            raise ValueError(f"this capkit has no extractor named {self.name!r}")

    def require_fingerprint(self, found: str) -> None:
        """Raise unless the weights that were read from the checkpoint, with this fingerprint, are the right ones."""
        if found != self.fingerprint:
            raise CapkitError(
                f"The weights in {self.checkpoint} are not those whose features this model was trained on, "
                "so its captions would be nonsense. Give the original checkpoint with --weights."
            )


class Tuning(Settings, frozen=True):
    """Where a tuned extractor's weights are: in its model's own file.

    `Pipeline.of_model` fills in the full path and the digest.
    """

    file: str
    digest: str = ""


class ExtractorSpec(Settings, frozen=True):
    """An extractor: its backbones, the pixels that it takes and the features that it gives."""

    parts: Annotated[tuple[PartSpec, ...], msgspec.Meta(min_length=1)]
    preprocessing: Preprocessing
    sources: tuple[SourceSpec, ...]
    settings: VisionSettings = VisionSettings()
    tuning: Tuning | None = None

    @property
    def name(self) -> str:
        """Its name as `--extractor` takes it, such as `detr+resnet`."""
        return "+".join(part.name for part in self.parts)

    @property
    def identity(self) -> tuple[object, ...]:
        """A value that is equal for extractors that give the same features, wherever their weights are kept."""
        fingerprints = tuple(part.fingerprint for part in self.parts)
        tuned_digest = self.tuning.digest if self.tuning else None
        return self.name, (fingerprints, tuned_digest), self.preprocessing, self.sources, self.settings

    @property
    def teacher(self) -> "ExtractorSpec":
        """For `siglip2_fast`, the `siglip2` that it imitates, whose features suit the same models. Otherwise itself."""
        if self.name != "siglip2_fast" or self.tuning:
            return self
        [part] = self.parts
        fingerprint, _, adapters = part.fingerprint.partition("+")
        teacher = replace(self, parts=(replace(part, name="siglip2", fingerprint=fingerprint),))
        if not adapters:
            return teacher
        pooled, grid = self.sources
        full_size = replace(self.preprocessing, size=224)
        return replace(teacher, preprocessing=full_size, sources=(pooled, replace(grid, patches=196)))

    def located(self, weights: str | None) -> "ExtractorSpec":
        """Return this extractor with its checkpoints at the places that `--weights` names."""
        recorded = {part.name: part.checkpoint for part in self.parts}
        checkpoints = locate_weights(recorded, weights)
        parts = tuple(replace(part, checkpoint=checkpoints[part.name]) for part in self.parts)
        return replace(self, parts=parts)

    def portable(self) -> "ExtractorSpec":
        """Return this extractor without this machine's paths, for a file that may be published.

        A local checkpoint gives way to the default one. If that holds other weights, the fingerprint notices.
        """
        parts = []
        for part in self.parts:
            is_local = bool(PureWindowsPath(part.checkpoint).anchor)  # it knows both systems' absolute paths
            parts.append(replace(part, checkpoint=default_checkpoint(part.name)) if is_local else part)
        tuning = self.tuning and replace(self.tuning, file=WEIGHTS_FILE)
        return replace(self, parts=tuple(parts), tuning=tuning)


class Architecture(Settings, frozen=True):
    """The `model.*` settings. The defaults are LREGT at the paper's size.

    A plain encoder with a plain decoder is the standard Transformer. `models/encoder.py` and `models/decoder.py` spell
    out the papers' acronyms.
    """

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
    centred: bool = False  # DLGM's coordinates. The presets turn it on; a model that does not store it is uncentred
    decoder_heads: Depth | None = None  # by default `heads`
    semantics: bool = False  # join each region to its class's vector in every encoder layer
    texts_per_crop: Depth = 12  # with cross-modal context

    def __post_init__(self) -> None:
        for heads in (self.heads, self.decoder_heads or 1):
            if self.width % heads or self.width % 2:
                raise ValueError(f"width {self.width} must be even and a multiple of heads {heads}")
        if self.semantics and self.encoder != "plain":
            raise ValueError("semantics needs encoder=plain")

    @property
    def in_decoder(self) -> "Architecture":
        """These settings as the decoder's layers see them, with `heads` set to the decoder's own."""
        return replace(self, heads=self.decoder_heads or self.heads)

    @property
    def streams(self) -> int:
        """How many streams the encoder hands to the decoder."""
        return 3 if self.decoder == "dmgd" else 1

    @property
    def has_dlgm(self) -> bool:
        """Whether the decoder's layers gate their streams."""
        return self.decoder == "dmgd" and self.dlgm_levels > 0

    @property
    def has_lcpm(self) -> bool:
        """Whether the encoder's layers have the paper's per-token MLP."""
        return self.encoder == "lrem" and self.lcpm == "mlp"

    @property
    def mixes_tokens(self) -> bool:
        """Whether the encoder has an MLP across tokens, and so needs a fixed number of them."""
        return self.encoder == "lrem" and self.lcpm == "mixer"


class LabelVectors(Settings, frozen=True):
    """Where the semantic model's class vectors came from, and how wide they are."""

    origin: str
    width: Size


class KindClassifier(Settings, frozen=True):
    """A linear layer that tells a photo from a chart, a logo and the like, by the picture's pooled token."""

    weights: bytes  # little-endian float16 [kinds, width], in the order of KINDS. JSON holds them in base64
    biases: tuple[float, ...]
    taught: tuple[Kind, ...] = ()  # the kinds that the model was trained on, and so describes in its own words

    def __post_init__(self) -> None:
        if len(self.biases) != len(KINDS):
            raise ValueError(f"it needs {len(KINDS)} biases")

    def fits(self, source: SourceSpec) -> bool:
        """Whether this is a source that it can read."""
        return source.name == POOLED and len(self.weights) == 2 * len(KINDS) * source.width

    def names(self, kind: Kind | None) -> bool:
        """Whether a picture of this kind gets the kind's name in place of the model's caption."""
        return kind not in (None, "photo", *self.taught)


class Name(Settings, frozen=True, array_like=True):
    """One thing that a caption can name."""

    text: str
    plural: str  # empty for a name that takes no "a" and has no plural, such as "rice" or "the Eiffel Tower"
    role: Role
    broader: int = -1  # the index of the name that this is a kind of, which comes before it, or -1


class NameBank(Settings, frozen=True):
    """Names, with the text tower's embedding of each, which are compared with a picture's pooled token."""

    names: Annotated[tuple[Name, ...], msgspec.Meta(min_length=1)]
    embeddings: bytes  # int8 [names, width]. Only each row's direction counts. JSON holds them in base64
    mean_photo: bytes  # little-endian float16 [width]: the mean of the training photos' pooled tokens, of unit length
    familiar: tuple[str, ...] = ()  # the names that the training captions use so often that the model needs no cue
    cues: tuple[str, ...] = ()  # the tokens of `capkit.text.names.CUES` that the model has learned

    def __post_init__(self) -> None:
        if not self.width or len(self.embeddings) != len(self.names) * self.width:
            raise ValueError("it needs one embedding for each name")
        if any(not -1 <= name.broader < index for index, name in enumerate(self.names)):
            raise ValueError("a broader name must come before the narrower ones")

    @property
    def width(self) -> int:
        return len(self.mean_photo) // 2

    def fits(self, source: SourceSpec) -> bool:
        """Whether this is a source that it can read."""
        return source.name == POOLED and source.width == self.width


class Subject(Settings, frozen=True):
    """Photos that a model was fine-tuned on, and describes after one cue."""

    cue: str
    prototypes: bytes  # little-endian float16 [any, width + names], as `decoding.scope.describe` gives them
    own_tokens: tuple[str, ...] = ()  # those that the model writes after this cue only
    closing: tuple[str, ...] = ()  # the tokens that its captions end with, if they all end alike


class Scope(Settings, frozen=True):
    """Which photos a fine-tuned model describes as it was taught. The others get its starting model's captions."""

    subjects: Annotated[tuple[Subject, ...], msgspec.Meta(min_length=1)]
    has_rest: bool  # whether the last subject stands for all the training photos that belong to no other
    reach: Reach  # `similar` photos only, also the `unnamed` ones for which the bank has no cue, or `all`
    first_taught_token: int  # ordinary captions use the tokens before it

    @property
    def tokens(self) -> set[str]:
        """All tokens that it names."""
        return {token for subject in self.subjects for token in (subject.cue, *subject.own_tokens, *subject.closing)}

    def fits(self, bank: NameBank) -> bool:
        """Whether its prototypes were made with a bank of this size."""
        row_bytes = 2 * (bank.width + len(bank.names))
        return all(subject.prototypes and len(subject.prototypes) % row_bytes == 0 for subject in self.subjects)


class ModelConfig(Settings, frozen=True):
    """The whole of `config.json`."""

    format_version: int
    architecture: Architecture
    sources: Annotated[tuple[SourceSpec, ...], msgspec.Meta(min_length=1)]
    extractor: ExtractorSpec | None  # None when the features came from elsewhere
    vocabulary: Annotated[tuple[str, ...], msgspec.Meta(min_length=5)]  # four special tokens, then words
    label_vectors: LabelVectors | None = None
    bank: tuple[str, ...] = ()  # the texts that cross-modal context retrieves from
    cased_words: tuple[str, ...] = ()  # the words that the training captions write with capitals, such as "London"
    kinds: KindClassifier | None = None  # without it, every picture is taken for a photo
    banned_endings: tuple[str, ...] = ()  # words that the search never ends a caption on
    plain_grammar: bool = False  # whether the search passes over captions that repeat themselves, or say "it's"
    names: NameBank | None = None  # without it, the model says only the words of its vocabulary
    verbatim: bool = False  # whether it writes in the tokens of `text.verbatim`, rather than in the scorer's
    scope: Scope | None = None  # without it, the model writes alike for all photos

    def __post_init__(self) -> None:
        semantics = self.architecture.semantics
        if self.architecture.mixes_tokens and any(source.varying for source in self.sources):
            raise CapkitError("lcpm=mixer needs the same number of tokens for every photo. Use model.lcpm=mlp.")
        if self.extractor:
            extracted = tuple(source.as_input(semantics) for source in self.extractor.sources)
            if extracted != self.sources:
                raise ValueError("its sources are not its extractor's")
        if semantics != bool(self.label_vectors and self.classes):
            raise ValueError("its label vectors do not fit its architecture and sources")
        if not set(self.banned_endings) <= set(self.vocabulary):
            raise ValueError("its banned endings are not all in its vocabulary")
        if self.bank and not self.crops:
            raise ValueError("it has a text bank, and no crops to retrieve texts for")
        if self.kinds and not any(map(self.kinds.fits, self.sources)):
            raise ValueError("the weights under `kinds` do not fit its pooled token")
        if self.names and not any(map(self.names.fits, self.sources)):
            raise ValueError("the embeddings under `names` do not fit its pooled token")
        if self.scope and not (self.names and self.scope.fits(self.names) and self.scope.tokens <= {*self.vocabulary}):
            raise ValueError("its scope does not fit its names and its vocabulary")

    @property
    def spellings(self) -> dict[str, str]:
        """Each of `cased_words` by its word in the vocabulary, as in {"london": "London"}."""
        return {word.lower(): word for word in self.cased_words}

    @property
    def banned_ending_ids(self) -> list[int]:
        """The ids of `banned_endings`."""
        return [self.vocabulary.index(word) for word in self.banned_endings]

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the regions' classes, if the model reads them."""
        return next((source.classes for source in self.sources if source.classes), ())

    @property
    def crops(self) -> SourceSpec | None:
        """The source that cross-modal context retrieves texts for, if the model has it."""
        return next((source for source in self.sources if source.name == "crops"), None)

    @property
    def texts_per_crop(self) -> int:
        """How many texts each crop retrieves."""
        return min(self.architecture.texts_per_crop, len(self.bank))

    @property
    def feature_tokens(self) -> int:
        """How many tokens the encoder's layers see for one photo, the retrieved texts included."""
        tokens = sum(source.tokens for source in self.sources)
        if self.crops:
            tokens += self.crops.tokens * self.texts_per_crop
        return tokens


def _not_a_model(folder: Path, missing_file: str) -> CapkitError:
    cause = f"it has no {missing_file}" if folder.is_dir() else "there is no such folder"
    message = (
        f"{folder} is not a capkit model: {cause}. Give a folder written by `capkit train` or `capkit export`, or "
        f"{HUB_PREFIX}OWNER/NAME for a model on the Hugging Face Hub."
    )
    if folder == Path("bundled"):
        message += " For the bundled model, leave out --model."
    return CapkitError(message)


def read_config(folder: Path) -> ModelConfig:
    """Read the `config.json` of a model folder, after checking that the folder holds a whole model."""
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise _not_a_model(folder, name)
        if folder != BUNDLED_MODEL:  # some installers link every file
            require_inside(folder / name, folder)
    file = folder / CONFIG_FILE
    return decode_stored(file.read_bytes(), ModelConfig, "model", file)
