"""The table of patches, walked against the libraries that are installed."""

import json
import os
import re
import subprocess
import sys

from support import ROOT, other_python

from smdebug_stream.autoattach import FRAMEWORKS
from smdebug_stream.patching.table import PATCHES

TARGETS = [target for patch in PATCHES.values() for target in patch.targets]

WALK = """
import importlib, json, sys
from smdebug_stream.patching import find

missing = []
for target in sys.argv[1:]:
    module, path = target.split(":")
    if find(importlib.import_module(module), path) is None:
        missing.append(target)
print(json.dumps(missing))
"""


def missing_under(python, targets):
    assert targets
    result = subprocess.run(
        [python, "-c", WALK, *targets],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        check=True,
        timeout=240,
    )
    return json.loads(result.stdout.splitlines()[-1])


def test_every_row_is_applied_and_says_why():
    files = [path for path in (ROOT / "smdebug_stream").rglob("*.py") if path.name != "table.py"]
    source = "".join(path.read_text() for path in files)
    signs = {f"autoattach.{framework}" for framework in FRAMEWORKS}
    assert [name for name in PATCHES if f'"{name}"' not in source and name not in signs] == []
    assert all(patch.why and patch.lost for patch in PATCHES.values())


def test_every_target_exists_in_the_installed_libraries():
    targets = [target for target in TARGETS if not re.search("mxnet|deepspeed|nccl", target)]
    assert missing_under(sys.executable, targets) == []


def test_every_target_exists_in_mxnet():
    """Those in Horovod's part for MXNet are found by the job in test_horovod.py."""
    targets = [target for target in TARGETS if target.startswith("mxnet")]
    assert missing_under(other_python("mxnet"), targets) == []


def test_every_target_exists_in_deepspeed():
    targets = [target for target in TARGETS if target.startswith("deepspeed")]
    assert missing_under(other_python("deepspeed"), targets) == []
