"""The GPU benchmark's models in plain PyTorch, with seeded weights, so that nothing is fetched."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


class Bottleneck(nn.Module):
    """Its batch norms are folded into the convolutions, as any deployment has them."""

    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, width, 1), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, stride, 1), nn.ReLU()),
            nn.Conv2d(width, 4 * width, 1),
        )
        self.skip = (
            nn.Identity() if inputs == 4 * width else nn.Conv2d(inputs, 4 * width, 1, stride)
        )

    def forward(self, x):
        return functional.relu(self.body(x) + self.skip(x))


def resnet50(batch):
    layers, channels = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    return model.to(memory_format=torch.channels_last), torch.randn(batch, 3, 224, 224).half()


def split_heads(x, depth):
    return x.reshape(x.shape[0], x.shape[1], -1, depth).transpose(1, 2)


class EncoderLayer(nn.Module):
    def __init__(self, width=384, depth=32, hidden=1536):
        super().__init__()
        self.depth, self.qkv, self.out = depth, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        heads = (split_heads(part, self.depth) for part in self.qkv(x).chunk(3, -1))
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.out(attended))
        return self.second_norm(x + self.feed(x))


def minilm(batch):
    layers = (EncoderLayer() for _ in range(6))
    model = nn.Sequential(nn.Embedding(30522, 384), nn.LayerNorm(384), *layers)
    return model, torch.randint(30522, (batch, 128))


@dataclass(frozen=True)
class DecoderSizes:
    """The defaults are those of Llama 3.2 with 1.2 billion parameters."""

    layers: int = 16
    width: int = 2048
    hidden: int = 8192
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256

    @property
    def depth(self):
        return self.width // self.heads


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(1 + torch.randn(width) / 10)

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).half() * self.gain


class DecoderLayer(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.sizes, width = sizes, sizes.width
        self.widths = [width, *[sizes.key_heads * sizes.depth] * 2]
        self.qkv, self.out = (
            nn.Linear(width, sum(self.widths), False),
            nn.Linear(width, width, False),
        )
        self.gate, self.up = (nn.Linear(width, sizes.hidden, False) for _ in range(2))
        self.down = nn.Linear(sizes.hidden, width, False)
        self.first_norm, self.second_norm = RmsNorm(width), RmsNorm(width)

    def forward(self, x, cos, sin, cache, in_place):
        sizes, half = self.sizes, self.sizes.depth // 2
        parts = self.qkv(self.first_norm(x)).split(self.widths, -1)
        q, k, v = (split_heads(part, sizes.depth) for part in parts)
        q, k = (
            own * cos + torch.cat([-own[..., half:], own[..., :half]], -1) * sin for own in (q, k)
        )
        if in_place:
            cache[0][:, :, -1:], cache[1][:, :, -1:] = k, v
            attended = functional.scaled_dot_product_attention(q, *cache, enable_gqa=True)
        else:
            cache = [torch.cat(pair, 2) for pair in zip(cache, (k, v), strict=True)]
            copies = (1, sizes.key_heads, sizes.heads // sizes.key_heads, -1, sizes.depth)
            shared = (
                own[:, :, None].expand(copies).reshape(1, sizes.heads, -1, sizes.depth)
                for own in cache
            )
            attended = functional.scaled_dot_product_attention(q, *shared)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normal = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal)), cache


class Decoder(nn.Module):
    """It takes one token of one sequence, its position, and each layer's keys and values.

    If `in_place`, as PyTorch runs it, the cache already has a last row for the token. Otherwise,
    as it is exported, it returns the longer cache.
    """

    def __init__(self, sizes, in_place=False):
        super().__init__()
        self.in_place, self.table = in_place, nn.Embedding(sizes.vocabulary, sizes.width)
        nn.init.normal_(self.table.weight, std=sizes.width**-0.5)
        self.layers = nn.ModuleList(DecoderLayer(sizes) for _ in range(sizes.layers))
        self.norm = RmsNorm(sizes.width)
        rates = 10000 ** (-torch.arange(0, sizes.depth, 2) / sizes.depth)
        angles = (torch.arange(8192)[:, None] * rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, ids, positions, *past):
        x, present = self.table(ids), []
        cos, sin = (table[positions][:, None] for table in (self.cos, self.sin))
        for number, layer in enumerate(self.layers):
            x, cache = layer(x, cos, sin, past[2 * number : 2 * number + 2], self.in_place)
            present += cache
        logits = functional.linear(self.norm(x), self.table.weight)
        return logits if self.in_place else (logits, *present)
