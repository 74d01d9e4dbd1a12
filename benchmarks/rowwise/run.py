"""One run on the GPU: every workload, checked and then timed, as a JSON-ready record."""

import importlib.util
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pallas_ops as po
from benchmarks import contest, page, timing
from benchmarks.rowwise.workloads import LARGE_ROWS, SMALL_ROWS, Workload

_OURS = {"pallas-ops": None, "XLA": "xla"}
_PEER_TOLERANCE = 0.01  # Peers round to bf16 along the way, and Liger's GELU is the tanh form.


def run(workloads: Sequence[Workload]) -> dict[str, Any]:
    small = _small(workloads)  # First, since it must be timed before the profiler is attached.
    large = [_large(workload) for workload in workloads]
    return page.conditions("torch", "liger_kernel") | {
        "copy_gb_per_s": timing.copy_ceiling(),
        "large": large,
        "small": small,
    }


def _small(workloads: Sequence[Workload]) -> list[dict[str, Any]]:
    """The default choice is one of the two programs timed here, so it is not timed again."""

    def compile_loops(job: tuple[Workload, int]) -> dict[str, timing.DeviceLoop]:
        case, rows = job[0].case, job[1]
        return {
            name: timing.DeviceLoop(case.function(name), case.types(rows), case.in_place)
            for name in ("pallas", "xla")
        }

    jobs = [(workload, rows) for workload in workloads for rows in SMALL_ROWS]
    with ThreadPoolExecutor(8) as pool:
        compiled = list(pool.map(compile_loops, jobs))

    records = []
    for (workload, rows), loops in zip(jobs, compiled, strict=True):
        inputs = workload.case.draw(rows)
        [decision] = po.explain(workload.case.function(None), inputs)
        record = {
            "case": str(workload.case),
            "rows": rows,
            "target_speedup": round(workload.small_speedup, 4),
            "default": decision.implementation,
            "us": {name: round(loop.time(inputs), 3) for name, loop in loops.items()},
        }
        print(record, flush=True)
        records.append(record)
    for record, (workload, rows), loops in zip(records, jobs, compiled, strict=True):
        inputs = workload.case.draw(rows)
        record["launches"] = {name: loop.launches(inputs) for name, loop in loops.items()}
    return records


def _large(workload: Workload) -> dict[str, Any]:
    case, bytes_moved = workload.case, workload.bytes_moved(LARGE_ROWS)
    copies = timing.copies_of(case.draw(LARGE_ROWS))
    contenders: dict[str, Sequence[Callable[[], Any]]] = {}
    for name, implementation in _OURS.items():
        call = timing.Repeatable(
            case.function(implementation), case.types(LARGE_ROWS), case.in_place
        )
        contenders[name] = [call.bind(inputs) for inputs in copies]
    if importlib.util.find_spec("torch"):
        from benchmarks.rowwise import peers

        options = case.arguments(LARGE_ROWS)
        contenders |= peers.contenders(case.op.__name__, [options | inputs for inputs in copies])

    want = contenders["XLA"][-1]()  # Not the first, whose next call donates the caches.
    for name, calls in contenders.items():
        if not (distance := contest.distance(calls[0](), want)) < _PEER_TOLERANCE:
            raise RuntimeError(f"{name} is {distance:.1%} away from the reference on {case}")
    times = {name: timing.kernel_time(calls) for name, calls in contenders.items()}
    record = {
        "case": str(case),
        "rows": LARGE_ROWS,
        "bytes": bytes_moved,
        "target_copy_share": workload.copy_share,
        "copy_us": round(timing.copy_time(bytes_moved), 2),
        "us": {name: round(us, 2) for name, us in times.items()},
    }
    print(record, flush=True)
    return record
