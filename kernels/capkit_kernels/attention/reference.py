"""The beams' attention in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def attend_to_past(projected: Tensor, keys: Tensor, values: Tensor, ancestors: Tensor, position: Tensor) -> Tensor:
    """Each beam attends to its own ancestors and to itself, and its new key and value are written to the cache.

    projected [batch * beam, 3 * width] holds queries, keys and values. The cache is [batch, heads, length * beam,
    head_width], with beam j's entry for position t in slot t * beam + j. ancestors [batch, beam, length] gives j for
    each earlier t, and position [batch] the present t. The result is [1, batch * beam, width].
    """
    (batch, beam, _), (_, heads, _, head_width) = ancestors.shape, keys.shape
    query, key, value = projected.view(batch, beam, 3, heads, head_width).permute(2, 0, 3, 1, 4)
    out = torch.empty_like(query)
    for photo, now in enumerate(position.tolist()):
        keys[photo, :, now * beam : (now + 1) * beam], values[photo, :, now * beam : (now + 1) * beam] = (
            key[photo],
            value[photo],
        )
        for lane in range(beam):
            slots = [time * beam + each for time, each in enumerate([*ancestors[photo, lane, :now].tolist(), lane])]
            own = query[photo, :, lane, None], keys[photo][:, slots], values[photo][:, slots]
            out[photo, :, lane] = scaled_dot_product_attention(*own)[:, 0]
    return out.transpose(1, 2).reshape(1, batch * beam, -1)


def attend_to_memory(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, streams: int) -> Tensor:
    """All beams of a photo attend to its memory, in every stream.

    query [batch * beam, streams * width]; keys and values [batch, streams * heads, tokens, head_width]; bias
    [batch, 1, 1, tokens]. The result is [streams, batch * beam, width].
    """
    batch, heads, _, head_width = keys.shape
    attended = scaled_dot_product_attention(
        query.view(batch, -1, heads, head_width).transpose(1, 2), keys, values, bias
    )
    return attended.transpose(1, 2).reshape(len(query), streams, -1).transpose(0, 1)
