"""int8 matrix products for ONNX Runtime's CPU kernels.

Activations are scaled row by row. With one scale per tensor, as in `quantize_dynamic`, a photo's result would depend on
the others in its batch, and one row of outliers would flatten the rest.
"""

import numpy as np
import onnx_ir as ir

from capkit_export.onnx_graph.passes import Rewriter, constant_of

_FEWEST_WEIGHTS, _BLOCK = 1024, 128
_TINY = np.array(1e-12, np.float32)
# Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits, which 8-bit weights could overflow.
_LARGEST_WEIGHT = 63


def _operands(node: ir.Node) -> tuple[np.ndarray, np.ndarray | None] | None:
    """The weight [inputs, outputs] and bias of a product with a constant matrix."""
    weight = constant_of(node.inputs[1]) if node.op_type in ("MatMul", "Gemm") else None
    if weight is None or weight.ndim != 2 or weight.size < _FEWEST_WEIGHTS:
        return None
    bias = constant_of(node.inputs[2]) if len(node.inputs) > 2 else None
    return (weight.T if node.attributes.get_int("transB", 0) else weight), bias


def _by_rows(build: Rewriter, x: ir.Value | None, weight: np.ndarray) -> ir.Value:
    scales = np.maximum(np.abs(weight).max(0), _TINY) / _LARGEST_WEIGHT
    steps = build.constant(np.rint(weight / scales).astype(np.int8))
    peak = build("Max", build("ReduceMax", build("Abs", x), build.constant(np.array([-1]))), build.constant(_TINY))
    step, zero = build.constant(np.array(1 / 127, np.float32)), build.constant(np.array(128, np.uint8))
    unit = build("QuantizeLinear", build("Div", x, peak), step, zero)
    return build(
        "Mul", build("com.microsoft::MatMulIntegerToFloat", unit, steps, step, build.constant(scales), zero), peak
    )


def _by_blocks(build: Rewriter, x: ir.Value | None, weight: np.ndarray) -> ir.Value:
    """Slower, but an outlier spoils only its own block of a row."""
    inputs, outputs = weight.shape
    blocks = np.pad(weight.T, ((0, 0), (0, -inputs % _BLOCK))).reshape(outputs, -1, _BLOCK)
    scales = np.maximum(np.abs(blocks).max(-1), _TINY) / 127
    steps = build.constant((np.rint(blocks / scales[..., None]) + 128).astype(np.uint8))
    settings = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK, "accuracy_level": 4}  # 4 computes in int8
    return build("com.microsoft::MatMulNBits", x, steps, build.constant(scales), **settings)


def quantize_products(model: ir.Model, outliers: bool = False) -> None:
    """`outliers` says that the feed-forward layers' hidden rows have them, as a vision transformer's do."""
    for node in list(model.graph):
        if (operands := _operands(node)) is not None:
            (weight, bias), build = operands, Rewriter(model.graph, node)
            narrows = weight.shape[0] >= 4 * weight.shape[1]
            product = (_by_blocks if outliers and narrows else _by_rows)(build, node.inputs[0], weight)
            build.finish(product if bias is None else build("Add", product, build.constant(bias)))
