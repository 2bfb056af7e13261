"""Test both papers' claims with capkit's own commands, and print the tables of docs/evidence.md. Run again, it resumes.

DATASET is a Karpathy JSON file with train, val and test splits.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from capkit.metrics.scores import bootstrap_interval

PLAIN = ("model.encoder=plain", "model.decoder=plain")
SHARED = ("scst.epochs=0", "pretrained_words=true")
# Each row is a run's name and its settings. Each pair is a difference to test: the first row less the second.
GATED = {"lrem": ("model.decoder=plain",), "dmgd": ("model.encoder=plain",), "both": ()}
ABLATIONS = {"baseline": PLAIN} | GATED | {"both-closed": ("open_gates=false",)}
ABLATION_PAIRS = (*((name, "baseline") for name in GATED), ("both", "lrem"), ("both", "both-closed"))
REGIONS = {"regions-lregt": (), "regions-plain": PLAIN, "regions-semantic": (*PLAIN, "model.semantics=true")}
REGION_PAIRS = (("regions-semantic", "regions-plain"), ("regions-lregt", "regions-plain"))


def capkit(*arguments: object) -> str:
    command = [sys.executable, "-m", "capkit", *map(str, arguments)]
    print("capkit", *command[3:], file=sys.stderr, flush=True)
    return subprocess.check_output(command, text=True)


def with_five_captions(dataset: Path, out: Path) -> Path:
    images = [each for each in json.loads(dataset.read_bytes())["images"] if len(each["sentences"]) >= 5]
    out.write_text(json.dumps({"images": images}))
    return out


def compare(
    data: list[object], work: Path, rows: dict[str, tuple[str, ...]], pairs: tuple[tuple[str, str], ...], *more: str
) -> None:
    ciders, lines = {}, ["| Run | BLEU-4 | ROUGE-L | CIDEr | 95% interval |", "|---|---|---|---|---|"]
    for name, settings in rows.items():
        run, summary, per_image = work / name, work / f"{name}.json", work / f"{name}.jsonl"
        if not summary.exists():
            vectors = ["--label-vectors", "siglip"] * ("model.semantics=true" in settings)
            capkit("train", *data, "--out", run, *vectors, *(f"--set={each}" for each in (*SHARED, *more, *settings)))
            scoring = "--runtime=torch", "--no-meteor", "--json", "--overwrite", "--per-image", per_image
            summary.write_text(capkit("eval", *data, "--model", run, *scoring))
        found = json.loads(summary.read_text())
        ciders[name] = np.array([json.loads(line)["scores"]["CIDEr"] for line in per_image.read_text().splitlines()])
        scores = " | ".join(f"{found['scores'][each]:.1f}" for each in ("BLEU-4", "ROUGE-L", "CIDEr"))
        lines.append(f"| {name} | {scores} | {{:.1f}} to {{:.1f}} |".format(*found["cider_interval"]))
    lines += ["", "| Difference | CIDEr | Paired 95% interval |", "|---|---|---|"]
    for first, second in pairs:
        gaps = ciders[first] - ciders[second]
        lines.append(
            f"| {first} - {second} | {gaps.mean():+.1f} | {{:+.1f}} to {{:+.1f}} |".format(*bootstrap_interval(gaps))
        )
    print("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["ablations", "regions"])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/evidence"))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    regions = given.table == "regions"
    dataset = with_five_captions(given.dataset, given.work / "five.json") if regions else given.dataset
    extractor, data = "detr" if regions else "siglip", [dataset, "--images", given.dataset.parent]
    if not (store := given.work / f"{extractor}.h5").exists():
        capkit("extract", *data, "--extractor", extractor, "--out", store, "--runtime=torch", "--precision=bf16")
    if regions:
        compare([*data, "--features", store], given.work, REGIONS, REGION_PAIRS, "xe.epochs=4", "xe.batch=20")
    else:
        compare([*data, "--features", store], given.work, ABLATIONS, ABLATION_PAIRS, "xe.epochs=3")


if __name__ == "__main__":
    main()
