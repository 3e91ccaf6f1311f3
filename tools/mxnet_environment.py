"""Make a small environment with MXNet and without Ray, and print the path of its Python.

    python tools/mxnet_environment.py

MXNet's last release needs an old NumPy, so it can't share an environment with the other frameworks.
The environment is cached, and made only once. It needs Python 3.10 or 3.11.
"""

import fcntl
import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path

PACKAGES = ["mxnet==1.9.1", "numpy==1.23.5", "pyarrow==17.0.0", "psutil"]


def main() -> None:
    if sys.version_info >= (3, 12):
        sys.exit("MXNet needs NumPy 1.23, which needs Python 3.11 or older: run this with python3.11")
    key = hashlib.sha256(repr([PACKAGES, platform.machine(), sys.base_prefix]).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "smdebug-stream"
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / f"mxnet-{key}"
    python = folder / "bin" / "python"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ((folder / "complete").exists() and python.exists()):
            subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
            pip = [sys.executable, "-m", "pip", "--python", python]
            subprocess.run([*pip, "install", "--quiet", *PACKAGES], check=True, stdout=sys.stderr)
            (folder / "complete").touch()
    print(python)


if __name__ == "__main__":
    main()
