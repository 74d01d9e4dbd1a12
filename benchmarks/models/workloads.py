"""The models, the tasks and the targets."""

from typing import NamedTuple

import numpy as np

from benchmarks.models.plain import Form
from benchmarks.models.tasks import Decode, Encode, Prefill, Programs
from benchmarks.models.weights import LLAMA_3_8B, MODERNBERT_BASE, QWEN3_30B_A3B, Shape
from benchmarks.moe import xla

PLAIN = "plain JAX"


class Workload(NamedTuple):
    """`target` is the speed-up wanted over the fastest form of plain JAX."""

    model: str
    label: str
    shape: Shape
    task: Decode | Prefill | Encode
    target: float | None = None

    def __str__(self) -> str:
        return f"{self.model} {self.label}"

    def programs(self) -> Programs:
        forms = {f"{PLAIN}, cuDNN": Form("cudnn"), f"{PLAIN}, XLA": Form("xla")}
        if self.shape.experts:
            forms[f"{PLAIN}, cuDNN and ragged_dot"] = Form("cudnn", xla.ragged_layer)
        return self.task.programs(self.shape, forms)


_MIXED = np.random.default_rng(0).permutation(np.linspace(32, 1024, 32).round().astype(int))

WORKLOADS = (
    Workload("llama", "decode, batch 1", LLAMA_3_8B, Decode(1, 1024), 1.1),
    Workload("llama", "decode, batch 16", LLAMA_3_8B, Decode(16, 1024), 1.1),
    Workload("llama", "decode, batch 1, int4", LLAMA_3_8B, Decode(1, 1024, int4=True), 2.2),
    Workload("llama", "decode, batch 16, int4", LLAMA_3_8B, Decode(16, 1024, int4=True)),
    Workload("qwen3", "decode, batch 16", QWEN3_30B_A3B, Decode(16, 1024), 1.3),
    Workload("qwen3", "prefill 4096", QWEN3_30B_A3B, Prefill(4096), 5),
    Workload("modernbert", "32 to 1024", MODERNBERT_BASE, Encode(tuple(_MIXED.tolist())), 2),
)
