"""Make a small environment with the real smdebug, to compare against, and print the path of its Python.

    $(python tools/smdebug_environment.py) -m torch.distributed.run --nproc-per-node 2 script.py

smdebug needs an old NumPy and protobuf, which go in a cached folder. All else, torch included, is borrowed
from the environment that runs this script, which is not changed.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

PACKAGES = ["smdebug==1.0.34", "numpy==2.2.6", "pandas==2.2.3", "psutil", "requests", "six"]


def main() -> None:
    borrowed = sysconfig.get_path("purelib")
    key = hashlib.sha256(repr([PACKAGES, borrowed, sys.version]).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "smdebug-stream"
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / f"smdebug-{key}"
    python = folder / "bin" / "python"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ((folder / "complete").exists() and python.exists()):
            subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
            pip = [sys.executable, "-m", "pip", "--python", python]
            subprocess.run([*pip, "install", "--quiet", "--no-compile", *PACKAGES], check=True, stdout=sys.stderr)
            own = sysconfig.get_path("purelib", vars={"base": str(folder)})
            Path(own, "borrowed.pth").write_text(f"{borrowed}\n")  # it comes after the folder's own packages
            (folder / "complete").touch()
    print(python)


if __name__ == "__main__":
    main()
