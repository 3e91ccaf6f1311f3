"""Make a small environment for a package that must be kept apart, and print the path of its Python.

    python tools/environment.py mxnet      # with no Ray
    python tools/environment.py smdebug    # the real one, to compare against
    python tools/environment.py triton     # apart, as it crashes a process that has TensorFlow
    python tools/environment.py deepspeed  # with PEFT and TRL; other libraries change if it's there
    python tools/environment.py jax
    python tools/environment.py mlflow     # its server, which needs an older pyarrow

Each is cached, and made only once. All but MXNet's borrow the other packages, torch included, from
the environment that runs this script, which is not changed.
"""

import argparse
import fcntl
import hashlib
import subprocess
import sys
import sysconfig
from pathlib import Path

import conda_forge
from cache import cache_folder

PACKAGES = {
    "mxnet": ["mxnet==1.9.1", "numpy==1.23.5", "pyarrow==17.0.0", "msgspec", "psutil", "wrapt"],
    "smdebug": ["smdebug==1.0.34", "numpy==2.2.6", "pandas==2.2.3", "psutil", "requests", "six"],
    "triton": ["triton==3.7.1"],
    "deepspeed": ["deepspeed==0.20.3", "ninja", "peft", "trl"],
    "jax": ["jax==0.10.2", "flax==0.12.8", "optax", "equinox"],
    "mlflow": ["mlflow"],
}


def base_python(name: str) -> str:
    """MXNet needs NumPy 1.23, which needs Python 3.11 or older."""
    if name == "mxnet" and sys.version_info >= (3, 12):
        return str(conda_forge.program("python3.11"))
    return sys.executable


def make(name: str, folder: Path, borrowed: str | None) -> None:
    """`borrowed` is a folder of packages that are found after the environment's own."""
    venv = [base_python(name), "-m", "venv", "--clear", "--without-pip", str(folder)]
    subprocess.run(venv, check=True)
    if borrowed:  # first, or pip would fetch another torch
        own = sysconfig.get_path("purelib", vars={"base": str(folder)})
        Path(own, "borrowed.pth").write_text(f"{borrowed}\n")
    pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python")]
    install = [*pip, "install", "--quiet", "--no-compile", *PACKAGES[name]]
    subprocess.run(install, check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=PACKAGES)
    name = parser.parse_args().name
    borrowed = sysconfig.get_path("purelib") if name != "mxnet" else None
    recipe = repr([PACKAGES[name], borrowed, sys.version])
    folder = cache_folder() / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    python = folder / "bin" / "python"
    complete = folder / "complete"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete.exists() and python.exists()):
            make(name, folder, borrowed)
            complete.touch()
    print(python)


if __name__ == "__main__":
    main()
