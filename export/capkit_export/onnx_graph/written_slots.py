"""Make a step's self-attention read only the part of its cache that has been written.

The step has fixed shapes, for a GPU's sake, so it attends to every slot of the cache, and masks the later ones.
A CPU needs no fixed shapes, and the steps of a ten-word caption use on average under a third of the slots.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from capkit_export.onnx_graph.passes import Rewriter

_SLOT_AXIS = 2  # of a cache, [batch, heads, slots, head_width]


class _CachedAttention(NamedTuple):
    """The nodes of Softmax(query @ Transpose(keys) + mask) @ values, where a ScatterND has just written the values."""

    write_values: ir.Node
    transpose_keys: ir.Node
    scores: ir.Node
    add_mask: ir.Node
    softmax: ir.Node
    weigh_values: ir.Node


def _producer(node: ir.Node, index: int, op_type: str) -> ir.Node:
    """Return the node that makes one of a node's inputs, which `tracing` has made an `op_type`."""
    value = node.inputs[index]
    producer = value.producer() if value is not None else None
    if producer is None or producer.op_type != op_type:
        raise ValueError(f"{node.name} does not follow a {op_type}, as it does in traced attention")
    return producer


def _cached_attentions(graph: ir.Graph) -> list[_CachedAttention]:
    found = []
    for write in graph:
        if write.op_type != "ScatterND":
            continue
        for reader in write.outputs[0].consumers():
            if reader.op_type != "MatMul":  # the keys go to a Transpose
                continue
            softmax = _producer(reader, 0, "Softmax")
            add_mask = _producer(softmax, 0, "Add")
            scores = _producer(add_mask, 0, "MatMul")
            found.append(_CachedAttention(write, _producer(scores, 1, "Transpose"), scores, add_mask, softmax, reader))
    return found


def _count_written_slots(graph: ir.Graph, attention: _CachedAttention) -> ir.Value:
    """Return [1]: one more than the last slot that this step writes. Slots are written in order."""
    build = Rewriter(graph, attention.transpose_keys)
    indices = attention.write_values.inputs[1]  # [batch, heads, beam, 3]
    largest_indices = build("ReduceMax", indices, build.constant(np.array([0, 1, 2])), keepdims=0)
    last_slot = build("Gather", largest_indices, build.constant(np.array([_SLOT_AXIS])))
    return build("Add", last_slot, build.constant(np.array([1])))


def _cut_input(graph: ir.Graph, node: ir.Node, index: int, axis: int, length: ir.Value) -> None:
    build = Rewriter(graph, node)
    start = build.constant(np.array([0]))
    node.replace_input_with(index, build("Slice", node.inputs[index], start, length, build.constant(np.array([axis]))))


def attend_to_written_slots(model: ir.Model) -> None:
    """Cut the keys, values and mask of each attention over a cache, in place. The graph's inputs and outputs stay."""
    graph = model.graph
    attentions = _cached_attentions(graph)
    if not attentions:
        return
    written = _count_written_slots(graph, attentions[0])  # every layer writes the same slots
    for attention in attentions:
        _cut_input(graph, attention.transpose_keys, 0, _SLOT_AXIS, written)
        _cut_input(graph, attention.add_mask, 1, -1, written)
        _cut_input(graph, attention.weigh_values, 1, _SLOT_AXIS, written)
        for node in (attention.transpose_keys, attention.scores, attention.add_mask, attention.softmax):
            node.outputs[0].shape = None
