"""The loop on the host: it admits requests, fills each step's bucket, and collects the tokens."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from examples.blocks.common import PAGE_SIZE, pages_for
from examples.blocks.delta_net import DeltaNet
from examples.decoder import Model
from examples.serving import step
from examples.serving.pages import Pages
from examples.serving.requests import Request


@dataclass(frozen=True)
class Limits:
    """How many requests run at once, tokens are read in a step, and pages the cache has."""

    rows: int
    step_tokens: int
    pages: int
    shares_prefixes: bool = True

    @property
    def buckets(self) -> list[int]:
        """The sizes of step that are compiled. The first fits a step that only decodes."""
        sizes = (self.rows * 4**i for i in range(16))
        return [*(size for size in sizes if size < self.step_tokens), self.step_tokens]

    def room(self, unread: int) -> int:
        """The tokens to read in a step. Prompts wait rather than pad over a quarter of a bucket."""
        buckets = self.buckets
        return max(size for size in buckets if size in buckets[:2] or 4 * unread >= 3 * size)

    def check(self, model: Model, request: Request) -> None:
        asked = f"{len(request.tokens)} prompt tokens and {request.max_new_tokens} new ones exceed"
        if request.positions > model.config.max_positions:
            raise ValueError(f"{asked} the model's context of {model.config.max_positions}")
        if request.positions > self.pages * PAGE_SIZE:
            raise ValueError(f"{asked} the whole cache, which holds {self.pages * PAGE_SIZE}")


@dataclass(eq=False)
class Job:
    """A request that has a row and its pages.

    Attributes:
      cached: The tokens of its prompt that it found in the cache.
      read: The tokens that the steps so far take into the cache, whether or not those have run.
    """

    request: Request
    row: int
    pages: list[int]
    keys: list[bytes]
    cached: int
    read: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def unread(self) -> int:
        """The tokens that it has for the next step. Its last is never read."""
        return max(len(self.request.tokens) - self.read, self.read + 1 < self.request.positions)


class Engine:
    """It is sized and compiled for `requests`, all of which must pass `Limits.check`."""

    def __init__(self, model: Model, limits: Limits, requests: Sequence[Request]) -> None:
        self._limits, self._pages = limits, Pages(limits.pages)
        # The state of linear attention after a prefix is not in its pages.
        self._shares = limits.shares_prefixes and not model.has(DeltaNet)
        self._waiting, self._running = deque[Request](), list[Job]()
        self._width = _table_width(requests)
        blank = _row(Request(()), [], self._width)
        self._rows, self._states = step.empty(model, limits.rows, limits.pages, blank)
        self._advance = partial(step.advance, model, **_options(requests))

    @staticmethod
    def lower(model: Model, limits: Limits, requests: Sequence[Request], bucket: int) -> Any:
        """Lowers one of an engine's steps from types alone, for compiling ahead of time."""
        blank, counts = (
            _row(Request(()), [], _table_width(requests)),
            np.zeros(limits.rows, np.int32),
        )
        types = step.empty.eval_shape(model, limits.rows, limits.pages, blank)
        return step.advance.lower(
            model, *types, counts, counts, bucket=bucket, **_options(requests)
        )

    def warm_up(self) -> None:
        """Compiles all that `run` will call."""
        nothing = np.zeros(self._limits.rows, np.int32)
        for bucket in self._limits.buckets:
            self._rows = step.assign(self._rows, 0, _row(Request(()), [], self._width))
            jax.block_until_ready(self._step(nothing, nothing, bucket))

    def run(self, requests: Sequence[Request]) -> Iterator[Job]:
        """Yields each job as it finishes. The next step is queued before the last one is read."""
        self._waiting.extend(requests)
        last = None
        while self._waiting or self._running:
            self._admit()
            previous, last = last, self._launch()
            if previous is not None:
                yield from self._collect(*previous)

    def _admit(self) -> None:
        """A request takes all its pages at once, so it waits for them and is never evicted."""
        while self._waiting and len(self._running) < self._limits.rows:
            request = self._waiting[0]
            keys = request.page_keys if self._shares else []
            # The last token is always read, since its logits are needed.
            usable = keys[: (len(request.tokens) - 1) // PAGE_SIZE]
            if (taken := self._pages.take(pages_for(request.positions), usable)) is None:
                return
            row = min(set(range(self._limits.rows)) - {job.row for job in self._running})
            pages, cached = taken[0], taken[1] * PAGE_SIZE
            self._running.append(Job(self._waiting.popleft(), row, pages, keys, cached, cached))
            self._rows = step.assign(self._rows, row, _row(request, pages, self._width))

    def _launch(self) -> tuple[list[Job], Any] | None:
        """Queues a step: a token for each row that decodes, and then chunks of prompts."""
        starts, counts = np.zeros((2, self._limits.rows), np.int32)
        room = self._limits.room(sum(job.unread for job in self._running))
        for job in sorted(self._running, key=lambda job: job.read < len(job.request.tokens)):
            count = min(job.unread, room)
            starts[job.row], counts[job.row], room = job.read, count, room - count
            for i in range(
                job.read // PAGE_SIZE, min((job.read + count) // PAGE_SIZE, len(job.keys))
            ):
                self._pages.publish(job.pages[i], job.keys[i])
            job.read += count
        if not counts.any():
            return None
        bucket = next(size for size in self._limits.buckets if size >= counts.sum())
        sampling = [x for x in self._running if counts[x.row] and x.read >= len(x.request.tokens)]
        return sampling, self._step(starts, counts, bucket)

    def _step(self, starts: np.ndarray, counts: np.ndarray, bucket: int) -> Any:
        arrays = self._rows, self._states, starts, counts
        self._rows, self._states, results = self._advance(*arrays, bucket=bucket)
        return results

    def _collect(self, jobs: list[Job], results: Any) -> Iterator[Job]:
        """A job that stopped has one more step in the queue, whose token is dropped."""
        tokens, logprobs = jax.device_get(results)
        for job in (job for job in jobs if job.finish_reason is None):
            request = job.request
            job.tokens.append(int(tokens[job.row]))
            if request.logprobs is not None:
                own, rank, values, ids = (x[job.row].tolist() for x in logprobs)
                top = [*zip(ids, values, strict=True)][: request.logprobs]
                job.logprobs.append({"logprob": own, "rank": rank, "top": top})
            if job.tokens[-1] in request.stop_tokens or len(job.tokens) == request.max_new_tokens:
                job.finish_reason = "stop" if job.tokens[-1] in request.stop_tokens else "length"
                self._running.remove(job)
                self._pages.release(job.pages)
                yield job


def _table_width(requests: Sequence[Request]) -> int:
    return pages_for(max(request.positions for request in requests))


def _options(requests: Sequence[Request]) -> dict[str, Any]:
    """A step leaves out what no request asks for."""
    top = max((x.logprobs for x in requests if x.logprobs is not None), default=None)
    return {"penalises": any(request.has_penalties for request in requests), "top": top}


def _row(request: Request, pages: Sequence[int], width: int) -> step.Rows:
    tokens, table = np.zeros(width * PAGE_SIZE, np.int32), np.full(width, -1, np.int32)
    tokens[: len(request.tokens)], table[: len(pages)] = request.tokens, pages
    dtypes = {"top_k": np.int32, "seed": np.uint32}
    settings = (
        np.array(getattr(request, x), dtypes.get(x, np.float32)) for x in step.Rows._fields[3:]
    )
    arrays: list[Any] = [tokens, table, np.int32(len(request.tokens)), *settings]
    return step.Rows(*arrays)
