"""Count how often a model gets the kind of a picture right.

    python -m benchmarks.kinds.measure FOLDER [--dataset DATASET] [--model MODEL] [--precision int8]

FOLDER has a subfolder of pictures for each kind, named `photo`, `chart` and so on. A data set adds its val photos. Each
mistake is listed after the table.
"""

import argparse
from pathlib import Path

import capkit
from capkit.config import KINDS, Kind
from capkit.data.dataset import read_dataset


def report(model: capkit.LoadedModel, groups: dict[str, tuple[Kind, list[Path]]]) -> str:
    """Return a table and the mistakes. Each group has a title, the kind of its pictures, and their files."""
    table = ["| Pictures | Count | Named rightly | Taken for a photo |", "|---|---|---|---|"]
    mistakes = []
    for title, (kind, files) in groups.items():
        seen = [caption.kind for caption in model.caption(files)]
        as_photos = "" if kind == "photo" else seen.count("photo")
        table.append(f"| {title} | {len(files)} | {seen.count(kind)} | {as_photos} |")
        mistakes += [f"{file}\t{found}" for file, found in zip(files, seen, strict=True) if found != kind]
    return "\n".join([*table, "", *mistakes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dataset", type=Path)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--precision")
    arguments = parser.parse_args()

    groups: dict[str, tuple[Kind, list[Path]]] = {}
    for kind in KINDS:
        files = sorted((arguments.folder / kind).glob("*"))
        if files:
            groups[kind] = (kind, files)
    if arguments.dataset:
        dataset = read_dataset(arguments.dataset)
        groups["val photos"] = ("photo", [dataset.path(photo) for photo in dataset.split("val")])
    model = capkit.load(arguments.model, precision=arguments.precision, beam=1)
    if not model.config.kinds:
        parser.error("This model takes every picture for a photo.")
    print(report(model, groups))


if __name__ == "__main__":
    main()
