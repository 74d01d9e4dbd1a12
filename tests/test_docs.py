"""The docs say what the code does."""

import inspect
import re
from pathlib import Path

import pytest

import pallas_ops as po
from benchmarks.report import PAGE, updated_page
from benchmarks.suites import SUITES
from pallas_ops.check.cases import CASES

ROOT = Path(__file__).parents[1]
API_PAGES = (
    "api.md",
    "attention.md",
    "checkpoints.md",
    "linear-attention.md",
    "sampling.md",
    "formats.md",
    "sharding.md",
    "moe.md",
    "ternary.md",
)


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{page}" for page in API_PAGES), "docs/adding-an-op.md"]
)
def test_the_python_blocks_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "__main__"})


@pytest.mark.parametrize("name", po.__all__)
def test_the_api_page_has_every_name_and_argument(name):
    page = "".join((ROOT / "docs" / file).read_text() for file in API_PAGES)
    value = getattr(po, name)
    assert name in page
    if inspect.isfunction(value):
        [signature] = re.findall(rf"`(?:po\.)?{name}\((.*?)\)` \|", page)
        everywhere = {"implementation", "num_rows", "out"}
        documented = re.findall(r"(?:^|, )\**(\w+)", signature)
        assert documented == [p for p in inspect.signature(value).parameters if p not in everywhere]


def test_the_benchmark_page_is_generated_from_the_results():
    assert PAGE.read_text() == updated_page(SUITES)


def test_every_op_is_benchmarked():
    of_several_ops = "models", "serving", "finetune", "gradients"
    suites = [suite for name, suite in SUITES.items() if name not in of_several_ops]
    timed = {workload.case.op for suite in suites for workload in suite}
    assert timed == {case.op for case in CASES}


def test_the_porting_page_names_our_ops():
    names = re.findall(r"^\| `(\w+)`", (ROOT / "docs" / "porting.md").read_text(), re.MULTILINE)
    assert names
    assert set(names) <= set(po.__all__)
