"""Whole models, beside the same ones in plain JAX."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import jax
import numpy as np

import pallas_ops as po
from benchmarks import timing
from benchmarks.models.plain import Form
from benchmarks.models.tasks import Decode, Encode, Finetune, Prefill, Program, Programs, abstract
from benchmarks.models.weights import LLAMA_3_8B, MODERNBERT_BASE, QWEN3_30B_A3B, Shape
from benchmarks.moe import xla
from benchmarks.runner import BASELINE, OURS, Calls

PLAIN = "plain JAX"
_SHALLOW, _CHECKED_LAYERS, _TOLERANCE = "shallow ", 2, 0.01


@dataclass(frozen=True)
class ModelWorkload:
    """A task for a model. See `runner.Workload`. Its first two layers are what is checked."""

    subject: str
    label: str
    shape: Shape
    task: Decode | Prefill | Encode | Finetune
    speedup: float | None = None
    tolerance: float = _TOLERANCE
    clock = timing.QUEUED
    bytes_moved = None

    def __str__(self) -> str:
        return f"{self.subject} {self.label}"

    @property
    def steps(self) -> int:
        return self.task.steps

    @property
    def targets(self) -> dict[str, float]:
        return {PLAIN: self.speedup} if self.speedup else {}

    def forms(self) -> dict[str, Form]:
        forms = {"cuDNN": Form("cudnn"), "XLA": Form("xla")}
        if isinstance(self.task, Encode):
            forms["packed"] = Form("cudnn", packs=True)
        elif isinstance(self.task, Finetune):
            del forms["XLA"]
        elif self.shape.experts:
            tokens = self.task.batch if isinstance(self.task, Decode) else self.task.tokens
            forms = {name: Form("cudnn", layer) for name, layer in xla.layers(tokens).items()}
        return {f"{PLAIN}, {name}": form for name, form in forms.items()}

    def programs(self, baseline: ModuleType | None) -> dict[str, Callable[[], Any]]:
        whole, shallow = (abstract(partial(self._build, x)) for x in (self.shape, self._shallow))
        programs = whole | {_SHALLOW + name: program for name, program in shallow.items()}
        lowerings = {name: partial(_lower, program) for name, program in programs.items()}
        if baseline and not isinstance(self.task, Finetune):
            lowerings[BASELINE] = partial(_lower, _on(baseline, whole[OURS]))
        return dict(lowerings)

    def calls(self, compiled: Mapping[str, Any], *, only_ours: bool = False) -> Calls:
        programs = self.task.programs(self.shape, {} if only_ours else self.forms())
        programs |= {} if only_ours else {BASELINE: programs[OURS]}
        return {name: x.bind(compiled[name]) for name, x in programs.items() if name in compiled}

    def checker(self, compiled: Mapping[str, Any], calls: Calls) -> Callable[[str], None]:
        programs = self._build(self._shallow)

        def states(name: str) -> np.ndarray:
            return programs[name].states(compiled[_SHALLOW + name])

        def check(name: str) -> None:
            if name not in (OURS, BASELINE):
                check_agreement(name, states(OURS), states(name), self.tolerance)

        return check

    @property
    def _shallow(self) -> Shape:
        return replace(self.shape, layers=_CHECKED_LAYERS)

    def _build(self, shape: Shape) -> Programs:
        return self.task.programs(shape, self.forms())


def check_agreement(
    name: str, ours: np.ndarray, theirs: np.ndarray, tolerance: float = _TOLERANCE
) -> None:
    """Compares by the median token, since rounding sends a few to other experts."""
    errors = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
    if not (error := np.median(errors)) < tolerance:
        raise RuntimeError(f"{OURS} and {name} differ by {error:.1%}")


def _lower(program: Program) -> Any:
    return program.jitted().lower(*program.arguments)


def _on(library: ModuleType, program: Program) -> Program:
    """Returns the same program, with the examples calling another version of the library."""

    def is_marlin(x: Any) -> bool:
        return isinstance(x, po.MarlinWeight)

    def function(model: Any, inputs: Any, cache: Any) -> Any:
        model = jax.tree.map(
            lambda x: library.MarlinWeight(**vars(x)) if is_marlin(x) else x,
            model,
            is_leaf=is_marlin,
        )
        with ExitStack() as patches:
            for name, module in list(sys.modules.items()):
                if name.startswith("examples.") and hasattr(module, "po"):
                    patches.enter_context(mock.patch.object(module, "po", library))
            return program.function(model, inputs, cache)

    return program._replace(function=function)


_MIXED = np.random.default_rng(0).permutation(np.linspace(32, 1024, 32).round().astype(int))

WORKLOADS = (
    ModelWorkload("llama", "decode, batch 1", LLAMA_3_8B, Decode(1, 1024), 1.1),
    ModelWorkload("llama", "decode, batch 16", LLAMA_3_8B, Decode(16, 1024), 1.1),
    ModelWorkload("llama", "decode, batch 1, int4", LLAMA_3_8B, Decode(1, 1024, int4=True), 2.8),
    ModelWorkload("llama", "decode, batch 16, int4", LLAMA_3_8B, Decode(16, 1024, int4=True)),
    ModelWorkload("qwen3", "decode, batch 16", QWEN3_30B_A3B, Decode(16, 1024), 1.3),
    ModelWorkload("qwen3", "prefill 4096", QWEN3_30B_A3B, Prefill(4096), 5),
    ModelWorkload("modernbert", "32 to 1024", MODERNBERT_BASE, Encode(tuple(_MIXED.tolist())), 2),
)
