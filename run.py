"""Set up an environment in .venv, then run the demo or the tests in it.

python run.py demo
python run.py test [pytest options]
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts" if sys.platform == "win32" else "bin") / "python"
JOBS = {"demo": ["-m", "benchmarks", "demo"], "test": ["-m", "pytest", "--numprocesses=2"]}


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in JOBS:
        sys.exit(__doc__)
    job, *options = sys.argv[1:]
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    print(f"Installing into {ENVIRONMENT.name}; the first time takes a few minutes.", flush=True)
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".[{job}]"]
    return subprocess.call(install, cwd=ROOT) or subprocess.call(
        [PYTHON, *JOBS[job], *options], cwd=ROOT
    )


if __name__ == "__main__":
    sys.exit(main())
