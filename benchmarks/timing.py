"""The clocks, and the compiled programs that can be called again and again for them."""

import statistics
import time
import timeit
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic.gpu import profiler

from pallas_ops.check.case import Inputs

_COPIES = 3
_REPEATS = 15
_CALLS_IN_LOOP_BODY = 32
_LOOP_STEPS = 64
LOOP_CALLS = _CALLS_IN_LOOP_BODY * _LOOP_STEPS
_FLUSH_BYTES = 2**28
_CEILING_BYTES = 2**31
_LONGEST_PAUSE = 0.004  # Seconds.


class _AlreadyCompiled:
    """It looks like a jitted function, so that the profiler calls `run` and does not trace it."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self.run = run

    def __call__(self) -> None:
        jax.block_until_ready(self.run())

    lower = trace = __call__


def trace_kernels(run: Callable[[], Any]) -> list[tuple[str, float]]:
    """Returns the name and the milliseconds of every kernel that `run` launches."""
    cupti = profiler.Cupti(finalize=False)
    _, kernels = cupti.measure(_AlreadyCompiled(run), aggregate=False)()
    return kernels


@dataclass(frozen=True)
class Clock:
    """A way to time a call. `measure` returns microseconds, under "us" and maybe other keys.

    Attributes:
      copies: The call must take turns on this many copies of its inputs.
      is_wall: The clock counts the gaps between launches too, and does not use the profiler.
      warms_up: The call does so for itself.
    """

    measure: Callable[[Callable[[], Any]], dict[str, float]]
    copies: int = 1
    is_wall: bool = False
    warms_up: bool = False


@cache
def _flush() -> tuple[Callable[[], Any], int]:
    """Returns a call that empties L2 by reading a large array, and its number of kernels."""
    flush = partial(jax.jit(jnp.sum), jnp.ones(_FLUSH_BYTES // 4, jnp.float32))
    jax.block_until_ready(flush())
    return flush, len(trace_kernels(flush))


def _cold(call: Callable[[], Any]) -> dict[str, float]:
    return {"us": _median_us(_cold_kernels(call)[1])}


def _scheduled(call: Callable[[], Any]) -> dict[str, float]:
    names, times = _cold_kernels(call)
    first = next((i for i, name in enumerate(names) if "mosaic_gpu_kernel" in name), 0)
    return {"us": _median_us(times[:, first:]), "schedule_us": _median_us(times[:, :first])}


def _last_launch(call: Callable[[], Any]) -> dict[str, float]:
    names, times = _cold_kernels(call)
    last = len(names) - 1 if "mosaic_gpu_kernel" in names[-1] else 0
    return {"us": _median_us(times[:, last:]), "schedule_us": _median_us(times[:, :last])}


def _cold_kernels(call: Callable[[], Any]) -> tuple[list[str], np.ndarray]:
    flush, flush_kernels = _flush()

    def run() -> None:
        for _ in range(_REPEATS):
            jax.block_until_ready(flush())
            with _then_settling():
                jax.block_until_ready(call())

    names, times = _repeated_kernels(run)
    return names[flush_kernels:], times[:, flush_kernels:]


def _streaming(call: Callable[[], Any]) -> dict[str, float]:
    def run() -> None:
        recent: deque[Any] = deque(maxlen=_COPIES)
        for _ in range(_REPEATS):
            with _then_settling():
                recent.append(jax.block_until_ready(call()))

    for _ in range(_COPIES):
        jax.block_until_ready(call())
    return {"us": _median_us(_repeated_kernels(run)[1])}


@contextmanager
def _then_settling() -> Iterator[None]:
    """Pauses after a call, for longer the more memory it may have allocated.

    With no caching allocator, a call that follows at once loses a seventh of the bandwidth.
    """
    start = timeit.default_timer()
    yield
    time.sleep(min(2 * (timeit.default_timer() - start), _LONGEST_PAUSE))


def _repeated_kernels(run: Callable[[], None]) -> tuple[list[str], np.ndarray]:
    """Returns the names of one repeat's kernels, and their milliseconds as `[repeats, kernels]`."""
    names, times = zip(*trace_kernels(run), strict=True)
    return list(names[: len(names) // _REPEATS]), np.reshape(times, (_REPEATS, -1))


def _median_us(milliseconds: np.ndarray) -> float:
    return 1e3 * float(np.median(milliseconds.sum(1)))


def _awaited(call: Callable[[], Any], repeats: int = _REPEATS) -> float:
    seconds = timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=repeats)
    return 1e6 * statistics.median(seconds)


def _queued(call: Callable[[], Any], repeats: int = 3) -> dict[str, float]:
    running, ends = call(), []
    for _ in range(repeats + 1):
        running, _ = call(), jax.block_until_ready(running)
        ends.append(timeit.default_timer())
    jax.block_until_ready(running)
    return {"us": 1e6 * float(np.mean(np.diff(ends))), "awaited_us": _awaited(call, repeats)}


COLD = Clock(_cold)
"""The median time in a call's kernels, with L2 emptied before each call."""

SCHEDULED = Clock(_scheduled)
"""The same, with the launches before the first Pallas kernel counted apart, as its schedule."""

LAST_LAUNCH = Clock(_last_launch)
"""The same, with all that goes before a closing Pallas kernel counted apart."""

STREAMING = Clock(_streaming, copies=_COPIES)
"""The same for calls larger than L2. Recent results are kept alive, so no call finds anything of
its own in L2, and each writes back as much of the one before as it leaves behind."""

IN_LOOP = Clock(lambda call: {"us": _awaited(call)}, is_wall=True)
"""The median wall time of a program from `lower_loop`."""

QUEUED = Clock(_queued, is_wall=True)
"""The mean wall time in a queue of calls, where the host prepares one while the device runs
another. It also gives the median of calls that each start on an idle device."""

ONCE = Clock(lambda call: {"us": 1e6 * call()}, is_wall=True, warms_up=True)
"""The seconds that one long call returns."""


def copy_ceiling() -> int:
    """Measures the GB/s of a large copy."""
    bits = jax.random.bits(jax.random.key(0), (_CEILING_BYTES // 8,))
    copies = cycle([bits, *(jnp.copy(bits) for _ in range(_COPIES - 1))])
    invert = jax.jit(jnp.invert)  # XLA turns a plain copy into a memcpy, which is not a kernel.
    return round(_CEILING_BYTES / _streaming(lambda: invert(next(copies)))["us"] / 1e3)


def lower_repeatable(
    function: Callable[[Inputs], Any], types: Inputs, in_place: Sequence[str], **options: Any
) -> Any:
    """Lowers one call, with the arguments `in_place` donated. The `options` are `jit`'s."""
    joined = jax.jit(lambda own, others: function(own | others), donate_argnums=0, **options)
    return joined.lower(*_split_inputs(types, in_place))


def bind_repeatable(compiled: Any, inputs: Inputs, in_place: Sequence[str]) -> Callable[[], Any]:
    donated, others = _split_inputs(inputs, in_place)
    donated = jax.tree.map(jnp.copy, donated)

    def call() -> Any:
        results = compiled(donated, others)
        donated.update(_split_results(results, in_place)[1])
        return results

    return call


def lower_loop(function: Callable[[Inputs], Any], types: Inputs, in_place: Sequence[str]) -> Any:
    """Lowers a loop of `LOOP_CALLS` calls back to back, as the layers of a decoding step make them.

    Each call waits behind a barrier for the one before and keeps its own results, so XLA can
    neither merge calls, overlap them, nor hoist them out of the loop. The inputs stay in L2.
    """

    def step(_: Any, state: Any) -> Any:
        inputs = state[0]
        results: list[Any] = [None]
        for _ in range(_CALLS_IN_LOOP_BODY):
            inputs, results[-1] = lax.optimization_barrier((inputs, results[-1]))
            new, replaced = _split_results(function(inputs), in_place)
            inputs = inputs | replaced
            results.append(new)
        return inputs, results[1:]

    loop = jax.jit(partial(lax.fori_loop, 0, _LOOP_STEPS, step), donate_argnums=0)
    return loop.lower(jax.eval_shape(step, 0, (types, None)))


def bind_loop(compiled: Any, inputs: Inputs, in_place: Sequence[str]) -> Callable[[], Any]:
    """The call returns the new arrays of the loop's last op."""
    results = jax.tree.map(lambda t: np.zeros(t.shape, t.dtype), compiled.out_info[1])
    state = [jax.tree.map(jnp.copy, inputs), jax.device_put(results)]

    def call() -> Any:
        state[:] = jax.block_until_ready(compiled(tuple(state)))
        return state[1][-1]

    return call


def _split_inputs(inputs: Inputs, in_place: Sequence[str]) -> tuple[Inputs, Inputs]:
    donated = {name: inputs[name] for name in in_place}
    return donated, {name: x for name, x in inputs.items() if name not in donated}


def _split_results(results: Any, in_place: Sequence[str]) -> tuple[list[Any], Inputs]:
    """Returns the new arrays among `results`, and by name those that replace an argument."""
    leaves = jax.tree.leaves(results)
    count = len(leaves) - len(in_place)
    return leaves[:count], dict(zip(in_place, leaves[count:], strict=True))
