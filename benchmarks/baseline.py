"""Another version of the library, imported beside this one so that one run can time both."""

import importlib
import re
import shutil
import sys
from pathlib import Path
from types import ModuleType

_NAME = "pallas_ops_baseline"


def load(checkout: Path, scratch: Path) -> ModuleType:
    """Imports the package in `checkout` under another name, from a copy in `scratch`."""
    package = shutil.copytree(checkout / "pallas_ops", scratch / _NAME)
    for file in package.rglob("*.py"):
        file.write_text(re.sub(r"\bpallas_ops\b", _NAME, file.read_text()))
    sys.path.insert(0, str(scratch))
    importlib.import_module(f"{_NAME}.check.cases")
    return sys.modules[_NAME]
