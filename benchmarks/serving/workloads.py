"""A file's worth of requests through the serving loop, from the first step to the last result."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import timing
from benchmarks.attention.workloads import log_uniform
from benchmarks.models import weights
from benchmarks.models.plain import Form
from benchmarks.models.weights import LLAMA_3_8B, Shape
from benchmarks.models.workloads import PLAIN, check_agreement
from benchmarks.runner import OURS, Calls
from benchmarks.serving.plain import on_plain_jax
from examples import decoder
from examples.blocks.common import PAGE_SIZE, pages_for
from examples.serving.engine import Engine, Limits
from examples.serving.requests import Request

_CHECK, _COMPILE_EVENT = "check ", "/jax/core/compile/backend_compile_duration"


@dataclass(frozen=True)
class ServingWorkload:
    """Greedy requests with random prompts of these `lengths`. See `runner.Workload`."""

    subject: str
    shape: Shape
    lengths: tuple[int, ...]
    limits: Limits
    form: Form
    targets: Mapping[str, float] = field(default_factory=dict)
    clock = timing.ONCE
    bytes_moved = None

    def __str__(self) -> str:
        return (
            f"{self.subject}, {self.steps} requests of {min(self.lengths)} to {max(self.lengths)}"
        )

    @property
    def steps(self) -> int:
        return len(self.lengths)

    def programs(self, baseline: ModuleType | None) -> dict[str, Callable[[], Any]]:
        """The engine finds its steps compiled, in JAX's own cache."""
        programs, shallow, requests = {}, replace(self.shape, layers=2), self._requests()
        for name, model in jax.eval_shape(partial(self._models, self.shape)).items():
            for bucket in self.limits.buckets:
                lower = partial(Engine.lower, model, self.limits, requests, bucket)
                programs[f"{name} {bucket}"] = lower
        for name, model in jax.eval_shape(partial(self._models, shallow)).items():
            programs[_CHECK + name] = partial(_two_steps.lower, model)
        return dict(programs)

    def calls(self, compiled: Mapping[str, Any], *, only_ours: bool = False) -> Calls:
        models = self._models(self.shape)
        return {name: partial(self._serve, models[name]) for name in [OURS, PLAIN][: 2 - only_ours]}

    def checker(self, compiled: Mapping[str, Any], calls: Calls) -> Callable[[str], None]:
        models = self._models(replace(self.shape, layers=2))
        states = {name: np.float32(compiled[_CHECK + name](x)) for name, x in models.items()}
        return lambda name: check_agreement(name, states[OURS], states[name])

    def _models(self, shape: Shape) -> dict[str, decoder.Model]:
        model, longest = weights.decoder(shape), max(x.positions for x in self._requests())
        positions = PAGE_SIZE * pages_for(max(longest, 2 * int(_CHECKED[0].sum())))
        return {OURS: model, PLAIN: on_plain_jax(model, self.form, positions)}

    def _requests(self) -> list[Request]:
        draw = partial(np.random.default_rng(0).integers, self.shape.vocabulary)
        return [Request(tuple(draw(size=length).tolist())) for length in self.lengths]

    def _serve(self, model: decoder.Model) -> float:
        """Returns the seconds after the warm-up, and raises if anything is compiled in them."""

        def refuse(event: str, *others: Any, **details: Any) -> None:
            if event == _COMPILE_EVENT:
                raise RuntimeError("the loop compiled after its warm-up")

        requests = self._requests()
        engine = Engine(model, self.limits, requests)
        engine.warm_up()
        jax.monitoring.register_event_duration_secs_listener(refuse)
        try:
            start = time.perf_counter()
            assert len(list(engine.run(requests))) == len(requests)
            return time.perf_counter() - start
        finally:
            jax.monitoring.unregister_event_duration_listener(refuse)


_CHECKED = np.array([[40, 24, 0], [33, 1, 30]], np.int32)
"""The tokens that three rows read in two steps: a later chunk, one that decodes, and a first."""


@jax.jit
def _two_steps(model: decoder.Model) -> Array:
    tokens = jnp.arange(_CHECKED[0].sum())

    def read(cache: decoder.KVCache, step: Any) -> Any:
        offsets = jnp.cumulative_sum(step[1], include_initial=True)
        batch = decoder.packed(len(tokens), offsets, step[0], cache)
        return decoder.forward(model, tokens, batch, cache)[::-1]

    cache = decoder.empty_cache(model, _CHECKED.shape[1], 2 * len(tokens))
    return jax.lax.scan(read, cache, (_CHECKED.cumsum(0, np.int32) - _CHECKED, _CHECKED))[1][-1]


_LENGTHS = tuple(map(int, log_uniform(64, 8192, 256)))

WORKLOADS = (
    ServingWorkload(
        "llama", LLAMA_3_8B, _LENGTHS, Limits(32, 2048, 8192), Form("cudnn"), {PLAIN: 1.5}
    ),
)
