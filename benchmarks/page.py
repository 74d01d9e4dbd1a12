"""What the suites' results share: their JSON, their heading, and their place in the docs."""

import contextlib
import datetime
import importlib.metadata
import importlib.util
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"

Results = dict[str, Any]


def results_file(suite: str) -> Path:
    return Path(__file__).parent / suite / "results.json"


def conditions(*peers: str) -> Results:
    """The card, the date and the versions of a run. `peers` are modules that may be absent."""
    installed = [name for name in ("jax", *peers) if importlib.util.find_spec(name)]
    distributions = importlib.metadata.packages_distributions()
    return {
        "device": jax.devices()[0].device_kind,
        "date": datetime.date.today().isoformat(),
        "versions": {
            name: importlib.metadata.version(distributions[name][0]) for name in installed
        },
    }


def heading(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    ceiling = results.get("copy_gb_per_s")
    ending = f" The copy ceiling is {ceiling:,} GB/s." if ceiling else ""
    return f"{results['device']}, {results['date']}: {versions}.{ending}"


def copy_share(results: Results, record: Results, name: str = "pallas-ops") -> float:
    return record["bytes"] / record["us"][name] / 1e3 / results["copy_gb_per_s"]


def to_json(results: Results) -> str:
    """JSON with a line for each measurement, so that two runs diff well."""

    def dump(value: Any) -> str:
        if isinstance(value, list):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f'"{key}": {dump(value)}' for key, value in results.items()) + "\n}\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def missed_targets(misses: Iterable[str]) -> str:
    listed = "\n".join(f"- {miss}" for miss in misses) or "Every target is met."
    return f"### Missed targets\n\n{listed}\n"


def with_section(page: str, suite: str, text: str) -> str:
    """`page` with `text` in place of the suite's generated section."""
    start, end = f"<!-- generated: {suite} -->\n", "<!-- end generated -->\n"
    before, rest = page.split(start)
    return before + start + text + end + rest.split(end, 1)[1]


@contextlib.contextmanager
def figure(file: Path, height: float) -> Iterator[Any]:
    """It is saved so that the same results give the same bytes."""
    import matplotlib
    from matplotlib.figure import Figure

    yield (drawn := Figure(figsize=(8, height), layout="constrained"))
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        drawn.savefig(file, metadata={"Date": None})
