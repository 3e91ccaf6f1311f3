"""Installs the monitor as each Python process of a job starts.

`smdebug-stream run` puts this folder on PYTHONPATH, so Python imports this file by itself.
"""

import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def load(spec):  # type: ignore[no-untyped-def]  # this file must parse in any Python 3
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def attach() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        return
    if importlib.util.find_spec("smdebug_stream") is None:  # the job has an environment of its own
        beside_the_package = os.path.join(HERE, "..", "..", "..")
        load(importlib.machinery.PathFinder.find_spec("smdebug_stream", [beside_the_package]))
    from smdebug_stream import autoattach

    autoattach.attach()


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
try:
    attach()
except Exception as error:
    sys.stderr.write("smdebug_stream: this process is not monitored: " + repr(error) + "\n")

# The environment's own sitecustomize must run as it would have.
shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize")
if shadowed is not None and shadowed.loader is not None:
    load(shadowed)
