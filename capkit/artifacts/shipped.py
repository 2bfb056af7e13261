"""The float32 traces that come with capkit: those of the bundled model, and of the extractors in `TOWER_READERS`.

Tracing needs torch and takes most of a first run, and its result is the same for everybody. A shipped trace is a
compressed ONNX graph in which each weight is an input. `python -m benchmarks.ship_traces` writes them all again.
"""

import lzma
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common as common
import safetensors.numpy

from capkit.artifacts.manifest import DEFAULT_MAX_BATCH, Export, GraphSet
from capkit.artifacts.optimize import CAPTIONER_WEIGHTS, EXTRACTOR_WEIGHTS, write_graph
from capkit.artifacts.verify import new_export
from capkit.config import BUNDLED_MODEL, CONFIG_FILE, WEIGHTS_FILE, Precision
from capkit.extractors.siglip2_fast import TOWER_READERS
from capkit.runtime.interface import Stage
from capkit.runtime.pipeline import Pipeline
from capkit.utils.cache import key_of, remembered_digest

TRACES_FOLDER = Path(__file__).parent / "traces"


def trace_file(pipeline: Pipeline, stage: Stage) -> Path:
    """Return where a stage's trace would be. Its name holds a key of the sizes and settings that it depends on."""
    if stage == "extractor":
        spec = pipeline.require_extractor()
        key = key_of([part.fingerprint for part in spec.parts], spec.preprocessing, spec.sources)
        return TRACES_FOLDER / f"{spec.name}-{key}.onnx.xz"
    key = key_of(remembered_digest(pipeline.require_model() / CONFIG_FILE), pipeline.beam)
    return TRACES_FOLDER / f"{stage}-{key}.onnx.xz"


def has_trace(pipeline: Pipeline, stage: Stage) -> bool:
    """Whether capkit comes with this stage's trace. A tuned tower has the trace of the one that it started from."""
    return (stage == "extractor" or pipeline.model == BUNDLED_MODEL) and trace_file(pipeline, stage).is_file()


def _read_weights(pipeline: Pipeline, stage: Stage) -> dict[str, np.ndarray]:
    """Read the weights for a stage's trace without torch, or raise if they are not those that the model knows."""
    if stage != "extractor":
        stored = safetensors.numpy.load_file(pipeline.require_model() / WEIGHTS_FILE)
        return {CAPTIONER_WEIGHTS + name: array.astype(np.float32) for name, array in stored.items()}
    [part] = pipeline.require_extractor().parts
    tower = TOWER_READERS[part.name](part.checkpoint)
    part.require_fingerprint(tower.fingerprint)
    return {f"{EXTRACTOR_WEIGHTS}{part.name}.{name}": array for name, array in tower.weights.items()}


def read_trace(pipeline: Pipeline, stage: Stage, weights: Mapping[str, np.ndarray]) -> ir.Model:
    """Return a stage's shipped trace with these weights in it, as `trace` would return it if it kept them."""
    model = ir.from_proto(onnx.load_model_from_string(lzma.decompress(trace_file(pipeline, stage).read_bytes())))
    for value in list(model.graph.inputs):
        if value.name and value.name.startswith((EXTRACTOR_WEIGHTS, CAPTIONER_WEIGHTS)):
            value.const_value = ir.tensor(weights[value.name], name=value.name)
            model.graph.register_initializer(value)
            model.graph.inputs.remove(value)
    return model


def needs_no_torch(pipeline: Pipeline, precision: Precision) -> bool:
    """Whether all the graphs come from shipped traces, with the very weights on which capkit's tests check those."""
    is_tuned = pipeline.extractor is not None and pipeline.extractor.tuning is not None
    has_traces = all(has_trace(pipeline, stage) for stage in pipeline.stages)
    return has_traces and not is_tuned and precision in ("fp32", "int8")


def export_without_torch(pipeline: Pipeline, precision: Precision, folder: Path) -> Export:
    """Write the graphs from shipped traces. Without torch there is no reference, and so no check."""
    graphs = {}
    for stage in pipeline.stages:
        # The weights get no name here, so that each is freed as soon as the graph has replaced it.
        model = read_trace(pipeline, stage, _read_weights(pipeline, stage))
        graphs[stage] = write_graph(model, precision, folder, f"{stage}.onnx")
    export = new_export(pipeline, folder, DEFAULT_MAX_BATCH, reference={}, versions={})
    return export.changed(graphs={precision: GraphSet(graphs, None)})


def write_trace(pipeline: Pipeline, stage: Stage, model: ir.Model) -> Path:
    """Save a trace that kept all its weights, without them, and return its file. This changes `model`."""
    common.RemoveUnusedNodesPass()(model)
    common.ClearMetadataAndDocStringPass()(model)  # the exporter records stack traces, with this machine's paths
    for name in list(model.graph.initializers):
        if name.startswith((EXTRACTOR_WEIGHTS, CAPTIONER_WEIGHTS)):
            weight = model.graph.initializers.pop(name)
            weight.const_value = None
            model.graph.inputs.append(weight)
    file = trace_file(pipeline, stage)
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(lzma.compress(ir.to_proto(model).SerializeToString()))
    return file
