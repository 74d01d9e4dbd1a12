"""The library copes with the settings and the devices of the process that it is in."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import make_single_device_sharding

import pallas_ops as po

CACHE_KEY = """
import sys, jax, numpy as np, pallas_ops as po
from tests.compile.cards import cards

jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
from jax._src import compiler

mesh = jax.sharding.Mesh(cards(9, 0), "x")
rows = jax.ShapeDtypeStruct((64, 256), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
lowered = jax.jit(lambda x: po.silu_and_mul(x, implementation="pallas")).lower(rows)
assert "CustomSPMDPartitioning" in lowered.as_text()
options, backend = compiler.get_compile_options(1, 4), jax.devices()[0].client
print(compiler._get_cache_key(options, backend, lowered.compiler_ir(), np.array(jax.devices())))
"""


def run(code, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    environment.pop("PJRT_NPROC", None)
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout


@pytest.mark.parametrize("value", ["auto", "", "2"])
def test_any_nproc_imports_and_leaves_the_interpreter_its_threads(value):
    assert (
        run("import pallas_ops, os; print(os.environ.get('PJRT_NPROC', 10))", NPROC=value)
        == b"10\n"
    )


@pytest.mark.compile
def test_the_arrays_card_decides_and_not_the_default_device(gpus):
    def on(*capability):
        sharding = make_single_device_sharding(gpus(*capability)[0])
        return jax.ShapeDtypeStruct((256, 256), jnp.bfloat16, sharding=sharding)

    product = partial(po.linear, implementation="pallas:sm90")
    assert "mosaic_gpu" in jax.jit(product).lower(on(9, 0), on(9, 0)).as_text()
    with pytest.raises(ValueError, match=r"Hopper.*this GPU has 8\.0"):
        jax.jit(product).lower(on(8, 0), on(8, 0))


@pytest.mark.compile
@pytest.mark.usefixtures("gpus")
def test_the_documented_setting_gives_a_sharded_program_the_same_cache_key():
    assert run(CACHE_KEY) == run(CACHE_KEY)
