"""PyTorch's `flex_attention` and `create_block_mask`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from heedful._core.checks import check_flag, check_sizes
from heedful._core.functions.block_mask import BLOCK
from heedful._frameworks import front_end
from heedful._ops.attention import attention
from heedful._ops.attention.functions import record
from heedful._ops.attention.native.flex import flex_mask
from heedful._ops.attention.summaries import summarize

_SHARPNESS = 2.0**60  # with scores this many times larger, `lse` rounds to the largest


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: flex.AuxRequest | None = None,
) -> Any:
    """It needs no `torch.compile`, and trains on a CPU. `kernel_options`, which are for tuning, have no effect."""
    if not all(isinstance(x, Tensor) and x.ndim == 4 for x in (query, key, value)):
        raise ValueError("query, key and value must be tensors of shape (batch, heads, length, dim)")
    if not check_flag("enable_gqa", enable_gqa) and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"query and key must have as many heads, got {query.shape[1]} and {key.shape[1]}; pass enable_gqa=True"
        )
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux cannot both be given; pass return_aux=AuxRequest(lse=True)")
    options = {"mask": block_mask, "scale": scale}
    with_lse = return_lse if return_aux is None else return_aux.lse
    found = attention(query, key, value, score_mod=score_mod, return_lse=with_lse, **options)
    if return_aux is None:
        return found

    def sharpened(score: Any, *indices: Any) -> Any:
        return (score if score_mod is None else score_mod(score, *indices)) * _SHARPNESS

    (out, lse), max_scores = found if with_lse else (found, None), None
    if return_aux.max_scores:
        with torch.no_grad():
            max_scores = attention(query, key, value, score_mod=sharpened, return_lse=True, **options)[1] / _SHARPNESS
    return out, flex.AuxOutput(lse, max_scores)


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = BLOCK,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> flex.BlockMask:
    """PyTorch's own BlockMask, made without holding all the pairs at once. So `_compile` is never needed."""
    if compute_dq_write_order or not separate_full_blocks:  # the forms that only its own FLASH backend reads
        others = separate_full_blocks, compute_dq_write_order, dq_kv_order
        return flex.create_block_mask(mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, _compile, *others)
    height, width = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    check_sizes(B=B, H=H, Q_LEN=Q_LEN, KV_LEN=KV_LEN, BLOCK_SIZE=min(height, width))
    arrays = front_end("torch")
    if device is None:
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    device = torch.zeros((), device=device).device
    recorder, result = record(arrays, "mask_mod", mask_mod, device)
    function = recorder.finish(result, arrays, torch.float32, device)
    function = function._replace(floats=function.floats.detach())
    blocks = summarize(arrays, function, (B or 1, H or 1, Q_LEN, KV_LEN), (height, width))
    full = blocks[..., 1::2].clone()
    full[..., Q_LEN // height :, :] = full[..., KV_LEN // width :] = False  # its blocks that overhang are never full
    settings = {"BLOCK_SIZE": (height, width), "mask_mod": mask_mod, "seq_lengths": (Q_LEN, KV_LEN)}
    return flex_mask(blocks[..., ::2], full, **settings)
