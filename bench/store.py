"""Each CPU's measurements, as a JSON file: `tables` holds a record for each row, and `runs` what they were run on."""

import json
import re
import subprocess
from contextlib import suppress
from datetime import date
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from sparsenn._cli.info import cpu_name
from sparsenn._runtime.machine import usable_cpus
from sparsenn_kernels.lang.target import vector_bytes

FOLDER = Path(__file__).parent / "results"
LIBRARIES = ("NumPy", "SciPy", "Numba", "torch", "onnxruntime", "openvino", "transformers")


def _git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=FOLDER.parent.parent, text=True).strip()


def _commit():
    is_edited = _git("status", "--porcelain", "sparsenn", "kernels")
    return _git("rev-parse", "--short=7", "HEAD") + ("+edits" if is_edited else "")


def _versions():
    versions = {}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _read(path):
    return json.loads(path.read_text("utf-8"))


def _write(path, stored):
    """Save a CPU's results without its empty tables and unused runs. A file with no result is deleted."""
    stored["tables"] = {name: records for name, records in stored["tables"].items() if records}
    in_use = {each["run"] for records in stored["tables"].values() for each in records.values()}
    stored["runs"] = {key: each for key, each in stored["runs"].items() if key in in_use}
    if not in_use:
        path.unlink()
        return
    FOLDER.mkdir(exist_ok=True)
    path.write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n", "utf-8")


def forget(pattern, commit):
    """Delete, on every CPU, the results whose 'table: name' matches and whose code is older than `commit`."""
    earlier = {each[:7] for each in _git("rev-list", commit).split()[1:]}
    for path in FOLDER.glob("*.json"):
        stored = _read(path)
        for table, records in stored["tables"].items():
            for name, record in list(records.items()):
                if re.search(pattern, f"{table}: {name}") and stored["runs"][record["run"]]["commit"][:7] in earlier:
                    del records[name]
        _write(path, stored)


def all_cpus():
    """The one that was measured last comes first. Each has a short `name`."""
    cpus = [_read(path) for path in sorted(FOLDER.glob("*.json"))]
    for cpu in cpus:
        cpu["name"] = cpu["cpu"].rpartition("(")[2].removesuffix(")")  # LLVM's name for the design
    return sorted(cpus, key=lambda cpu: max(run["date"] for run in cpu["runs"].values()), reverse=True)


class Results:
    """One run's records. If it `is_saved`, each is merged into the file at once, so an interrupted run loses none."""

    def __init__(self, is_saved):
        self.is_saved, self.tables = is_saved, {}
        self._cpu = re.sub(r"\((R|TM)\)", "", cpu_name())
        self.path = FOLDER / f"{'-'.join(re.findall('[a-z0-9]+', self._cpu.lower()))}.json"

    @cached_property
    def _run(self):
        hardware = f"{self._cpu}, {usable_cpus()} cores, {8 * vector_bytes()}-bit vectors"
        return {"commit": _commit(), "date": date.today().isoformat(), "hardware": hardware, "versions": _versions()}

    def add(self, table, name, record):
        self.tables.setdefault(table, {})[name] = record = _rounded(record)
        if self.is_saved:
            self._merge(table, name, record)

    def _merge(self, table, name, record):
        stored = _read(self.path) if self.path.exists() else {"cpu": self._cpu, "runs": {}, "tables": {}}
        run = f"{self._run['commit']} {self._run['date']}"
        stored["runs"][run] = self._run
        stored["tables"].setdefault(table, {})[name] = record | {"run": run}
        _write(self.path, stored)
