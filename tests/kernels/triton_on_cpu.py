"""Checks the Triton attention kernel in Triton's interpreter, on NumPy arrays.

It runs as a program, since `TRITON_INTERPRET=1` must be set before Triton is imported.
"""

import jax_triton
import numpy as np
from triton.runtime.interpreter import GridExecutor

import pallas_ops as po
from pallas_ops.attention import fwd_triton
from pallas_ops.attention.cases import packed
from pallas_ops.check.case import F32, Case


class Pointer:
    def __init__(self, array):
        self.array = np.ascontiguousarray(array)
        self.dtype = self.array.dtype

    def data_ptr(self):
        return self.array.ctypes.data


def interpreted_call(*arrays, kernel, out_type, grid, **options):
    results = [Pointer(np.full(t.shape, np.nan, t.dtype)) for t in out_type]
    kernel[(grid,)](*map(Pointer, arrays), *results, **options)
    return [result.array for result in results]


def main():
    jax_triton.triton_call = interpreted_call
    GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    for window, rotary in [((None, 0), 0), ((70, 9), 16)]:
        case = Case(
            po.varlen_attention, "", lambda n, r=rotary: packed(n, (2, 1), 24, F32, rotary=r)
        )
        inputs = {"rope_cache": None} | case.draw(230) | {"cu_seqlens": np.int32([0, 9, 9, 220])}
        options = {"window": window, "scale": 0.4, "out_dtype": F32, "return_lse": True}
        got = fwd_triton.varlen_attention(**inputs, **options)
        want = po.varlen_attention(**inputs, **options, implementation="xla")
        assert case.error(tuple(got), tuple(want)) <= 1


if __name__ == "__main__":
    main()
