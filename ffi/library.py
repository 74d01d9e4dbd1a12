"""One CUDA source file, as the kernels of an op see it."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
from jax import Array

from pallas_ops.ffi import cache, compiler
from pallas_ops.ffi.compiler import BuildError
from pallas_ops.runtime import Kernel, compat, gpu
from pallas_ops.runtime.op import Objection

SOURCES = Path(__file__).parent / "cuda"


def architecture_of(capability: gpu.Capability) -> str:
    return "sm_90a" if capability == gpu.HOPPER else gpu.architecture_name(capability)


def default_architecture() -> str:
    return architecture_of(gpu.compute_capability())


@dataclass(frozen=True, eq=False)
class Library:
    """The handlers in `source`, for the default device. Their symbols start with `pallas_ops_`."""

    source: Path
    _failures: dict[str, str] = field(default_factory=dict)

    def kernel(self, run: Callable[..., Any], refuses: Objection = lambda *_, **__: None) -> Kernel:
        """Declares `run`, a function with a reference's signature that uses `call`."""
        return Kernel(
            "cuda",
            run,
            refuses=lambda *arrays, **options: refuses(*arrays, **options) or self._failure(),
            load=self._load,
            missing=self._missing_compiler,
        )

    def call(
        self,
        handler: str,
        results: Sequence[jax.ShapeDtypeStruct],
        *operands: Array,
        aliases: Mapping[int, int] | None = None,
        **attributes: Any,
    ) -> Sequence[Array]:
        """Calls a handler. `aliases` maps operands to the results that overwrite them."""
        target = _register(self.source, default_architecture(), handler)
        call = jax.ffi.ffi_call(target, results, input_output_aliases=dict(aliases or {}))
        return call(*(compat.unsliced(operands) if aliases else operands), **attributes)

    def _missing_compiler(self) -> str | None:
        try:
            if not cache.is_built(self.source, default_architecture()):
                compiler.find_nvcc()
        except BuildError as error:
            return str(error)
        return None

    def _failure(self) -> str | None:
        """Why an earlier build for this GPU failed, so that it is not tried again."""
        return self._failures.get(default_architecture())

    def _load(self) -> str | None:
        try:
            _open(self.source, default_architecture())
        except BuildError as error:
            self._failures[default_architecture()] = str(error)
        return self._failure()


@functools.cache
def _open(source: Path, architecture: str) -> ctypes.CDLL:
    library = cache.build(source, architecture)
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(f"{error}. Delete {library} to have it built again") from error


@functools.cache
def _register(source: Path, architecture: str, handler: str) -> str:
    symbol = f"pallas_ops_{handler}"
    function = getattr(_open(source, architecture), symbol)
    target = f"{symbol}_{cache.path_of(source, architecture).stem}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(function), platform="CUDA")
    return target
