"""Each task as a program on pallas-ops, and as one for each form of plain JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.models import plain, weights
from benchmarks.models.plain import Caches, Form
from benchmarks.models.weights import Draw, Shape
from benchmarks.runner import OURS
from examples import decoder, finetune, lora, modernbert
from examples.blocks.common import pages_for
from examples.blocks.delta_net import DeltaNet


class Program(NamedTuple):
    """`function(model, inputs, cache)` gives hidden states and the cache, which is donated.

    Attributes:
      comparable: The index of the states that every program of a task has in common.
    """

    function: Callable[[Any, Any, Any], tuple[Any, Any]]
    model: Any
    inputs: Any
    cache: Any = None
    comparable: Any = ...

    @property
    def arguments(self) -> tuple[Any, Any, Any]:
        return self.model, self.inputs, self.cache

    def jitted(self) -> Any:
        return jax.jit(self.function, donate_argnums=2)

    def bind(self, compiled: Any = None) -> Callable[[], Any]:
        """A call that can be repeated, on its own copy of the cache."""
        function = compiled or self.jitted()
        inputs, cache = jax.device_put(self.inputs), jax.tree.map(jnp.copy, self.cache)

        def call() -> Any:
            nonlocal cache
            states, cache = function(self.model, inputs, cache)
            return states

        return call

    def states(self, compiled: Any = None) -> np.ndarray:
        """Runs once, and returns the states that can be compared with another program's."""
        return np.asarray(self.bind(compiled)(), np.float32)[self.comparable]


Programs = dict[str, Program]
Forms = Mapping[str, Form]


def abstract(build: Callable[[], Programs]) -> Programs:
    """The programs with types for arguments, which take no memory."""
    programs: Programs = {}

    def arguments() -> Any:
        programs.update(build())
        return {name: program.arguments for name, program in programs.items()}

    types = jax.eval_shape(arguments)
    return {name: Program(program.function, *types[name]) for name, program in programs.items()}


@dataclass(frozen=True)
class Decode:
    """Greedy steps in a device loop, after `context` tokens whose keys and values are random."""

    batch: int
    context: int
    int4: bool = False
    steps: int = 32

    def programs(self, shape: Shape, forms: Forms) -> Programs:
        """Only first steps are comparable, since rounding may then pick another token."""
        own = weights.in_int4(weights.decoder(shape)) if self.int4 else weights.decoder(shape)
        floats = weights.in_floats(own) if forms else None
        caches, paged = _caches(own, self.batch, self.context + self.steps)
        inputs = _tokens(shape, self.batch, 1), self.context + np.arange(self.steps, dtype=np.int32)

        def extend(model: decoder.Model, tokens: Array, start: Array, cache: Any) -> Any:
            return decoder.extend(model, tokens, jnp.full(self.batch, start), cache)

        def in_plain_jax(form: Form) -> Callable[..., Any]:
            def decode(*arguments: Any) -> Any:
                with jax.default_matmul_precision("highest" if form.reduces else None):
                    return _greedy(partial(plain.forward, form), plain.logits, *arguments)

            return decode

        return {OURS: Program(partial(_greedy, extend, decoder.logits), own, inputs, paged, 0)} | {
            name: Program(in_plain_jax(form), floats, inputs, caches, 0)
            for name, form in forms.items()
        }


def _greedy(
    extend: Callable[..., Any],
    logits: Callable[..., Array],
    model: decoder.Model,
    inputs: Any,
    cache: Any,
) -> Any:
    def step(state: tuple[Array, Any], start: Array) -> tuple[tuple[Array, Any], Array]:
        hidden, cache = extend(model, state[0], start, state[1])
        return (lax.argmax(logits(model, hidden), 2, jnp.int32), cache), hidden

    tokens, starts = inputs
    (_, cache), states = lax.scan(step, (tokens, cache), starts)
    return states, cache


@dataclass(frozen=True)
class Prefill:
    """One prompt, written to a cache."""

    tokens: int
    steps = 1

    def programs(self, shape: Shape, forms: Forms) -> Programs:
        model, tokens = weights.decoder(shape), _tokens(shape, 1, self.tokens)
        floats, (caches, paged) = weights.in_floats(model), _caches(model, 1, self.tokens)
        packed = tokens[0], np.array([0, self.tokens], np.int32)

        def prefill(model: decoder.Model, inputs: tuple[Array, Array], cache: Any) -> Any:
            return decoder.prefill(model, *inputs, cache)

        def in_plain_jax(form: Form, model: decoder.Model, tokens: Array, caches: Caches) -> Any:
            return plain.forward(form, model, tokens, None, caches)

        return {OURS: Program(prefill, model, packed, paged)} | {
            name: Program(partial(in_plain_jax, form), floats, tokens, caches, 0)
            for name, form in forms.items()
        }


@dataclass(frozen=True)
class Finetune:
    """The gradient of a LoRA adapter over int4. The texts are equal, so plain JAX pads nothing."""

    texts: int
    length: int
    steps = 1

    def programs(self, shape: Shape, forms: Forms) -> Programs:
        floats = weights.in_floats(own := weights.in_int4(weights.decoder(shape)))
        tokens = _tokens(shape, self.texts, self.length + 1)
        adapter = jax.tree.map(lambda x: x + 0.01, lora.initial(jax.random.key(0), floats, 8))
        batch = tokens[:, :-1], tokens[:, 1:]
        packed = (
            *(x.ravel() for x in batch),
            np.arange(self.texts + 1, dtype=np.int32) * self.length,
        )

        def gradient(loss: Callable[..., Array], model: Any, inputs: Any, _: None) -> Any:
            """Returns the gradients of the `down` matrices, as rows."""
            d = jax.grad(loss)(inputs[0], model, *inputs[1])
            return jnp.stack([x.ravel() for name, x in d.items() if name.endswith("down")]), None

        def plain_loss(form: Form, adapter: Any, model: Any, *batch: Array) -> Array:
            return plain.surprise(form, lora.apply(model, adapter), *batch)

        return {OURS: Program(partial(gradient, finetune.loss), own, (adapter, packed))} | {
            name: Program(partial(gradient, partial(plain_loss, form)), floats, (adapter, batch))
            for name, form in forms.items()
        }


@dataclass(frozen=True)
class Encode:
    """We pack the texts end to end. Plain JAX pads them, or packs them outside attention."""

    lengths: tuple[int, ...]
    steps = 1

    def programs(self, shape: Shape, forms: Forms) -> Programs:
        model, lengths = weights.encoder(shape), np.array(self.lengths, np.int32)
        tokens = _tokens(shape, len(lengths), max(self.lengths))
        is_real = np.arange(max(lengths)) < lengths[:, None]
        packed = tokens[is_real], np.cumsum([0, *lengths], dtype=np.int32)

        def uncached(encode: Callable[..., Array]) -> Callable[..., Any]:
            return lambda model, inputs, _: (encode(model, *inputs), None)

        def in_plain_jax(form: Form) -> Program:
            if form.packs:
                encode = partial(plain.encode_packed, form, max(self.lengths))
                return Program(uncached(encode), model, packed)
            encode = partial(plain.encode, form)
            return Program(uncached(encode), model, (tokens, lengths), None, is_real)

        ours = Program(uncached(modernbert.encode), model, packed)
        return {OURS: ours} | {name: in_plain_jax(form) for name, form in forms.items()}


def _tokens(shape: Shape, *size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(shape.vocabulary, size=size, dtype=np.int32)


def _caches(model: decoder.Model, sequences: int, positions: int) -> tuple[Caches, decoder.KVCache]:
    """Random states for plain JAX, and the same with pages in a random order."""
    draw, pages = Draw(model.embedding.dtype, seed=1), sequences * pages_for(positions)
    table, flat, paged = np.random.default_rng(0).permutation(pages), [], []
    for layer in model.layers:
        shapes = layer.mixer.state_shapes(model.config, pages, sequences)
        state = tuple(
            draw.normal(*x.shape).astype(x.dtype or model.embedding.dtype) for x in shapes
        )
        paged.append(state)
        if not isinstance(layer.mixer, DeltaNet):
            state = tuple(x[table].reshape(sequences, -1, *x.shape[2:]) for x in state)
        flat.append(state)
    return flat, decoder.KVCache(paged, jnp.asarray(table.reshape(sequences, -1), jnp.int32))
