"""The model that a run starts with: fresh weights and their fixed tables, an earlier model's weights, or its own."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from capkit.config import MODEL_FORMAT, TUNED, WEIGHTS_FILE, ExtractorSpec, LabelVectors, ModelConfig, read_config
from capkit.data.numberbatch import read_label_vectors
from capkit.data.store import StoreHeader
from capkit.errors import CapkitError
from capkit.extractors.text_tower import embed_texts
from capkit.models.captioner import Captioner
from capkit.models.storage import load_model, read_tensors, seeded_model
from capkit.text.names import NAME_TOKENS
from capkit.text.vocabulary import SPECIAL_TOKENS, Vocabulary
from capkit.training.captions import Captions
from capkit.training.job import Job, split_for
from capkit.training.kinds import with_kinds
from capkit.training.options import same_features, text_checkpoint
from capkit.training.run_folder import RunFolder
from capkit.training.teaching import new_scope
from capkit.training.text_bank import make_bank, text_tower
from capkit.training.tuning import TunableCaptioner
from capkit.training.validation import PhotoSet
from capkit.training.wording import endings_to_ban, find_cased_words, has_plain_grammar
from capkit.utils.display import printable


def number_captions(job: Job, resuming: bool) -> tuple[Captions, int]:
    """Return the training captions as ids, and how many tokens were known before this run added its own."""
    texts = [*(photo.captions for photo in job.train_photos), *job.extra_captions]
    words = (map(split_for(job.recipe), captions) for captions in texts)
    if resuming:  # the vocabulary belongs to the weights, so it is never worked out again
        assert job.record
        return Captions.of_words(words, None, read_config(job.out).vocabulary), job.record.known_tokens
    known = read_config(job.start).vocabulary if job.start else SPECIAL_TOKENS
    reserved = [*known, *(token for token in NAME_TOKENS if job.recipe.names and token not in known)]
    captions = Captions.of_words(words, job.recipe.min_word_count, reserved)
    if not job.start and len(captions.vocabulary.tokens) == len(reserved):
        raise CapkitError(f"No word is seen {job.recipe.min_word_count} times in training. Use --set min_word_count=1.")
    return captions, len(known)


def _build(job: Job, config: ModelConfig) -> Captioner:
    return seeded_model(config, job.recipe.seed, TunableCaptioner if job.from_photos else Captioner)


def _located_extractor(job: Job, header: StoreHeader) -> ExtractorSpec | None:
    return header.extractor.located(job.options.load.weights) if header.extractor else None


def _label_vectors(choice: str, classes: Sequence[str], device: str) -> tuple[LabelVectors, np.ndarray]:
    """Return a description of the vectors that --label-vectors chooses, and the vectors [classes, width]."""
    checkpoint = text_checkpoint(choice)
    if checkpoint is None:
        vectors = read_label_vectors(Path(choice), classes)
        origin = f"Numberbatch, {Path(choice).name}"
    else:
        first_names = [name.split(",")[0] for name in classes]
        vectors = embed_texts(checkpoint, first_names, device)
        vectors -= vectors.mean(0)  # all embeddings of text share a large part that tells no class from another
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        origin = f"text tower of {Path(checkpoint).name}"
    return LabelVectors(printable(origin), vectors.shape[1]), vectors


def _start_words_from(model: Captioner, checkpoint: str, device: str) -> None:
    """Set the word embeddings from a text tower, which knows words that a small set shows only rarely."""
    first_word = len(SPECIAL_TOKENS)
    table = model.embedding.weight.data
    width = table.shape[1]
    vectors = torch.from_numpy(embed_texts(checkpoint, model.config.vocabulary[first_word:], device))
    directions, strengths, _ = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    # Half-way to whitening, so that a few strong directions do not drown the rest.
    components = (directions * strengths.sqrt())[:, :width]
    length = 1 if model.output is None else width**0.5  # tied to the output, longer ones give huge logits
    table[first_word:, : components.shape[1]] = length * torch.nn.functional.normalize(components)


def _fresh_model(job: Job, header: StoreHeader, vocabulary: Vocabulary, device: str) -> Captioner:
    """Build a model to train from scratch. `device` is where text towers run; the model is returned on the CPU."""
    recipe = job.recipe
    extractor = _located_extractor(job, header)
    sources = tuple(source.as_input(labels=recipe.model.semantics) for source in header.sources)
    labels = None
    vectors = None
    if recipe.model.semantics:
        classes = next((source.classes for source in sources if source.classes), None)
        if classes is None:
            raise CapkitError(
                "The semantic model needs regions with classes. Use --extractor detr, or give M²'s features "
                "with their class list: --classes FILE."
            )
        labels, vectors = _label_vectors(job.options.label_vectors or "", classes, device)
    has_crops = any(source.name == "crops" for source in sources)
    bank = make_bank(job.dataset, job.options.text_bank, recipe.bank_size) if has_crops else ()

    config = ModelConfig(MODEL_FORMAT, recipe.model, sources, extractor, vocabulary.tokens, labels, bank)
    model = _build(job, config)
    if recipe.open_gates:
        model.open_gates()
    if vectors is not None:
        model.encoder.label_vectors[:-1] = torch.from_numpy(vectors)
    if model.encoder.retrieval:
        bank_embeddings = embed_texts(text_tower(extractor, "context"), bank, device)
        model.encoder.retrieval.fill(torch.from_numpy(bank_embeddings))
    if recipe.pretrained_words:
        _start_words_from(model, text_tower(extractor), device)
    return model


def _continued_model(job: Job, header: StoreHeader, vocabulary: Vocabulary) -> Captioner:
    """Build a model from the weights of `job.start`, with room for the run's new words and its captions' length."""
    assert job.start
    base = load_model(job.start)
    if not same_features(base.config, header.sources, header.extractor):
        raise CapkitError(f"{job.start_name} was trained on other features than these. Give its own.")
    config = replace(
        base.config,
        architecture=job.recipe.model,
        extractor=_located_extractor(job, header),
        vocabulary=vocabulary.tokens,
        scope=None,
    )
    model = _build(job, config)

    fresh = model.state_dict()
    weights = fresh | base.state_dict()
    if base.config.extractor and base.config.extractor.tuning:
        stored = read_tensors(job.start / WEIGHTS_FILE)
        weights |= {name: tensor for name, tensor in stored.items() if name.startswith(TUNED)}
    for name in ("embedding.weight", "output.weight"):
        if name in fresh:  # new words begin near the mean of the old ones
            added = weights[name].mean(0) + 0.1 * fresh[name][len(weights[name]) :]
            weights[name] = torch.cat([weights[name], added])
    if "positions" in fresh:  # learned ones are cut, or lengthened with fresh ones
        kept = weights["positions"][: len(fresh["positions"])]
        weights["positions"] = torch.cat([kept, fresh["positions"][len(kept) :]])
    model.load_state_dict(weights)
    return model


def resumed_model(job: Job, header: StoreHeader) -> Captioner:
    """Build the model that a run's own config.json describes, with its kept weights. A checkpoint replaces those."""
    config = replace(read_config(job.out), extractor=_located_extractor(job, header))
    model = _build(job, config)
    RunFolder(job.out).load_kept_weights(model)
    return model


def _completed_config(job: Job, config: ModelConfig, train_set: PhotoSet, captions: Captions) -> ModelConfig:
    """Add to a new model's config what the training set decides. With a scope, grammar is that of ordinary captions."""
    recipe = job.recipe
    config = with_kinds(config, train_set) if recipe.kinds else replace(config, kinds=None)
    if recipe.text == "scorer":  # a verbatim model writes its own capitals
        texts = chain.from_iterable(train_set.references)
        spellings = config.spellings | find_cased_words(texts, set(config.vocabulary))
        config = replace(config, cased_words=tuple(sorted(spellings.values())))
    verbatim = config.verbatim or recipe.text == "verbatim"
    plain_grammar = config.plain_grammar if config.scope else not verbatim and has_plain_grammar(train_set.references)
    # Tuning the extractor changes the pooled token, and verbatim captions without a scope leave the slots unpractised.
    loses_names = job.from_photos or (recipe.text == "verbatim" and not config.scope)
    return replace(
        config,
        verbatim=verbatim,
        banned_endings=endings_to_ban(captions) if recipe.ban_endings else (),
        plain_grammar=recipe.ban_endings and plain_grammar,
        names=None if loses_names else config.names,
    )


def first_model(job: Job, train_set: PhotoSet, captions: Captions, device: str) -> tuple[Captioner, list[str]]:
    """Return the model that a run begins with, and each training photo's cue if it has a scope."""
    header = train_set.store.header
    vocabulary = captions.vocabulary
    scope = None
    cues: list[str] = []
    if job.recipe.scope != "none":
        scope, cues = new_scope(job, train_set, vocabulary)
        vocabulary = Vocabulary([*vocabulary.tokens, *(subject.cue for subject in scope.subjects)])
    model = _continued_model(job, header, vocabulary) if job.start else _fresh_model(job, header, vocabulary, device)
    model.config = _completed_config(job, replace(model.config, scope=scope), train_set, captions)
    return model, cues
