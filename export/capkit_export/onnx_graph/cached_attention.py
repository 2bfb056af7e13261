"""Replace a step's self-attention by ONNX Runtime's DecoderMaskedMultiHeadAttention, for a CPU.

The step has fixed shapes, for a GPU's sake: each beam attends to every slot of its photo's cache, and masks those that
are not its ancestors'. The fused operator takes the same table of ancestors, and reads only the slots that it names.

That operator needs a cache of [batch * beam, heads, max_length, head_width], which is as large as the step's own. It
writes in place only into a graph's own input and output, so those take its shape.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from capkit_export.onnx_graph.passes import ROWS_PER_PHOTO, Rewriter

_SWAP_HEADS_AND_BEAMS = [0, 2, 1, 3]


class _CachedAttention(NamedTuple):
    """The nodes of Softmax(query @ Transpose(keys) + mask) @ values, where ScatterNDs have just written the cache."""

    write_keys: ir.Node
    write_values: ir.Node
    scores: ir.Node
    weigh_values: ir.Node


def _input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def _fixed_shape(value: ir.Value) -> tuple[int, ...]:
    """Return the shape of a graph's input or output, after the batch axis."""
    assert value.shape is not None
    return ir.Shape(value.shape[1:]).numpy()


def _declare_by_beam(cache: ir.Value, beam: int) -> None:
    """Declare that a graph's cache has a row for each beam."""
    heads, slots, head_width = _fixed_shape(cache)
    cache.shape = ir.Shape(["beams", heads, slots // beam, head_width])
    cache.meta[ROWS_PER_PHOTO] = beam


def _producer(node: ir.Node, index: int, op_type: str) -> ir.Node:
    """Return the node that makes one of a node's inputs, which `tracing` has made an `op_type`."""
    producer = _input(node, index).producer()
    if producer is None or producer.op_type != op_type:
        raise ValueError(f"{node.name} does not follow a {op_type}, as it does in traced attention")
    return producer


def _cached_attentions(graph: ir.Graph) -> list[_CachedAttention]:
    found = []
    for write_values in graph:
        if write_values.op_type != "ScatterND":
            continue
        for reader in write_values.outputs[0].consumers():
            if reader.op_type != "MatMul":  # the keys go to a Transpose
                continue
            add_mask = _producer(_producer(reader, 0, "Softmax"), 0, "Add")
            scores = _producer(add_mask, 0, "MatMul")
            write_keys = _producer(_producer(scores, 1, "Transpose"), 0, "ScatterND")
            found.append(_CachedAttention(write_keys, write_values, scores, reader))
    return found


def _written_by(write: ir.Node) -> ir.Value:
    """Return what a ScatterND writes, from before the exporter's Expand to the shape that it has already."""
    updates = _input(write, 2)
    producer = updates.producer()
    return _input(producer, 0) if producer is not None and producer.op_type == "Expand" else updates


def _search_state(build: Rewriter, position: ir.Value, ancestors: ir.Value, beam: int) -> list[ir.Value]:
    """Return the operator's past_sequence_length, beam_width and cache_indirection."""
    shared_position = build("Gather", position, build.constant(np.array([0])))  # all photos take their steps together
    valid_ancestors = build("Max", ancestors, build.constant(np.array(0)))  # even a position that is not read needs one
    return [
        build("Cast", shared_position, to=ir.DataType.INT32),
        build.constant(np.array([beam], np.int32)),
        build("Cast", valid_ancestors, to=ir.DataType.INT32),
    ]


def _fuse(graph: ir.Graph, attention: _CachedAttention, search_state: list[ir.Value], beam: int) -> None:
    build = Rewriter(graph, attention.weigh_values)
    writes = (attention.write_keys, attention.write_values)
    caches = [_input(write, 0) for write in writes]
    heads, _, head_width = _fixed_shape(caches[0])

    # ONNX Runtime cancels these transposes against those that split and join the heads.
    rows = []
    for by_head in (_input(attention.scores, 0), *map(_written_by, writes)):
        by_beam = build("Transpose", by_head, perm=_SWAP_HEADS_AND_BEAMS)
        rows.append(build("Reshape", by_beam, build.constant(np.array([-1, 1, heads * head_width]))))
    attended, *next_caches = build.node(
        "com.microsoft::DecoderMaskedMultiHeadAttention",
        *(*rows, None, None, *caches, *search_state),
        outputs=3,
        num_heads=heads,
        past_present_share_buffer=1,
        scale=1.0,  # the query is scaled already
    )
    by_beam = build("Reshape", attended, build.constant(np.array([-1, beam, heads, head_width])))
    build.finish(build("Transpose", by_beam, perm=_SWAP_HEADS_AND_BEAMS))

    for write, cache, next_cache in zip(writes, caches, next_caches, strict=True):
        Rewriter(graph, write).finish(next_cache)
        _declare_by_beam(cache, beam)
        _declare_by_beam(next_cache, beam)


def fuse_cached_attention(model: ir.Model) -> None:
    """Fuse each attention of a step over its cache, in place."""
    graph = model.graph
    inputs = {value.name: value for value in graph.inputs}
    beam, _ = _fixed_shape(inputs["ancestors"])
    search_state = _search_state(Rewriter(graph, graph[0]), inputs["position"], inputs["ancestors"], beam)
    for attention in _cached_attentions(graph):
        _fuse(graph, attention, search_state, beam)


def reshape_empty_cache(model: ir.Model) -> None:
    """Give the cache that an encoder outputs, which is all zeros, the shape that fused attention takes, in place."""
    graph = model.graph
    outputs = {str(value.name): value for value in graph.outputs}
    beam, _ = _fixed_shape(outputs["ancestors"])
    for name, cache in outputs.items():
        if not name.startswith("cache_"):
            continue
        heads, slots, head_width = _fixed_shape(cache)
        zeros = cache.producer()
        assert zeros is not None
        build = Rewriter(graph, zeros)
        old_shape = build(zeros.op_type, *zeros.inputs, **zeros.attributes)
        reshaped = build("Reshape", old_shape, build.constant(np.array([-1, heads, slots // beam, head_width])))
        build.finish(reshaped)
        _declare_by_beam(reshaped, beam)
