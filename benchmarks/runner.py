"""The benchmark runner. It compiles in parallel, then checks and times one call at a time."""

import contextlib
import statistics
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, Protocol

import jax

from benchmarks import timing

OURS, BASELINE = "pallas-ops", "baseline"
_ROUNDS_AGAINST_BASELINE = 3

Call = Callable[[], Any]
Calls = dict[str, Call]
Record = dict[str, Any]


class Workload(Protocol):
    """One row of a table: the same work, as each of several contenders does it.

    Contenders whose names differ only after a comma are forms of one, and the fastest counts.
    """

    @property
    def subject(self) -> str:
        """The op or the model that `--ops` picks it by."""

    @property
    def clock(self) -> timing.Clock: ...

    @property
    def steps(self) -> int:
        """A call repeats the work this many times."""

    @property
    def targets(self) -> Mapping[str, float]:
        """These are the speed-ups that are wanted over other contenders."""

    @property
    def bytes_moved(self) -> int | None:
        """This is the least traffic to memory, where that is what bounds the time."""

    def programs(self, baseline: ModuleType | None) -> Mapping[str, Callable[[], Any]]:
        """Returns a function that lowers each of the JAX programs that `calls` needs."""

    def calls(self, compiled: Mapping[str, Any], *, only_ours: bool = False) -> Calls:
        """Puts the inputs on the device, and returns a call for each contender."""

    def checker(self, compiled: Mapping[str, Any], calls: Calls) -> Callable[[str], None]:
        """Returns a function that raises if the named contender computes something else."""


def run(workloads: Sequence[Workload], baseline: ModuleType | None = None) -> list[Record]:
    """Returns a record for each workload. A contender that fails is listed there, and not timed."""
    records: list[Record] = [{"case": str(workload), "us": {}} for workload in workloads]
    jobs = list(zip(workloads, _compile(workloads, records, baseline), records, strict=True))
    # The profiler slows launches for good, so whatever goes by the wall clock goes first.
    for workload, compiled, record in jobs:
        if workload.clock.is_wall:
            with _noting_failure(record, "the workload"):
                _measure(workload, compiled, record)
    for workload, compiled, record in jobs:
        with _noting_failure(record, "the workload"):
            if workload.clock.is_wall:
                _profile(workload, workload.calls(compiled, only_ours=True)[OURS], record)
            else:
                _profile(workload, _measure(workload, compiled, record), record)
    return records


def fastest_forms(times: Mapping[str, float]) -> dict[str, float]:
    least: dict[str, float] = {}
    for name, us in times.items():
        contender = name.partition(",")[0]
        least[contender] = round(min(us, least.get(contender, us)), 2)
    return least


def _compile(
    workloads: Sequence[Workload], records: Sequence[Record], baseline: ModuleType | None
) -> list[dict[str, Any]]:
    """Threads, unlike processes, share XLA's lock on the GPU, so its autotuner is undisturbed."""
    futures: list[dict[str, Any]] = [{} for _ in workloads]
    compiled: list[dict[str, Any]] = [{} for _ in workloads]
    with ThreadPoolExecutor() as pool:
        for workload, record, own in zip(workloads, records, futures, strict=True):
            for name, lower in workload.programs(baseline).items():
                with _noting_failure(record, name):
                    own[name] = pool.submit(lower().compile)
    for record, own, programs in zip(records, futures, compiled, strict=True):
        for name, future in own.items():
            with _noting_failure(record, name):
                programs[name] = future.result()
    return compiled


def _measure(workload: Workload, compiled: Mapping[str, Any], record: Record) -> Call:
    """Fills in the record's times, and returns our call."""
    calls = workload.calls(compiled)
    check, clock = workload.checker(compiled, calls), workload.clock
    samples: dict[str, list[dict[str, float]]] = {}
    for name, call in calls.items():
        with _noting_failure(record, name):
            check(name)
            samples[name] = [clock.measure(call)]
    if {OURS, BASELINE} <= samples.keys():
        for name in (OURS, BASELINE) * (_ROUNDS_AGAINST_BASELINE - 1):
            samples[name].append(clock.measure(calls[name]))
    for key in samples[OURS][0]:
        times = {
            name: statistics.median(sample[key] for sample in own) / workload.steps
            for name, own in samples.items()
        }
        record[key] = fastest_forms(times)
        if key == "us" and (forms := {n: round(us, 2) for n, us in times.items() if "," in n}):
            record["forms"] = forms
    if workload.bytes_moved:
        record["bytes"] = workload.bytes_moved
    print(record, flush=True)
    return calls[OURS]


def _profile(workload: Workload, call: Call, record: Record) -> None:
    """Records the launches of our step and, if there are several, the time in each kernel."""
    jax.block_until_ready(call())
    kernels = timing.trace_kernels(call)
    record["launches"] = round(len(kernels) / workload.steps)
    times: dict[str, float] = defaultdict(float)
    for name, milliseconds in kernels:
        times[name.rstrip("_0123456789")] += 1e3 * milliseconds / workload.steps
    if record["launches"] > 1:
        slowest = sorted(times, key=times.__getitem__, reverse=True)
        record["kernels"] = {name[:60]: round(times[name], 1) for name in slowest}


@contextlib.contextmanager
def _noting_failure(record: Record, name: str) -> Iterator[None]:
    """A run takes minutes, and one contender that fails must not cost it the others."""
    try:
        yield
    except Exception as error:
        traceback.print_exc(limit=-3)
        record.setdefault("failed", {})[name] = f"{type(error).__name__}: {error}"[:300]
