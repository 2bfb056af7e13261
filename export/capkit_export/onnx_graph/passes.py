"""Rewrites of an ONNX graph that keep its meaning."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as common

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class Rewriter:
    """Builds the nodes that replace one node."""

    def __init__(self, graph: ir.Graph, old: ir.Node) -> None:
        self.graph, self.old = graph, old

    def _name(self) -> str:
        self.graph.meta["rewrites"] = count = self.graph.meta.get("rewrites", 0) + 1
        return f"{self.old.op_type}.{count}"

    def constant(self, array: np.ndarray) -> ir.Value:
        tensor = ir.tensor(np.ascontiguousarray(array).reshape(array.shape), name=self._name())
        value = ir.Value(
            name=tensor.name, shape=ir.Shape(array.shape), type=ir.TensorType(tensor.dtype), const_value=tensor
        )
        self.graph.register_initializer(value)
        return value

    def node(self, kind: str, *inputs: ir.Value | None, outputs: int = 1, **attributes: Any) -> Sequence[ir.Value]:
        """`kind` is an operator, or `domain::operator`."""
        domain, _, op_type = kind.rpartition("::")
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs, name=self._name())
        for output in node.outputs:
            output.name = self._name()
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        self.graph.insert_before(self.old, node)
        return node.outputs

    def __call__(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(kind, *inputs, **attributes)[0]

    def finish(self, result: ir.Value) -> None:
        old = self.old.outputs[0]
        result.name, result.type, result.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        self.graph.remove(self.old, safe=True)


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def compute_in_float32(model: ir.Model, operators: Collection[str]) -> None:
    """Put casts around these operators. A strongly typed TensorRT network computes in the types that it is given."""
    for node in list(model.graph):
        if node.op_type in operators and (half := node.outputs[0].dtype) in _HALVES:
            build = Rewriter(model.graph, node)
            inputs = [each and build("Cast", each, to=ir.DataType.FLOAT) for each in node.inputs]
            build.finish(build("Cast", build(node.op_type, *inputs, **node.attributes), to=half))


def cast_bytes_first(model: ir.Model) -> None:
    """TensorRT lets a uint8 input feed nothing but a cast, and the exporter reads the batch size from the input."""
    for value in (each for each in model.graph.inputs if each.dtype == ir.DataType.UINT8):
        cast = next(node for node in value.consumers() if node.op_type == "Cast")
        for node in (node for node in value.consumers() if node.op_type == "Shape"):
            node.replace_input_with(0, cast.outputs[0])
    model.graph.sort()


def unstack_products(model: ir.Model) -> None:
    """Split [n, rows, in] @ constant [n, in, out] into n products: ONNX Runtime's CPU kernels pre-pack only those."""
    for node in list(model.graph):
        weight = constant_of(node.inputs[1]) if node.op_type == "MatMul" else None
        if weight is None or weight.ndim != 3:
            continue
        build, parts = Rewriter(model.graph, node), node.inputs[:1]
        if len(weight) > 1:
            parts = build.node("Split", parts[0], outputs=len(weight), axis=0, num_outputs=len(weight))
        products = [build("MatMul", part, build.constant(each)) for part, each in zip(parts, weight, strict=True)]
        build.finish(build("Concat", *products, axis=0) if len(products) > 1 else products[0])


def widen(model: ir.Model) -> None:
    """Turn bfloat16 into float32 throughout, so that a CPU can run the graph. Weights keep their rounding."""
    narrow, wide = ir.DataType.BFLOAT16, ir.DataType.FLOAT
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    for node in model.graph:
        values += node.outputs
        for name, attribute in node.attributes.items():
            if name == "to" and attribute.value == narrow:
                node.attributes[name] = ir.AttrInt64(name, wide)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == narrow:
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype(np.float32)))
    for value in values:
        if value.dtype == narrow:
            value.dtype = wide
            if value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)


def external_files(path: Path) -> set[str]:
    """The files that a graph takes tensors from."""
    model = ir.load(path, "protobuf")
    nodes = [
        *model.graph.all_nodes(),
        *(node for function in model.functions.values() for node in function.all_nodes()),
    ]
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    tensors += [each.value for node in nodes for each in node.attributes.values()]
    return {str(each.location) for each in tensors if isinstance(each, ir.ExternalTensor)}


def save(model: ir.Model, path: Path) -> list[Path]:
    """Write the graph, and its weights beside it. Returns both files."""
    common.RemoveUnusedNodesPass()(model)
    common.ClearMetadataAndDocStringPass()(model)  # the exporter records stack traces, with this machine's paths
    weights = path.with_suffix(".weights")
    ir.save(model, path, "protobuf", external_data=weights.name, size_threshold_bytes=1024)
    return [file for file in (path, weights) if file.exists()]
