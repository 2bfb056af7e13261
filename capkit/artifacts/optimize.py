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
from capkit.runtime.interface import DECODER_ATTENTION, ENCODER_ATTENTION
from capkit_export.onnx_graph import passes
from capkit_export.onnx_graph.cached_attention import fuse_cached_attention, reshape_empty_cache
from capkit_export.onnx_graph.quantize import quantize_matmuls, quantize_rotated_matmuls

# How the names of weights begin in the stages' modules, and so in the traces that keep them.
EXTRACTOR_WEIGHTS = "extractor.parts."
CAPTIONER_WEIGHTS = "step.model."


def tensor_specs(values: Iterable[ir.Value]) -> tuple[TensorSpec, ...]:
    fields = []
    for value in values:
        assert value.dtype is not None and value.shape is not None
        rows = value.meta.get(passes.ROWS_PER_PHOTO, 1)
        fields.append({"name": value.name, "dtype": value.dtype.numpy().name, "shape": value.shape[1:], "rows": rows})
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
        [array] = evaluator.run(None, {str(value.name): passes.constant_of(value) for value in inputs})
        [folded] = node.outputs
        weight = ir.Value(name=folded.name, shape=folded.shape, type=folded.type)
        weight.const_value = ir.tensor(array, name=folded.name)
        folded.replace_all_uses_with(weight)
        graph.remove(node, safe=True)
        graph.register_initializer(weight)
        weights.add(weight)
    common.RemoveUnusedNodesPass()(model)


def _adapt_to_int8(model: ir.Model) -> None:
    """Quantise a stage's graph in place. Only a CPU runs int8, so it may take the operators that suit a CPU."""
    inputs = {value.name for value in model.graph.inputs}
    if "pixels" in inputs:
        quantize_rotated_matmuls(model)
    elif "ancestors" in inputs:
        fuse_cached_attention(model)
        passes.output_last_softmax(model, DECODER_ATTENTION)
    else:
        reshape_empty_cache(model)
        passes.output_last_softmax(model, ENCODER_ATTENTION)
    quantize_matmuls(model, outliers="pixels" in inputs)


def _adapt(model: ir.Model, precision: Precision) -> None:
    """Rewrite a traced graph, in place, for the runtimes that take this precision."""
    passes.cast_bytes_first(model)
    if precision == "int8":
        _adapt_to_int8(model)
    if precision in ("fp32", "int8"):
        passes.unstack_matmuls(model)
    else:
        passes.compute_in_float32(model, ["LayerNormalization"])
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
