"""The benchmark runner of one process. It compiles and checks its workloads, then times them."""

import contextlib
import statistics
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, Protocol

import jax

from benchmarks import timing

OURS, BASELINE = "pallas-ops", "baseline"
_WHOLE = "the workload"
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


def run(
    workloads: Iterable[Workload],
    baseline: ModuleType | None = None,
    wait_for_the_gpu: Callable[[], None] = lambda: None,
) -> Iterator[Record]:
    """Yields a record for each workload. A contender that fails is listed there, and not timed."""
    jobs = [_set_up(workload, baseline) for workload in workloads]
    wait_for_the_gpu()
    # The profiler slows launches for good, so whatever goes by the wall clock goes first.
    for workload, compiled, record in jobs:
        if workload.clock.is_wall:
            with _noting_failure(record, _WHOLE):
                calls = workload.calls(compiled)
                _check(workload, compiled, calls, record)
                _measure(workload, calls, record)
                del calls
    for workload, compiled, record in jobs:
        with _noting_failure(record, _WHOLE):
            calls = workload.calls(compiled, only_ours=workload.clock.is_wall)
            if not workload.clock.is_wall:
                _measure(workload, calls, record)
            _profile(workload, calls[OURS], record)
            del calls
        print(record, flush=True)
        yield record


def failed(workload: Workload, reason: str) -> Record:
    return {"case": str(workload), "us": {}, "failed": {_WHOLE: reason}}


def fastest_forms(times: Mapping[str, float]) -> dict[str, float]:
    least: dict[str, float] = {}
    for name, us in times.items():
        contender = name.partition(",")[0]
        least[contender] = round(min(us, least.get(contender, us)), 2)
    return least


def _set_up(
    workload: Workload, baseline: ModuleType | None
) -> tuple[Workload, dict[str, Any], Record]:
    """Checking here also has the peers compile. A model is too large to check beside others."""
    record: Record = {"case": str(workload), "us": {}}
    futures, compiled = {}, {}
    with ThreadPoolExecutor() as pool:
        for name, lower in workload.programs(baseline).items():
            with _noting_failure(record, name):
                futures[name] = pool.submit(lower().compile)
    for name, future in futures.items():
        with _noting_failure(record, name):
            compiled[name] = future.result()
    if workload.clock is timing.QUEUED and OURS in compiled:
        record["gib"] = _gib(compiled[OURS])
    if not workload.clock.is_wall:
        with _noting_failure(record, _WHOLE):
            _check(workload, compiled, workload.calls(compiled), record)
    return workload, compiled, record


def _gib(program: Any) -> float:
    """The device memory of a program's arguments, temporaries and new results."""
    own = program.memory_analysis()
    held = own.argument_size_in_bytes + own.temp_size_in_bytes + own.output_size_in_bytes
    return round((held - own.alias_size_in_bytes) / 2**30, 1)


def _check(workload: Workload, compiled: Mapping[str, Any], calls: Calls, record: Record) -> None:
    check = workload.checker(compiled, calls)
    for name in calls:
        with _noting_failure(record, name):
            check(name)


def _measure(workload: Workload, calls: Calls, record: Record) -> None:
    """Fills in the times of the contenders that passed their check."""
    clock, failures = workload.clock, record.get("failed", {})
    if failures.keys() & {OURS, _WHOLE}:
        return
    samples: dict[str, list[dict[str, float]]] = {}
    for name, call in calls.items():
        if name not in failures:
            with _noting_failure(record, name):
                _warm_up(clock, call)
                samples[name] = [clock.measure(call)]
    if {OURS, BASELINE} <= samples.keys() and clock is not timing.QUEUED:  # Models vary little.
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


def _profile(workload: Workload, call: Call, record: Record) -> None:
    """Records the launches of our step and, if there are several, the time in each kernel."""
    _warm_up(workload.clock, call)
    kernels = timing.trace_kernels(call)
    record["launches"] = round(len(kernels) / workload.steps)
    times: dict[str, float] = defaultdict(float)
    for name, milliseconds in kernels:
        times[name.rstrip("_0123456789")] += 1e3 * milliseconds / workload.steps
    if record["launches"] > 1:
        slowest = sorted(times, key=times.__getitem__, reverse=True)
        record["kernels"] = {name[:60]: round(times[name], 1) for name in slowest}


def _warm_up(clock: timing.Clock, call: Call) -> None:
    if not clock.warms_up:
        jax.block_until_ready(call())


@contextlib.contextmanager
def _noting_failure(record: Record, name: str) -> Iterator[None]:
    """A run takes minutes, and one contender that fails must not cost it the others."""
    try:
        yield
    except Exception as error:
        traceback.print_exc(limit=-3)
        record.setdefault("failed", {}).setdefault(name, f"{type(error).__name__}: {error}"[:300])
