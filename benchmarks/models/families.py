"""The shapes of gpt-oss, DeepSeek-V3 and Qwen3.5, and how their layers are drawn."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

import pallas_ops as po
from benchmarks.models.weights import Draw, Shape
from examples.blocks.attention import Attention
from examples.blocks.common import Config, Matrix
from examples.blocks.delta_net import DeltaNet
from examples.blocks.latent import LatentAttention
from examples.decoder import Layer

_in_fp8, _in_mxfp4 = jax.jit(po.FP8Weight.quantize), jax.jit(po.quantize_mxfp4)


@dataclass(frozen=True)
class GptOss(Shape):
    """Only the experts are quantised."""

    def layer(self, draw: Draw, index: int) -> Layer:
        def bias(*shape: int) -> jax.Array:
            return draw.normal(*shape, std=0.1)

        mlp = self.routed(
            draw,
            gate_up_bias=[bias(self.experts, 2 * self.inner)],
            down_bias=bias(self.experts, self.width),
            logit_bias=bias(self.experts),
            activation="gpt_oss",
            limit=7.0,
        )
        mixer = Attention(
            sinks=draw.normal(self.heads).astype(jnp.float32),
            window=None if index % 2 else self.window,
        )
        rows = (self.heads + 2 * self.kv_heads) * self.head_dim
        layer = self.around(draw, mixer, rows, self.heads * self.head_dim, mlp)
        return replace(layer, qkv_bias=[bias(rows)], attention_out_bias=bias(self.width))

    def projection(self, draw: Draw, *shape: int) -> Matrix:
        return _in_mxfp4(draw.matrix(*shape)) if len(shape) == 3 else draw.matrix(*shape)


@dataclass(frozen=True)
class DeepSeek(Shape):
    """Every layer has experts. `head_dim` is the rotated width, and the rest is twice that."""

    query_rank: int = 1536
    rank: int = 512
    groups: tuple[int, int] = (8, 4)
    quantizes_input: bool = False

    @property
    def config(self) -> Config:
        scale = (3 * self.head_dim) ** -0.5
        return replace(super().config, attention_scale=scale, quantizes_input=self.quantizes_input)

    def layer(self, draw: Draw, index: int) -> Layer:
        mixer = LatentAttention(
            q_norm=draw.norm_weight(self.query_rank),
            q_up=self.projection(draw, self.heads * 3 * self.head_dim, self.query_rank),
            kv_norm=draw.norm_weight(self.rank),
            k_up=draw.matrix(self.heads, 2 * self.head_dim, self.rank),
            v_up=draw.matrix(self.heads, 2 * self.head_dim, self.rank),
            is_interleaved=False,
        )
        bias = draw.normal(self.experts, std=0.01).astype(jnp.float32)
        mlp = self.routed(draw, rank_bias=bias, shared=self.dense(draw), groups=self.groups)
        rows = self.query_rank + self.rank + self.head_dim
        return self.around(draw, mixer, rows, self.heads * 2 * self.head_dim, mlp)

    def projection(self, draw: Draw, *shape: int) -> Matrix:
        return _in_fp8(draw.matrix(*shape))


@dataclass(frozen=True)
class Qwen35(Shape):
    """The second layer of each four has attention, so that the first two have one of each kind."""

    key_heads: int = 16
    key_dim: int = 128

    @property
    def config(self) -> Config:
        return replace(super().config, norm_offset=1.0)

    @property
    def rotary_dim(self) -> int:
        return self.head_dim // 4

    def layer(self, draw: Draw, index: int) -> Layer:
        gate = draw.matrix(1, self.width)[0]
        mlp = self.routed(draw, shared=self.dense(draw), shared_gate=gate)
        if index % 4 == 1:
            norms = draw.norm_weight(self.head_dim), draw.norm_weight(self.head_dim)
            rows, width = (
                2 * (self.heads + self.kv_heads) * self.head_dim,
                self.heads * self.head_dim,
            )
            layer = self.around(draw, Attention(*norms, is_gated=True), rows, width, mlp)
        else:
            heads, width = 2 * self.key_heads, 2 * self.key_heads * self.key_dim
            arrays = draw.matrix(2 * width, 4), draw.normal(heads, mean=-2), draw.normal(heads)
            norm = draw.norm_weight(self.key_dim)
            mixer = DeltaNet(*arrays, norm, self.key_heads, self.key_dim, is_grouped=False)
            layer = self.around(draw, mixer, 3 * width + 2 * heads, width, mlp)
        return replace(layer, attention_norm=layer.attention_norm - 1, mlp_norm=layer.mlp_norm - 1)


GPT_OSS_20B = GptOss(24, 2880, 2880, 64, 8, 64, 201088, 32, 4, window=127)
DEEPSEEK_V3 = DeepSeek(4, 7168, 256, 16, 1, 64, 16160, 256, 8)
"""Four layers of one of eight shards, which has an eighth of the heads and of each expert."""
QWEN35_35B_A3B = Qwen35(8, 2048, 512, 16, 2, 256, 49664, 256, 8)
"""A fifth of its layers, and of its vocabulary."""
