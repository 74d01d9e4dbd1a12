"""A suite that sets each call against rivals, with a target for its speed-up over some of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import page, timing
from benchmarks.page import Results
from pallas_ops.check.case import Case, Inputs

OURS, REFERENCE, COPY = "pallas-ops", "reference", "copy"

Calls = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class Rival:
    """A call whose result is laid out otherwise than ours. Only the call is timed."""

    call: Callable[[], Any]
    as_ours: Callable[[Any], Any]

    def __call__(self) -> Any:
        return self.call()


@dataclass(frozen=True)
class Workload:
    """A case at `rows`.

    Attributes:
      rivals: For the case's inputs, a call for each rival that gives the op's first results. Names
        that differ only after a comma are forms of one rival, and the fastest counts.
      targets: The speed-up wanted over a rival.
      fixed: The microseconds of rivals that are a rate, and are not run.
      bytes_moved: For the rival `COPY`, which moves that many at the speed of a large copy.
    """

    case: Case
    rows: int
    rivals: Callable[[Inputs], Calls] = lambda inputs: {}
    targets: Mapping[str, float] = field(default_factory=dict)
    bytes_moved: int | None = None
    fixed: Mapping[str, float] = field(default_factory=dict)


def run(workloads: Sequence[Workload], peers: Sequence[str] = ()) -> Results:
    ceiling = timing.copy_ceiling()
    records = [_timed(workload, _checked_calls(workload), ceiling) for workload in workloads]
    return page.conditions(*peers) | {"copy_gb_per_s": ceiling, "calls": records}


def _checked_calls(workload: Workload) -> Calls:
    case, inputs = workload.case, jax.device_put(workload.case.draw(workload.rows))
    calls: Calls = {
        name: timing.Repeatable(case.function(implementation), inputs, case.in_place).bind(inputs)
        for name, implementation in ((OURS, None), (REFERENCE, "xla"))
    }
    calls |= workload.rivals(inputs)
    want = jax.tree.map(jnp.copy, calls[REFERENCE]())  # Its next call may donate some.
    for name, call in calls.items():
        got = call.as_ours(call()) if isinstance(call, Rival) else call()
        if not (error := distance(got, want)) < 0.01:
            raise RuntimeError(f"{name} is off by {error:.1%} on {case}")
    return calls


def _timed(workload: Workload, calls: Calls, ceiling: int) -> Results:
    measured = {name: timing.flushed_kernel_time(call)[0] for name, call in calls.items()}
    times = fastest_forms({**workload.fixed, **measured})
    if workload.bytes_moved:
        times[COPY] = round(workload.bytes_moved / ceiling / 1e3, 2)
    record = {"case": str(workload.case), "us": times, "targets": dict(workload.targets)}
    print(record, flush=True)
    return record


def fastest_forms(times: Mapping[str, float]) -> dict[str, float]:
    """The least time of each rival, whose forms differ in name only after a comma."""
    least: dict[str, float] = {}
    for name, us in times.items():
        rival = name.partition(",")[0]
        least[rival] = round(min(us, least.get(rival, us)), 2)
    return least


def distance(got: Any, want: Any) -> float:
    """The largest, by relative norm, over the results that `got` has. It may be PyTorch's."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=False)
    return float(np.max([_distance(jnp.from_dlpack(a), b) for a, b in pairs]))


@jax.jit
def _distance(got: jax.Array, want: jax.Array) -> jax.Array:
    want = want.astype(jnp.float32)
    return jnp.linalg.norm(got.reshape(want.shape) - want) / jnp.linalg.norm(want)


def tables(results: Results) -> str:
    names = dict.fromkeys(name for record in results["calls"] for name in record["us"])
    rivals = sorted(names.keys() - {OURS}, key=lambda name: (name == REFERENCE, name.lower()))

    def row(record: Results) -> list[str]:
        times, ours = record["us"], record["us"][OURS]
        cells = (f"{times[r]:.1f} ({times[r] / ours:.2f}x)" if r in times else "" for r in rivals)
        targets = ", ".join(f"{ratio:g}x {name}" for name, ratio in record["targets"].items())
        return [record["case"], f"{ours:.1f}", *cells, targets]

    table = page.table(["op", OURS, *rivals, "target"], map(row, results["calls"]))
    text = f"{page.heading(results)}\n\nMicroseconds, and in brackets our speed-up.\n\n{table}\n"
    if any(record["targets"] for record in results["calls"]):
        text += f"\n{page.missed_targets(misses(results))}"
    return text


def misses(results: Results) -> Iterable[str]:
    for record in results["calls"]:
        for name, target in record["targets"].items():
            if name not in record["us"]:
                yield f"{record['case']}: {name} was not installed."
            elif (speedup := record["us"][name] / record["us"][OURS]) < target:
                yield f"{record['case']}: {speedup:.2f}x {name}, against {target:g}x."
