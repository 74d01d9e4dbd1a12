"""Runners in several processes. They set up side by side, then take turns at having the GPU."""

import contextlib
import faulthandler
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks import baseline, runner
from benchmarks.runner import Record, Workload

_PATIENCE = 600  # Seconds. A process that takes longer over one stage has a kernel that hangs.

_KEEP_NO_MEMORY = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
"""These let many processes share a card. They slow the host, so the wall clock does without."""

type Load = Callable[[], Sequence[Workload]]
"""A function that can be pickled, and that gives each process the same workloads."""

type Numbered = Iterator[tuple[int, Record]]
"""Records as they are finished, each with the index of its workload."""


def run(load: Load, processes: int, other_checkout: Path | None = None) -> Numbered:
    """Yields a record for each workload. Those whose process died come last."""
    workloads = load()
    missing = dict(enumerate(workloads))
    for is_wall in False, True:
        own = [i for i, workload in enumerate(workloads) if workload.clock.is_wall == is_wall]
        settings = {} if is_wall else _KEEP_NO_MEMORY
        for number, record in _share_out(own, processes, load, other_checkout, settings):
            del missing[number]
            yield number, record
    for number, workload in missing.items():
        yield number, runner.failed(workload, "its process died")


def _share_out(numbers: Sequence[int], processes: int, *arguments: Any) -> Numbered:
    context, workers = multiprocessing.get_context("spawn"), []
    taken = context.Value("i", 0)
    for _ in numbers[:processes]:
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(theirs, numbers, taken, *arguments))
        process.start()
        theirs.close()
        workers.append((process, ours))
    for _, pipe in workers:
        with contextlib.suppress(EOFError):
            pipe.recv()
    for process, pipe in workers:
        with contextlib.suppress(EOFError, OSError):
            pipe.send("the GPU is yours")
            yield from iter(pipe.recv, None)
        process.kill()  # At once, since the next one needs its memory.
        process.join()


def _work(
    pipe: Any,
    numbers: Sequence[int],
    taken: Any,
    load: Load,
    other_checkout: Path | None,
    settings: dict[str, str],
) -> None:
    os.environ.update(settings)
    workloads, own = load(), []

    def claimed() -> Iterator[Workload]:
        while True:
            faulthandler.dump_traceback_later(_PATIENCE, exit=True)
            jax.device_put(0).block_until_ready()  # After a kernel's fault, this ends the process.
            with taken.get_lock():
                if taken.value == len(numbers):
                    return
                own.append(numbers[taken.value])
                taken.value += 1
            yield workloads[own[-1]]

    def wait_for_the_gpu() -> None:
        faulthandler.cancel_dump_traceback_later()
        pipe.send("ready")
        pipe.recv()
        faulthandler.dump_traceback_later(_PATIENCE, exit=True)

    with tempfile.TemporaryDirectory() as scratch:
        other = baseline.load(other_checkout, Path(scratch)) if other_checkout else None
        for record in runner.run(claimed(), other, wait_for_the_gpu):
            pipe.send((own.pop(0), record))
    pipe.send(None)
