"""What `capkit train` was told, and the refusal of any option or setting that the run would not use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from capkit.config import ExtractorSpec, ModelConfig, SourceSpec
from capkit.data.store import FeatureStore, is_own_store
from capkit.errors import CapkitError, report_together
from capkit.registry import default_checkpoint, locate_weights, vision_settings
from capkit.runtime.options import LoadOptions
from capkit.training.recipe import Changes, Recipe, named_settings, read_changes


@dataclass(frozen=True)
class Options:
    """The options as the user gave them. `capkit.tasks.train.train` describes each."""

    dataset: Path
    out: Path | None = None
    preset: str | None = None
    config: Path | None = None
    settings: Mapping[str, Any] | Sequence[str] = ()
    start: Path | None = None
    features: Sequence[str] = ()
    extractor: str | None = None
    label_vectors: str | None = None
    classes: Path | None = None
    text_bank: Path | None = None
    extra_captions: Path | None = None
    columns: str | None = None
    fps: float | None = None
    images: Path | None = None
    load: LoadOptions = field(default_factory=LoadOptions)  # training reads its device and its weights
    max_steps: int | None = None
    workers: int = 4

    def __post_init__(self) -> None:
        if self.max_steps is not None and self.max_steps < 1:
            raise CapkitError(f"--max-steps must be at least 1, not {self.max_steps}.")
        if self.workers < 0:
            raise CapkitError(f"--workers must be at least 0, not {self.workers}.")

    @cached_property
    def changes(self) -> list[Changes]:
        """The changes to the preset, from --config, --set and --extractor."""
        changes = read_changes(self.config, self.settings)
        if self.extractor is None:
            return changes
        set_extractor = named_settings(read_changes(None, self.settings)).get("extractor", self.extractor)
        if set_extractor != self.extractor:
            raise CapkitError(f"--extractor says {self.extractor}, and --set says {set_extractor}. Leave one out.")
        return [*changes, {"extractor": self.extractor}]

    @cached_property
    def named(self) -> dict[str, Any]:
        """The settings that the user named, by dotted key."""
        return named_settings(self.changes)

    @cached_property
    def store(self) -> FeatureStore | None:
        """The store that --features names, if capkit wrote it."""
        own_stores = [name for name in self.features if is_own_store(Path(name))]
        if own_stores and len(self.features) > 1:
            raise CapkitError(f"{own_stores[0]} is a whole feature store. Give it as the only --features.")
        return FeatureStore(Path(own_stores[0])) if own_stores else None

    @property
    def imports_features(self) -> bool:
        """Whether --features names other tools' files, which the run copies into a store of its own."""
        return bool(self.features) and self.store is None

    @property
    def has_extractor(self) -> bool:
        """Whether capkit extracts the run's features, or did."""
        return bool(self.store.header.extractor) if self.store else not self.features


def text_checkpoint(label_vectors: str) -> str | None:
    """Return the checkpoint that `--label-vectors siglip` or `siglip=CHECKPOINT` names, or None for a file."""
    name, _, checkpoint = label_vectors.partition("=")
    if name != "siglip":
        return None
    return locate_weights({name: default_checkpoint(name)}, checkpoint)[name]


def extractor_conflicts(options: Options, recipe: Recipe, spec: ExtractorSpec | None, origin: object) -> Iterator[str]:
    """Say which extractor settings cannot apply, because `origin`, a store or a model, has its extractor already."""
    for key in options.named:
        if key != "extractor" and not key.startswith("vision."):
            continue
        if spec is None:
            yield f"capkit did not extract the features of {origin}, so {key} cannot apply."
        elif key == "extractor":
            if "+".join(recipe.backbones) != spec.name:
                yield f"The extractor of {origin} is {spec.name}, so --extractor {recipe.extractor} cannot apply."
        else:
            name = key.removeprefix("vision.")
            if getattr(recipe.vision, name) != getattr(spec.settings, name):
                yield f"{origin} was made with another {key}, so that cannot change."


def same_features(base: ModelConfig, sources: Sequence[SourceSpec], extractor: ExtractorSpec | None) -> bool:
    """Whether a model was trained on features like these, or on their extractor's tuned or distilled form."""
    inputs = tuple(source.as_input(labels=base.architecture.semantics) for source in sources)
    if inputs != base.sources:
        return False
    if base.extractor is None or extractor is None:
        return base.extractor is extractor
    own = replace(base.extractor, tuning=None)
    return replace(extractor, tuning=None).identity in (own.identity, base.extractor.teacher.identity)


def start_conflicts(options: Options, recipe: Recipe, base: ModelConfig, start: object) -> Iterator[str]:
    """Say which options and settings a run cannot honour if it starts from the model `base`, named `start`."""
    changeable = {"dropout": recipe.model.dropout, "max_length": recipe.model.max_length}
    if replace(base.architecture, **changeable) != recipe.model:
        yield f"The model.* settings do not fit the weights in {start}. Only dropout and max_length can change."
    if options.label_vectors or options.text_bank or "bank_size" in options.named:
        yield f"{start} brings its own tables, so --label-vectors, --text-bank and bank_size cannot apply."
    for key in ("pretrained_words", "open_gates"):
        if key in options.named and getattr(recipe, key):
            yield f"{key} is for fresh weights, and {start} is trained already."
    if base.scope and not recipe.xe.epochs:
        yield f"{start} was fine-tuned with cues. To give it SCST, repeat its own command with --set scst.epochs=3."
    yield from extractor_conflicts(options, recipe, base.extractor, start)

    if options.store:
        fits = same_features(base, options.store.header.sources, options.store.header.extractor)
    else:
        fits = options.imports_features == (base.extractor is None)
    if not fits and options.features:
        yield f"{start} was trained on other features than these. Leave out --features, or give its own."
    elif not fits:
        yield f"{start} was trained on features that capkit did not extract. Give those: --features."


def unused_options(options: Options, recipe: Recipe, from_photos: bool) -> Iterator[str]:
    """Say which options have no effect beside the others."""
    draws_extra = recipe.xe.batch_of == "photos" and any(stage.extra_share for stage in recipe.stages.values())
    # Each option that only some runs read: its value, whether this run does, and what it needs.
    needs = [
        ("--classes", options.classes, options.imports_features, "other tools' regions, given with --features"),
        ("--classes", options.classes, recipe.model.semantics, "--preset semantic"),
        ("--label-vectors", options.label_vectors, recipe.model.semantics, "--preset semantic"),
        ("--weights", options.load.weights, options.has_extractor, "features that capkit extracts"),
        ("--features", options.features, not from_photos, "an extractor that is not tuned"),
        ("--extra-captions", options.extra_captions, not from_photos, "an extractor that is not tuned"),
        ("--extra-captions", options.extra_captions, draws_extra, "xe.batch_of=photos, and an extra_share above 0"),
    ]
    for option, value, is_used, need in needs:
        if value and not is_used:
            yield f"{option} needs {need}. Leave it out."


def unused_settings(options: Options, recipe: Recipe, has_start: bool, from_photos: bool) -> Iterator[str]:
    """Say which of the named settings have no effect beside the others.

    A stage's settings are not checked if it has no epochs, so that one --set can skip a stage of a --config file.
    """
    model = recipe.model
    # Each setting that only some runs read: whether this one does, and what it needs.
    needs = {
        "max_regions": (options.imports_features, "other tools' regions, given with --features"),
        "model.lcpm": (model.encoder == "lrem", "model.encoder=lrem"),
        "model.lgfm": (model.encoder == "lrem", "model.encoder=lrem"),
        "model.dlgm_levels": (model.decoder == "dmgd", "model.decoder=dmgd"),
        "model.centred": (model.has_dlgm, "DLGM: model.decoder=dmgd, and model.dlgm_levels of 1 or 2"),
        "scst.loss": (recipe.scst.candidates == "beam", "scst.candidates=beam"),
        "bank_size": (not options.text_bank, "the training captions as the bank, in place of --text-bank"),
    }
    has_lgfm = model.encoder == "lrem" and model.lgfm
    if recipe.open_gates:
        needs["open_gates"] = (has_lgfm or model.has_dlgm, "a model with gates")
    elif model.has_dlgm and model.centred and not has_start:
        needs["open_gates"] = (has_lgfm, "LGFM or model.centred=false, since a centred DLGM always starts open")
    for name in ("new_word_rate", "freeze_vision"):
        needs[f"xe.{name}"] = (has_start or not getattr(recipe.xe, name), "a model to start from")
    if recipe.xe.distil:
        needs["xe.distil"] = (has_start and not from_photos, "a model to start from, with its extractor untuned")
    for name, stage in recipe.stages.items():
        needs[f"{name}.warmup_steps"] = (stage.schedule == "cosine", f"{name}.schedule=cosine")
        needs[f"{name}.extra_share"] = (bool(options.extra_captions), "--extra-captions")
        needs[f"{name}.feature_dropout"] = (not from_photos, "stored features, and a tuned extractor has none")
        for source in stage.keep_tokens:
            needs[f"{name}.keep_tokens.{source}"] = (not from_photos, "stored features, and a tuned extractor has none")
    read_by_extractor = {name for backbone in recipe.backbones for name in vision_settings(backbone)}
    for name in recipe.vision.__struct_fields__:
        needs[f"vision.{name}"] = (name in read_by_extractor, f"an extractor that reads it, unlike {recipe.extractor}")

    for key in options.named:
        is_used, need = needs.get(key, (True, ""))
        if not is_used:
            yield f"{key} needs {need}. Leave it out."


def require_fitting_sources(options: Options, recipe: Recipe, sources: Sequence[SourceSpec]) -> None:
    """Refuse options and named settings that need a source which these features lack."""
    names = [source.name for source in sources]
    problems = []
    for stage_name, stage in recipe.stages.items():
        for name in stage.keep_tokens:
            if name not in names and f"{stage_name}.keep_tokens.{name}" in options.named:
                problems.append(f"{stage_name}.keep_tokens names {name}, and the features have {', '.join(names)}.")
    if "max_regions" in options.named and "regions" not in names:
        problems.append("max_regions needs features that have regions. Leave it out.")
    if "crops" not in names:
        for_context: list[str] = [key for key in ("bank_size", "model.texts_per_crop") if key in options.named]
        if options.text_bank:
            for_context.append("--text-bank")
        problems += [f"{key} needs the context extractor, as in --extractor siglip+context." for key in for_context]
    report_together(problems)
