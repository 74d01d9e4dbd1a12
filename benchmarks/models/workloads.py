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

from benchmarks import timing
from benchmarks.baseline import called_as_today
from benchmarks.models.families import DEEPSEEK_V3, GPT_OSS_20B, QWEN35_35B_A3B, GptOss
from benchmarks.models.plain import Form
from benchmarks.models.tasks import Decode, Encode, Finetune, Prefill, Program, Programs, abstract
from benchmarks.models.weights import LLAMA_3_8B, MODERNBERT_BASE, QWEN3_30B_A3B, Shape, decoder
from benchmarks.moe import xla
from benchmarks.ops import COPY
from benchmarks.runner import BASELINE, OURS, Calls

PLAIN = "plain JAX"
_SHALLOW, _CHECKED_LAYERS, _TOLERANCE = "shallow ", 2, 0.01
_SLOW = ("ragged_dot", "padded 1.25x", "padded 4x"), ("ragged_dot", "dense", "padded 4x")
"""The forms of experts that are never the fastest here, in a decoding step and on a prompt."""


@dataclass(frozen=True)
class ModelWorkload:
    """A task for a model. See `runner.Workload`. Its first two layers are what is checked."""

    subject: str
    label: str
    shape: Shape
    task: Decode | Prefill | Encode | Finetune
    speedup: float | None = None
    tolerance: float = _TOLERANCE
    share_of_copy: float | None = None
    clock = timing.QUEUED

    def __str__(self) -> str:
        return f"{self.subject} {self.label}"

    @property
    def steps(self) -> int:
        return self.task.steps

    @property
    def targets(self) -> dict[str, float]:
        wanted = {PLAIN: self.speedup, COPY: self.share_of_copy}
        return {name: target for name, target in wanted.items() if target}

    @property
    def bytes_moved(self) -> int | None:
        """The weights that one token reads."""
        if self.share_of_copy is None:
            return None
        model = jax.eval_shape(partial(decoder, self.shape))
        share = self.shape.experts_per_token / (self.shape.experts or 1)
        arrays = jax.tree.leaves((model.layers, model.unembedding))
        return round(sum(x.size * x.dtype.itemsize * (share if x.ndim == 3 else 1) for x in arrays))

    def forms(self) -> dict[str, Form]:
        forms = {"cuDNN": Form("cudnn"), "XLA": Form("xla")}
        if isinstance(self.task, Encode):
            forms["packed"] = Form("cudnn", packs=True)
        elif isinstance(self.task, Finetune):
            del forms["XLA"]
        elif isinstance(self.shape, GptOss):
            del forms["cuDNN"]
        elif self.shape.experts:
            tokens = self.task.batch if isinstance(self.task, Decode) else self.task.tokens
            forms = {name: Form("cudnn", layer) for name, layer in xla.layers(tokens).items()}
            forms = {name: form for name, form in forms.items() if name not in _SLOW[tokens > 32]}
        if isinstance(self.task, Decode) and self.task.batch == 1:
            name, form = next(iter(forms.items()))
            forms[f"{name}, reductions"] = form._replace(reduces=True)
        return {f"{PLAIN}, {name}": form for name, form in forms.items()}

    def programs(self, baseline: ModuleType | None) -> dict[str, Callable[[], Any]]:
        whole, shallow = (abstract(partial(self._build, x)) for x in (self.shape, self._shallow))
        programs = whole | {_SHALLOW + name: program for name, program in shallow.items()}
        lowerings = {name: partial(_lower, program) for name, program in programs.items()}
        if baseline and not self.shape.experts and not isinstance(self.task, Finetune):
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

    names = called_as_today(library)

    def function(model: Any, inputs: Any, cache: Any) -> Any:
        with ExitStack() as patches:
            for name, module in list(sys.modules.items()):
                if name.startswith("examples.") and hasattr(module, "po"):
                    patches.enter_context(mock.patch.object(module, "po", names))
            return program.function(model, inputs, cache)

    return program._replace(function=function)


_MIXED = np.random.default_rng(0).permutation(np.linspace(32, 1024, 32).round().astype(int))
_DEEPSEEK_W8A8 = replace(DEEPSEEK_V3, quantizes_input=True)

WORKLOADS = (
    ModelWorkload("llama", "decode, batch 1", LLAMA_3_8B, Decode(1, 1024), 1.1),
    ModelWorkload("llama", "decode, batch 16", LLAMA_3_8B, Decode(16, 1024), 1.1),
    ModelWorkload("llama", "decode, batch 1, int4", LLAMA_3_8B, Decode(1, 1024, int4=True), 2.8),
    ModelWorkload("llama", "decode, batch 16, int4", LLAMA_3_8B, Decode(16, 1024, int4=True)),
    ModelWorkload("qwen3", "decode, batch 16", QWEN3_30B_A3B, Decode(16, 1024), 1.3),
    ModelWorkload("qwen3", "prefill 4096", QWEN3_30B_A3B, Prefill(4096), 5),
    ModelWorkload("gpt-oss", "decode, batch 1", GPT_OSS_20B, Decode(1, 1024), share_of_copy=0.65),
    ModelWorkload("deepseek", "decode, batch 32", DEEPSEEK_V3, Decode(32, 4096), 2),
    ModelWorkload("deepseek", "prefill 4096", DEEPSEEK_V3, Prefill(4096), 2),
    ModelWorkload(
        "deepseek", "prefill 4096, W8A8", _DEEPSEEK_W8A8, Prefill(4096), 2, tolerance=0.1
    ),
    ModelWorkload("qwen3.5", "decode, batch 32", QWEN35_35B_A3B, Decode(32, 4096), 2),
    ModelWorkload("qwen3.5", "prefill 4096", QWEN35_35B_A3B, Prefill(4096), 2),
    ModelWorkload("modernbert", "32 to 1024", MODERNBERT_BASE, Encode(tuple(_MIXED.tolist())), 2),
)
