"""Time one photo's caption on the CPU: capkit's default, with its beam search, beside other captioners.

The rivals are BLIP-base, GIT-base and SmolVLM-256M, through transformers, decoding greedily. Their weights are
downloaded, or where that fails are seeded and random. Either way they are forced to write as many tokens as capkit
does. Each is tried in float32, with torch's dynamic int8, and in bfloat16 where the CPU has it. Every time starts from
the photo's file. The floor is the time of capkit's matrix products at this CPU's peak.
"""

import argparse
import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

import capkit
from benchmarks.floor import count_multiply_adds, floor_ms, peak_per_core
from capkit.bench.timing import Result, measure
from capkit.config import SAMPLE_PHOTO
from capkit.utils.devices import has_bf16
from capkit.utils.prefetch import usable_cores

log = logging.getLogger("capkit")

_VIT_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "patch_size": 16}


@dataclass(frozen=True)
class Rival:
    """A captioner, with what its `generate` needs besides the photo."""

    repository: str  # on the Hugging Face Hub
    model_class: Any
    config: Any  # the published sizes, for when the repository cannot be had
    image_size: int
    prompt: list[int] = field(default_factory=list)
    has_tile_axis: bool = False  # whether it takes pixels as [batch, tiles, 3, size, size]


def _blip(layers: int | None) -> Rival:
    vision = _VIT_BASE | {"image_size": 384, "num_hidden_layers": layers or 12}
    text = {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": layers or 12, "vocab_size": 30_524}
    config = transformers.BlipConfig(vision_config=vision, text_config=text)
    return Rival("Salesforce/blip-image-captioning-base", transformers.BlipForConditionalGeneration, config, 384)


def _git(layers: int | None) -> Rival:
    vision = _VIT_BASE | {"image_size": 224, "num_hidden_layers": layers or 12}
    config = transformers.GitConfig(vision_config=vision, num_hidden_layers=layers or 6)
    return Rival("microsoft/git-base-coco", transformers.GitForCausalLM, config, 224, prompt=[config.bos_token_id])


def _smolvlm(layers: int | None) -> Rival:
    """It is given the photo as one tile, which is its fastest setting, and a short instruction."""
    vision = _VIT_BASE | {"image_size": 512, "num_hidden_layers": layers or 12}
    text = {
        "model_type": "llama",
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "num_hidden_layers": layers or 30,
        "vocab_size": 49_280,
    }
    image_token = 49_190
    config = transformers.Idefics3Config(
        vision_config=vision, text_config=text, scale_factor=4, image_token_id=image_token, pad_token_id=2
    )
    prompt = [1, *[image_token] * 64, *range(100, 110)]
    model_class = transformers.Idefics3ForConditionalGeneration
    return Rival("HuggingFaceTB/SmolVLM-256M-Instruct", model_class, config, 512, prompt, has_tile_axis=True)


RIVALS: dict[str, Callable[[int | None], Rival]] = {"BLIP-base": _blip, "GIT-base": _git, "SmolVLM-256M": _smolvlm}


def _precisions(model: Any) -> Iterator[tuple[str, Any, torch.dtype]]:
    """Yield each precision's name, the model in it, and the dtype of its pixels."""
    yield "fp32", model, torch.float32
    with warnings.catch_warnings(action="ignore"):  # torch calls its own quantisation deprecated
        quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    yield "int8", quantized, torch.float32
    if has_bf16("cpu"):
        yield "bf16", copy.deepcopy(model).to(torch.bfloat16), torch.bfloat16


def _caption(rival: Rival, model: Any, dtype: torch.dtype, photo: Path, tokens: int) -> None:
    with Image.open(photo) as image:
        resized = image.convert("RGB").resize((rival.image_size, rival.image_size), Image.Resampling.BICUBIC)
    pixels = torch.from_numpy(np.array(resized)).permute(2, 0, 1)[None].to(dtype) / 127.5 - 1
    inputs = {"pixel_values": pixels[None] if rival.has_tile_axis else pixels}
    if rival.prompt:
        inputs["input_ids"] = torch.tensor([rival.prompt])
    with torch.inference_mode():
        ids = model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, num_beams=1)
    written = ids.shape[1] - max(len(rival.prompt), 1)  # with no prompt, it starts from one token of its own
    if written != tokens:
        raise RuntimeError(f"{type(model).__name__} wrote {written} tokens, and not {tokens}")


def _load(rival: Rival, random_weights: bool) -> tuple[Any, str]:
    """Return a rival's model, and whether its weights are "published" or "random"."""
    if not random_weights:
        log.info("Getting %s from the Hugging Face Hub, unless it is on this machine.", rival.repository)
        try:
            return rival.model_class.from_pretrained(rival.repository, dtype=torch.float32).eval(), "published"
        except OSError:
            log.info("It cannot be had, so it gets random weights.")
    torch.manual_seed(0)
    return rival.model_class(rival.config).eval(), "random"


def _time_capkit(folder: Path | None, photo: Path, seconds: float) -> list[Result]:
    """Time capkit's default, which comes first, and then fp32 if that is another precision."""
    models = [capkit.load(folder, device="cpu")]
    if models[0].runtime.precision != "fp32":
        models.append(capkit.load(folder, device="cpu", precision="fp32"))
    return [
        measure(partial(model.caption, photo), seconds, "capkit", model.runtime.precision, "cpu", 1, "total")
        for model in models
    ]


def _print_floor(folder: Path | None, photo: Path, results: list[Result]) -> None:
    plain = capkit.load(folder, "torch", device="cpu").warm_up()
    with sdpa_kernel(SDPBackend.MATH):  # so that attention is plain products, which are counted
        in_extractor = count_multiply_adds(partial(plain.features, photo))
        in_all = count_multiply_adds(partial(plain.caption, photo))
    print(f"\nA caption takes {in_all / 1e9:.2f} G multiply-adds, {in_extractor / 1e9:.2f} G of them in the extractor.")
    print("\n| Precision | One core's peak, G a second | Floor, ms | Measured, ms | Times the floor |")
    print("|---|---|---|---|---|")
    for result in results:
        peak = peak_per_core(result.precision) / 1e9
        floor = floor_ms(in_all, result.precision)
        print(f"| {result.precision} | {peak:.0f} | {floor:.0f} | {result.p50_ms:.0f} | {result.p50_ms / floor:.2f} |")


def _print_row(result: Result, weights: str, default: Result) -> None:
    ratio = result.p50_ms / default.p50_ms
    print(f"| {result.runtime} | {weights} | {result.precision} | {result.p50_ms:.0f} | {ratio:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="capkit's; by default the bundled one")
    parser.add_argument("--photo", type=Path, default=SAMPLE_PHOTO)
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--seconds", type=float, default=3, help="for each row")
    parser.add_argument("--random-weights", action="store_true", help="download none of the rivals")
    parser.add_argument("--layers", type=int, help="cut the rivals to this many, only to see that they run")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(usable_cores())

    tokens = len(capkit.load(options.model, device="cpu").caption(options.photo).words) + 1  # with the end token
    ours = _time_capkit(options.model, options.photo, options.seconds)
    print(f"One photo, {tokens} tokens, {usable_cores()} cores.")
    _print_floor(options.model, options.photo, ours)

    if options.layers:
        print(f"\nThe rivals are cut to {options.layers} layers, so their times mean nothing.")
    print("\n| Captioner | Weights | Precision | Median, ms | Times capkit's default |\n|---|---|---|---|---|")
    for result in ours:
        _print_row(result, "its own", ours[0])
    for name in options.rivals:
        rival = RIVALS[name](options.layers)
        loaded, weights = _load(rival, options.random_weights or bool(options.layers))
        for precision, model, dtype in _precisions(loaded):
            call = partial(_caption, rival, model, dtype, options.photo, tokens)
            _print_row(measure(call, options.seconds, name, precision, "cpu", 1, "total"), weights, ours[0])


if __name__ == "__main__":
    main()
