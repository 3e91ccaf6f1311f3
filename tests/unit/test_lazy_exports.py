"""Public names that a package imports on first use."""

import importlib
import subprocess
import sys

import pytest

import smdebug_stream as ss


@pytest.mark.parametrize("name", ["smdebug_stream", "smdebug_stream.rules"])
def test_every_listed_name_is_offered_and_no_other(name):
    package = importlib.import_module(name)
    for public in package.__all__:
        assert getattr(package, public).__module__.startswith("smdebug_stream.")
    assert [each for each in dir(package) if not each.startswith("__")] == sorted(package.__all__)
    with pytest.raises(AttributeError, match=f"module '{name}' has no attribute 'Runn'"):
        _ = package.Runn


def test_a_frameworks_package_imports_nothing_until_a_name_is_used():
    script = """
import sys
from smdebug_stream import mxnet, pytorch, tensorflow, xgboost
print("smdebug_stream.compat" in sys.modules)
print(*{each.SaveConfig.__name__ for each in (mxnet, pytorch, tensorflow, xgboost)})
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["False", "SaveConfig"]


def test_the_packages_folder_is_a_prefix_of_its_files():
    assert ss.__file__ == f"{ss.PACKAGE_FOLDER}__init__.py"
