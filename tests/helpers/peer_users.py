"""Models as people write them against flash_attn, xformers and natten. Each also has a dense form, to compare with."""

import natten
import torch
from flash_attn import flash_attn_varlen_qkvpacked_func
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.ops.triton.rotary import apply_rotary
from oracles.neighborhood import dense
from torch import nn
from torch.nn.functional import pad, scaled_dot_product_attention, silu
from xformers.ops import SwiGLU, fmha, index_select_cat, memory_efficient_attention, scaled_index_add, unbind


def plain_attention(q, k, v, mask=None):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask).transpose(1, 2)


class Nat(nn.Module):
    """Two levels, the second dilated. Under the oldest release, its map is smaller than its window."""

    def __init__(self):
        super().__init__()
        self.is_oldest = not hasattr(natten, "context")
        options = {} if self.is_oldest else {"rel_pos_bias": True}
        self.levels = nn.ModuleList(
            natten.NeighborhoodAttention2D(32, kernel_size=3, dilation=dilation, num_heads=2, attn_drop=0.0, **options)
            for dilation in (None, 2)
        )
        self.inputs = (torch.randn(2, 9 if self.is_oldest else 12, 14, 32),)

    def forward(self, x, is_dense):
        for level, dilation in zip(self.levels, (1, 2), strict=True):
            if is_dense:
                rows = level.qkv(pad(x, (0, 0, 0, 0, 0, max(3 * dilation - x.shape[1], 0)))).unflatten(-1, (3, 2, 16))
                change = level.proj(dense(*rows.unbind(-3), 3, dilation, rpb=level.rpb)[0].flatten(-2))[:, : x.shape[1]]
            x = (x + (change if is_dense else level(x)))[:, ::2, ::2]
        return x


class Hourglass(nn.Module):
    """Cosine scores. It asks for the fused form, and keeps the unfused one for older machines."""

    def __init__(self):
        super().__init__()
        self.qkv, self.inputs = nn.Linear(32, 96), (torch.randn(2, 8, 9, 32),)

    def forward(self, x, is_dense):
        for is_fused in natten.has_fused_na(), False:
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).unbind(-3)
            q, k = (3 * nn.functional.normalize(rows, dim=-1) for rows in (q, k))
            if is_dense:
                out = dense(q, k, v, 5, scale=1.0)[0]
            elif is_fused:
                out = natten.functional.na2d(q, k, v, 5, scale=1.0)
            else:
                q, k, v = (rows.movedim(3, 1) for rows in (q, k, v))
                out = natten.functional.na2d_av(natten.functional.na2d_qk(q, k, 5).softmax(-1), v, 5).movedim(1, 3)
            x = x + out.flatten(-2)
        return x


class MultiCrop(nn.Module):
    """Crops of two sizes share one packed row, and stochastic depth keeps only some of them."""

    def __init__(self):
        super().__init__()
        self.qkv, self.mlp, self.gain = nn.Linear(32, 96), SwiGLU(32, 48), nn.Parameter(torch.rand(32))
        self.inputs, self.kept = (
            (torch.randn(2, 17, 32), torch.randn(4, 5, 32)),
            [torch.tensor([1]), torch.tensor([3, 0])],
        )

    def _branch(self, x, attend):
        return attend(*unbind(self.qkv(x).unflatten(-1, (3, 2, 16)), 2)).flatten(2)

    def forward(self, *crops, is_dense):
        pairs = list(zip(crops, self.kept, strict=True))
        if is_dense:
            crops = [x.index_add(0, kept, 2 * self.gain * self._branch(x[kept], plain_attention)) for x, kept in pairs]
            gate, value = self.mlp.w12(torch.cat([x.flatten(0, 1) for x in crops])).chunk(2, -1)
            return self.mlp.w3(silu(gate) * value)
        bias = fmha.BlockDiagonalMask.from_seqlens([x.shape[1] for x, kept in pairs for _ in kept])
        bias._batch_sizes = [len(kept) for kept in self.kept]
        row = index_select_cat([x.flatten(1) for x in crops], self.kept).view(1, -1, 32)
        changes = bias.split(self._branch(row, lambda *qkv: memory_efficient_attention(*qkv, attn_bias=bias)))
        crops = [
            scaled_index_add(x * 1, kept, change, self.gain, 2.0)
            for (x, kept), change in zip(pairs, changes, strict=True)
        ]
        return self.mlp(torch.cat([x.flatten(0, 1) for x in crops]))


class UnpaddedBert(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.inputs = nn.Linear(32, 96), (torch.randn(3, 11, 32),)
        self.real, self.angles = torch.arange(11) < torch.tensor([[11], [4], [7]]), torch.randn(11, 8)

    def forward(self, x, is_dense):
        cos, sin = self.angles.cos(), self.angles.sin()
        if is_dense:
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).unbind(2)
            cos, sin = cos.repeat(1, 2)[:, None], torch.cat([-sin, sin], 1)[:, None]
            q, k = (rows * cos + rows.roll(8, -1) * sin for rows in (q, k))
            return plain_attention(q, k, v, self.real[:, None, None]) * self.real[..., None, None]
        rows, indices, bounds, longest, _ = unpad_input(x, self.real)
        qkv = self.qkv(rows).view(-1, 3, 2, 16)
        for part in 0, 1:
            apply_rotary(qkv[:, part], cos, sin, cu_seqlens=bounds, max_seqlen=longest, inplace=True)
        return pad_input(flash_attn_varlen_qkvpacked_func(qkv, bounds, longest), indices, *x.shape[:2])


def compare(kind):
    model, found = kind(), []
    trained = [*(x.requires_grad_() for x in model.inputs), *model.parameters()]
    for is_dense in False, True:
        out = model(*model.inputs, is_dense=is_dense)
        found.append((out, torch.autograd.grad(out.sin().sum(), trained)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
