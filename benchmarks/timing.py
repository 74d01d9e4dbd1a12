"""The clocks: kernel time with a cold L2, and a device loop for small calls."""

import statistics
import timeit
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic.gpu import profiler

from pallas_ops.check.case import Inputs

COPIES = 3
_REPEATS = 15
_CALLS_IN_LOOP_BODY = 32
_LOOP_STEPS = 64
_FLUSH_BYTES = 2**28
_CEILING_BYTES = 2**31


class _AlreadyCompiled:
    """Looks like a jitted function, so that the profiler calls `run` and does not trace it."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self.run = run

    def __call__(self) -> None:
        jax.block_until_ready(self.run())

    lower = trace = __call__


def trace_kernels(run: Callable[[], Any]) -> list[tuple[str, float]]:
    """The name and the milliseconds of every kernel that `run` launches, from any library."""
    cupti = profiler.Cupti(finalize=False)
    _, kernels = cupti.measure(_AlreadyCompiled(run), aggregate=False)()
    return kernels


def kernel_time(calls: Sequence[Callable[[], Any]]) -> float:
    """The median microseconds that a call spends in kernels.

    The calls, each on its own `COPIES` of the inputs, take turns, and recent results are kept
    alive. So no call finds anything of its own in L2, and each writes back as much of its
    predecessor's output as it leaves behind.
    """

    def run() -> None:
        recent: deque[Any] = deque(maxlen=len(calls))
        for call in islice(cycle(calls), _REPEATS):
            recent.append(jax.block_until_ready(call()))

    times = [milliseconds for _, milliseconds in trace_kernels(run)]
    each = len(times) // _REPEATS
    return 1e3 * statistics.median(sum(times[i : i + each]) for i in range(0, len(times), each))


def flushed_kernel_time(call: Callable[[], Any]) -> tuple[float, int]:
    """The median microseconds that `call` spends in kernels, and how many those are.

    It is for inputs so small that copies would share L2: a large array is read before each call.
    """
    flush = partial(jax.jit(jnp.sum), jnp.ones(_FLUSH_BYTES // 4, jnp.float32))

    def run() -> None:
        for _ in range(_REPEATS):
            jax.block_until_ready(flush())
            jax.block_until_ready(call())

    times = np.reshape([milliseconds for _, milliseconds in trace_kernels(run)], (_REPEATS, -1))
    own = times[:, len(trace_kernels(flush)) :]
    return 1e3 * float(np.median(own.sum(1))), own.shape[1]


def wall_time(call: Callable[[], Any]) -> float:
    """The median microseconds of a call that waits for its results, with the gaps in it."""
    return 1e6 * statistics.median(timeit.repeat(call, number=1, repeat=_REPEATS))


def step_times(call: Callable[[], Any], repeats: int = 7) -> tuple[float, float]:
    """The mean microseconds of a call in a queue of them, and the median of one that is awaited.

    In a queue, the host prepares a call while the device runs the one before.
    """
    running, ends = call(), []
    for _ in range(repeats + 1):
        running, _ = call(), jax.block_until_ready(running)
        ends.append(timeit.default_timer())
    jax.block_until_ready(running)
    alone = timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=repeats)
    return 1e6 * float(np.mean(np.diff(ends))), 1e6 * statistics.median(alone)


def copies_of(inputs: Inputs) -> list[Inputs]:
    first = jax.device_put(inputs)
    return [first, *(jax.tree.map(jnp.copy, first) for _ in range(COPIES - 1))]


def copy_ceiling() -> int:
    """The GB/s of a large copy."""
    return round(_CEILING_BYTES / copy_time(_CEILING_BYTES) / 1e3)


def copy_time(bytes_moved: int) -> float:
    """The microseconds of a copy that reads half of `bytes_moved` and writes the other half."""
    words = np.resize(
        np.random.default_rng(0).integers(2**32, size=2**20, dtype=np.uint32), bytes_moved // 8
    )
    copy = jax.jit(jnp.invert)  # XLA turns a plain copy into a memcpy, which is not a kernel.
    return kernel_time([partial(copy, jax.device_put(words)) for _ in range(COPIES)])


def _split_results(results: Any, in_place: Sequence[str]) -> tuple[list[Any], Inputs]:
    """The new arrays among `results`, and by name those that replace an argument."""
    leaves = jax.tree.leaves(results)
    count = len(leaves) - len(in_place)
    return leaves[:count], dict(zip(in_place, leaves[count:], strict=True))


class Repeatable:
    """One compiled call that can be made again and again, with the arguments `in_place` donated."""

    def __init__(
        self, function: Callable[[Inputs], Any], types: Inputs, in_place: Sequence[str]
    ) -> None:
        self._in_place = in_place
        joined = jax.jit(lambda donated, others: function(donated | others), donate_argnums=0)
        self.compiled = joined.lower(*self._split(types)).compile()

    def bind(self, inputs: Inputs) -> Callable[[], Any]:
        donated, others = self._split(inputs)
        donated = jax.tree.map(jnp.copy, donated)

        def call() -> Any:
            results = self.compiled(donated, others)
            donated.update(_split_results(results, self._in_place)[1])
            return results

        return call

    def _split(self, inputs: Inputs) -> tuple[Inputs, Inputs]:
        donated = {name: inputs[name] for name in self._in_place}
        return donated, {name: x for name, x in inputs.items() if name not in donated}


class DeviceLoop:
    """A compiled loop that calls an op back to back, as the layers of a decode step do.

    Each call waits behind a barrier for the one before and keeps its own results, so XLA can
    neither merge calls, overlap them, nor hoist them out of the loop. The inputs stay in L2.
    """

    def __init__(
        self, function: Callable[[Inputs], Any], types: Inputs, in_place: Sequence[str]
    ) -> None:
        def step(_: Any, state: Any) -> Any:
            inputs = state[0]
            results: list[Any] = [None]
            for _ in range(_CALLS_IN_LOOP_BODY):
                inputs, results[-1] = lax.optimization_barrier((inputs, results[-1]))
                new, replaced = _split_results(function(inputs), in_place)
                inputs = inputs | replaced
                results.append(new)
            return inputs, results[1:]

        def loop(state: Any) -> Any:
            return lax.fori_loop(0, _LOOP_STEPS, step, state)

        self._types = jax.eval_shape(step, 0, (types, None))
        self.compiled = jax.jit(loop, donate_argnums=0).lower(self._types).compile()

    def time(self, inputs: Inputs) -> float:
        """The median microseconds of one call."""
        return wall_time(self._bind(inputs)) / (_LOOP_STEPS * _CALLS_IN_LOOP_BODY)

    def launches(self, inputs: Inputs) -> int:
        """The kernels in one call. Ask after all timing: the profiler slows launches for good."""
        return round(len(trace_kernels(self._bind(inputs))) / (_LOOP_STEPS * _CALLS_IN_LOOP_BODY))

    def _bind(self, inputs: Inputs) -> Callable[[], None]:
        results = jax.tree.map(lambda t: np.zeros(t.shape, t.dtype), self._types[1])
        state = [jax.device_put((inputs, results))]

        def run() -> None:
            state[0] = jax.block_until_ready(self.compiled(state[0]))

        return run
