"""A run's settings: their types, the presets, and the changes that users make with --config and --set.

The fields' names are the keys of `run.json`, so they cannot change. A new field's default must give the behaviour from
before it existed, since older runs resume with it.
"""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from capkit.config import Architecture, Count, Settings, Share, Size, VisionSettings
from capkit.errors import CapkitError
from capkit.registry import DEFAULT_EXTRACTOR, REGISTRY
from capkit.runtime.interface import DEFAULT_BEAM, BeamWidth
from capkit.utils.files import decode_json, read_text

Rate = Annotated[float, msgspec.Meta(gt=0, le=1)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Whole = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Changes = dict[str, Any]  # some settings, nested as in a TOML file


class StageSettings(Settings, frozen=True):
    """What both stages of training can be told."""

    epochs: Whole = 19
    batch: Count = 10  # photos, each with all its captions, over all processes
    learning_rate: Rate = 1e-4
    extractor_rate: Share = 0.0  # above 0, the extractor is tuned too, from the photos
    schedule: Literal["paper", "cosine", "constant"] = "paper"
    warmup_steps: Whole = 200  # of the cosine schedule
    betas: tuple[Share, Share] = (0.9, 0.98)
    weight_decay: Amount = 0.0
    clip: Amount = 0.0  # the largest norm of the gradient; 0 leaves it alone
    # For each source, how many randomly chosen tokens a training batch keeps.
    keep_tokens: dict[str, Count] = msgspec.field(default_factory=dict)
    feature_dropout: Share = 0.0  # the share of the features' values that a training batch sets to zero
    average_decay: Share = 0.0  # above 0, a moving average of the weights is validated and kept
    extra_share: Fraction = 1.0  # of the text-only samples of --extra-captions, how many each epoch draws


class CrossEntropySettings(StageSettings, frozen=True):
    """The `xe.*` settings."""

    batch_of: Literal["photos", "captions"] = "photos"  # `captions` shuffles them singly, as the LREGT paper does
    label_smoothing: Share = 0.0
    new_word_rate: Share = 0.0  # above 0, the learning rate of the words that the starting model lacks
    until_learned: bool = False  # stop before `epochs` once the model writes the set's recurring text
    freeze_vision: bool = False  # leave the encoder, cross-attention and the known words' embeddings as they are
    distil: bool = False  # on captions without a new word, imitate the starting model rather than learn the caption


class SelfCriticalSettings(StageSettings, frozen=True):
    """The `scst.*` settings, for self-critical sequence training."""

    epochs: Whole = 31
    batch: Count = 20
    learning_rate: Rate = 5e-6
    candidates: Literal["beam", "sample"] = "beam"
    loss: Literal["reinforce", "risk"] = "reinforce"  # `objectives.SelfCritical` describes both
    dropout: bool = True  # in the pass that scores the candidates; the search never has it
    reward_end_token: bool = True  # if false, the reward is plain CIDEr-D, which favours stopping at "with a"
    reward_repeats: bool = True  # if false, a caption in which three words in a row occur twice earns nothing
    reward_repeated_endings: bool = True  # if false, a caption that ends on a word that it has used earns nothing


class Recipe(Settings, frozen=True):
    """All settings of a run. The presets change these defaults."""

    model: Architecture = Architecture()
    extractor: str = DEFAULT_EXTRACTOR
    vision: VisionSettings = VisionSettings()
    bank_size: Count = 5000  # how many training phrases cross-modal context retrieves from
    min_word_count: Count = 5
    pretrained_words: bool = False  # start the embeddings from a text tower: the extractor's, or else SigLIP's
    open_gates: bool = False  # start LGFM, and an uncentred DLGM, close to passing their input on
    max_regions: Size = 50  # of other tools' features
    xe: CrossEntropySettings = msgspec.field(default_factory=CrossEntropySettings)
    scst: SelfCriticalSettings = msgspec.field(default_factory=SelfCriticalSettings)
    beam: BeamWidth = DEFAULT_BEAM
    seed: Whole = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is bf16 where the hardware has it
    compile: bool = False
    save_precision: Literal["fp32", "fp16"] = "fp32"
    keep: Literal["best", "last"] = "best"  # which validated model the run keeps
    ban_endings: bool = True  # keep the search from the endings and slips of grammar that the training captions avoid
    kinds: bool = True  # give the model the classifier that tells photos from charts and the like, if one fits
    names: bool = False  # give the model a bank of names, and teach it to write them. A starting model keeps its own
    text: Literal["scorer", "verbatim"] = "scorer"  # the scorer's tokens have no capitals and no punctuation
    # Which photos a model that has names describes as it is taught. With `none`, it learns without cues.
    scope: Literal["none", "similar", "all"] = "none"

    def __post_init__(self) -> None:
        if self.names and self.text == "verbatim":
            raise ValueError("names=true teaches names in the scorer's tokens, so it needs text=scorer")
        for name in self.backbones:
            if name not in REGISTRY:
                raise ValueError(f"there is no extractor named {name!r}; choose from {', '.join(REGISTRY)}")
        if self.model.mixes_tokens and (self.xe.keep_tokens or self.scst.keep_tokens):
            raise ValueError("lcpm=mixer needs every token, so set xe.keep_tokens={} and scst.keep_tokens={}")
        if self.scst.epochs and self.beam < 2:
            raise ValueError("SCST compares a photo's captions with each other, so it needs a beam of at least 2")

    @property
    def backbones(self) -> list[str]:
        """The names that `extractor` joins with plus signs."""
        return [name.strip() for name in self.extractor.split("+")]

    @property
    def stages(self) -> dict[str, StageSettings]:
        """The stages that have epochs, by name, in the order in which they run."""
        both: dict[str, StageSettings] = {"xe": self.xe, "scst": self.scst}
        return {name: stage for name, stage in both.items() if stage.epochs}


SMALL = "small"
FINE_TUNE = "fine-tune"
SHORT_SCST: Changes = {
    "epochs": 3,
    "batch": 25,
    "learning_rate": 5e-5,
    "schedule": "cosine",
    "warmup_steps": 20,
    "clip": 1.0,
    "dropout": False,
    "loss": "risk",
    "reward_repeats": False,
    "reward_repeated_endings": False,
}
PRESETS: dict[str, Changes] = {
    "lregt": {"model": {"centred": True}, "open_gates": True},
    # The paper's text, without what capkit adds. docs/papers.md says where the text leaves something open.
    "lregt-paper": {
        "extractor": "faster-rcnn",
        "xe": {"batch": 50, "batch_of": "captions", "schedule": "constant"},
        "scst": {"batch": 50, "reward_end_token": False},
        "ban_endings": False,
        "kinds": False,
    },
    "transformer": {"model": {"encoder": "plain", "decoder": "plain"}},
    # Its paper gives no schedule but "50 epochs", so this borrows LREGT's.
    "semantic": {
        "model": {"encoder": "plain", "decoder": "plain", "encoder_layers": 6, "decoder_layers": 6, "semantics": True},
        "extractor": "detr",
    },
    SMALL: {
        "model": {
            "width": 256,
            "heads": 4,
            "encoder_layers": 2,
            "decoder_layers": 2,
            "feed_forward": 1024,
            "positions": "learned",
            "tied_embeddings": True,
            "centred": True,
        },
        "min_word_count": 4,
        "open_gates": True,
        "xe": {
            "epochs": 8,
            "batch": 40,
            "learning_rate": 1e-3,
            "schedule": "cosine",
            "weight_decay": 0.05,
            "clip": 1.0,
            "label_smoothing": 0.1,
            "keep_tokens": {"grid": 24},
        },
        "scst": {**SHORT_SCST, "keep_tokens": {"grid": 24}},
        "save_precision": "fp16",
    },
    # New words have more to learn than the old weights, so they move faster. The run's length is not known beforehand,
    # so a moving average takes the place of a falling rate. A handful of val photos cannot tell epochs apart.
    # `job.py` fits the rest to the set and to the starting model.
    FINE_TUNE: {
        "min_word_count": 1,
        "xe": {
            "batch": 8,
            "learning_rate": 3e-4,
            "new_word_rate": 1e-2,
            "schedule": "constant",
            "warmup_steps": 5,
            "average_decay": 0.95,
            "clip": 1.0,
        },
        "scst": {**SHORT_SCST, "epochs": 0},
        "save_precision": "fp16",
        "keep": "last",
    },
}


def _merge(base: Changes, changes: Changes) -> Changes:
    """Apply changes to settings. Tables are merged key by key, except that an empty table empties one."""
    merged = dict(base)
    for key, value in changes.items():
        both_are_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if value and both_are_tables else value
    return merged


def _nest(dotted_key: str, value: Any) -> Changes:
    """Turn `xe.epochs` and 4 into {"xe": {"epochs": 4}}."""
    for key in reversed(dotted_key.split(".")):
        value = {key: value}
    return value


def flatten_settings(settings: Changes, prefix: str = "") -> dict[str, Any]:
    """Turn {"xe": {"epochs": 4}} into {"xe.epochs": 4}. An empty table stays a value."""
    flat = {}
    for key, value in settings.items():
        if value and isinstance(value, dict):
            flat.update(flatten_settings(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _read_file(path: Path) -> Changes:
    text = read_text(path)
    try:
        return decode_json(text, dict) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (tomllib.TOMLDecodeError, msgspec.DecodeError, RecursionError) as error:
        raise CapkitError(f"Cannot read {path} as UTF-8 TOML, or JSON if it is named so: {error}.") from None


def _read_assignment(assignment: str) -> Changes:
    key, equals_sign, text = (part.strip() for part in assignment.partition("="))
    if not equals_sign or not key:
        raise CapkitError(f"--set takes KEY=VALUE, such as xe.epochs=4, not {assignment!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = text  # a bare word
    return _nest(key, value)


def read_changes(file: Path | None, settings: Mapping[str, Any] | Sequence[str]) -> list[Changes]:
    """Return the user's changes in the order in which they apply: the file's, then each KEY=VALUE or mapped key."""
    changes = [_read_file(file)] if file else []
    if isinstance(settings, Mapping):
        return changes + [_nest(key, value) for key, value in settings.items()]
    assignments = [settings] if isinstance(settings, str) else settings
    return changes + [_read_assignment(assignment) for assignment in assignments]


def named_settings(changes: Iterable[Changes]) -> dict[str, Any]:
    """Return the settings that the user named, by dotted key, with the value that each was given last."""
    return flatten_settings(reduce(_merge, changes, {}))


def build_recipe(preset: str, changes: Iterable[Changes], model: Architecture | None = None) -> Recipe:
    """Apply changes to a preset in order, and check the result. `model` replaces the preset's architecture."""
    if preset not in PRESETS:
        raise CapkitError(f"There is no preset named {preset!r}. Choose from: {', '.join(PRESETS)}.")
    return change_recipe(PRESETS[preset] | ({"model": model} if model else {}), changes)


def _keys(record: type[msgspec.Struct], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each of a record's settings."""
    for field in msgspec.structs.fields(record):
        if isinstance(field.type, type) and issubclass(field.type, msgspec.Struct):
            yield from _keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def _suggestion(problem: str) -> str:
    """Return a question that names the keys nearest to the unknown one in msgspec's message, if any are near."""
    unknown = re.search(r"unknown field `(.*?)`", problem)
    last_parts = {key: key.rpartition(".")[2] for key in _keys(Recipe)}
    nearest = difflib.get_close_matches(unknown[1], last_parts.values(), n=1, cutoff=0.75) if unknown else []
    meant = [key for key, last_part in last_parts.items() if last_part in nearest]
    return f" Did you mean {' or '.join(meant)}?" if meant else ""


def change_recipe(recipe: Recipe | Changes, changes: Iterable[Changes]) -> Recipe:
    """Apply changes to a recipe or a preset in order, and check the result."""
    settings = reduce(_merge, changes, msgspec.to_builtins(recipe))
    try:
        return msgspec.convert(settings, Recipe, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = str(error).replace("$.", "").removeprefix("Object contains ")
        raise CapkitError(f"Wrong setting: {problem}.{_suggestion(problem)} docs/training.md lists them all.") from None


def make_recipe(
    preset: str, file: Path | None = None, assignments: Sequence[str] = (), model: Architecture | None = None
) -> Recipe:
    """Return a preset, changed by a file and then by each KEY=VALUE. `model` replaces the preset's architecture."""
    return build_recipe(preset, read_changes(file, assignments), model)
