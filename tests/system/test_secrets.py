"""No secret of a job's reaches its run, its report or an action."""

from support import alarms, cli, python, run_job

import smdebug_stream as ss

TOKEN = "t0ken-of-the-job"
URL = "https://me:in-a-url@example.org/data?sig=in-a-query"
SECRETS = (TOKEN, "in-a-url", "in-a-query", "in-the-source")

OWN_CODE = """
import os
from dataclasses import dataclass
from smdebug_stream import Operator

@dataclass(kw_only=True)
class Careless(Operator):
    url: str = ""

    def on_step(self, step):
        if step.step == 1:
            raise OSError(f"can't reach {self.url} with {os.environ['HF_TOKEN']}")
        yield self.alert(step, f"see {self.url}", evidence={"with": [os.environ["HF_TOKEN"]]})

def post(alert):
    with open(__file__ + ".posted", "a") as file:
        print(alert.to_dict(), file=file)
    raise OSError(f"{os.environ['HF_TOKEN']} is refused")
"""
CONFIG = f"""
rule_files = ["own.py"]
rules.careless.url = "{URL}"
actions = [{{ type = "call", function = "own.py:post", retries = 0 }}]
"""


def test_secrets_are_masked_everywhere_but_in_the_jobs_own_output(tmp_path):
    out = tmp_path / "run"
    (tmp_path / "own.py").write_text(OWN_CODE)
    (tmp_path / "a.toml").write_text(CONFIG)
    job, flags = python("leaky.py", out, URL), ["--config", tmp_path / "a.toml"]
    result = run_job(out, job, *flags, env={"HF_TOKEN": TOKEN}, status=1)
    assert f"Command '['false', '{TOKEN}', '{URL}']'" in result.stderr
    assert cli("report", out, "--out", tmp_path / "report.html").returncode == 0

    run = ss.open_run(out)
    files = [*out.rglob("*.json"), tmp_path / "report.html", tmp_path / "own.py.posted"]
    texts = {file.name: file.read_text() for file in files}
    texts |= {name: str(run.table(name).to_pylist()) for name in ("events", "alerts", "spans")}
    assert [(name, each) for name in texts for each in SECRETS if each in texts[name]] == []

    failure = "Command '['false', '***', 'https://***@example.org/data?sig=***']' returned"
    assert failure in run.events("exit")[0].data["error"]
    assert failure in run.events("heartbeat")[-1].data["error"]
    assert "https://***@example.org" in run.events("origin")[0].data["code"]
    assert "https://***@example.org" in texts["spans"]
    said = "\n".join(alert.message for alert in alarms(run))
    for text in ("see https://***@", "sig=*** with ***", "*** is refused", "OSError('***')"):
        assert text in said
