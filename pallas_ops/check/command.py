"""`python -m pallas_ops check`."""

from collections.abc import Sequence

import jax

import pallas_ops as po
from pallas_ops.check.case import Case

# All are odd, so that the last tile is ragged. The interpreter takes milliseconds a block.
ROWS = {"pallas": 133, "cuda": 133, "triton": 133, "interpret": 5}


def kernel_error(case: Case, implementation: str, rows: int) -> float:
    """How far the kernel is from the reference, as a fraction of the tolerance."""
    inputs = case.draw(rows)
    got, want = (jax.jit(case.function(name))(inputs) for name in (implementation, "xla"))
    return case.error(got, want)


def check(cases: Sequence[Case]) -> bool:
    """Prints a row for each case as it finishes, and returns whether none failed."""
    device = jax.devices()[0]
    has_gpu = device.platform == "gpu"
    how = "compiled" if has_gpu else "interpreted, since JAX sees no GPU"
    print(
        f"pallas-ops {po.__version__}, JAX {jax.__version__}, {device.device_kind}: kernels {how}\n"
    )

    line = f"{{:{max(len(str(case)) for case in cases)}}}  {{:>17}}  {{}}".format
    print(line("case", "error / tolerance", "result"))
    verdicts = []
    for case in cases:
        measured, verdict = _run(case, case.kernel if has_gpu else "interpret")
        print(line(str(case), measured, verdict), flush=True)
        verdicts.append(verdict.partition(":")[0])
    passed, skipped = verdicts.count("ok"), verdicts.count("skipped")
    failed = len(cases) - passed - skipped
    print(f"\n{passed} passed, {failed} failed, {skipped} skipped")
    return not failed


def _run(case: Case, implementation: str) -> tuple[str, str]:
    if implementation == "interpret" and case.kernel != "pallas":
        return "", f"skipped: a {case.kernel} kernel needs a GPU"
    rows = ROWS[implementation]
    try:
        [decision] = po.explain(case.function(None), case.types(rows))
        if decision.is_fallback:
            return "", f"skipped: {decision.reason}"
        worst = kernel_error(case, implementation, rows)
    except Exception as failure:  # One kernel that fails to build must not hide the others.
        return "", f"ERROR: {type(failure).__name__}: {failure}"
    return f"{worst:.2f}", "ok" if worst <= 1 else "MISMATCH"
