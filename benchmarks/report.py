"""A suite's results: their JSON, their table, their place in the docs and their missed targets."""

import datetime
import importlib.metadata
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks.ops import COPY, REFERENCE
from benchmarks.runner import BASELINE, OURS, Record, Workload

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_SLOWEST_AGAINST_BASELINE = 0.97
_DISTRIBUTIONS = {
    "torch.compile": "torch",
    "PyTorch int4": "torch",
    "PyTorch": "torch",
    "FA2": "torch",
    "FLA": "fla-core",
    "DeepGEMM": "sgl-deep-gemm",
    "Liger": "liger-kernel",
    "FA3": "tokenspeed-fa3",
    "FlashMLA": "sglang-kernel",
    "Humming": "humming-kernels",
    "SGLang": "sglang",
    "FlashInfer": "flashinfer-python",
    "tokamax": "tokamax",
}

Results = dict[str, Any]


def results_of(records: Sequence[Record], copy_gb_per_s: int | None) -> Results:
    """Adds the card, the date and the versions of the libraries that were timed."""
    timed = {name for record in records for name in record["us"]}
    libraries = ["jax", *(library for name, library in _DISTRIBUTIONS.items() if name in timed)]
    return {
        "device": jax.devices()[0].device_kind,
        "date": datetime.date.today().isoformat(),
        "versions": {library: importlib.metadata.version(library) for library in libraries},
        "copy_gb_per_s": copy_gb_per_s,
        "calls": list(records),
    }


def results_file(suite: str, folder: Path = Path(__file__).parent) -> Path:
    return folder / suite / "results.json"


def recorded(suite: str) -> Results:
    return json.loads(results_file(suite).read_text())


def rows_to_keep(file: Path, workloads: Sequence[Workload], timed: Sequence[Workload]) -> Results:
    """Returns the results in `file` if they are this card's. Another card's must all be `timed`."""
    earlier = json.loads(file.read_text() or "{}") if file.exists() else {}
    if earlier.get("device") == jax.devices()[0].device_kind:
        return earlier
    others = set(map(str, workloads)) - set(map(str, timed))
    if any(record["case"] in others for record in earlier.get("calls", ())):
        raise ValueError(
            f"{file} has other rows from {earlier['device']}, and a table has one card"
        )
    return {"versions": {}, "copy_gb_per_s": None, "calls": []}


def merged(new: Results, kept: Results, workloads: Sequence[Workload]) -> Results:
    by_case = {record["case"]: record for record in (*kept["calls"], *new["calls"])}
    calls = [by_case[case] for case in map(str, workloads) if case in by_case]
    is_all_new = all(record in new["calls"] for record in calls)
    versions = ({} if is_all_new else kept["versions"]) | new["versions"]
    return new | {"versions": versions, "calls": calls}


def to_json(results: Results) -> str:
    """Gives each record a line of its own, so that two runs diff well."""

    def dump(value: Any) -> str:
        if isinstance(value, list):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f'"{key}": {dump(value)}' for key, value in results.items()) + "\n}\n"


def times(results: Results, record: Record) -> dict[str, float]:
    """Returns each contender's microseconds, and those of a copy of the workload's bytes."""
    ceiling = results["copy_gb_per_s"]  # A first run that was cut short has none.
    copy = {COPY: record["bytes"] / ceiling / 1e3} if ceiling and "bytes" in record else {}
    return record["us"] | copy


def table(results: Results, *, with_baseline: bool = True) -> str:
    records = [record for record in results["calls"] if OURS in record["us"]]
    names = {name for record in records for name in times(results, record)} - {OURS}
    names -= set() if with_baseline else {BASELINE}
    rivals = sorted(names, key=lambda name: (name == REFERENCE, name == COPY, name.lower()))
    is_awaited = any("awaited_us" in record for record in records)
    is_scheduled = any("schedule_us" in record for record in records)

    def row(record: Record) -> list[str]:
        us = times(results, record)
        cells = [f"{us[r]:,.1f} ({us[r] / us[OURS]:.2f}x)" if r in us else "" for r in rivals]
        if is_awaited:
            alone = record["awaited_us"]
            best = min(time for name, time in alone.items() if name not in (OURS, BASELINE))
            cells.append(f"{best / alone[OURS]:.2f}x")
        if is_scheduled:
            cells.append(f"{before[OURS]:,.1f}" if (before := record.get("schedule_us")) else "")
        return [record["case"], f"{us[OURS]:,.1f}", *cells, str(record.get("launches", ""))]

    extras = ["if awaited"] * is_awaited + ["ours beforehand"] * is_scheduled
    header = ["call", OURS, *rivals, *extras, "our launches"]
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *map(row, records)]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    heading = f"{results['device']}, {results['date']}: {versions}."
    if COPY in names:
        heading += f" The copy ceiling is {results['copy_gb_per_s']:,} GB/s."
    return f"{heading}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def misses(results: Results, workloads: Sequence[Workload]) -> Iterator[str]:
    targets = {str(workload): workload.targets for workload in workloads}
    for record in results["calls"]:
        case, us = record["case"], times(results, record)
        for name, failure in record.get("failed", {}).items():
            yield f"{case}: {name} failed with {failure}"
        wanted = {BASELINE: _SLOWEST_AGAINST_BASELINE} if BASELINE in us else {}
        for name, target in (wanted | dict(targets.get(case, {}))).items() if OURS in us else ():
            if name not in us:
                yield f"{case}: {name} was not timed."
            elif (speedup := us[name] / us[OURS]) < target:
                yield f"{case}: {speedup:.2f}x {name}, against a target of {target:.3g}x."


def updated_page(suites: Iterable[str]) -> str:
    """Returns the benchmark page with each recorded table in its generated section.

    A suite's rows from a second card are in `results-CARD.json`, and their section is `SUITE-CARD`.
    """
    page, end = PAGE.read_text(), "<!-- end generated -->\n"
    for suite in suites:
        for file in results_file(suite).parent.glob("results*.json"):
            section = suite + file.stem.removeprefix("results")
            before, start, rest = page.partition(f"<!-- generated: {section} -->\n")
            if not start:
                raise ValueError(f"{PAGE.name} has no generated section {section!r} for {file}")
            generated = table(json.loads(file.read_text()), with_baseline=False)
            page = before + start + generated + end + rest.split(end, 1)[1]
    return page
