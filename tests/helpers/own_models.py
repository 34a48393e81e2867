"""Models as people write them themselves, without Transformers."""

import math

import torch
from torch import nn
from torch.nn import functional


class WrittenOut(nn.Module):
    """As in nanoGPT without SDPA, with a table of which keys each query sees."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("seen", torch.ones(256, 256).tril().view(1, 1, 256, 256))

    def attend(self, q, k, v):
        length = q.size(2)
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.seen[:, :, :length, :length] == 0, float("-inf"))
        return functional.softmax(scores, dim=-1) @ v

    def forward(self, x):
        batch, length, width = x.size()
        q, k, v = (y.view(batch, length, self.heads, -1).transpose(1, 2) for y in self.qkv(x).split(width, dim=2))
        return self.out(self.attend(q, k, v).transpose(1, 2).contiguous().view(batch, length, width))


class WithSdpa(WrittenOut):
    def attend(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class WithOwnRotary(WrittenOut):
    """It makes its angles in each call, and turns neighbours in place."""

    def turned(self, x):
        angles = torch.outer(torch.arange(x.shape[2]).float(), 100.0 ** -torch.linspace(0, 1, x.shape[3] // 2))
        out = torch.empty_like(x)
        out[..., ::2] = x[..., ::2] * angles.cos() - x[..., 1::2] * angles.sin()
        out[..., 1::2] = x[..., 1::2] * angles.cos() + x[..., ::2] * angles.sin()
        return out

    def attend(self, q, k, v):
        return functional.scaled_dot_product_attention(self.turned(q), self.turned(k), v)


class WithMultihead(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.inner = nn.MultiheadAttention(width, heads, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x)[0]


ATTENTIONS = WrittenOut, WithSdpa, WithOwnRotary, WithMultihead


class Block(nn.Module):
    def __init__(self, width=64, heads=4, attention=WithSdpa):
        super().__init__()
        self.first_norm, self.attention = nn.LayerNorm(width), attention(width, heads)
        self.second_norm, self.up, self.down = (
            nn.RMSNorm(width),
            nn.Linear(width, 4 * width),
            nn.Linear(4 * width, width),
        )
        self.activation = nn.GELU()

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.down(self.activation(self.up(self.second_norm(x))))


class Stack(nn.Module):
    def __init__(self, depth=3, block=Block, **options):
        super().__init__()
        self.blocks = nn.ModuleList(block(**options) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x
