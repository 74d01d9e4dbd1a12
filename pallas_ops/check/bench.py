"""The command `python -m pallas_ops bench`, which times the main ops beside XLA on this card."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_ops as po

_SECONDS, _MOST_CALLS, _ROUNDS = 0.2, 50, 3
_MOST_ERROR = 0.02


class Workload(NamedTuple):
    """Two calls with the same result. Their arguments are bound by position, and traced."""

    label: str
    ours: partial[Array]
    xla: partial[Array]


def bench(shrink: int = 1) -> bool:
    """Prints a Markdown table a row at a time, and returns whether every row's results agreed."""
    device = jax.devices()[0]
    print(f"pallas-ops {po.__version__}, JAX {jax.__version__}, {device.device_kind}\n")
    print("| call | runs on | ours, us | XLA, us | speed-up |\n|---|---|--:|--:|--:|")
    is_right = True
    for label, ours, xla in workloads(shrink):
        with warnings.catch_warnings(action="ignore", category=po.FallbackWarning):
            [chosen] = po.explain(ours.func, *ours.args, **ours.keywords)
            (got, ours_us), (want, xla_us) = _timed(ours), _timed(xla)
        got, want = (x.astype(jnp.float32).ravel() for x in (got, want))
        agrees = bool(jnp.linalg.norm(got - want) <= _MOST_ERROR * jnp.linalg.norm(want))
        kernel = chosen.kernel or "xla" + " (fallback)" * chosen.is_fallback
        verdict = f"{xla_us / ours_us:.2f}x" if agrees else "MISMATCH"
        print(f"| {label} | {kernel} | {ours_us:,.0f} | {xla_us:,.0f} | {verdict} |", flush=True)
        is_right &= agrees
    print("\nInputs are bf16. Each time is by the wall clock, over calls that queue back to back.")
    return is_right


def _timed(call: partial[Array]) -> tuple[Array, float]:
    """The result, and the microseconds a call in the best of a few rounds."""
    function = jax.jit(partial(call.func, **call.keywords))
    result = function(*call.args).block_until_ready()

    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            last = function(*call.args)
        last.block_until_ready()
        return (time.perf_counter() - start) / count

    count = min(int(_SECONDS / seconds_each(1)) + 1, _MOST_CALLS)
    return result, 1e6 * min(seconds_each(count) for _ in range(_ROUNDS))


def workloads(shrink: int) -> Iterator[Workload]:
    """Each takes long enough to hide the host's time. `shrink` divides the larger sizes."""
    keys = iter(jax.random.split(jax.random.key(0), 32))
    backend: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    attend = partial(jax.nn.dot_product_attention, implementation=backend)

    def normal(*shape: int, std: float = 1) -> Array:
        return std * jax.random.normal(next(keys), shape, jnp.bfloat16)

    def beside_its_reference(
        label: str, op: Callable[..., Array], *arrays: Any, **more: Any
    ) -> Any:
        ours = partial(op, *arrays, **more)
        return Workload(label, ours, partial(ours, implementation="xla"))

    rows, length, k, n = (size // shrink for size in (16384, 4096, 8192, 28672))
    x = normal(rows, k)
    yield beside_its_reference(f"rms_norm, {rows} x {k}", po.rms_norm, x, x[0])
    yield beside_its_reference(f"silu_and_mul, {rows} x {k}", po.silu_and_mul, x)

    weight = jax.jit(po.MarlinWeight.quantize)(normal(k, n))
    floats = weight.dequantize(jnp.bfloat16)
    for m in (1, 16, length):
        ours = partial(po.linear, x[:m], weight)
        yield Workload(f"int4 linear, {m} x {k} x {n}", ours, partial(jnp.matmul, x[:m], floats))
    del weight, floats, ours

    q, kv = normal(length, 32, 128), normal(2, length, 8, 128)
    yield Workload(
        f"causal attention, {length} tokens",
        partial(po.varlen_attention, q, kv[0], kv[1], jnp.array([0, length]), causal=True),
        partial(attend, q, *kv, is_causal=True),
    )
    q, kv = normal(32, 1, 32, 128), normal(2, 32, length, 8, 128)
    table, pages = jnp.arange(2 * length).reshape(32, -1), kv.reshape(2, -1, 16, 8, 128)
    yield Workload(
        f"paged decoding, 32 x {length} tokens",
        partial(po.paged_attention, q, pages[0], pages[1], table, jnp.full(32, length)),
        partial(attend, q, *kv),
    )
    del kv, pages

    width, inner = 2048 // shrink, 768 // shrink
    ids = np.random.default_rng(0).random((16, 128)).argsort()[:, :8]
    matrices = normal(128, 2 * inner, width, std=width**-0.5), normal(128, width, inner)
    arrays = normal(16, width), normal(16, 8), jnp.asarray(ids), *matrices
    label = f"fused_moe, 16 tokens, 8 of 128 experts of {width} x {inner}"
    yield Workload(label, partial(po.fused_moe, *arrays), partial(_every_expert, *arrays))

    logits, label = normal(256, 128256 // shrink), f"sampling_probs, 256 x {128256 // shrink}"
    yield beside_its_reference(f"{label}, top-k", po.sampling_probs, logits, top_k=50)


def _every_expert(x: Array, weights: Array, ids: Array, gate_up: Array, down: Array) -> Array:
    """On so few tokens that use most experts, XLA does best to apply them all."""
    gate, up = jnp.split(jnp.einsum("th,eih->eti", x, gate_up), 2, -1)
    shares = (jax.nn.one_hot(ids, len(down), dtype=x.dtype) * weights[..., None]).sum(1)
    y = jnp.einsum("eti,ehi->eth", jax.nn.silu(gate) * up, down)
    return (y * shares.T[..., None]).sum(0)
