import codecs
import math
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import pytest

from smdebug_stream import Error, Need
from smdebug_stream.cli import main
from smdebug_stream.rules import binding, config

TEXT = """
rule_files = ["mine.py"]

[capture]
exclude = ["outputs/head*"]
every = { weights = 10, optimizer = 1 }
tensors = [{ pattern = "weights/head.*", every = 100 }]

[rules.straggler]
min_share = 0.25

[rules.dead_relu]
enabled = false

[rules.mine]
limit = 3

[[actions]]
type = "stop"
on = ["non_finite", "mine"]
"""
RULE = """
from dataclasses import dataclass
import smdebug_stream as ss

@dataclass(kw_only=True)
class Mine(ss.Operator):
    "Watches my limit."

    limit: float = 1.0
    "The highest that is fine."
    needs = (ss.Need("outputs/head"),)
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "mine.py").write_bytes(codecs.BOM_UTF8 + RULE.replace("\n", "\r\n").encode())

    def load(text, **options):
        (tmp_path / "c.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.load(str(tmp_path / "c.toml"), **options)

    return load


def test_a_whole_file(load):
    loaded = load(TEXT)
    rules = {spec.name: spec.make() for spec in loaded.rules}
    assert (rules["straggler"].min_share, rules["mine"].limit, "dead_relu" in rules) == (
        0.25,
        3.0,
        False,
    )
    assert loaded.capture.tensors == (Need("weights/head.*", 100), Need("outputs/head"))
    assert {"weights", "optimizer"} & loaded.capture.due(5) == {"optimizer"}
    assert loaded.actions[0].on == ("non_finite", "mine")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("rules.dead_relu", "Rules.DeadRelu")
        .replace("min_share", "MIN-SHARE")
        .encode(),
        TEXT.replace("false", '"False"').encode(),
    ],
)
def test_files_as_people_save_them(load, saved):
    assert load(saved) == load(TEXT)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_in_another_encoding_is_refused_with_the_cause(load, encoding):
    with pytest.raises(Error, match="c.toml: is not UTF-8 text; save it with the encoding UTF-8"):
        load((TEXT + "# größe").encode(encoding))


def test_utf_16_with_no_mark_is_refused_though_its_bytes_are_valid_utf_8(load):
    with pytest.raises(Error, match="is not UTF-8 text.*UTF-16"):
        load(TEXT.encode("utf-16-le"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[captur]", "unknown key 'captur'; did you mean 'capture'"),
        ("[rules.stragler]", "unknown rule 'stragler'; did you mean 'straggler'"),
        (
            "[rules.straggler]\nwindw = 3",
            "rules.straggler: unknown key 'windw'; did you mean 'window'",
        ),
        (
            "[rules.straggler]\nwindow = 'many'",
            "rules.straggler.window must be a whole number, not 'many'",
        ),
        ("[rules.straggler]\nwindow = true", "must be a whole number"),
        ("[rules.straggler]\nmin_share = 7", "min_share must be between 0 and 1"),
        ("[rules.dataloader]\nmin_threshold = 9\nmax_threshold = 8", "must be between 0 and 8"),
        ("[rules.reference]\ntolerance = -1", "tolerance must be 0 or more"),
        ("[rules.straggler]\nmin_share = nan", "must be a number"),
        ("[rules.hang]\nfire_after = 0", "must be 1 or more"),
        ("[capture.every]\nweight = 2", "did you mean 'weights'"),
        ("[capture]\ntensors = [{every = 2}]", "pattern must be set"),
        ("[[actions]]\ntype = 'webhok'", "did you mean 'webhook'"),
        ("[[actions]]\ntype = 'webhook'\nurl = 'file:///etc/passwd'", "http:// or https://"),
        ("[[actions]]\ntype = 'stop'\non = 'critcal'", "did you mean 'critical'"),
        ("[[actions]]\ntype = 'call'\nfunction = 'mine.py:nothing'", "no function called nothing"),
        ("[rules\n", "is not valid TOML.*line 1"),
        ("[rules.dead_relu]\ntensor_regex = '('", "rules.dead_relu: .* not a regular expression"),
        ("[rules.straggler]\nwindow = 2.5", "must be a whole number, not 2.5"),
        ("#" * (2 << 20), "at most 1 MB"),
        ("\n" + "a." * 40_000 + "a = 1", "line 2: .* at most 50 deep"),
        ("[" + "'a' . \"b\"." * 40 + "c]", "line 1: .* at most 50 deep"),
        ("a = " + "[" * 60 + "]" * 60, "at most 50 deep"),
        ("b = " + "{b = " * 5000, "at most 50 deep"),
        ("[rules.hang]\nfactor = " + "9" * 400, "rules.hang.factor: .* at most 100 digits"),
        ("[rules.hang]\nfactor = 0x" + "f" * 5000, "at most 100 digits"),
        ("c = " + "9" * 5000, "at most 100 digits"),
        ("d" * 900_000 + " = 1", "unknown key 'ddd"),
        ("[capture.every]\n" + "e" * 9000 + " = 'x'", "must be a whole number"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(load, text, complaint):
    with pytest.raises(Error, match=f"c.toml: .*{complaint}") as raised:
        load(text)
    assert len(str(raised.value)) < 1000


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        (int, 5.0, 5),
        (int, 1e18, 10**18),
        (float, 5, 5.0),
        (float, -math.inf, -math.inf),
        (bool, "TRUE", True),
        (tuple[str, ...], "one", ("one",)),
        (int | str, "5", "5"),
        (bool | str, "1", "1"),
        (float | None, 1, 1.0),
        (Literal["train", "eval"], "Eval", "eval"),
        (dict[str, list[float]], {"a": 1}, {"a": [1.0]}),
        (Path, "as/given", "as/given"),
        (Callable[[int], int], "as given", "as given"),
    ],
)
def test_a_value_is_converted_as_its_annotation_says(kind, given, expected):
    assert repr(binding.convert(given, kind, "here")) == repr(expected)


def test_a_reference_has_everything_read_except_what_the_file_spaces_out(load):
    reference = Path(__file__).parents[1] / "released" / "data" / "finished"
    capture = load("[capture]\nevery = { outputs = 10 }", reference=str(reference)).capture
    assert capture.every == {"weights": 1, "gradients": 1, "outputs": 10}


def test_a_flag_beats_the_file(load):
    assert "dead_relu" in [spec.name for spec in load(TEXT, rules=["dead_relu"]).rules]
    with pytest.raises(Error, match="dead_relu is not turned on"):
        load(TEXT, stop_on=["dead_relu"])


@pytest.mark.parametrize(
    ("source", "complaint"),
    [("x = (", "line 1: SyntaxError"), ("\nimport nope", "line 2"), ("", "no subclass")],
)
def test_a_bad_rule_file_is_refused_before_the_job_starts(tmp_path, capsys, source, complaint):
    (tmp_path / "bad.py").write_text(source)
    flags = ["--out", f"{tmp_path}/run", "--rule", f"{tmp_path}/bad.py"]
    assert main(["run", *flags, "--", "touch", f"{tmp_path}/started"]) == 2
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "started").exists() and not (tmp_path / "run").exists()


def test_rules_lists_parameters_with_the_values_in_force(load, tmp_path, capsys):
    load(TEXT)
    assert main(["rules", "--config", f"{tmp_path}/c.toml"]) == 0
    listed = " ".join(capsys.readouterr().out.split())
    assert "mine (on) Watches my limit. limit = 3 The highest that is fine." in listed
    assert "min_share = 0.25" in listed and "dead_relu (off)" in listed
