"""Trace a pipeline's stages into ONNX graphs, and check them against torch."""

import importlib.metadata
import logging
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from capkit.artifacts import shipped
from capkit.artifacts.manifest import Agreement, Export, Graph, GraphFile, GraphSet
from capkit.artifacts.optimize import EXTRACTOR_WEIGHTS, tensor_specs, write_graph
from capkit.artifacts.verify import batches_to_check, check_runtime, new_export, record_with_torch, reference_of
from capkit.config import ModelConfig, Precision, read_config
from capkit.extractors.siglip2_fast import TOWER_READERS
from capkit.features import flat_names, flatten, random_features
from capkit.runtime.backends.onnx import OnnxCpuRuntime
from capkit.runtime.interface import MEMORY, NEXT, Stage
from capkit.runtime.pipeline import Pipeline
from capkit.runtime.stages import StageModules
from capkit_export.onnx_graph import passes
from capkit_export.onnx_graph.tracing import trace
from capkit_export.plugins.nodes import PLUGIN_NODES

log = logging.getLogger(__name__)

_EXAMPLE_BATCH = 2  # torch would take a batch of 1 for a constant
_MAX_CHECKED_BATCH = 8


class _Example(NamedTuple):
    """What a stage is traced with."""

    inputs: dict[str, Tensor]
    output_names: list[str]


def example_of(modules: StageModules, stage: Stage) -> _Example:
    """Return inputs to trace a stage with, and the names of its outputs."""
    if stage == "extractor":
        spec = modules.pipeline.require_extractor()
        size = spec.preprocessing.size
        pixels = torch.zeros(_EXAMPLE_BATCH, size, size, 3, dtype=torch.uint8)
        return _Example({"pixels": pixels}, flat_names(spec.sources))
    sources = read_config(modules.pipeline.require_model()).sources
    arrays = flatten(random_features(sources, _EXAMPLE_BATCH), sources)
    features = {name: torch.from_numpy(array) for name, array in zip(flat_names(sources), arrays, strict=True)}
    encoded = modules("encoder")(features)
    if stage == "encoder":
        return _Example(features, list(encoded))
    next_state = [NEXT + name for name in encoded if not name.startswith(MEMORY)]
    return _Example(encoded, [*next_state, "logits"])


def _stages_with_plugins(config: ModelConfig | None, precision: Precision) -> list[Stage]:
    """Return the stages that have a module which a TensorRT plugin could replace."""
    # In float32 the kernels cannot use tensor cores, so they would never be the faster choice.
    if config is None or precision not in ("fp16", "bf16"):
        return []
    stages: list[Stage] = []
    if config.architecture.has_lcpm:
        stages.append("encoder")
    if config.architecture.has_dlgm:
        stages.append("step")
    return stages


def _widened(graph: GraphFile, folder: Path) -> GraphFile:
    """Write a float32 copy of a bfloat16 graph into `folder`. ONNX Runtime has no bfloat16 kernels for a CPU."""
    model = ir.load(graph.path)
    ir.external_data.load_to_model(model)  # or the weights would stay mapped
    passes.widen(model)
    files = passes.save(model, folder / graph.path.name)
    return GraphFile(files[0], tensor_specs(model.graph.inputs), tensor_specs(model.graph.outputs))


def _check_on_cpu(export: Export, precision: Precision) -> Agreement:
    """Run one precision's graphs on ONNX Runtime, and raise unless they compute what the export's reference holds."""
    manifest = export.manifest
    with tempfile.TemporaryDirectory(dir=export.folder) as scratch:

        def runnable_graph(stage: Stage) -> GraphFile:
            graph = export.graph(precision, stage)
            return _widened(graph, Path(scratch)) if precision == "bf16" else graph

        batches = batches_to_check(_MAX_CHECKED_BATCH)
        with closing(OnnxCpuRuntime(runnable_graph, precision, _MAX_CHECKED_BATCH)) as runtime:
            return check_runtime(runtime, reference_of(export, precision), manifest.extractor, manifest.model, batches)


class Tracer:
    """Exports one pipeline. The reference and the fp32 and int8 graphs share one loaded copy of its weights."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._float32_modules = StageModules(pipeline, "fp32")
        self._float32_traces: dict[Stage, ir.Model] = {}  # from which int8 graphs are made too

    def start_export(self, folder: Path, max_batch: int) -> Export:
        """Write torch's reference outputs into `folder`, and return an export that has no graphs yet."""
        reference = record_with_torch(self.pipeline, self._float32_modules)
        versions = {name: importlib.metadata.version(name) for name in ("torch", "onnx")}
        return new_export(self.pipeline, folder, max_batch, reference, versions)

    def _trace_in_float32(self, stage: Stage) -> ir.Model:
        module = self._float32_modules(stage)
        if shipped.has_trace(self.pipeline, stage):
            weights = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
            return shipped.read_trace(self.pipeline, stage, weights)
        towers = tuple(f"{EXTRACTOR_WEIGHTS}{name}." for name in TOWER_READERS)  # int8 rotates their weights
        kept_weights = [name for name in module.state_dict() if name.startswith(towers)]
        return trace(module, *example_of(self._float32_modules, stage), kept_weights)

    def _trace(self, modules: StageModules, stage: Stage) -> ir.Model:
        """Return a stage's graph before it is adapted to the precision. The caller may change it."""
        if modules is not self._float32_modules:
            return trace(modules(stage), *example_of(modules, stage))
        if stage not in self._float32_traces:
            self._float32_traces[stage] = self._trace_in_float32(stage)
        return self._float32_traces[stage].clone()

    def add_graphs(
        self, export: Export, precision: Precision, plugins: bool = True, copied: Mapping[Stage, Graph] | None = None
    ) -> Export:
        """Write one precision's graphs into the export's folder, and return the export with them.

        Raises DisagreementError unless they compute what torch does. `plugins` also writes the graphs with plugin
        nodes, which only TensorRT can check. `copied` has the graphs that are in the folder already, which are checked
        with the others.
        """
        is_float32 = precision in ("fp32", "int8")  # int8 graphs are quantised after tracing
        modules = self._float32_modules if is_float32 else StageModules(self.pipeline, precision)
        plugin_modules = StageModules(self.pipeline, precision, lowering=PLUGIN_NODES)
        plugin_stages = _stages_with_plugins(export.manifest.model, precision) if plugins else []

        graphs: dict[Stage, Graph] = {}
        plugin_graphs: dict[Stage, Graph] = {}
        for stage in self.pipeline.stages:
            if copied and stage in copied:
                graphs[stage] = copied[stage]
            else:
                log.info("Exporting the %s in %s.", stage, precision)
                graphs[stage] = write_graph(self._trace(modules, stage), precision, export.folder, f"{stage}.onnx")
            if stage in plugin_stages:
                traced = trace(plugin_modules(stage), *example_of(modules, stage))
                plugin_graphs[stage] = write_graph(traced, precision, export.folder, f"{stage}.plugins.pb")

        unchecked = export.changed(graphs={precision: GraphSet(graphs, None)}, engines=())
        checked_graphs = GraphSet(graphs, _check_on_cpu(unchecked, precision), plugin_graphs)
        return export.changed(graphs=export.manifest.graphs | {precision: checked_graphs})
