import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import report

SUITES = (
    "latency",
    "chains",
    "peers",
    "scale",
    "loading",
    "probes",
    "streams",
    "files",
    "copies",
    "maintenance",
    "spark",
    "upkeep",
    "status",
)
RESULTS = Path(__file__).with_name("results.json")

if unknown := set(sys.argv[1:]) - set(SUITES):
    sys.exit(f"Unknown suite {', '.join(unknown)}. Choose from: {', '.join(SUITES)}.")
for suite in sys.argv[1:] or SUITES:
    module = import_module(f"benchmarks.{suite}")
    with tempfile.TemporaryDirectory(prefix=f"refresh-{suite}-") as folder:
        section = {"about": module.__doc__, "machine": report.machine(), "rows": []}
        for row in module.measure(Path(folder)):
            print(*map(report.number, row.values()), sep=" | ", flush=True)
            section["rows"].append(row)
    results = {**(json.loads(RESULTS.read_text()) if RESULTS.exists() else {}), suite: section}
    RESULTS.write_text(
        json.dumps(results := {name: results[name] for name in SUITES if name in results}, indent=1) + "\n"
    )
    report.write(results)
