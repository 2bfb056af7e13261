"""Turn a graph's matmuls with constant matrices into int8 matmuls, for ONNX Runtime's CPU kernels.

Weights get a scale for each output. Activations get one for each row, at run time. With one scale per tensor, as in
`quantize_dynamic`, a photo's result would depend on the others in its batch, and one row of outliers would flatten the
rest. No calibration data is used.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from capkit_export.onnx_graph.passes import Rewriter, constant_of

_MIN_WEIGHTS = 1024  # a smaller matmul is not worth quantising
_BLOCK = 128
_TINY = np.array(1e-12, np.float32)  # the least scale, so that a row of zeros divides safely
_CENTRED_ZERO = 128  # the uint8 that stands for 0
_RELU_ZERO = 0
_GELU_ZERO = 32  # GELU's outputs are mostly positive, so that side gets most of the range


def _weight_and_bias(node: ir.Node) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Return the weight [..., inputs, outputs] and bias of a matmul with a constant, or None for any other node."""
    if node.op_type not in ("MatMul", "Gemm"):
        return None
    weight = constant_of(node.inputs[1])
    if weight is None or weight.ndim not in (2, 3) or math.prod(weight.shape[-2:]) < _MIN_WEIGHTS:
        return None
    if node.attributes.get_int("transB", 0):
        weight = weight.T
    bias = constant_of(node.inputs[2]) if len(node.inputs) > 2 else None
    return weight, bias


def quantize_weight(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 weights [inputs, outputs] that cannot overflow on any CPU, and their scales [outputs].

    Without VNNI, x86 multiplies uint8 by int8, and adds the products of inputs 2i and 2i + 1 in 16 bits, which
    saturate. So the sum of such a pair of weights may be at most 128, and 255 * 128 fits. That is finer than the usual
    cure, 7-bit weights, because the largest weight is seldom next to another as large.
    """
    pair_sums = weight[0:-1:2] + weight[1::2]
    peaks = np.maximum(np.abs(weight).max(axis=0), np.abs(pair_sums).max(axis=0, initial=0))
    scales = np.maximum(peaks, _TINY) / 127  # rounding may add 1 to a pair
    return np.rint(weight / scales).astype(np.int8), scales


def _row_peaks(build: Rewriter, rows: ir.Value, zero_point: int) -> ir.Value:
    """Return [..., 1]: for each row, the value that the largest uint8 must stand for if the whole row is to fit."""
    last_axis = build.constant(np.array([-1]))
    if zero_point == _CENTRED_ZERO:  # a row of zeros is divided by 0, but whatever that gives is multiplied by 0
        return build("ReduceMax", build("Abs", rows), last_axis)
    tiny = build.constant(_TINY)
    highest = build("ReduceMax", rows, last_axis)
    if zero_point == _RELU_ZERO:
        return build("Max", highest, tiny)
    lowest = build("ReduceMin", rows, last_axis)
    top_per_bottom = build.constant(np.array((255 - zero_point) / -zero_point, np.float32))
    return build("Max", highest, build("Mul", lowest, top_per_bottom), tiny)


class _QuantizedRows(NamedTuple):
    """Rows in uint8. They stand for (integers - zero) * step * peaks."""

    integers: ir.Value
    zero: ir.Value
    step: np.ndarray
    peaks: ir.Value


def _quantize_rows(build: Rewriter, rows: ir.Value, zero_point: int) -> _QuantizedRows:
    peaks = _row_peaks(build, rows, zero_point)
    step = np.array(1 / (255 - zero_point), np.float32)
    zero = build.constant(np.array(zero_point, np.uint8))
    integers = build("QuantizeLinear", build("Div", rows, peaks), build.constant(step), zero)
    return _QuantizedRows(integers, zero, step, peaks)


def _integer_matmul(build: Rewriter, rows: _QuantizedRows, weight: np.ndarray) -> ir.Value:
    integers, scales = quantize_weight(weight)
    operands = rows.integers, build.constant(integers), rows.peaks, build.constant(scales * rows.step), rows.zero
    return build("com.microsoft::MatMulIntegerToFloat", *operands)


def _matmul_by_rows(build: Rewriter, rows: ir.Value, weight: np.ndarray, zero_point: int = _CENTRED_ZERO) -> ir.Value:
    """Multiply in int8, with one scale for each row."""
    return _integer_matmul(build, _quantize_rows(build, rows, zero_point), weight)


def _stacked_matmul(build: Rewriter, stack: ir.Value, weights: np.ndarray) -> ir.Value:
    """Multiply [n, rows, inputs] by [n, inputs, outputs] in int8, by rows. All n are quantised and scaled together."""
    count = len(weights)
    if count == 1:
        return _matmul_by_rows(build, stack, weights[0])
    quantized = _quantize_rows(build, stack, _CENTRED_ZERO)
    one = build.constant(np.array(1, np.float32))
    parts = build.node("Split", quantized.integers, outputs=count, axis=0, num_outputs=count)
    matmuls = []
    for part, weight in zip(parts, weights, strict=True):
        matmuls.append(_integer_matmul(build, quantized._replace(integers=part, peaks=one), weight))
    return build("Mul", build("Concat", *matmuls, axis=0), quantized.peaks)


def _matmul_after_relu(build: Rewriter, relu: ir.Node, weight: np.ndarray) -> ir.Value:
    """Multiply a ReLU's outputs in int8, by rows. They get all of uint8's range, whose lower end does the ReLU."""
    unclipped = relu.inputs[0]
    assert unclipped is not None
    return _matmul_by_rows(build, unclipped, weight, _RELU_ZERO)


def _matmul_after_gelu(build: Rewriter, rows: ir.Value, weight: np.ndarray) -> ir.Value:
    """Multiply a GELU's outputs in int8, by rows, after smoothing.

    Each input is multiplied by the size of its weights, and they are divided by it. So an input that is large but
    counts for little no longer sets its row's scale. SmoothQuant (Xiao et al., 2023) takes such factors from sample
    inputs too, but that would magnify every unit that the samples leave silent.
    """
    sizes = np.maximum(np.sqrt(np.square(weight).mean(axis=1)), _TINY)
    smoothed = build("Mul", rows, build.constant(sizes))
    return _matmul_by_rows(build, smoothed, weight / sizes[:, None], _GELU_ZERO)


def _matmul_by_blocks(build: Rewriter, rows: ir.Value, weight: np.ndarray) -> ir.Value:
    """Multiply in int8, with one scale for each block of a row. It is slower, but an outlier spoils only its block."""
    inputs, outputs = weight.shape
    padded = np.pad(weight.T, ((0, 0), (0, -inputs % _BLOCK)))
    blocks = padded.reshape(outputs, -1, _BLOCK)
    scales = np.maximum(np.abs(blocks).max(axis=-1), _TINY) / 127
    integers = (np.rint(blocks / scales[..., None]) + _CENTRED_ZERO).astype(np.uint8)
    settings = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK, "accuracy_level": 4}  # 4 computes in int8
    return build("com.microsoft::MatMulNBits", rows, build.constant(integers), build.constant(scales), **settings)


def quantize_matmuls(model: ir.Model, outliers: bool = False) -> None:
    """Replace every matmul with a large constant matrix by an int8 one, in place.

    `outliers` says that the hidden rows of the feed-forward layers have them, as a vision transformer's do. The
    matmul that follows such a row is known by having at least four times as many inputs as outputs, or by a GELU.
    One with very few outputs, such as a pooling head's scores, is no feed-forward layer.
    """
    for node in list(model.graph):
        operands = _weight_and_bias(node)
        if operands is None:
            continue
        weight, bias = operands
        rows = node.inputs[0]
        assert rows is not None
        producer = rows.producer()
        build = Rewriter(model.graph, node)
        if weight.ndim == 3:
            matmul = _stacked_matmul(build, rows, weight)
        elif outliers and producer is not None and producer.op_type == "Gelu":
            matmul = _matmul_after_gelu(build, rows, weight)
        elif outliers and weight.shape[0] >= 4 * weight.shape[1] >= _BLOCK:
            matmul = _matmul_by_blocks(build, rows, weight)
        elif producer is not None and producer.op_type == "Relu":
            matmul = _matmul_after_relu(build, producer, weight)
        else:
            matmul = _matmul_by_rows(build, rows, weight)
        if bias is not None:
            matmul = build("Add", matmul, build.constant(bias))
        build.finish(matmul)


# A vision tower whose tokens have been rotated needs no scale for each row.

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


def _bias_after(matmul: ir.Node) -> tuple[ir.Node, np.ndarray] | None:
    """Return the node that adds a constant vector to a matmul, and that vector, if nothing else reads the matmul."""
    readers = matmul.outputs[0].consumers()
    if len(readers) != 1 or readers[0].op_type != "Add":
        return None
    bias = constant_of(readers[0].inputs[1])
    return (readers[0], bias) if bias is not None and bias.ndim == 1 else None


def quantize_rotated_matmuls(model: ir.Model) -> None:
    """Replace each matmul that follows a norm without weights by an int8 one with a fixed scale, in place.

    Such a norm is what `capkit.artifacts.rotation` leaves. With a fixed scale the matmul also adds its bias, so the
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
