"""The two clocks: kernel time with a cold L2 for large calls, and a device loop for small ones."""

import statistics
import time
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

from benchmarks.workloads import KV_CACHES
from pallas_ops.check.case import Inputs

COPIES = 3
_REPEATS = 15
_CALLS_IN_LOOP_BODY = 32
_LOOP_STEPS = 64


class _AlreadyCompiled:
    """Looks like a jitted function, so that the profiler calls `run` and does not trace it."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self.run = run

    def __call__(self) -> None:
        jax.block_until_ready(self.run())

    lower = trace = __call__


def _trace_kernels(run: Callable[[], Any]) -> list[tuple[str, float]]:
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

    times = [milliseconds for _, milliseconds in _trace_kernels(run)]
    each = len(times) // _REPEATS
    return 1e3 * statistics.median(sum(times[i : i + each]) for i in range(0, len(times), each))


def copy_time(bytes_moved: int) -> float:
    """The microseconds of a copy that reads half of `bytes_moved` and writes the other half."""
    words = np.resize(
        np.random.default_rng(0).integers(2**32, size=2**20, dtype=np.uint32), bytes_moved // 8
    )
    copy = jax.jit(jnp.invert)  # XLA turns a plain copy into a memcpy, which is not a kernel.
    return kernel_time([partial(copy, jax.device_put(words)) for _ in range(COPIES)])


def _with_new_caches(inputs: Inputs, results: Any) -> Inputs:
    return (
        inputs | dict(zip(KV_CACHES, results[2:], strict=True)) if "k_cache" in inputs else inputs
    )


class Repeatable:
    """One compiled call that can be made again and again, with any KV caches donated."""

    def __init__(self, function: Callable[[Inputs], Any], types: Inputs) -> None:
        joined = jax.jit(lambda caches, others: function(caches | others), donate_argnums=0)
        self.compiled = joined.lower(*self._split(types)).compile()

    def bind(self, inputs: Inputs) -> Callable[[], Any]:
        caches, others = self._split(inputs)
        state = others | jax.tree.map(jnp.copy, caches)

        def call() -> Any:
            results = self.compiled(*self._split(state))
            state.update(_with_new_caches(state, results))
            return results

        return call

    @staticmethod
    def _split(inputs: Inputs) -> tuple[Inputs, Inputs]:
        caches = {name: x for name, x in inputs.items() if name in KV_CACHES}
        return caches, {name: x for name, x in inputs.items() if name not in caches}


class DeviceLoop:
    """A compiled loop that calls an op back to back, as the layers of a decode step do.

    Each call waits behind a barrier for the one before and keeps its own results, so XLA can
    neither merge calls, overlap them, nor hoist them out of the loop. The inputs stay in L2.
    """

    def __init__(self, function: Callable[[Inputs], Any], types: Inputs) -> None:
        def step(_: Any, state: Any) -> Any:
            inputs, results = state[0], [None]
            for _ in range(_CALLS_IN_LOOP_BODY):
                inputs, results[-1] = lax.optimization_barrier((inputs, results[-1]))
                result = function(inputs)
                inputs = _with_new_caches(inputs, result)
                results.append(result[:2] if "k_cache" in inputs else result)
            return inputs, results[1:]

        def loop(state: Any) -> Any:
            return lax.fori_loop(0, _LOOP_STEPS, step, state)

        self._types = jax.eval_shape(step, 0, (types, None))
        self.compiled = jax.jit(loop, donate_argnums=0).lower(self._types).compile()

    def time(self, inputs: Inputs) -> float:
        """The median microseconds of one call."""
        run, seconds = self._bind(inputs), []
        for _ in range(_REPEATS):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        return 1e6 * statistics.median(seconds) / (_LOOP_STEPS * _CALLS_IN_LOOP_BODY)

    def launches(self, inputs: Inputs) -> int:
        """The kernels in one call. Ask after all timing: the profiler slows launches for good."""
        return round(len(_trace_kernels(self._bind(inputs))) / (_LOOP_STEPS * _CALLS_IN_LOOP_BODY))

    def _bind(self, inputs: Inputs) -> Callable[[], None]:
        results = jax.tree.map(lambda t: np.zeros(t.shape, t.dtype), self._types[1])
        state = [jax.device_put((inputs, results))]

        def run() -> None:
            state[0] = jax.block_until_ready(self.compiled(state[0]))

        return run
