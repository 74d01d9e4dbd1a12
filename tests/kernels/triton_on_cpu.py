"""Checks the Triton attention kernel in Triton's interpreter, on NumPy arrays.

It runs as a program, since `TRITON_INTERPRET=1` must be set before Triton is imported.
"""

from functools import partial

import jax_triton
import numpy as np
from triton.runtime.interpreter import GridExecutor

import pallas_ops as po
from pallas_ops.attention import fwd_triton
from pallas_ops.attention import packed as packed_problem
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
    run = partial(packed_problem.varlen_attention, fwd_triton.attend)
    for window, rotary, softcap, key_offsets, sinks in [
        ((None, 0), 0, None, None, None),
        ((70, 9), 16, None, None, None),
        ((None, 0), 0, 3.0, np.int32([0, 150, 160, 230]), np.float32([4, -1])),
    ]:
        case = Case(
            po.varlen_attention, "", lambda n, r=rotary: packed(n, (2, 1), 24, F32, rotary=r)
        )
        inputs = {"rope_cache": None} | case.draw(230) | {"cu_seqlens": np.int32([0, 9, 9, 220])}
        inputs |= {"cu_seqlens_k": key_offsets, "sinks": sinks}
        options = {"window": window, "scale": 0.4, "out_dtype": F32, "return_lse": True}
        got = run(**inputs, **options, softcap=softcap)
        want = po.varlen_attention(**inputs, **options, softcap=softcap, implementation="xla")
        assert case.error(tuple(got), tuple(want)) <= 1


if __name__ == "__main__":
    main()
