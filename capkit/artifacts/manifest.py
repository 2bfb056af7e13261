"""An export's `manifest.json`: all that a program needs to know to run the graphs beside it.

The records' field names are the file's keys. docs/formats.md describes the folder.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from capkit.config import MANIFEST_FILE, WEIGHTS_FILE, Count, ExtractorSpec, ModelConfig, Precision, Settings
from capkit.errors import CapkitError
from capkit.migrations import decode_stored, format_version
from capkit.runtime.interface import NEXT, BeamWidth, Stage
from capkit.utils.cache import key_of, remembered_digest
from capkit.utils.files import file_digest, require_inside

EXPORT_FORMAT = format_version("export")
REFERENCE_FILE = "reference.safetensors"
DEFAULT_MAX_BATCH = 64
MAX_BATCH_LIMIT = 4096

_MAX_ELEMENTS_PER_PHOTO = 2**27

ElementType = Literal["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32"]


class TensorSpec(Settings, frozen=True):
    """One input or output of a graph."""

    name: str
    dtype: ElementType
    shape: tuple[Count, ...]  # after the batch axis
    rows: Count = 1  # how many of the batch axis each photo has

    def __post_init__(self) -> None:
        if self.rows * math.prod(self.shape) > _MAX_ELEMENTS_PER_PHOTO:
            raise ValueError(f"{self.name} has the absurd shape {list(self.shape)}")


class StoredFile(Settings, frozen=True):
    """A file of an export, with what it takes to notice that it has changed."""

    path: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]  # below the export's folder
    size: int
    sha256: str

    @classmethod
    def of(cls, file: Path, folder: Path) -> "StoredFile":
        """Describe a file that has just been written below `folder`."""
        return cls(file.relative_to(folder).as_posix(), file.stat().st_size, remembered_digest(file))

    def inside(self, folder: Path, verify: bool = False) -> Path:
        """Return the file's path below `folder`, or raise if it is not the file that was written.

        `verify` hashes it even if it seems unchanged since the last time.
        """
        file = folder / self.path
        require_inside(file, folder)
        if not file.exists():
            from capkit.hub import download_missing_file

            download_missing_file(folder, self.path)
        digest = file_digest if verify else remembered_digest
        if file.is_file() and file.stat().st_size == self.size and digest(file) == self.sha256:
            return file
        raise CapkitError(f"{file} is missing, cut off or not the file in {MANIFEST_FILE}. Copy or export again.")

    def is_intact(self, folder: Path) -> bool:
        """Whether `inside` accepts the file."""
        try:
            self.inside(folder)
        except (OSError, CapkitError):
            return False
        return True


class Graph(Settings, frozen=True):
    """One stage as an ONNX graph."""

    files: Annotated[tuple[StoredFile, ...], msgspec.Meta(min_length=1)]  # the ONNX file, then its weights
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


class Agreement(Settings, frozen=True):
    """How far a runtime was from torch in float32, at worst. docs/deployment.md defines the measures."""

    runtime: str
    batches: tuple[int, ...]
    feature_error: float | None = None
    log_prob_error: float | None = None
    same_captions: float | None = None  # a share, from 0 to 1

    def __str__(self) -> str:
        measures = []
        if self.feature_error is not None:
            measures.append(f"features differ by {self.feature_error:.2g}")
        if self.log_prob_error is not None:
            measures.append(f"log-probabilities differ by {self.log_prob_error:.2g}")
        if self.same_captions is not None:
            measures.append(f"{self.same_captions:.0%} of captions are the same")
        return ", ".join(measures)

    def verdict(self, precision: Precision) -> str:
        """Say how graphs or engines compare with torch. int8's tolerance is too wide to be called agreement."""
        is_approximate = precision == "int8" or self.same_captions not in (None, 1)
        return f"{'only approximate' if is_approximate else 'agree with'} torch: {self}"


class GraphSet(Settings, frozen=True):
    """Every stage's graph in one precision."""

    stages: dict[Stage, Graph]
    check: Agreement | None
    # The stages again with DLGM and LCPM as plugin nodes. Only TensorRT's builder reads these.
    with_plugins: dict[Stage, Graph] = msgspec.field(default_factory=dict)
    takes_controls: bool = True  # whether its step can be steered

    @property
    def files(self) -> list[StoredFile]:
        graphs = [*self.stages.values(), *self.with_plugins.values()]
        return [file for graph in graphs for file in graph.files]


class EngineTarget(Settings, frozen=True):
    """What an engine was built for. It runs only where all of these are the same."""

    library: str
    version: str
    capability: int
    gpu: str | None  # None for TensorRT-RTX, whose engines fit any GPU of that capability
    platform: str

    def __str__(self) -> str:
        return f"{self.library} {self.version} on {self.gpu or 'any GPU'} (sm{self.capability}, {self.platform})"


class EngineSet(Settings, frozen=True):
    """Every stage's TensorRT engine for one target and precision."""

    target: EngineTarget
    precision: Precision
    built_from: str  # `Export.key_of_graphs`
    files: dict[Stage, StoredFile]
    plugins: bool = False
    check: Agreement | None = None  # None when built without a GPU
    # Each thing that was timed: "torch", "trt" or "trt with plugins" at batch 1, or such as "trt at batch 64".
    captioner_ms: dict[str, float] = msgspec.field(default_factory=dict)

    @property
    def name(self) -> str:
        """These engines' name in `captioner_ms`."""
        return "trt with plugins" if self.plugins else "trt"

    def __str__(self) -> str:
        heading = f"{self.precision} engines {'with' if self.plugins else 'without'} plugins, for {self.target}"
        if self.check is None:
            return f"{heading}: unchecked, since there was no GPU. They are checked when first loaded."
        times = ", ".join(f"{name} {milliseconds:.2f} ms" for name, milliseconds in self.captioner_ms.items())
        text = f"{heading}, {self.check.verdict(self.precision)}.\n  Captioner, at batch 1 unless named: {times}."
        if "torch" in self.captioner_ms:
            speed_up = self.captioner_ms["torch"] / self.captioner_ms[self.name]
            text += f" At batch 1 that is {speed_up:.1f} times as fast as torch."
        return text


class Manifest(Settings, frozen=True):
    """The whole of `manifest.json`."""

    format_version: int
    model: ModelConfig | None  # None in a cache entry that is not for engines
    extractor: ExtractorSpec | None
    weights_sha256: str | None  # of the model's weights file
    beam: BeamWidth
    max_batch: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH_LIMIT)]
    versions: dict[str, str]  # of the libraries that wrote it
    reference: StoredFile  # inputs, with torch's outputs for them
    graphs: dict[Precision, GraphSet]
    engines: tuple[EngineSet, ...] = ()
    attachments: tuple[StoredFile, ...] = ()  # files of the model's folder that no runtime reads, such as its splits

    def __post_init__(self) -> None:
        for graphs in self.graphs.values():
            self._require_consistent_tensors(graphs)
        if any(engines.precision not in self.graphs for engines in self.engines):
            raise ValueError("it lists engines without their graphs")

    def _require_consistent_tensors(self, graphs: GraphSet) -> None:
        """Raise unless a tensor has one type and shape throughout. Buffers are sized from these, and written raw."""
        layouts: dict[str, tuple[str, int, tuple[int, ...]]] = {}
        if self.model:
            layouts["logits"] = ("float32", 1, (self.beam, len(self.model.vocabulary)))
            layouts["tokens"] = ("int64", 1, (self.beam, self.model.architecture.max_length))
        if self.extractor:
            size = self.extractor.preprocessing.size
            layouts["pixels"] = ("uint8", 1, (size, size, 3))
        for graph in graphs.stages.values():
            for tensor in graph.inputs + graph.outputs:
                layout = (tensor.dtype, tensor.rows, tensor.shape)
                if layouts.setdefault(tensor.name.removeprefix(NEXT), layout) != layout:
                    raise ValueError(f"{tensor.name} does not fit the rest of the manifest")

    @property
    def files(self) -> list[StoredFile]:
        """Every file of the export but the manifest itself."""
        files = [self.reference, *self.attachments]
        for graphs in self.graphs.values():
            files += graphs.files
        for engines in self.engines:
            files += engines.files.values()
        return files


@dataclass(frozen=True)
class GraphFile:
    """A graph that is ready to load."""

    path: Path
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    digest: str = ""  # of its file and its weights, if it is an export's


@dataclass(frozen=True)
class Export:
    """A folder of graphs and engines, with its manifest."""

    folder: Path
    manifest: Manifest

    @classmethod
    def read(cls, folder: Path) -> "Export":
        """Read a folder's manifest. The other files are checked when they are used."""
        file = folder / MANIFEST_FILE
        require_inside(file, folder)
        return cls(folder, decode_stored(file.read_bytes(), Manifest, "export", file))

    @classmethod
    def read_if_valid(cls, folder: Path) -> "Export | None":
        """Read a folder's manifest, or return None if it is missing or damaged."""
        try:
            return cls.read(folder)
        except (OSError, CapkitError):
            return None

    def changed(self, **fields: object) -> "Export":
        """Return a copy with these fields of the manifest replaced. Nothing is written."""
        return Export(self.folder, msgspec.structs.replace(self.manifest, **fields))

    def key_of_graphs(self, precision: Precision) -> str:
        """Return a key that changes with anything that an engine is built from."""
        graphs = self.manifest.graphs[precision]
        return key_of(graphs.stages, graphs.with_plugins, self.manifest.max_batch)

    def has_intact_graphs(self, precision: Precision) -> bool:
        """Whether it has graphs in this precision, and they and the reference are undamaged."""
        graphs = self.manifest.graphs.get(precision)
        if graphs is None:
            return False
        return all(file.is_intact(self.folder) for file in (self.manifest.reference, *graphs.files))

    def require_controls(self, precision: Precision | None = None) -> None:
        """Raise unless the graphs in this precision, or else in any, take decoding controls."""
        graphs = self.manifest.graphs
        if not any(graphs[name].takes_controls for name in graphs if precision in (None, name)):
            raise CapkitError(
                f"{self.folder} was exported by an older capkit, so it cannot take --ban, --prefix, --min-words, "
                "--max-words or --alternatives. Export it again from its model."
            )

    def graph(self, precision: Precision, stage: Stage) -> GraphFile:
        """Return one stage's graph, or raise if its files are damaged."""
        graph = self.manifest.graphs[precision].stages.get(stage)
        if graph is None:
            raise CapkitError(f"{self.folder} has no {stage} graph. Export the model again.")
        paths = [file.inside(self.folder) for file in graph.files]
        return GraphFile(paths[0], graph.inputs, graph.outputs, key_of(graph.files))


def portable_config(config: ModelConfig) -> ModelConfig:
    """Return a model's config as a manifest holds it, without this machine's paths."""
    return msgspec.structs.replace(config, extractor=config.extractor and config.extractor.portable())


def digest_of_weights(folder: Path) -> str:
    """Return a digest that changes with the weights in a model, run or export folder."""
    return remembered_digest(folder / (MANIFEST_FILE if is_export(folder) else WEIGHTS_FILE))


def is_export(folder: Path) -> bool:
    """Whether a folder has a manifest, as an export does and a model or run does not."""
    return (folder / MANIFEST_FILE).is_file()
