"""The suites. Each is one run, one file of results and one section of the benchmark page."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from benchmarks import attention, contest, fused, matmul, moe, page, paged, rows, ternary
from benchmarks.formats import report as formats_report
from benchmarks.formats import run as formats
from benchmarks.formats import workloads as formats_workloads
from benchmarks.models import report as models_report
from benchmarks.models import run as models
from benchmarks.models import workloads as models_workloads
from benchmarks.rowwise import report as rowwise_report
from benchmarks.rowwise import run as rowwise
from benchmarks.rowwise import workloads as rowwise_workloads
from benchmarks.sampling import report as sampling_report
from benchmarks.sampling import run as sampling
from benchmarks.sampling import workloads as sampling_workloads


class Suite(NamedTuple):
    """`subject` names a workload's op or model."""

    workloads: Sequence[Any]
    run: Callable[[Sequence[Any]], page.Results]
    tables: Callable[[page.Results], str]
    subject: Callable[[Any], str] = attrgetter("case.op.__name__")


SUITES = {
    "rowwise": Suite(rowwise_workloads.WORKLOADS, rowwise.run, rowwise_report.tables),
    "sampling": Suite(sampling_workloads.WORKLOADS, sampling.run, sampling_report.tables),
    "formats": Suite(formats_workloads.WORKLOADS, formats.run, formats_report.tables),
    "rows": Suite(rows.WORKLOADS, contest.run, contest.tables),
    "matmul": Suite(matmul.WORKLOADS, partial(contest.run, peers=matmul.PEERS), contest.tables),
    "attention": Suite(
        attention.WORKLOADS, partial(contest.run, peers=attention.PEERS), contest.tables
    ),
    "paged": Suite(paged.WORKLOADS, contest.run, contest.tables),
    "fused": Suite(fused.WORKLOADS, contest.run, contest.tables),
    "moe": Suite(moe.WORKLOADS, partial(contest.run, peers=moe.PEERS), contest.tables),
    "ternary": Suite(ternary.WORKLOADS, contest.run, contest.tables),
    "models": Suite(
        models_workloads.WORKLOADS,
        models.run,
        models_report.tables,
        attrgetter("model"),
    ),
}


def recorded(suite: str) -> page.Results:
    return json.loads(page.results_file(suite).read_text())


def updated_page() -> str:
    text = page.PAGE.read_text()
    for name, suite in SUITES.items():
        text = page.with_section(text, name, suite.tables(recorded(name)))
    return text
