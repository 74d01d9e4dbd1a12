"""`dot_product_attention` against `jax.nn`'s, and inside Flax's layers."""

from functools import partial

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16
from pallas_ops.check.compare import error_of_averages
from tests.support import import_nnx, random

KERNEL, IS_SLOW_TO_INTERPRET = "pallas and sm80", True
LENGTHS = {"query_seq_lengths": np.int32([9, 4]), "key_value_seq_lengths": np.int32([7, 12])}
close = partial(chex.assert_trees_all_close, atol=1e-5, rtol=1e-5)


def qkv(dtype=np.float32):
    return [
        random(2, *shape, 16, dtype=dtype, seed=i)
        for i, shape in enumerate([(9, 4), (12, 2), (12, 2)])
    ]


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, LENGTHS | {"local_window_size": (3, 1), "scale": 0.7}],
    ids=["causal", "lengths, window"],
)
def test_the_kernels_equal_jax_nn(options, implementation):
    got = po.dot_product_attention(*qkv(BF16), **options, implementation=implementation)
    want = jax.nn.dot_product_attention(*map(np.float32, qkv(BF16)), **options)
    assert error_of_averages(got, want.astype(BF16)) <= 1


@pytest.mark.filterwarnings("ignore::pallas_ops.FallbackWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"return_residual": True},
        {"scale": -0.3, "local_window_size": 2},
        {"bias": random(1, 4, 9, 12), "is_causal": True},
        {"bias": random(12), "mask": random(2, 1, 9, 12) > 1.2},
        {"mask": random(9, 12) > -1} | LENGTHS,
    ],
    ids=lambda options: ", ".join(options),
)
def test_values_and_gradients_equal_jax_nn(options):
    def both(attention):
        out, pull = jax.vjp(partial(attention, **options), *qkv())
        return out, pull(out)

    with jax.default_matmul_precision("highest"):
        close(both(po.dot_product_attention), both(jax.nn.dot_product_attention), atol=1e-4)


def test_no_batch_axis_a_traced_scale_and_cudnn():
    arrays = [x[0] for x in qkv()]
    attend = partial(
        po.dot_product_attention, *arrays, query_seq_lengths=[5], implementation="cudnn"
    )
    want = jax.nn.dot_product_attention(*arrays, query_seq_lengths=np.int32([5]), scale=0.1)
    close(jax.jit(attend)(scale=0.1), want, atol=2e-3)


@pytest.mark.filterwarnings("ignore::pallas_ops.FallbackWarning")
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_flax_layers_give_the_same_with_it(api, dropout):
    x, mask = random(2, 6, 16), nn.make_attention_mask(*[random(2, 6) > -0.5] * 2)
    settings = {"num_heads": 2, "dropout_rate": dropout, "deterministic": False}

    def in_nnx(**own):
        nnx = import_nnx()
        layer = nnx.MultiHeadAttention(
            in_features=16, decode=False, rngs=nnx.Rngs(0), **settings, **own
        )
        return layer(x, mask=mask)

    def in_linen(**own):
        keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
        return nn.MultiHeadDotProductAttention(**settings, **own).init_with_output(
            keys, x, mask=mask
        )[0]

    layer = in_nnx if api == "nnx" else in_linen
    with jax.default_matmul_precision("highest"):
        close(layer(attention_fn=po.dot_product_attention), layer())


def test_a_mask_falls_back_and_says_so():
    attend = partial(po.dot_product_attention, *qkv(BF16), mask=np.ones((9, 12), bool))
    assert "but no mask" in str(po.explain(attend, platform="cuda", arch="sm_90"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": object()}, "module must be None"),
        ({"mask": np.ones((3, 9, 12), bool)}, r"mask must broadcast to \(2, 4, 9, 12\)"),
        ({"local_window_size": (-1, 0)}, "local_window_size must not be negative"),
        ({"dropout_rate": 0.1}, "dropout_rng"),
    ],
)
def test_what_cannot_be_applied_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        po.dot_product_attention(*qkv(), **options)
