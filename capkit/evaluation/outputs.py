"""The files that `eval` writes: COCO results, the test server's zip, and each photo's scores."""

import json
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from capkit.errors import CapkitError
from capkit.evaluation.summary import Evaluation
from capkit.utils.display import printable
from capkit.utils.files import atomic, check_outputs

# What each option writes, and the endings that fit it.
_FORMATS = {
    "--save-results": ("JSON", (".json",)),
    "--per-image": ("JSON lines", (".jsonl", ".ndjson", ".json")),
    "--report": ("HTML", (".html", ".htm")),
    "--submission": ("a zip", (".zip",)),
}
_OTHER_ENDINGS = {".csv", ".tsv", ".xlsx", ".parquet", ".pdf", ".png", ".md", ".tex", ".gz"}
_ENDINGS_OF_FORMATS = _OTHER_ENDINGS.union(*(endings for _, endings in _FORMATS.values()))


def check_eval_outputs(
    outputs: Mapping[str, Path | None], inputs: Iterable[Path], caption_file: Path, overwrite: bool
) -> None:
    """Refuse outputs that would replace what they may not, or whose names promise another format."""
    check_outputs(outputs, inputs, overwrite=True)
    check_outputs({**outputs, "--submission": None}, (), overwrite)  # the zip is added to, so it may exist
    for option, path in outputs.items():
        content, endings = _FORMATS[option]
        if path and path.suffix.lower() in _ENDINGS_OF_FORMATS.difference(endings):
            raise CapkitError(f"{option} writes {content}. Give it a name that ends in {endings[0]}.")
    if submission := outputs["--submission"]:
        _check_submission(submission, caption_file, overwrite)


def _results_json(ids: Sequence[int | str], captions: Sequence[str]) -> str:
    entries = [{"image_id": image_id, "caption": caption} for image_id, caption in zip(ids, captions, strict=True)]
    return json.dumps(entries)


def write_results(path: Path, ids: Sequence[int | str], captions: Sequence[str]) -> None:
    """Write a COCO results file."""
    with atomic(path) as temporary:
        temporary.write_text(_results_json(ids, captions))


def _submission_entry(path: Path, caption_file: Path) -> str:
    """Return the name that the server wants for this part of COCO. The zip's own name is taken as the method's."""
    part = re.search(r"(val|test)2014", caption_file.name)
    if not part:
        raise CapkitError("--submission needs captions_val2014.json or image_info_test2014.json as the data set.")
    return f"captions_{part[0]}_{printable(path.stem)}_results.json"


def _check_submission(path: Path, caption_file: Path, overwrite: bool) -> None:
    """Refuse, before any captioning, a zip to which this part of COCO cannot be added."""
    entry = _submission_entry(path, caption_file)
    if not path.exists():
        return
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        raise CapkitError(f"{path} is not a zip file. Choose another name.") from None
    if entry in names and not overwrite:
        raise CapkitError(f"{path} already holds {entry}. Pass --overwrite.")


def add_to_submission(path: Path, caption_file: Path, ids: Sequence[int | str], captions: Sequence[str]) -> None:
    """Put this part's results into the zip for COCO's test server, and keep whatever else it holds."""
    entry = _submission_entry(path, caption_file)
    with atomic(path) as temporary, zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive:
        if path.exists():
            with zipfile.ZipFile(path) as earlier:
                for name in earlier.namelist():
                    if name != entry:
                        archive.writestr(name, earlier.read(name))
        archive.writestr(entry, _results_json(ids, captions))


def write_per_photo(path: Path, evaluation: Evaluation) -> None:
    """Write one line of JSON for each photo, with its caption and scores."""
    with atomic(path) as temporary, temporary.open("w") as file:
        for row in evaluation.per_photo:
            scores = {name: round(value, 4) for name, value in row.scores.items()}
            line = {"image_id": row.image_id, "image": row.image, "caption": row.caption, "scores": scores}
            print(json.dumps(line), file=file)
