"""The loader for MLA's latent cache, whose rows are the keys and begin with the values."""

from jax import Array

from pallas_ops.attention.kv.paged import PagedLoader
from pallas_ops.attention.kv.stream import Stream


class LatentLoader(PagedLoader):
    """One pipeline serves for both: a stage is awaited as K, and released as V."""

    @property
    def k(self) -> Stream:
        return _Keys(*self.caches[0])

    @property
    def v(self) -> Stream:
        return _Values(*self.caches[0])


class _Keys(Stream):
    def release(self, step: Array) -> None:
        """Keeps the stage, whose values are yet to be read."""


class _Values(Stream):
    def wait(self, step: Array) -> None:
        """The stage has already arrived, as keys."""
