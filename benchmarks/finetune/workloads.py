"""A LoRA step over a model in int4, beside plain JAX in bf16."""

from benchmarks.models.tasks import Finetune
from benchmarks.models.weights import LLAMA_3_8B
from benchmarks.models.workloads import ModelWorkload

WORKLOADS = (
    ModelWorkload("llama", "LoRA, 8 x 1024", LLAMA_3_8B, Finetune(8, 1024), 0.95, tolerance=0.02),
)
