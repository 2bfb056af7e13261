"""`capkit caption`: find the inputs, make a row for each picture, and write the rows where they are wanted.

What only some jobs need (the journal, `--update`, side-cars, Ray and each writer) is imported when it is used.
"""

import logging
import os
import pkgutil
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, BinaryIO, TextIO, cast

from capkit.api import DecodingOptions, LoadedModel, load_model
from capkit.artifacts.manifest import is_export
from capkit.config import Kind
from capkit.errors import CapkitError, some_of
from capkit.features import take
from capkit.jobs.inputs import (
    ArchiveInput,
    FailedInput,
    Input,
    Inputs,
    VideoInput,
    find_inputs,
    open_path_list,
    stream_inputs,
)
from capkit.jobs.job import Job, check_files, check_inputs, never_the_output
from capkit.jobs.rows import Layout, Row, RowMaker, digest_of_controls, job_key
from capkit.jobs.sharding import Shard, take_shard
from capkit.media.images import thumbnail
from capkit.media.video import DEFAULT_FPS
from capkit.runtime.loading import locate
from capkit.runtime.options import LoadOptions
from capkit.utils.display import printable
from capkit.utils.files import PathLike, as_path, atomic, exclusive, naming_a_full_disk
from capkit.utils.progress import progress

if TYPE_CHECKING:
    from capkit.jobs.sidecars import Sidecars

log = logging.getLogger(__name__)

_MAX_FAILURES_KEPT = 1000
_ATTENTION_PHOTO_SIDE = 480


@dataclass
class CaptionResult:
    """What `caption` did."""

    captioned: int = 0  # photos and frames
    kept: int = 0  # inputs that `update`, `sidecar` or `xmp` had no need to caption
    to_review: int = 0  # captions that `min_confidence` marked
    failed: int = 0
    failures: list[Row] = field(default_factory=list)  # the first thousand
    rows: list[Row] = field(default_factory=list)  # every row, but only if there was no `out` to write them to


def caption(paths: PathLike | Iterable[PathLike] = (), model: PathLike | None = None, **options: Any) -> CaptionResult:
    """Caption photos and videos. An input that fails gets a row with its error, and does not stop the others.

    The keywords are the command's options: the fields of `Job`, `LoadOptions` and `DecodingOptions`. The last two may
    also be given whole, as `load` and `decoding`. `out` is a file's name or an open text stream.
    """
    defaults: dict[str, Any] = {"load": LoadOptions(), "decoding": DecodingOptions()}
    for name, record in defaults.items():
        changes = {option.name: options.pop(option.name) for option in fields(record) if option.name in options}
        options[name] = replace(options.get(name, record), **changes)
    for name in ("out", "attention"):
        if isinstance(options.get(name), str | os.PathLike):
            options[name] = as_path(options[name])
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    return run(Job(names, model, **options))


def run(job: Job) -> CaptionResult:
    """Do a job."""
    result = CaptionResult()
    with ExitStack() as stack:
        inputs, layout = _find_inputs(job, stack)
        if job.file:
            target = job.file.resolve()
            stack.enter_context(exclusive(target.with_name(f".{target.name}.capkit-lock"), job.file))
            stack.enter_context(naming_a_full_disk(job.file))
        is_update = job.update and job.file is not None and job.file.exists()

        if job.ray and not inputs.all_fail:
            from capkit.jobs.ray_job import rows_from_ray

            rows = rows_from_ray(job, inputs, stack)
        else:
            rows = _rows_from_model(job, inputs, is_update, stack, result)
        rows = _counted(rows, job, result)

        if job.out is None or (job.file and inputs.all_fail):  # a mistyped path leaves no file behind
            result.rows = [replace(row, photo=None) for row in rows]
        elif not isinstance(job.out, Path):
            _write_rows(_flushed(rows, job.out), job.out, job, layout)
        elif is_update:
            _update_file(rows, job.out, job, inputs.known)
        else:
            _write_file(rows, job.out, job, layout, result)
    return result


def _find_inputs(job: Job, stack: ExitStack) -> tuple[Inputs, Layout]:
    """Return this shard's inputs, and the layout of all, so that every shard writes the same columns."""
    shard = Shard() if job.shard is None else Shard.parse(job.shard)
    names = list(job.paths)
    listed = None
    if job.paths_from is not None:
        lines = stack.enter_context(open_path_list(os.fspath(job.paths_from)))
        if job.is_per_file or job.output_format.takes != "anything":  # these need all names before the first row
            names += lines
        else:
            own_lines = (line for line in lines if shard.takes(PurePath(line).name))
            listed = never_the_output(stream_inputs(own_lines, job.fps, job.picture_columns), job.file)
    found = find_inputs(names, job.fps, job.picture_columns)
    if job.is_per_file:
        found = _without_folders_archives(found)

    found_names = [source.name for source in found]
    has_keys = listed is not None or any(isinstance(source, ArchiveInput) for source in found)
    has_videos = any(isinstance(source, VideoInput) for source in found)
    layout = Layout(
        found_names,
        is_single_file=len(names) == 1 and found_names == names and not has_keys,
        has_times=has_videos or (listed is not None and job.fps is not None),
        has_review=job.min_confidence is not None,
        has_keys=has_keys,
        has_alternatives=job.decoding.alternatives is not None,
    )
    check_inputs(job, found, layout)
    check_files(job, found)
    return Inputs(take_shard(found, shard), listed), layout


def _without_folders_archives(inputs: list[Input]) -> list[Input]:
    """Leave out the archives that merely lie among a folder's photos."""
    found = [source.name for source in inputs if isinstance(source, ArchiveInput) and source.folder]
    if not found or len(found) == len(inputs):
        return inputs
    log.warning("Leaving out %s, since --update and side-cars are for photos' files.", some_of(map(printable, found)))
    return [source for source in inputs if not (isinstance(source, ArchiveInput) and source.folder)]


def _rows_from_model(
    job: Job, inputs: Inputs, is_update: bool, stack: ExitStack, result: CaptionResult
) -> Iterator[Row]:
    """Choose the inputs that need a caption, load the model for them, and return their rows, which are made lazily."""
    pending = inputs
    if is_update and job.file:
        from capkit.jobs.update import CaptionTable

        table = CaptionTable(job.file, job.format_name, inputs.known)
        pending = Inputs(table.pending(digest_of_controls(job.decoding)))
    all_sidecars = _sidecars_of(job)
    for sidecars in all_sidecars:
        pending = Inputs(sidecars.check(pending.known))

    if inputs.all_fail:
        return (Row(source.name, error=source.message) for source in inputs if isinstance(source, FailedInput))
    model = load_model(job.model, job.load, expected_photos=pending.picture_count, check_options=job.decoding)
    is_stored = bool(job.file or all_sidecars)
    key = job_key(model.key, job.fps or DEFAULT_FPS, job.decoding) if is_stored else ""
    if all_sidecars and not (job.file or job.format):  # a table would need a row for every photo
        up_to_date = None if job.overwrite else key
        due = [photo for photo in pending if not all(kind.is_done(photo, up_to_date) for kind in all_sidecars)]
        pending = Inputs(due)
    result.kept = len(inputs.known) - len(pending.known)
    if job.attention:
        _draw_attention(model, inputs.known[0].name, job.attention, job.decoding)

    maker = RowMaker(model, job.decoding, wants_fingerprints=is_stored or job.output_format.has_checksums)
    if job.file:
        from capkit.jobs.journal import open_journal

        journal = stack.enter_context(open_journal(job.file, key, job.overwrite))
        rows = _with_progress(journal.resume(maker.pictures(pending), maker.rows), pending.picture_count)
    else:
        rows = maker.rows(maker.pictures(pending))
    for sidecars in all_sidecars:
        rows = sidecars.write(rows, key)
    return rows


def _sidecars_of(job: Job) -> list["Sidecars"]:
    kinds: list[Sidecars] = []
    if job.sidecar:
        from capkit.jobs.sidecars import TextSidecars

        kinds.append(TextSidecars(job.text_suffix))
    if job.xmp:
        from capkit.jobs.xmp import XmpSidecars

        kinds.append(XmpSidecars())
    return kinds


def _with_progress(rows: Iterable[Row], total: int | None) -> Iterator[Row]:
    with progress("Captioning", total) as advance:
        for row in rows:
            advance(1)
            yield row


def _review_rule(job: Job) -> Callable[[float, str | None], bool] | None:
    """Return what decides from a confidence and a kind whether a caption is marked for review, if any is."""
    min_confidence = job.min_confidence
    if min_confidence is None:
        return None
    config, _ = locate(job.model)

    def needs_review(confidence: float, kind: str | None) -> bool:
        is_undescribed = config.kinds is not None and config.kinds.names(cast(Kind, kind))  # "a chart" is no alt text
        return is_undescribed or confidence < min_confidence

    return needs_review


def _counted(rows: Iterable[Row], job: Job, result: CaptionResult) -> Iterator[Row]:
    """Pass rows on, once they are counted, marked for review, and logged if they are errors."""
    needs_review = _review_rule(job)
    for row in rows:
        if row.confidence is None:
            log.error("%s", printable(row.error))
            result.failed += 1
            if result.failed <= _MAX_FAILURES_KEPT:
                result.failures.append(row)
        else:
            result.captioned += 1
            if needs_review:
                row = replace(row, review=needs_review(row.confidence, row.kind))
        if row.review:
            result.to_review += 1
        yield row


def _flushed(rows: Iterable[Row], stream: TextIO) -> Iterator[Row]:
    """Pass rows on, and let each reach whoever reads the stream before the next is waited for."""
    for row in rows:
        yield row
        stream.flush()


def _write_rows(rows: Iterable[Row], file: TextIO, job: Job, layout: Layout) -> None:
    write = pkgutil.resolve_name(f"capkit.jobs.writers.{job.output_format.writer}")
    write(rows, file, layout)
    file.flush()


def _write_file(rows: Iterable[Row], out: Path, job: Job, layout: Layout, result: CaptionResult) -> None:
    """Write `out` anew. Rows collect in a file without a name, so that a kill leaves nothing half written."""
    out = out.resolve()  # a link stays a link
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="", dir=out.parent) as file:
        _write_rows(rows, file, job, layout)
        if out.exists() and not result.captioned:
            return  # errors alone do not replace captions
        file.seek(0)
        with atomic(out) as temporary, temporary.open("wb") as target:
            shutil.copyfileobj(cast(BinaryIO, file.buffer), target)


def _update_file(rows: Iterable[Row], out: Path, job: Job, inputs: list[Input]) -> None:
    """Merge rows into `out`. It is read again after they are made, since someone may have saved edits meanwhile."""
    from capkit.jobs.update import CaptionTable

    new_rows = [replace(row, photo=None) for row in rows]
    table = CaptionTable(out, job.format_name, inputs)
    table.merge(new_rows)
    needs_review = _review_rule(job)
    if needs_review:
        table.mark_for_review(needs_review)
    table.save()


def _draw_attention(model: LoadedModel, photo: str, out: Path, decoding: DecodingOptions) -> None:
    """Draw where the model looked as it wrote a photo's caption."""
    folder = model.pipeline.require_model()
    if is_export(folder):
        raise CapkitError(f"{folder} is an export, which keeps no attention weights. Give the model that it came from.")

    features = model.features(photo)
    result = model.caption(take(features, 0), options=decoding)
    if model.config.kinds and model.config.kinds.names(result.kind) and not decoding.as_photo:
        raise CapkitError(
            f"{photo} is no photo, so its caption, {result.text!r}, is not the model's and has no attention to draw. "
            "To see what the model makes of it, pass --as-photo."
        )

    from capkit.visualization.attention import measure_attention
    from capkit.visualization.drawing import draw_attention

    attention = measure_attention(model, features, result)
    small_photo = thumbnail(photo, _ATTENTION_PHOTO_SIDE)
    draw_attention(out.resolve(), small_photo, result, attention, with_objects=model.config.architecture.semantics)
