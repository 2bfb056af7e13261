"""Trace a torch module, from named tensors to named tensors, into an ONNX graph with a free batch size."""

import logging
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import Tensor, nn

# From 23 on torch emits `Attention`, which crashes TensorRT-RTX; below 17 LayerNorm is split up and overflows in fp16.
OPSET = 20
BATCH = "batch"
op: Any = onnxscript.opset20


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Translate torch's `scaled_dot_product_attention`, on tensors [batch, heads, tokens, head width].

    The exporter's own translation computes shapes at run time, and scales the whole cache at every step.
    """
    has_boolean_mask = attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL
    if is_causal or dropout_p or enable_gqa or has_boolean_mask:
        raise NotImplementedError("only attention with an additive mask, or none, is exported")
    factor = op.Cast(op.Constant(value_float=scale or query.shape[-1] ** -0.5), to=query.dtype)
    scores = op.MatMul(op.Mul(query, factor), op.Transpose(key, perm=[0, 1, 3, 2]))
    if attn_mask is not None:
        scores = op.Add(scores, attn_mask)
    return op.MatMul(op.Softmax(scores, axis=-1), value)


class _Positional(nn.Module):
    """Gives a module of named tensors the positional inputs and outputs that the exporter wants."""

    def __init__(self, module: nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.module = module
        self.inputs = inputs
        self.outputs = outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # A module may write into its inputs, which a graph may not. The clones leave no node behind.
        named = {name: tensor.clone() for name, tensor in zip(self.inputs, tensors, strict=True)}
        results = self.module(named)
        return tuple(results[name] for name in self.outputs)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which warns about its own internals, on which a user cannot act."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def _optimize(model: ir.Model, kept_weights: Collection[str]) -> None:
    """Simplify an exported graph in place, and fold all its constants but the kept weights."""
    graph = model.graph
    kept = []
    for name in kept_weights:
        weight = graph.initializers.pop(f"module.{name}", None)  # a stage does not read all its model's weights
        if weight is not None:
            weight.name = name
            graph.register_initializer(weight)
            kept.append(weight)
    graph.inputs.extend(kept)  # the optimiser leaves inputs alone
    # The limits are raised so that transposed weights are folded too.
    onnxscript.optimizer.optimize_ir(model, input_size_limit=2**31, output_size_limit=2**31)
    for weight in kept:
        graph.inputs.remove(weight)


def trace(
    module: nn.Module, example: Mapping[str, Tensor], outputs: list[str], kept_weights: Collection[str] = ()
) -> ir.Model:
    """Return the graph of a module that takes tensors like `example`, with these of its outputs.

    Each tensor's first axis is the batch, which must be more than 1 in `example`. The `kept_weights`, named as in the
    module's `state_dict`, stay in the graph under those names and as they are, so they can be changed or left out.
    """
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            _Positional(module, list(example), outputs).eval(),
            tuple(example.values()),
            input_names=list(example),
            output_names=outputs,
            dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in example),),
            custom_translation_table={torch.ops.aten.scaled_dot_product_attention.default: _attention},
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        model = program.model
        _optimize(model, kept_weights)
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        value.shape = ir.Shape([BATCH, *value.shape[1:]])
    return model
