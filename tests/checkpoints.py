"""Writing layers as GPTQ and AWQ do, with no help from the library."""

from typing import NamedTuple

import numpy as np


class Layer(NamedTuple):
    codes: np.ndarray
    zeros: np.ndarray
    scales: np.ndarray
    groups: np.ndarray

    def values(self):
        return np.float32((self.codes - self.zeros[self.groups]) * self.scales[self.groups])


def random_layer(rows, columns, bits, group_size, shuffles=False, seed=0):
    rng, groups = np.random.default_rng(seed), np.arange(rows) // group_size
    by_group = groups[-1] + 1, columns
    return Layer(
        codes=rng.integers(2**bits, size=(rows, columns)),
        zeros=rng.integers(2**bits, size=by_group),
        scales=np.float16(rng.uniform(0.1, 0.3, by_group) / 2**bits),
        groups=rng.permutation(groups) if shuffles else groups,
    )


def gptq_tensors(layer, bits, checkpoint_format):
    ones = np.int32({4: 0x11111111, 8: 0x01010101}[bits])
    return {
        "qweight": _pack(layer.codes.T, bits).T.copy(),
        "qzeros": _pack(layer.zeros, bits) - ones * (checkpoint_format == "gptq"),
        "scales": layer.scales,
        "g_idx": np.int32(layer.groups),
    }


def awq_tensors(layer):
    def pack(fields):
        evens_first = fields.reshape(len(fields), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return _pack(evens_first.reshape(fields.shape), 4)

    return {"qweight": pack(layer.codes), "qzeros": pack(layer.zeros), "scales": layer.scales}


def _pack(fields, bits):
    words = fields.reshape(len(fields), -1, 32 // bits) << np.arange(0, 32, bits)
    return words.sum(-1).astype(np.uint32).view(np.int32)
