"""The int8 products of a vision tower whose tokens have been rotated, which need no scale for each row."""

import numpy as np
import onnx_ir as ir

from capkit_export.onnx_graph.passes import Rewriter, constant_of
from capkit_export.onnx_graph.quantize import quantize_weight

# A rotated token leaves its norm with values that are close to normally distributed, with variance 1. Cutting those
# off at 4 gives the least error in 8 bits.
_STEP = np.array(4 / 127, np.float32)
_ZERO = np.array(128, np.uint8)


def _is_from_norm_without_weights(value: ir.Value | None) -> bool:
    norm = value.producer() if value is not None else None
    if norm is None or norm.op_type != "LayerNormalization":
        return False
    gains = constant_of(norm.inputs[1])
    has_bias = any(bias is not None for bias in norm.inputs[2:])
    return gains is not None and bool((gains == 1).all()) and not has_bias


def _bias_after(product: ir.Node) -> tuple[ir.Node, np.ndarray] | None:
    """Return the node that adds a constant vector to a product, and that vector, if nothing else reads the product."""
    readers = product.outputs[0].consumers()
    if len(readers) != 1 or readers[0].op_type != "Add":
        return None
    bias = constant_of(readers[0].inputs[1])
    return (readers[0], bias) if bias is not None and bias.ndim == 1 else None


def quantize_rotated_products(model: ir.Model) -> None:
    """Replace each product that follows a norm without weights by an int8 one with a fixed scale, in place.

    Such a norm is what `capkit.extractors.rotation` leaves. With a fixed scale the product also adds its bias, so the
    rows are read twice, where a scale for each row takes seven passes.
    """
    for node in list(model.graph):
        if node.op_type != "MatMul" or not _is_from_norm_without_weights(node.inputs[0]):
            continue
        weight = constant_of(node.inputs[1])
        addition = _bias_after(node)
        if weight is None or addition is None:
            continue
        add_node, bias = addition
        integers, scales = quantize_weight(weight)
        build = Rewriter(model.graph, add_node)
        step = build.constant(_STEP)
        zero = build.constant(_ZERO)
        quantized = build("QuantizeLinear", node.inputs[0], step, zero)
        operands = quantized, build.constant(integers), step, build.constant(scales), zero, None, build.constant(bias)
        build.finish(build("com.microsoft::MatMulIntegerToFloat", *operands))
        model.graph.remove(node, safe=True)
