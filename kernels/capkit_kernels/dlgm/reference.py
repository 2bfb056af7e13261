"""DLGM in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import gelu


def dlgm(attended: Tensor, query: Tensor, weight: Tensor, bias: Tensor, levels: int) -> Tensor:
    """Gate three attended streams (out, global, local) by the query, and join them in `levels` levels (1 or 2).

    attended [3, rows, width]; query [rows, width]; weight [3, width, 2 * width]; bias [3, width].
    The result, [rows, width], is cubic in the query and outgrows float16, so it is at least float32.
    """
    joined = torch.cat([attended, query.expand_as(attended)], dim=-1)
    wide = torch.promote_types(query.dtype, torch.float32)
    projected, query = (joined @ weight.mT + bias[:, None]).to(wide), query.to(wide)
    gated = gelu(projected) * query
    if levels == 1:
        return gated.sum(0)
    return ((gated[1] + gated[2]) * query + gated[0]) * query
