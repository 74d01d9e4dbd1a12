"""`examples/finetune.py`, and its adapter in `generate.py`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import checkpoint, finetune, lora
from tests import transformers_oracle as oracle
from tests.examples.tiny_model import run
from tests.support import GOLDEN, relative_error


def test_the_model_learns_to_go_backwards(folder, capsys):
    (folder / "text").write_bytes(b"\xef\xbb\xbfe d c b a\r\n \r\ng f e d\r\n")
    arguments = [str(folder / "text"), "--model", str(folder), "--tokens", "16", "--out"]
    finetune.main([*arguments, str(folder / "lora"), "--steps", "150", "--learning-rate", "0.02"])
    first, last = (float(x) for x in capsys.readouterr().out.split() if x[0].isdigit())
    assert last < first / 4
    run(folder, "--quantize", "int4", "--adapter", str(folder / "lora"), "--prompt", "e d ")
    assert "e d c b a" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="is no adapter"):
        finetune.main([*arguments, str(folder)])
    with pytest.raises(ValueError, match="the adapter is for another model"):
        lora.apply(
            checkpoint.load_model(GOLDEN / "models" / "qwen2", jnp.float32),
            lora.load(folder / "lora"),
        )


def test_a_pass_over_the_texts_has_each_pair_of_tokens_once():
    texts = [list(range(10 * i, 10 * i + n)) for i, n in enumerate([2, 9, 5, 4, 7])]
    pairs = []
    for inputs, targets, offsets in itertools.islice(finetune.batches(texts, 8, seed=0), 5):
        assert (targets >= 0).sum() == offsets[-1]
        pairs += zip(inputs[: offsets[-1]], targets, strict=False)
    assert sorted(pairs[:22]) == [pair for text in texts for pair in itertools.pairwise(text)]


def test_the_gradients_are_pytorch_s():
    model, want = (
        checkpoint.load_model(oracle.LORA_MODEL, jnp.float32),
        np.load(oracle.LORA_RECORDING),
    )
    batch = next(
        finetune.batches(oracle.LORA_TEXTS, sum(len(x) - 1 for x in oracle.LORA_TEXTS) + 3, 0)
    )
    value, got = jax.jit(jax.value_and_grad(finetune.loss))(oracle.lora_adapter(), model, *batch)
    assert value == pytest.approx(want["loss"], rel=1e-5)
    assert max(relative_error(got[name], want[name]) for name in got) < 1e-4
