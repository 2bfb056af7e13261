"""Rewrites of an ONNX graph that keep its meaning, and saving it. Each rewrite changes its model in place."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as common

# A key of an input's or output's `meta`: how many rows of its first axis each photo has, if that is not one.
ROWS_PER_PHOTO = "rows_per_photo"

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class Rewriter:
    """Builds the nodes that replace one node. Call it to add a node, and end with `finish`."""

    def __init__(self, graph: ir.Graph, old: ir.Node) -> None:
        self.graph = graph
        self.old = old

    def _new_name(self) -> str:
        count = self.graph.meta.get("rewrites", 0) + 1
        self.graph.meta["rewrites"] = count
        return f"{self.old.op_type}.{count}"

    def constant(self, array: np.ndarray) -> ir.Value:
        """Add an array to the graph's weights."""
        contiguous = np.ascontiguousarray(array).reshape(array.shape)  # it would give a scalar one axis
        tensor = ir.tensor(contiguous, name=self._new_name())
        value = ir.Value(
            name=tensor.name, shape=ir.Shape(array.shape), type=ir.TensorType(tensor.dtype), const_value=tensor
        )
        self.graph.register_initializer(value)
        return value

    def node(self, kind: str, *inputs: ir.Value | None, outputs: int = 1, **attributes: Any) -> Sequence[ir.Value]:
        """Add a node, and return its outputs. `kind` is an operator, or `domain::operator`."""
        domain, _, op_type = kind.rpartition("::")
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs, name=self._new_name())
        for output in node.outputs:
            output.name = self._new_name()
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        self.graph.insert_before(self.old, node)
        return node.outputs

    def __call__(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node with one output, and return that."""
        return self.node(kind, *inputs, **attributes)[0]

    def finish(self, result: ir.Value) -> None:
        """Put `result` in the place of the old node's output, under the same name, and remove that node."""
        old_output = self.old.outputs[0]
        result.name = old_output.name
        result.type = old_output.type
        result.shape = old_output.shape
        old_output.replace_all_uses_with(result, replace_graph_outputs=True)
        self.graph.remove(self.old, safe=True)


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """Return a value's array if it is a constant, and otherwise None."""
    if value is None:
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _in_float32(build: Rewriter, kind: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> ir.Value:
    """Add a node between casts, to float32 and back to the type of the node that is being replaced."""
    widened = [None if value is None else build("Cast", value, to=ir.DataType.FLOAT) for value in inputs]
    return build("Cast", build(kind, *widened, **attributes), to=build.old.outputs[0].dtype)


def compute_in_float32(model: ir.Model, operators: Collection[str]) -> None:
    """Put casts around these operators. A strongly typed TensorRT network computes in the types that it is given."""
    for node in list(model.graph):
        if node.op_type in operators and node.outputs[0].dtype in _HALF_TYPES:
            build = Rewriter(model.graph, node)
            build.finish(_in_float32(build, node.op_type, node.inputs, **node.attributes))


def accumulate_in_float32(model: ir.Model) -> None:
    """Put casts around each fp16 matmul with weights, or TensorRT may add its long sums in fp16.

    TensorRT fuses the casts into a MatMul that reads fp16 and accumulates in float32. Around a Gemm it would widen the
    weights, so a linear layer's Gemm becomes a MatMul and an Add. ONNX Runtime would really compute in float32, so only
    the builder's copy of a graph is changed.
    """
    for node in list(model.graph):
        if node.op_type not in ("MatMul", "Gemm"):
            continue
        rows, weight, *biases = node.inputs
        if weight is None or not weight.is_initializer() or weight.dtype != ir.DataType.FLOAT16:
            continue
        build = Rewriter(model.graph, node)
        if node.attributes.get_int("transB", 0):
            weight = build("Transpose", weight)
        result = _in_float32(build, "MatMul", [rows, weight])
        for bias in filter(None, biases):
            result = build("Add", result, bias)
        build.finish(result)


def cast_bytes_first(model: ir.Model) -> None:
    """Read the shape of a uint8 input from its cast.

    The exporter reads the batch size from the input itself, and TensorRT lets such an input feed nothing but a cast.
    """
    for value in model.graph.inputs:
        if value.dtype != ir.DataType.UINT8:
            continue
        cast = next(node for node in value.consumers() if node.op_type == "Cast")
        for node in value.consumers():
            if node.op_type == "Shape":
                node.replace_input_with(0, cast.outputs[0])
    model.graph.sort()


def unstack_matmuls(model: ir.Model) -> None:
    """Split [n, rows, in] @ constant [n, in, out] into n matmuls: ONNX Runtime's CPU kernels pre-pack only those."""
    for node in list(model.graph):
        weights = constant_of(node.inputs[1]) if node.op_type == "MatMul" else None
        if weights is None or weights.ndim != 3:
            continue
        build = Rewriter(model.graph, node)
        count = len(weights)
        if count == 1:
            build.finish(build("MatMul", node.inputs[0], build.constant(weights[0])))
            continue
        parts = build.node("Split", node.inputs[0], outputs=count, axis=0, num_outputs=count)
        matmuls = [build("MatMul", part, build.constant(weight)) for part, weight in zip(parts, weights, strict=True)]
        build.finish(build("Concat", *matmuls, axis=0))


def output_last_softmax(model: ir.Model, name: str) -> None:
    """Make the weights of a graph's last attention, [batch, heads, queries, keys], one more of its outputs."""
    [weights] = next(node for node in reversed(model.graph) if node.op_type == "Softmax").outputs
    assert weights.shape is not None
    weights.name = name
    weights.shape = ir.Shape(["batch", *weights.shape[1:]])
    model.graph.outputs.append(weights)


def widen(model: ir.Model) -> None:
    """Turn bfloat16 into float32 throughout, so that a CPU can run the graph. Weights keep their rounding."""
    narrow = ir.DataType.BFLOAT16
    wide = ir.DataType.FLOAT
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    for node in model.graph:
        values += node.outputs
        for name, attribute in node.attributes.items():
            if name == "to" and attribute.value == narrow:
                node.attributes[name] = ir.AttrInt64(name, wide)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == narrow:
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype(np.float32)))
    for value in values:
        if value.dtype != narrow:
            continue
        value.dtype = wide
        if value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)


def external_files(path: Path) -> set[str]:
    """Return the files that a graph takes tensors from, wherever in it they are named."""
    model = ir.load(path, "protobuf")
    nodes = list(model.graph.all_nodes())
    for function in model.functions.values():
        nodes += function.all_nodes()
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    tensors += [attribute.value for node in nodes for attribute in node.attributes.values()]
    return {str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def save(model: ir.Model, path: Path) -> list[Path]:
    """Write the graph, and its weights beside it if it has any. Returns the files written, the graph first."""
    common.RemoveUnusedNodesPass()(model)
    common.ClearMetadataAndDocStringPass()(model)  # the exporter records stack traces, with this machine's paths
    weights = path.with_suffix(".weights")
    ir.save(model, path, "protobuf", external_data=weights.name, size_threshold_bytes=1024)
    return [file for file in (path, weights) if file.exists()]
