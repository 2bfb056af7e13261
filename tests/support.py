"""Small models, a toy data set, and a way to run the command line."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from capkit.config import MODEL_FORMAT, Architecture, LabelVectors, ModelConfig, SourceSpec
from capkit.decoding.caption import require_caption
from capkit.decoding.search import best_has_ended, read_beams, run_search
from capkit.decoding.task import DecodingTask, Found
from capkit.models.storage import seeded_model
from capkit.runtime.backends.eager import TorchRuntime
from capkit.runtime.stages import captioner_stages
from capkit.text.vocabulary import SPECIAL_TOKENS

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
CAT = ROOT / "examples" / "cat.jpg"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real data beside the checkout")
needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs the trt-rtx extra")

SOURCES = (SourceSpec("pooled", 1, 12), SourceSpec("regions", 6, 10, varying=True, classes=tuple("abc")))
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "yellow": (230, 230, 30)}
TINY = {"width": 32, "heads": 2, "encoder_layers": 1, "decoder_layers": 1, "feed_forward": 48, "max_length": 7}
TINY_SETTINGS = [
    *(f"--set=model.{key}={value}" for key, value in TINY.items()),
    *("--set=min_word_count=1", "--set=xe.batch=8", "--set=xe.learning_rate=0.01", "--set=precision=fp32"),
    *("--set=scst.epochs=0", "--set=xe.epochs=8"),
]


def tiny_model(words=23, sources=SOURCES, seed=0, bank=(), **switches):
    """Random weights, with norms and biases moved off their defaults so that mixing two up shows."""
    architecture = Architecture(**TINY | {"encoder_layers": 2, "decoder_layers": 2} | switches)
    vocabulary = (*SPECIAL_TOKENS, *(f"w{index}" for index in range(4, words)))
    sources = tuple(source.as_input(architecture.semantics) for source in sources)
    labels = LabelVectors("random", 5) if architecture.semantics else None
    model = seeded_model(ModelConfig(MODEL_FORMAT, architecture, sources, None, vocabulary, labels, bank), seed)
    noise = torch.Generator().manual_seed(seed)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "norm" in name or "bias" in name:
            parameter += 0.1 * torch.randn(parameter.shape, generator=noise)
    if labels:
        model.encoder.label_vectors[:-1].normal_(generator=noise)
    return model.eval()


def as_tensors(features, device="cpu"):
    return {name: source.map(lambda part: torch.as_tensor(part, device=device)) for name, source in features.items()}


def eager(model, beam, max_batch=16):
    return TorchRuntime(captioner_stages(model, beam).__getitem__, "cpu", "fp32", max_batch)


def all_have_ended(finished):
    return finished.all(axis=1)


def search(runtime, config, features, all_beams=False):
    """Run one plain search. With `all_beams`, each caption has the other beams as its alternatives."""
    task = DecodingTask(config)
    runtime.give_features(features, config.sources)
    run_search(runtime, config.architecture.max_length, all_have_ended if all_beams else best_has_ended)
    found = [Found(task.plain_rules, beams) for beams in read_beams(runtime, all_beams)]
    return [require_caption(outcome) for outcome in task.captions(found, runtime)]


def log_of(run, key):
    entries = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    return [entry[key] for entry in entries if key in entry]


def write_toy_set(folder, counts=(("train", 32), ("val", 8), ("test", 8))):
    """Coloured squares on grey, captioned by their colour, in Karpathy's layout."""
    random, images = np.random.default_rng(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in counts:
        for index in range(count):
            colour = list(COLOURS)[index % len(COLOURS)]
            photo, (left, top) = Image.new("RGB", (48, 40), "grey"), random.integers(0, 8, 2)
            ImageDraw.Draw(photo).rectangle((left, top, left + 36, top + 30), COLOURS[colour])
            photo.putpixel((47, 39), (128, 128, 100 + len(images)))  # so that no photo is a copy of another
            photo.save(folder / (name := f"{split}-{index:02}-{colour}.png"))
            texts = [f"A {colour} square on grey.", f"a {colour} square on grey", f"The box is {colour}"]
            sentences = [{"raw": text} for text in texts[: 3 - index % 2]]
            images.append({"filename": name, "split": split, "sentences": sentences})
    (folder / "dataset.json").write_text(json.dumps({"images": images}))
    return folder


def write_tiny_siglip(folder, seed=0):
    import transformers

    config = transformers.SiglipVisionConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, image_size=28, patch_size=2
    )
    torch.manual_seed(seed)
    transformers.SiglipVisionModel(config).save_pretrained(folder)
    return folder
