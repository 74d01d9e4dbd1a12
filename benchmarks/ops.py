"""A workload that sets one call of an op against plain JAX and other libraries."""

import contextlib
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.runner import BASELINE, OURS, Call, Calls
from pallas_ops.check.case import Case, Inputs, Random
from pallas_ops.runtime import gpu

REFERENCE, XLA, COPY = "reference", "XLA", "copy"
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_LEAST_CARD = (8, 6)


def unchanged(x: Any) -> Any:
    return x


@dataclass(frozen=True)
class Form:
    """Another way to do the work in JAX. Only `function` is timed.

    Attributes:
      prepare: This turns the case's inputs into the argument of `function`.
      as_ours: This lays its results out as the op's first results.
    """

    function: Callable[[Any], Any]
    prepare: Callable[[Inputs], Any] = unchanged
    as_ours: Callable[[Any], Any] = unchanged


@dataclass(frozen=True)
class Rival:
    """A call whose results `as_ours` lays out as the op's first results."""

    call: Call
    as_ours: Callable[[Any], Any]

    def __call__(self) -> Any:
        return self.call()


@dataclass(frozen=True)
class Peer:
    """A function in `benchmarks.peers.<module>`, which is timed if `library` is installed.

    It takes the case's arguments by keyword, and returns a call for each of its forms.
    """

    library: str
    module: str
    function: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def calls(self, arguments: Inputs) -> Calls:
        if not importlib.util.find_spec(self.library):
            return {}
        module = importlib.import_module(f"benchmarks.peers.{self.module}")
        return getattr(module, self.function)(**arguments, **self.options)


def is_within(bound: float) -> Callable[[str, Inputs, Any, Any], bool]:
    """Judges every result by its relative norm."""
    return lambda name, inputs, *results: all(x < bound for x in map(_distance, *results))


is_close = is_within(0.01)
"""The usual bound, as peers round to bf16 along the way."""


def is_equal(name: str, inputs: Inputs, got: Any, want: Any) -> bool:
    return all((a == b).all() for a, b in zip(got, want, strict=True))


@dataclass(frozen=True, eq=False)
class OpWorkload:
    """A case at `rows`. See `runner.Workload`.

    Attributes:
      adjust: This changes the inputs that were drawn, on the host.
      is_right: This judges a contender by its name, the inputs, its results and the reference's.
      reference: The reference is timed under this name, or with None is only checked against.
      implementation: This names a kernel that the default would pass over.
      capability: Our kernel takes the tiles and the instructions of such a card.
    """

    case: Case
    rows: int
    targets: Mapping[str, float] = field(default_factory=dict)
    forms: Mapping[str, Form] = field(default_factory=dict)
    peers: Sequence[Peer] = ()
    bytes_moved: int | None = None
    clock: timing.Clock = timing.COLD
    adjust: Callable[[Inputs], Inputs] = unchanged
    is_right: Callable[[str, Inputs, Any, Any], bool] = is_close
    reference: str | None = REFERENCE
    implementation: str | None = None
    capability: gpu.Capability | None = None

    def __str__(self) -> str:
        return str(self.case)

    @property
    def subject(self) -> str:
        return self.case.op.__name__

    @property
    def steps(self) -> int:
        return timing.LOOP_CALLS if self.clock is timing.IN_LOOP else 1

    def programs(self, baseline: ModuleType | None) -> dict[str, Callable[[], Any]]:
        case, types = self.case, self.case.types(self.rows)
        lower: Any = timing.lower_loop if self.clock is timing.IN_LOOP else timing.lower_repeatable

        def lowered(case: Case, implementation: str | None, **options: Any) -> Any:
            with gpu.assumed_capability(self.capability):
                return lower(case.function(implementation), types, case.in_place, **options)

        untimed = {} if self.reference else {"compiler_options": _UNTUNED}
        own = {
            OURS: partial(lowered, case, self.implementation),
            self.reference or REFERENCE: partial(lowered, case, "xla", **untimed),
        }
        if baseline and not self.implementation and (older := _in_version(baseline, case, types)):
            own[BASELINE] = partial(lowered, older, None)
        return own | {name: partial(_lower, form, types) for name, form in self.forms.items()}

    def calls(self, compiled: Mapping[str, Any], *, only_ours: bool = False) -> Calls:
        """With several copies of the inputs, a contender's calls take turns on them."""
        inputs = self._on_device()
        copies = [inputs, *(jax.tree.map(jnp.copy, inputs) for _ in range(self.clock.copies - 1))]
        timed = [name for name in compiled if self.reference or name != REFERENCE]
        programs = {name: compiled[name] for name in ([OURS] if only_ours else timed)}
        each = [self._bind(programs, copy, with_peers=not only_ours) for copy in copies]
        if len(each) == 1:
            return each[0]
        return {name: _in_turn([calls[name] for calls in each]) for name in each[0]}

    def checker(self, compiled: Mapping[str, Any], calls: Calls) -> Callable[[str], None]:
        def results(call: Call) -> list[jax.Array]:
            """They are copied, since the next call may donate them."""
            got = call.as_ours(call()) if isinstance(call, Rival) else call()
            return [jnp.copy(jnp.from_dlpack(x)) for x in jax.tree.leaves(got)]

        inputs, program = self._on_device(), {REFERENCE: compiled[self.reference or REFERENCE]}
        want = results(self._bind(program, inputs, with_peers=False)[REFERENCE])

        def check(name: str) -> None:
            if not self.is_right(name, self.case.options | inputs, results(calls[name]), want):
                raise RuntimeError(f"{name} differs from the reference on {self}")

        return check

    def _on_device(self) -> Inputs:
        if self.adjust is unchanged:
            return self.case.draw(self.rows, resize=_resize)
        return jax.device_put(self.adjust(self.case.draw(self.rows)))

    def _bind(self, compiled: Mapping[str, Any], inputs: Inputs, *, with_peers: bool) -> Calls:
        bind = timing.bind_loop if self.clock is timing.IN_LOOP else timing.bind_repeatable
        calls: Calls = {}
        for name, program in compiled.items():
            if form := self.forms.get(name):
                calls[name] = Rival(partial(program, form.prepare(inputs)), form.as_ours)
            else:
                calls[name] = bind(program, inputs, self.case.in_place)
        for peer in self.peers if with_peers else ():
            calls |= peer.calls(self.case.options | inputs)
        return calls


def on_sm80(workload: OpWorkload, targets: Mapping[str, float]) -> OpWorkload:
    """Returns the same call on the `mma.sync` kernel, as a card with 99 KiB would run it."""
    case = replace(workload.case, label=f"{workload.case.label}, sm80")
    how: Inputs = {"implementation": "pallas:sm80", "capability": _LEAST_CARD}
    return replace(workload, case=case, targets=targets, **how)


def fixed(values: Any) -> Random:
    """Returns integers that a case draws as they are."""
    return Random(np.shape(values), jnp.int32, lambda rng, size: np.asarray(values))


def least_bytes(case: Case, rows: int) -> int:
    """Counts each input as read once, and each result as written once."""
    inputs = case.types(rows)
    results = jax.eval_shape(case.function("xla"), inputs)
    if "k_cache" in inputs:  # Of a KV cache, only the new rows are touched.
        results = (*results[:2], inputs["k"], inputs["v"])
    read = [x for name, x in inputs.items() if name not in case.in_place]
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((read, results)))


def _in_version(library: ModuleType, case: Case, types: Inputs) -> Case | None:
    """Returns the case in another version of the library, unless that lacks its op or options."""
    for other in library.check.cases.CASES:
        if other.op.__name__ == case.op.__name__:
            with contextlib.suppress(TypeError, ValueError):
                jax.eval_shape((older := replace(case, op=other.op)).function("xla"), types)
                return older
            break
    return None


_resize = jax.jit(jnp.resize, static_argnums=1)


def _lower(form: Form, types: Inputs) -> Any:
    return jax.jit(form.function).lower(jax.eval_shape(form.prepare, types))


def _in_turn(calls: Sequence[Call]) -> Call:
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


@jax.jit
def _distance(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = got.astype(jnp.float32).reshape(want.shape), want.astype(jnp.float32)
    return jnp.linalg.norm(got - want) / jnp.linalg.norm(want).clip(jnp.finfo(got.dtype).tiny)
