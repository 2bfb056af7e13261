"""Count how often a model gets the kind of a picture right.

    python -m benchmarks.kinds.measure FOLDER [--dataset DATASET] [--model MODEL] [--precision int8]

FOLDER has a subfolder of pictures for each kind, named `photo`, `chart` and so on. A data set adds its val photos. Each
mistake is listed after the table.

On `siglip2` in int8, the classifier that capkit ships was right about 528 of 534 pictures that are no photos, all 1,300
val photos of coco-40k, and 44 of Tux Paint's 45 photos of objects cut out on white. The 534 were:

    charts       133 of 134  the manuals of scikit-learn, Octave, Qt and Qt Charts
    diagrams      55 of  57  the manuals of Graphviz, Qt and Wireshark, and the Debian Handbook
    text          79 of  79  the manuals of R and LaTeX, and OCRmyPDF's sample scans
    screenshots  126 of 127  the manuals of Qt and Wireshark, and the Debian Handbook
    logos        113 of 115  the `diagrams` package, and the sites of SQLite and scikit-learn
    blanks        22 of  22  4 from those packages, and 18 drawn by another script

They are model-labelled, and pictures of no clear kind were left out, so expect less on those. The classifier was fitted
on none of them, though the val photos helped to choose its settings, and matplotlib drew both scikit-learn's charts and
the training charts.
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
