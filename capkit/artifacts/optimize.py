"""Turn a stage's trace into the ONNX file of one precision. This needs no torch."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import onnx_ir as ir
import onnx_ir.passes.common as common
from onnx.reference import ReferenceEvaluator

from capkit.artifacts.manifest import Graph, StoredFile, TensorSpec
from capkit.artifacts.rotation import rotate_tower
from capkit.config import Precision
from capkit_export.onnx_graph import passes
from capkit_export.onnx_graph.quantize import quantize_matmuls, quantize_rotated_matmuls
from capkit_export.onnx_graph.written_slots import attend_to_written_slots

# How the names of weights begin in the stages' modules, and so in the traces that keep them.
EXTRACTOR_WEIGHTS = "extractor.parts."
CAPTIONER_WEIGHTS = "step.model."


def tensor_specs(values: Iterable[ir.Value]) -> tuple[TensorSpec, ...]:
    fields = []
    for value in values:
        assert value.dtype is not None and value.shape is not None
        fields.append({"name": value.name, "dtype": value.dtype.numpy().name, "shape": value.shape[1:]})
    return msgspec.convert(fields, tuple[TensorSpec, ...])  # this refuses any free axis but the batch


def _rotate_towers(model: ir.Model) -> None:
    """Rotate each `MergingSiglip` of an extractor. Those are the only backbones whose weights a trace keeps."""
    for name in list(model.graph.initializers):
        if name.startswith(EXTRACTOR_WEIGHTS) and name.endswith(".post_layernorm.weight"):
            rotate_tower(model, name.removesuffix("post_layernorm.weight"))


def _fold_kept_weights(model: ir.Model) -> None:
    """Compute now, in place, all that a trace computes from the weights that it kept, such as their transposes."""
    graph = model.graph
    weights = {
        value for name, value in graph.initializers.items() if name.startswith((EXTRACTOR_WEIGHTS, CAPTIONER_WEIGHTS))
    }
    for node in list(graph):
        inputs = [value for value in node.inputs if value is not None]
        if weights.isdisjoint(inputs) or len(node.outputs) > 1 or not all(value.is_initializer() for value in inputs):
            continue
        evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=dict(graph.opset_imports))
        [array] = evaluator.run(None, {value.name: passes.constant_of(value) for value in inputs})
        [folded] = node.outputs
        weight = ir.Value(name=folded.name, shape=folded.shape, type=folded.type)
        weight.const_value = ir.tensor(array, name=folded.name)
        folded.replace_all_uses_with(weight)
        graph.remove(node, safe=True)
        graph.register_initializer(weight)
        weights.add(weight)
    common.RemoveUnusedNodesPass()(model)


def _adapt(model: ir.Model, precision: Precision) -> None:
    """Rewrite a traced graph, in place, for the runtimes that take this precision."""
    passes.cast_bytes_first(model)
    if precision in ("fp32", "int8"):
        passes.unstack_matmuls(model)
    else:
        passes.compute_in_float32(model, ["LayerNormalization"])
    if precision == "int8":
        is_extractor = model.graph.inputs[0].name == "pixels"
        if is_extractor:
            quantize_rotated_matmuls(model)
        else:
            attend_to_written_slots(model)  # only a CPU runs int8
        quantize_matmuls(model, outliers=is_extractor)
    if precision == "bf16":  # opset 20 defines these for no bfloat16
        passes.compute_in_float32(model, ["Conv", "MaxPool", "Resize", "Sin", "Cos"])


def write_graph(model: ir.Model, precision: Precision, folder: Path, name: str) -> Graph:
    """Rewrite a trace in place for a precision, and save it under `name` in the precision's subfolder of `folder`."""
    if precision == "int8":
        _rotate_towers(model)
    _fold_kept_weights(model)
    _adapt(model, precision)
    (folder / precision).mkdir(exist_ok=True)
    files = passes.save(model, folder / precision / name)
    stored_files = tuple(StoredFile.of(file, folder) for file in files)
    return Graph(stored_files, tensor_specs(model.graph.inputs), tensor_specs(model.graph.outputs))
