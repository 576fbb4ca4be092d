"""A Llama-style decoder: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

import math

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import functional

from everstep.recovery.errors import InputError
from everstep.trainer.sampling import derive_seed


def _apply_rotary_embedding(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.head_dim = dim // heads
        self.query = nn.Linear(dim, dim, bias=False)
        self.key = nn.Linear(dim, kv_heads * self.head_dim, bias=False)
        self.value = nn.Linear(dim, kv_heads * self.head_dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            _apply_rotary_embedding(query, angles),
            _apply_rotary_embedding(key, angles),
            value,
            is_causal=True,
            enable_gqa=True,
        )
        return self.out(attended.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, kv_heads: int, ffn_dim: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(dim, eps=1e-5)
        self.attention = Attention(dim, heads, kv_heads)
        self.ffn_norm = nn.RMSNorm(dim, eps=1e-5)
        self.gate = nn.Linear(dim, ffn_dim, bias=False)
        self.up = nn.Linear(dim, ffn_dim, bias=False)
        self.down = nn.Linear(ffn_dim, dim, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), angles))
        normed = self.ffn_norm(x)
        return x + self.dropout(self.down(functional.silu(self.gate(normed)) * self.up(normed)))  # type: ignore[no-any-return]


class Llama(nn.Module):
    """Maps tokens (batch, length) to logits (batch, length, vocab_size)."""

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        layers: int,
        heads: int,
        kv_heads: int,
        ffn_dim: int,
        rope_theta: float = 500_000.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if dim % (2 * heads) or heads % kv_heads:
            raise InputError(
                f"model.dim={dim} must divide by twice model.heads={heads}, "
                f"and model.heads by model.kv_heads={kv_heads}"
            )
        self.head_dim = dim // heads
        self.rope_theta = rope_theta
        self.embedding = nn.Embedding(vocab_size, dim)
        self.layers = nn.ModuleList(Block(dim, heads, kv_heads, ffn_dim, dropout) for _ in range(layers))
        self.norm = nn.RMSNorm(dim, eps=1e-5)
        self.head = nn.Linear(dim, vocab_size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        exponents = torch.arange(0, self.head_dim, 2, device=tokens.device) / self.head_dim
        angles = torch.outer(torch.arange(tokens.shape[1], device=tokens.device), self.rope_theta**-exponents)
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles)
        return self.head(self.norm(x))  # type: ignore[no-any-return]

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """Initialize the weights. Each tensor is drawn unsharded, from a seed derived from its name.

        The values therefore do not depend on the sharding, but renaming a parameter changes them.
        """
        for name, parameter in self.named_parameters():
            if parameter.dim() == 1:
                parameter.fill_(1.0)
                continue
            # Layers that write to the residual stream start smaller, so that depth doesn't inflate it.
            std = 0.02
            if name.endswith(("out.weight", "down.weight")):
                std /= math.sqrt(2 * len(self.layers))
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            value = torch.empty(parameter.shape).normal_(std=std, generator=generator)
            if isinstance(parameter, DTensor):
                value = distribute_tensor(
                    value, parameter.device_mesh, parameter.placements, src_data_rank=None
                )
            parameter.copy_(value)
