"""Checks the package on the lowest versions that pyproject.toml allows.

    make lowest                  # all parts
    make lowest ARGS="triton"    # some of them

The part `core` runs the demo on Ray, stores it in S3 (for which moto stands in), and makes its
views. Each other part runs the tests of one framework. Every part installs its versions with uv, in
a temporary environment. torch is the exception: those environments borrow this one's.
"""

import logging
import os
import subprocess
import sys
import sysconfig
import tempfile
import urllib.request
from importlib import metadata
from pathlib import Path

import boto3
import conftest
from moto.server import ThreadedMotoServer
from packaging.requirements import Requirement
from support import ROOT, free_port, started, torchrun, wait_until

OUT = "s3://lowest/run"
VERDICT = "non-finite values began on rank 1, step 61, in outputs/standardise (forward)"
OTHER_CALLS = """
import boto3, pynvml, smdebug_stream
boto3.client("s3").put_object(Bucket="lowest", Key="claim", Body=b"", IfNoneMatch="*")
assert pynvml.nvmlDeviceGetUUID.__wrapped__, "it would give bytes"
events = smdebug_stream.open_run("s3://lowest/run").events()
profiles = [event.data for event in events if event.kind == "profile"]
assert any(each["kind"] == "pyinstrument" and each.get("functions") for each in profiles), profiles
"""
"""What the demo's output doesn't show."""
WINDOW = "[[profile.windows]]\nkind = 'pyinstrument'\nstart = 5\nsteps = 20\n"
CONTRACT = "tests/adapters/test_adapter_contract.py"
FRAMEWORK_TESTS = {
    "tensorflow": [CONTRACT, "-k", "tensorflow"],
    "xgboost": [CONTRACT, "-k", "xgboost"],
    "jax": ["tests/adapters/test_jax.py", "-k", "sharded_weights or counts_exactly"],
    "triton": ["tests/with_triton/built.py"],
}
"""By extra, pytest's arguments."""
TRITON_OF_TORCH = {"torch>=2.6": "triton>=3.2"}
"""The Triton that the lowest torch brings to a GPU's job."""


def with_its_requirements(name, found):
    distribution = metadata.distribution(name)
    if distribution.name not in found:
        found[distribution.name] = distribution
        for needed in map(Requirement, distribution.requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": ""}):
                with_its_requirements(needed.name, found)
    return found


def borrow_torch(folder):
    """Links to torch and what it needs, and to nothing that could hide a missing dependency."""
    folder.mkdir()
    distributions = with_its_requirements("torch", {}).values()
    for name in {file.parts[0] for each in distributions for file in each.files} - {".."}:
        (folder / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    return folder


def requirements_of(extra):
    def declared(name):
        requirements = map(Requirement, metadata.requires("smdebug-stream"))
        ours = [each for each in requirements if each.marker and not each.marker.evaluate()]
        return [f"{r.name}{r.specifier}" for r in ours if r.marker.evaluate({"extra": name})]

    if extra == "triton":
        return [TRITON_OF_TORCH[each] for each in declared("torch")]
    return [each.replace("tensorflow", "tensorflow-cpu") for each in declared(extra)]


def install(folder, extras, requirements=()):
    """Returns the folder of the new environment's programs."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    python = ["--python", folder / "env" / "bin" / "python"]
    lowest = ["--resolution", "lowest-direct", "--only-binary", ":all:"]
    package = ["--no-binary", "smdebug-stream", "--editable", f"{ROOT}[{extras}]"]
    subprocess.run(
        ["uv", "pip", "install", "-q", *python, *lowest, *package, *requirements], check=True
    )
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "torch.pth").write_text(f"{borrow_torch(folder / 'borrowed')}\n")
    launcher = folder / "env" / "bin" / "torchrun"
    launcher.write_text(f"#!{python[1]}\nfrom torch.distributed.run import main\nmain()\n")
    launcher.chmod(0o755)
    return launcher.parent


def check(programs, folder):
    def run(*command):
        print("+", *command, flush=True)
        result = subprocess.run(
            list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=300
        )
        output = result.stdout + result.stderr
        assert result.returncode == 0 and "Traceback" not in output, output
        return output

    def metrics():
        assert exporter.poll() is None, exporter.log()
        if "serving" in exporter.log():
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30).read()
        return b""

    ours, python = programs / "smdebug-stream", programs / "python"
    job = torchrun(ROOT / "examples" / "digits.py", "--epochs", 3, "--fault-epoch", 3)[1:]
    (folder / "config.toml").write_text(WINDOW)
    flags = ["--out", OUT, "--config", "config.toml"]
    said = run(ours, "run", *flags, "--", programs / "torchrun", *job)
    assert VERDICT in said and "monitor: no problems" in said, said
    assert VERDICT in run(ours, "replay", OUT)
    assert VERDICT in run(ours, "watch", OUT)
    run(ours, "report", OUT, "--out", "report.html")
    assert VERDICT in (folder / "report.html").read_text().lower()
    run(ours, "trace", OUT, "--out", "trace.json")
    run(ours, "export", OUT, "--tensorboard", "board")
    assert any(path.stat().st_size for path in folder.glob("board/**/events.*"))
    run(python, "-c", OTHER_CALLS)
    port = free_port()
    waiting = [ours, "export", folder / "not begun", "--prometheus", port]
    with started(waiting) as exporter:
        wait_until(lambda: b"smdebug" in metrics())


def check_framework(extra, folder):
    """The package's own requirements are as low as that framework's lowest version lets them be."""
    testing = [f"{name}=={metadata.version(name)}" for name in ("pytest", "hypothesis")]
    programs = install(folder, "fast", [*requirements_of(extra), *testing, "pytest-timeout>=2.3"])
    command = [programs / "python", "-m", "pytest", "-q", "-m", "not slow", *FRAMEWORK_TESTS[extra]]
    subprocess.run(command, cwd=ROOT, check=True)


def check_core(folder):
    conftest.pytest_configure()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # moto's line for each request
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ["AWS_ENDPOINT_URL"] = "http://{}:{}".format(*server.get_host_and_port())
    boto3.client("s3").create_bucket(Bucket="lowest")
    try:
        check(install(folder, "fast,demo,pyinstrument"), folder)
    finally:
        server.stop()
        conftest.pytest_unconfigure()


def main():
    for part in sys.argv[1:] or ["core", *FRAMEWORK_TESTS]:
        with tempfile.TemporaryDirectory() as folder:
            if part == "core":
                check_core(Path(folder))
            else:
                check_framework(part, Path(folder))
    print("the lowest versions work")


if __name__ == "__main__":
    main()
