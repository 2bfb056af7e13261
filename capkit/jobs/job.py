"""What a caption job is asked to do, and what it refuses before any work."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

from capkit.api import DecodingOptions
from capkit.errors import CapkitError
from capkit.jobs.inputs import STANDARD_INPUT, ArchiveInput, FailedInput, Input, PhotoKeys, StreamInput
from capkit.jobs.rows import Layout
from capkit.jobs.writers import FORMATS, OTHER_SUFFIXES, Format, choose_format
from capkit.runtime.loading import model_files, resolve_model
from capkit.runtime.options import LoadOptions
from capkit.utils.distributed import is_distributed
from capkit.utils.files import PathLike, check_drawing_name, check_outputs

_UPDATABLE_FORMATS = ("csv", "jsonl")
_NOT_FOR_TEXT = (OTHER_SUFFIXES - {".md", ".tex"}) | {".json", ".jsonl", ".parquet", ".vtt"}


@dataclass(frozen=True)
class Job:
    """The options of `capkit caption`. Those that could not be used with any inputs raise CapkitError here."""

    paths: Sequence[str] = ()  # photos, videos, tar and Parquet files, and folders. "-" is a photo on standard input
    model: PathLike | None = None
    load: LoadOptions = field(default_factory=LoadOptions)
    decoding: DecodingOptions = field(default_factory=DecodingOptions)

    out: Path | TextIO | None = None  # a file, which makes the job resumable. Without it, the rows are returned
    format: str | None = None  # a key of `FORMATS`. By default what the name of `out` suggests, or else text
    update: bool = False  # caption only what `out` lacks or has an outdated caption for, and keep its edits
    overwrite: bool = False  # replace `out` and `attention`, and write capkit's own side-cars again
    min_confidence: float | None = None  # mark the rows below it for review
    sidecar: bool = False  # write each caption to a text file beside its photo too
    sidecar_suffix: str | None = None  # by default .txt
    xmp: bool = False  # write each caption and its keywords to the photo's XMP side-car too
    attention: Path | None = None  # a picture to draw of where the model looked
    protected: Sequence[PathLike] = ()  # other files that no output may replace, such as a list of banned words

    fps: float | None = None  # captions a second of video. The videos in a folder count only if it is given
    columns: str | None = None  # "image=NAME", for an archive whose samples have several pictures
    paths_from: PathLike | None = None  # a file that lists more paths. "-" is standard input
    shard: str | None = None  # "I/N", to caption only the Ith of N parts of the inputs
    ray: bool = False
    ray_address: str | None = None  # by default that of RAY_ADDRESS, or else a Ray on this machine
    workers: int | None = None  # by default one for each GPU, or else for each four cores

    def __post_init__(self) -> None:
        _check_input_options(self)
        _check_output_options(self)
        _check_sidecar_options(self)
        _check_ray_options(self)

    @property
    def file(self) -> Path | None:
        return self.out if isinstance(self.out, Path) else None

    @property
    def format_name(self) -> str:
        return choose_format(self.format, self.file)

    @property
    def output_format(self) -> Format:
        return FORMATS[self.format_name]

    @property
    def text_suffix(self) -> str:
        """The suffix of the side-cars of plain text, with its dot."""
        return ".txt" if self.sidecar_suffix is None else "." + self.sidecar_suffix.removeprefix(".")

    @property
    def picture_columns(self) -> Sequence[str]:
        if self.columns is None:
            return ()
        from capkit.data.columns import parse_columns

        choices = parse_columns(self.columns)
        if choices.keys() != {"image"}:
            raise CapkitError("`caption` reads only an archive's pictures, so --columns takes only image=NAME.")
        return choices["image"]

    @property
    def has_sidecars(self) -> bool:
        return self.sidecar or self.xmp

    @property
    def is_per_file(self) -> bool:
        """Whether it works on each photo's own file, and so cannot serve an archive."""
        return bool(self.update or self.has_sidecars or self.attention)


def _check_input_options(job: Job) -> None:
    if is_distributed():
        raise CapkitError("Under torchrun, every process would caption every photo. Use --shard or --ray instead.")
    if job.fps is not None and not 1e-4 <= job.fps <= 1000:
        raise CapkitError(f"--fps must be from 0.0001 to 1000, not {job.fps}.")
    if job.paths_from == STANDARD_INPUT and STANDARD_INPUT in job.paths:
        raise CapkitError("Standard input holds either a photo or a list of paths. Give - once.")


def _check_output_options(job: Job) -> None:
    name = job.format_name
    if job.format and job.out is None:
        raise CapkitError("A format needs somewhere to be written. Give `out` too.")
    if job.output_format.is_binary and not job.file:
        raise CapkitError(f"The {name} format needs a file. Give --out.")
    if name == "parquet" and find_spec("pyarrow") is None:  # a small install lacks it
        raise CapkitError("Parquet needs a package. Run: pip install pyarrow")
    if job.min_confidence is not None and not 0 <= job.min_confidence <= 1:
        raise CapkitError(f"--min-confidence must be from 0 to 1, not {job.min_confidence}.")
    if job.min_confidence is not None and not job.output_format.holds_extras:
        raise CapkitError(f"The {name} format has no place for --min-confidence's mark. Use csv, jsonl or html.")
    if job.decoding.alternatives and not job.output_format.holds_extras:
        raise CapkitError(f"The {name} format has no place for --alternatives. Use jsonl, csv or parquet.")
    if job.overwrite and not (job.file or job.attention or job.has_sidecars):
        raise CapkitError("--overwrite has nothing to replace without --out, side-cars or --attention. Leave it out.")
    if job.update and not (job.file and name in _UPDATABLE_FORMATS):
        raise CapkitError("--update needs --out, with a CSV or JSON lines file.")
    if job.update and job.overwrite:
        raise CapkitError("--update keeps what the file holds, and --overwrite replaces it. Give one of them.")
    if job.attention and job.decoding.prefix:
        raise CapkitError("--attention draws the words that the model chose, so it cannot be used with --prefix.")
    if job.attention and job.shard:
        raise CapkitError("--attention draws one photo, so there is nothing for --shard to split.")
    check_drawing_name(job.attention)


def _check_sidecar_options(job: Job) -> None:
    if job.sidecar_suffix is not None and not job.sidecar:
        raise CapkitError("--sidecar-suffix names the files of --sidecar. Pass --sidecar too, or leave it out.")
    if job.update and job.has_sidecars:
        raise CapkitError("--update and side-cars each choose which photos to caption. Run them one after the other.")
    if job.xmp and find_spec("lxml") is None:
        raise CapkitError("--xmp needs a package. Run: pip install lxml")
    parts = job.text_suffix.lower().split(".")[1:]
    if parts[-1] == "xmp":
        raise CapkitError("--sidecar writes plain text, which is no XMP. For a photo library, pass only --xmp.")
    is_a_suffix = all(part.replace("_", "").replace("-", "").isalnum() for part in parts)
    if not is_a_suffix or f".{parts[-1]}" in _NOT_FOR_TEXT:
        raise CapkitError(f"{job.text_suffix!r} is no suffix for plain text. Use one such as .txt or .caption.")


def _check_ray_options(job: Job) -> None:
    if not job.ray:
        if job.ray_address is not None or job.workers is not None:
            raise CapkitError("--ray-address and --workers are for Ray. Pass --ray too.")
        return
    if not job.file:
        raise CapkitError("--ray keeps its finished parts beside the output, so it needs --out.")
    if job.is_per_file or job.format_name == "html":
        raise CapkitError("--ray writes only rows. Run --update, --sidecar, --xmp, --attention and html without it.")
    if job.load.device not in (None, "auto", "cpu", "cuda"):
        raise CapkitError(f"Ray gives each worker its GPU, so --device is cpu or cuda, and not {job.load.device}.")
    if job.workers is not None and job.workers < 1:
        raise CapkitError(f"--workers must be at least 1, not {job.workers}.")


def check_inputs(job: Job, inputs: Sequence[Input], layout: Layout) -> None:
    """Refuse the options that cannot be used with these inputs."""
    if inputs and all(isinstance(source, FailedInput) for source in inputs):
        return  # the inputs' own errors say more
    has_streams = any(isinstance(source, StreamInput) for source in inputs)
    archive = next((source for source in inputs if isinstance(source, ArchiveInput)), None)
    takes = job.output_format.takes
    if job.fps is not None and not layout.has_times:
        raise CapkitError("--fps is for videos, and the inputs hold none. Leave it out.")
    if job.columns is not None and not layout.has_keys:
        raise CapkitError("--columns is for tar and Parquet files, and the inputs hold none. Leave it out.")
    if takes == "photos" and layout.has_times:
        raise CapkitError(f"The {job.format_name} format is for photos. For a video, use vtt, jsonl or csv.")
    if takes == "one video" and not (layout.is_single_file and layout.has_times):
        raise CapkitError(f"The {job.format_name} format is for one video. For other inputs, use jsonl or csv.")
    if archive and job.is_per_file:
        raise CapkitError(
            f"--update, --sidecar, --xmp and --attention are for photos' files, and {archive.name} is an archive."
        )
    if job.attention and (layout.has_times or has_streams or not layout.is_single_file):
        raise CapkitError("--attention draws one photo, given by its file's name.")
    if job.has_sidecars and (layout.has_times or has_streams):
        raise CapkitError("Side-cars are for photos' files, and not for videos or standard input.")
    if has_streams and (job.update or job.ray):
        raise CapkitError("--update and --ray read only ordinary files, and not standard input or a pipe.")


def check_files(job: Job, inputs: Sequence[Input]) -> None:
    """Refuse to write over an input, a side-car, the model, or a file that the user did not ask to replace."""

    def protected_files() -> Iterator[Path]:
        yield from (Path(source.name) for source in inputs if not isinstance(source, StreamInput))
        yield from (Path(path) for path in (*job.protected, job.paths_from) if path is not None)
        yield from model_files(resolve_model(job.model), job.load.weights)

    check_outputs({"--attention": job.attention}, protected_files(), job.overwrite)
    if job.file is None:
        return
    check_outputs({"--out": job.file}, protected_files(), overwrite=True)
    if job.sidecar:
        key_of = PhotoKeys()
        photos = (Path(source.name) for source in inputs if not isinstance(source, FailedInput))
        if key_of(str(job.file)) in (key_of(str(photo.with_name(photo.stem + job.text_suffix))) for photo in photos):
            raise CapkitError(f"{job.file} is a photo's side-car. Give --out another name.")
    if job.file.exists() and not (job.overwrite or job.update):
        raise CapkitError(f"{job.file} exists. {_advice_for(job, job.file, inputs)}")


def _advice_for(job: Job, existing: Path, inputs: Sequence[Input]) -> str:
    """Say how to go on. A table that people can correct and update is never offered to --overwrite."""
    from capkit.data.table import is_own_output

    are_files = not inputs or any(not isinstance(source, ArchiveInput | StreamInput) for source in inputs)
    if not (job.format_name in _UPDATABLE_FORMATS and are_files and is_own_output(existing)):
        return "Choose another name, or pass --overwrite to discard it."
    if job.ray or job.has_sidecars:
        return "It may hold people's corrections, so choose another name."
    return "To keep it and any corrections, and caption only new and changed photos, pass --update."


def never_the_output(inputs: Iterable[Input], out: Path | None) -> Iterator[Input]:
    """Pass on the inputs of a list that is read as the job runs, and stop the job if one of them is `out`."""
    may_be_replaced = out is not None and out.exists()
    for source in inputs:
        if may_be_replaced:
            check_outputs({"--out": out}, [Path(source.name)], overwrite=True)
        yield source
