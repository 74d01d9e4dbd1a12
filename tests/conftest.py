"""Set-up for the four kinds of test, which are markers: reference, interpret, compile and gpu."""

import functools
import gc
import importlib.util
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the GPU.
# XLA otherwise spends most of the gpu tests' time tuning the references' matmuls.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
os.environ.setdefault("PALLAS_OPS_CACHE", str(Path(__file__).parents[1] / "build" / "cuda"))

import jax
import pytest
from hypothesis import HealthCheck, settings

import pallas_ops as po
from pallas_ops.check.case import Case
from pallas_ops.runtime import gpu, primitive
from pallas_ops.runtime.choice import UnavailableError
from tests.compile.cards import cards
from tests.support import has_sm80

gc.set_threshold(100_000)  # Tracing makes many objects, and JAX's caches keep them.
jax.config.update("jax_num_cpu_devices", 4)
HAS_GPU = jax.default_backend() == "gpu"
if not HAS_GPU:  # Most tests take longer to compile than to run. Only LLVM's passes are left out.
    jax.config.update("jax_disable_most_optimizations", True)

if HAS_GPU and importlib.util.find_spec("jax_triton"):
    from triton.backends.nvidia import driver

    vars(driver).setdefault("TMA_TF32", 11)  # All that jax-triton lacks to run on Triton 3.6.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_REFERENCES = [
    pytest.param("xla", marks=pytest.mark.reference),
    pytest.param("xla", marks=pytest.mark.gpu, id="xla_on_gpu"),
]
_KERNELS = {
    "pallas": [
        pytest.param("interpret", marks=pytest.mark.interpret),
        pytest.param("pallas", marks=pytest.mark.gpu),
    ],
    "triton": [pytest.param("triton", marks=pytest.mark.gpu)],
    "cuda": [pytest.param("cuda", marks=pytest.mark.gpu)],
}
_KERNELS["pallas and sm80"] = [
    *_KERNELS["pallas"],
    pytest.param("interpret:sm80", marks=[pytest.mark.interpret, pytest.mark.slow]),
    pytest.param("pallas:sm80", marks=pytest.mark.gpu),
]
_EVERY_KERNEL = [*_KERNELS["pallas and sm80"], *_KERNELS["triton"], *_KERNELS["cuda"]]


def pytest_itemcollected(item):
    is_slow = getattr(item.module, "IS_SLOW_TO_INTERPRET", False)
    if item.get_closest_marker("interpret") and (
        is_slow or item.get_closest_marker("slow_to_interpret")
    ):
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(items):
    """A test runs on the kind of kernel that its `case` has, or else its module's `KERNEL`."""

    def applies(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        kind = getattr(item.module, "KERNEL", "pallas")
        if isinstance(case := given.get("case"), Case):
            kind = "pallas and sm80" if has_sm80(case) else case.kernel
        name = given.get("kernel") or given.get("implementation")
        return name not in {k.values[0] for k in _EVERY_KERNEL if k not in _KERNELS[kind]}

    items[:] = filter(applies, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A gpu test skips if its kernel is for another card, or needs what is not installed."""
    try:
        return (yield)
    except (UnavailableError, po.FallbackWarning) as error:
        is_absent = isinstance(error, UnavailableError) or "the triton extra" in str(error)
        if is_absent and item.get_closest_marker("gpu"):
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True)
def _on_the_cpu_unless_marked_gpu(request):
    with jax.default_device(
        None if request.node.get_closest_marker("gpu") else jax.devices("cpu")[0]
    ):
        yield


@pytest.fixture(autouse=True)
def _sm80_as_on_the_least_card(request, monkeypatch):
    """An `mma.sync` kernel gets 99 KiB, and unless marked, only Ampere's instructions."""
    run, least = primitive._run_kernel, (12, 0) if "has_tma" in request.keywords else (8, 6)

    def run_kernel(kernel, call, *flat):
        is_named = (call.implementation or "").endswith(":sm80") and kernel.kind == "pallas"
        with gpu.assumed_capability(least if is_named else gpu.assumed_capability.value):
            return run(kernel, call, *flat)

    monkeypatch.setattr(primitive, "_run_kernel", run_kernel)


@pytest.fixture(autouse=True)
def _references_promote_nothing(request):
    """Users may forbid implicit promotion, so the references are tested with it forbidden."""
    marks = {mark.name for mark in request.node.iter_markers()}
    is_strict = "reference" in marks and "promotes" not in marks
    with (
        jax.numpy_rank_promotion("raise" if is_strict else "allow"),
        jax.numpy_dtype_promotion("strict" if is_strict else "standard"),
    ):
        yield


@pytest.fixture(autouse=True, scope="module")
def _room_for_more_programs():
    """Each cached CPU program holds memory maps, and XLA crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _no_races(capsys):
    """The interpreter reports a race by printing."""
    yield
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.fixture(params=_EVERY_KERNEL)
def kernel(request):
    """The kernel, interpreted and on the GPU. Named, it either runs or raises."""
    return request.param


@pytest.fixture(params=[*_REFERENCES, *_EVERY_KERNEL])
def implementation(request):
    return request.param


@pytest.fixture(scope="session")
def gpus():
    """`gpus(major, minor)` is four GPUs that can be compiled for, though they are not there."""
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs jax-cuda13-plugin and jax-cuda13-pjrt")
    with_capability = functools.cache(cards)
    # The plugin assembles for the architecture of its first kernel ever after, so that is Hopper.
    sharding = jax.sharding.make_single_device_sharding(with_capability(9, 0)[0])
    first = jax.jit(functools.partial(po.bias_act, implementation="pallas"))
    first.lower(jax.ShapeDtypeStruct((128,), "float32", sharding=sharding)).compile()
    return with_capability


@pytest.fixture(scope="session")
def h100s(gpus):
    return gpus(9, 0)
