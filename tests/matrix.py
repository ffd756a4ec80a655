"""``make test-matrix``: installs the wheel into each supported Airflow, and runs the tests that depend on Airflow.

Usage: ``matrix.py [AIRFLOW_MINOR ...] [--python PYTHON] [-- PYTEST_ARGUMENT ...]``
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent
UV = [sys.executable, "-m", "uv", "--quiet"]
# Airflow: Python, and what a plain install of that Airflow needs in order to start.
MATRIX = {
    "3.1": ("3.10", ["cryptography<47", "fastapi<0.137"]),
    "3.2": ("3.12", ["fastapi<0.137"]),
    "3.3": ("3.14", []),
}
TESTS = ["tests/adapters", "tests/compatibility", "tests/e2e"]


def run(*command):
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(airflow, python, wheel):
    pins = MATRIX[airflow][1]
    venv, wanted = ROOT / f".venv-airflow-{airflow}", [f"apache-airflow=={airflow}.*", *pins]
    run(*UV, "venv", "--clear", "--seed", "--python", python, venv)
    run(*UV, "pip", "install", "--compile-bytecode", "--python", venv, *wanted)
    pip = [venv / "bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check"]
    before = set(run(*pip, "freeze").splitlines())
    run(*pip, "install", f"{wheel}[lakehouse,postgres]")
    if changed := before - set(run(*pip, "freeze").splitlines()):
        sys.exit(f"Installing the wheel into Airflow {airflow} replaced {', '.join(sorted(changed))}.")
    run(*UV, "pip", "install", "--compile-bytecode", "--python", venv, f"{wheel}[dev]", *wanted)
    return venv


def main(arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser()
    parser.add_argument("versions", nargs="*")
    parser.add_argument("--python", help="In place of each Airflow's own")
    given = parser.parse_args(arguments[:split])
    versions, selection = given.versions or list(MATRIX), arguments[split + 1 :] or TESTS
    if unknown := set(versions) - set(MATRIX):
        sys.exit(f"Unknown Airflow {', '.join(unknown)}. Choose from: {', '.join(MATRIX)}.")
    failed = []
    with TemporaryDirectory() as folder:
        run(*UV, "build", "--wheel", "--out-dir", folder)
        [wheel] = Path(folder).glob("*.whl")
        for airflow in versions:
            python = given.python or MATRIX[airflow][0]
            print(f"Airflow {airflow} on Python {python}", flush=True)
            if subprocess.run([install(airflow, python, wheel) / "bin/pytest", *selection], cwd=ROOT).returncode:
                failed.append(airflow)
    sys.exit(f"Failed on Airflow {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
