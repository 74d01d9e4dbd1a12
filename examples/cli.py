"""What the scripts that run a decoder share: the model's options, and how they end on an error."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import jax

import pallas_ops as po
from examples import checkpoint, hub, lora, matrices, parallel
from examples.decoder import Model

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


def parser_for(description: str | None, default: str = SMALL) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument_group("the model").add_argument
    add("--model", help=f"Hugging Face name, or folder (default: {default})")
    add("--dtype", choices=hub.DTYPES, help="default: bf16 for kernels, else f32")
    add("--quantize", choices=matrices.FORMATS, help="round the layers' weights while loading")
    add("--quantize-input", action="store_true", help="round tokens to FP8 too, for FP8 layers")
    add("--adapter", type=Path, metavar="FOLDER", help="a LoRA adapter from finetune.py")
    add(
        "--implementation",
        choices=["pallas", "cuda", "xla", "interpret"],
        help="default: the fastest",
    )
    parallel.add_arguments(parser)
    return parser


def run(work: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    """Fills in `options.mesh` and `options.dtype`, and does the work under the options."""
    try:
        options.mesh = parallel.mesh_of(options)
        has_kernels = jax.default_backend() != "cpu" or options.implementation == "interpret"
        options.dtype = options.dtype or ("bf16" if has_kernels else "f32")
        # By default a GPU multiplies f32 matrices in TF32.
        precision = "highest" if options.dtype == "f32" else "default"
        with po.implementation(options.implementation), jax.default_matmul_precision(precision):
            work(options)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


def load(options: argparse.Namespace) -> tuple[Path, Model]:
    if options.adapter and options.mesh:
        raise ValueError("--adapter is for joined matrices, which --tensor-parallel keeps apart")
    adapter = options.adapter and lora.load(options.adapter)
    folder = checkpoint.locate(options.model or SMALL, options.quantize)
    model = checkpoint.load_model(folder, hub.DTYPES[options.dtype], options.quantize, options.mesh)
    model = checkpoint.in_w8a8(model) if options.quantize_input else model
    return folder, lora.apply(model, adapter) if adapter else model


def check_output(parser: argparse.ArgumentParser, out: Path, source: Path | None = None) -> None:
    if out.is_dir() or not out.parent.is_dir():
        parser.error(f"--out must be a file in a folder that exists, got {out}")
    if source and out.resolve() == source.resolve():
        parser.error("--out must not be the input file")
