"""The command `python -m pallas_ops check`, which runs kernels against their references."""

import collections
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import jax

import pallas_ops as po
from pallas_ops.check.case import Case
from pallas_ops.runtime.choice import UnavailableError

# All are odd, so that the last tile is ragged. The interpreter takes milliseconds a block.
ROWS = {"pallas": 133, "cuda": 133, "triton": 133, "interpret": 5}

_Row = tuple[str, str]  # The measured error, and the verdict.


def kernel_error(case: Case, implementation: str, rows: int) -> float:
    """Measures how far the kernel is from the reference, as a fraction of the tolerance."""
    inputs = case.draw(rows)
    got, want = (jax.jit(case.function(name))(inputs) for name in (implementation, "xla"))
    return case.error(got, want)


def check(cases: Sequence[Case]) -> bool:
    """Prints a row for each case as it finishes, and returns whether none failed."""
    device = jax.devices()[0]
    has_gpu = device.platform == "gpu"
    how = "compiled" if has_gpu else "interpreted, since JAX sees no GPU"
    print(
        f"pallas-ops {po.__version__}, JAX {jax.__version__}, {device.device_kind}: kernels {how}\n"
    )

    width, digits = max(len(str(case)) for case in cases), len(str(len(cases)))
    line = f"{{:>{2 * digits + 1}}}  {{:{width}}}  {{:>17}}  {{}}".format
    print(line("", "case", "error / tolerance", "result"))
    verdicts: list[str] = []
    for case, (measured, verdict) in zip(cases, _rows(cases, has_gpu), strict=True):
        print(line(f"{len(verdicts) + 1}/{len(cases)}", str(case), measured, verdict), flush=True)
        verdicts.append(verdict.partition(":")[0])
    passed, skipped = verdicts.count("ok"), verdicts.count("skipped")
    failed = len(cases) - passed - skipped
    print(f"\n{passed} passed, {failed} failed, {skipped} skipped")
    return not failed


def _rows(cases: Sequence[Case], has_gpu: bool) -> Iterator[_Row]:
    """Runs one case at a time, while other threads compile the next few."""
    threads = min(os.cpu_count() or 1, 16)
    started: collections.deque[Callable[[], _Row]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for case in cases:
            started.append(_start(case, case.kernel if has_gpu else "interpret", pool))
            if len(started) > threads:
                yield started.popleft()()
        yield from (finish() for finish in started)


def _start(case: Case, implementation: str, pool: Executor) -> Callable[[], _Row]:
    """Starts compiling the kernel and its reference, and returns a function that compares them."""
    if implementation == "interpret" and case.kernel != "pallas":
        return lambda: ("", f"skipped: a {case.kernel} kernel needs a GPU")
    inputs = case.draw(ROWS[implementation])
    try:
        lowered = [jax.jit(case.function(name)).lower(inputs) for name in (implementation, "xla")]
    except Exception as failure:  # One kernel that fails to build must not hide the others.
        row = _failed(failure)
        return lambda: row
    programs = [pool.submit(program.compile) for program in lowered]

    def finish() -> _Row:
        try:
            worst = case.error(*(program.result()(inputs) for program in programs))
        except Exception as failure:
            return _failed(failure)
        return f"{worst:.2f}", "ok" if worst <= 1 else "MISMATCH"

    return finish


def _failed(failure: Exception) -> _Row:
    if isinstance(failure, UnavailableError):
        return "", f"skipped: {str(failure).partition('this call: ')[2]}"
    return "", f"ERROR: {type(failure).__name__}: {failure}"
