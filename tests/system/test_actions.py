"""Actions against a real HTTP server, and against stand-ins for AWS."""

import base64
import json
import threading
import time
from pathlib import Path

import boto3
import numpy as np
import pytest
from support import alarms, wait_until

from smdebug_stream import Alert, Error, open_run
from smdebug_stream.rules import actions, config, dispatch
from smdebug_stream.store.files.storage import storage_at
from smdebug_stream.views.terminal import summary


def alert(id="a", **fields):
    usual = {"incident": "a", "rule": "non_finite", "time": 0, "message": "NaN in <!channel>"}
    return Alert(id=id, **usual | fields)


def act(action, *alerts):
    failures = []
    dispatcher = dispatch.Dispatcher([action], "runs/a", failures.append)
    for each in alerts:
        dispatcher.submit(each)
    assert dispatcher.close()
    return failures


def monitor_lines(run):
    return [line for line in summary.describe(run) if line.startswith("monitor:")]


def test_a_webhook_is_retried_and_escapes_its_text(server):
    server.statuses = [500, 503]
    assert act(actions.Webhook(url=server.url), alert()) == []
    assert len(server.seen) == 3
    _, body = server.seen[-1]
    assert "&lt;!channel&gt;" in body["text"]
    assert body["alert"]["id"] == "a"


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_a_failure_and_is_neither_followed_nor_retried(server, status):
    server.statuses = [status]
    [failure] = act(actions.Webhook(url=server.url), alert())
    assert f"{status} is a redirect" in failure and "secret" not in failure
    assert server.paths == ["/secret-path"]


MARKUP = "@everyone <@1> <at>all</at> ``` [a](http://b) **c** {{DATE(2020-01-01T00:00:00Z)}}"
LONG_MESSAGES = ["x" * 100_000, "😀" * 50_000, "`&" * 50_000, "a\n" * 50_000]
CONNECTOR = "/webhookb2/1@2/IncomingWebhook/3/4/5"
WORKFLOW = "/powerautomate/automations/direct/workflows/1/triggers/manual/paths/invoke?sig=%2F"


def posted(server, path, message, **keys):
    """The headers and the body that the server got."""
    assert act(actions.Webhook(url=server.root + path, **keys), alert(message=message)) == []
    return server.seen[-1]


def without_zero_width(text):
    return text.replace("\u200b", "")


def test_slack_and_any_other_address_get_the_text_and_the_alert(server):
    _, body = posted(server, "/services/T0/B0/secret", "a < b")
    assert body == {
        "text": "[warning] non_finite in runs/a\na &lt; b",
        "mrkdwn": False,
        "run": "runs/a",
        "alert": alert(message="a < b").to_dict(),
    }
    assert posted(server, "/api/webhooks/1/x", "a < b", format="slack")[1] == body
    for message in LONG_MESSAGES:
        assert 30_000 < len(posted(server, "/x", message)[1]["text"]) <= 40_000


@pytest.mark.parametrize(
    ("path", "keys", "asked"),
    [
        ("/api/webhooks/12/secret", {}, "/api/webhooks/12/secret?wait=true"),
        (
            "/api/v10/webhooks/1/a/slack?thread_id=5",
            {},
            "/api/v10/webhooks/1/a?thread_id=5&wait=true",
        ),
        ("/relay?wait=false", {"format": "Discord"}, "/relay?wait=true"),
    ],
)
def test_discord_gets_one_code_block_that_pings_nobody(server, path, keys, asked):
    headers, body = posted(server, path, MARKUP, **keys)
    assert server.paths == [asked] and "urllib" not in headers["User-Agent"]
    assert body["allowed_mentions"] == {"parse": []}
    before, inside, after = body["content"].split("```")
    assert before == after == "" and MARKUP in without_zero_width(inside)
    for message in LONG_MESSAGES:
        content = posted(server, path, message, **keys)[1]["content"]
        assert 1500 < len(content.encode("utf-16-le")) / 2 <= 2000
        assert content.endswith("…\n```") and content.count("```") == 2


@pytest.mark.parametrize(
    ("path", "keys"), [(CONNECTOR, {}), (WORKFLOW, {}), ("/relay", {"format": "teams"})]
)
def test_teams_gets_a_card_of_plain_text(server, path, keys):
    _, body = posted(server, path, MARKUP, **keys)
    assert server.paths == [path] and body["type"] == "message"
    assert ("text" in body) == ("alert" in body) == (path == WORKFLOW)
    [attachment] = body["attachments"]
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    runs = [run for block in attachment["content"]["body"] for run in block["inlines"]]
    assert {run["type"] for run in runs} == {"TextRun"} and "{{" not in runs[1]["text"]
    texts = [without_zero_width(run["text"]) for run in runs]
    assert texts == ["[warning] non_finite in runs/a", MARKUP]
    for message in LONG_MESSAGES:
        headers, _ = posted(server, path, message, **keys)
        assert 20_000 < int(headers["Content-Length"]) <= 28_000


def test_a_teams_connector_that_tells_of_a_failure_under_status_200_has_failed(server):
    server.answer = b"Delivery failed: Microsoft Teams endpoint returned HTTP error 429 with an id"
    [failure] = act(actions.Webhook(url=server.root + CONNECTOR, retries=1), alert())
    assert "HTTP error 429" in failure and len(server.seen) == 2


@pytest.mark.parametrize(
    ("action", "complaint"),
    [
        (actions.Webhook(url="http://127.0.0.1:9", format="irc"), "one of slack, discord, teams"),
        (actions.Sns(topic="arn:aws:sqs:eu-west-1:1:queue"), "arn:aws:sns:REGION:ACCOUNT:NAME"),
    ],
)
def test_a_bad_action_is_refused_before_the_job_starts(action, complaint):
    with pytest.raises(Error, match=complaint):
        action.check("actions[0]")


def test_an_incident_is_told_once_again_if_worse_and_when_over(server):
    ends = [alert(f"end {id}", state="resolved", evidence={"resolves": id}) for id in "abc"]
    act(
        actions.Webhook(url=server.url),
        alert("quiet", severity="info"),
        alert("a"),
        alert("b"),
        alert("c", severity="critical"),
        *ends,
    )
    assert [body["alert"]["id"] for _, body in server.seen] == ["a", "c", "end c"]


def test_a_stuck_callable_times_out_without_holding_up_the_caller(tmp_path):
    (tmp_path / "stuck.py").write_text("import time\ndef tell(alert):\n    time.sleep(60)\n")
    began = time.monotonic()
    action = actions.CallAction(function=f"{tmp_path}/stuck.py:tell", timeout=0.1, retries=0)
    assert act(action, alert()) == ["the call action failed: no answer within 0.1 s"]
    assert time.monotonic() - began < 30


def test_a_slow_callable_runs_once_for_each_alert_and_never_beside_itself(monkeypatch):
    monkeypatch.setattr(dispatch, "FIRST_PAUSE", 0.01)
    calls = []

    def slow(alert):
        calls.append(f"began {alert.id}")
        time.sleep(0.5)
        calls.append(f"ended {alert.id}")

    monkeypatch.setattr(actions, "slow", slow, raising=False)
    action = actions.CallAction(function=f"{actions.__name__}:slow", timeout=0.02)
    act(action, alert("a"), alert("b", incident="b"))
    wait_until(lambda: "ended b" in calls)
    assert calls == ["began a", "ended a", "began b", "ended b"]


def test_a_try_that_never_ends_does_not_keep_later_alerts_back_for_ever(monkeypatch):
    monkeypatch.setattr(dispatch, "STUCK_SECONDS", 0.05)
    calls, over = [], threading.Event()
    monkeypatch.setattr(
        actions, "stuck", lambda a: (calls.append(a.id), over.wait()), raising=False
    )
    action = actions.CallAction(function=f"{actions.__name__}:stuck", timeout=0.02)
    assert len(act(action, alert("a"), alert("b", incident="b"))) == 1
    wait_until(lambda: calls == ["a", "b"], 10)
    over.set()


@pytest.mark.parametrize("kind", ["webhook", "sns"])
def test_a_message_that_a_slow_service_has_got_is_not_sent_again(server, monkeypatch, kind):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.root)
    server.may_answer.clear()
    keys = {"url": server.url} if kind == "webhook" else {"phone": "+15555550100"}
    assert len(act(actions.ACTIONS[kind](timeout=0.3, **keys), alert())) == 1
    assert wait_until(lambda: len(server.paths)) == 1


def test_an_sms_that_fails_does_not_repeat_the_topics_message(monkeypatch):
    monkeypatch.setattr(dispatch, "FIRST_PAUSE", 0.01)
    sent = []

    class Client:
        def publish(self, **fields):
            sent.append("sms" if "PhoneNumber" in fields else "topic")
            if sent == ["topic", "sms"]:
                raise OSError

    monkeypatch.setattr(actions.aws, "client", lambda *_, **__: Client())
    action = actions.Sns(topic="arn:aws:sns:eu-west-1:1:a", phone="+15555550100")
    assert act(action, alert()) == [] and sent == ["topic", "sms", "sms"]


@pytest.mark.parametrize(
    ("url", "path", "login"),
    [
        ("http://me:p%40ss w:rd@HOST/a", "/a", "me:p@ss w:rd"),
        ("http://me@example.com:pä@ss@HOST/a", "/a", "me@example.com:pä@ss"),
        ("http://token@HOST", "/", "token:"),
        (" HTTP://HOST/my hook?to=the team&b=%2F\n", "/my%20hook?to=the%20team&b=%2F", None),
        ("http://HOST/größe@1?a=[1]#part", "/gr%C3%B6%C3%9Fe@1?a=[1]", None),
    ],
)
def test_a_url_that_passes_the_check_is_posted_to(server, url, path, login):
    action = actions.Webhook(url=url.replace("HOST", server.root[7:]), timeout=float("inf"))
    action.check("actions[0]")
    assert act(action, alert()) == [] and server.paths == [path]
    expected = login and f"Basic {base64.b64encode(login.encode()).decode()}"
    assert server.seen[0][0]["Authorization"] == expected


@pytest.mark.parametrize(
    "line",
    [
        'url = "http://me:hunter2/x@127.0.0.1/"',
        'url = "http://me:hunter2@/a"',
        'url = "http://me:hunter2@local host/a"',
        'url = "http://me:hunter2@localhost..a/"',
        'url = "http://me:hunter2@127.0.0.1:70000/"',
        'url = "http://me:hunter2@127.0.0.1:0/"',
        'url = "http://me:hunter2@[::1/"',
        'url = "http://me:hunter2@127.0.0.1/a\\nb"',
        'url = "htp://me:hunter2@127.0.0.1/"',
        'url = ["http://me:hunter2@127.0.0.1/"]',
        'url_env = "http://me:hunter2@127.0.0.1/"',
    ],
)
def test_a_url_that_cannot_be_posted_to_is_refused_without_its_password(tmp_path, line):
    (tmp_path / "a.toml").write_text(f'[[actions]]\ntype = "webhook"\n{line}\n')
    with pytest.raises(Error, match=r"actions\[0\].*url") as refusal:
        config.load(str(tmp_path / "a.toml"), defaults=False)
    assert "hunter2" not in str(refusal.value)


def test_a_failing_action_is_reported_as_the_monitors_trouble_without_its_url(server, bus):
    server.statuses = [404]
    url = server.url.replace("//", "//me:secret-word@")
    webhook = f"[[actions]]\ntype = 'webhook'\nurl = '{url}'\n"
    running = bus(config=webhook + "retries = 0\non = 'non_finite'")
    rank = running.rank(0, 1)
    rank.step(0, {"losses/loss": np.nan})
    wait_until(lambda: len(alarms(running.out)) == 2)
    rank.close()
    run = running.finish()
    assert monitor_lines(run)[0].startswith("monitor: 1 problem (see `alerts`)")
    found = alarms(run)
    assert [a.rule for a in found] == ["non_finite", "monitor"] and "404" in found[1].message
    files = [path for path in Path(running.out).rglob("*") if path.is_file()]
    assert not [path for path in files if b"secret-" in path.read_bytes()]
    assert "secret-" not in found[1].message + str(running.said)


def test_actions_that_fail_or_hang_after_the_runs_last_record_are_in_its_summary(bus, tmp_path):
    (tmp_path / "late.py").write_text(
        "import time, smdebug_stream\n"
        "def fail(alert):\n"
        f"    while not smdebug_stream.open_run({str(tmp_path / 'run')!r}).finished:\n"
        "        time.sleep(0.05)\n"
        "    raise ValueError('too late')\n"
        "def hang(alert):\n"
        "    time.sleep(60)\n"
        "def work(alert):\n"
        "    pass\n"
    )
    table = "[[actions]]\ntype = 'call'\nretries = 0\ntimeout = 60\nfunction = '{}/late.py:{}'\n"
    running = bus(config="".join(table.format(tmp_path, f) for f in ("fail", "hang", "work")))
    rank = running.rank(0, 1)
    rank.step(0, {"losses/loss": np.nan})
    rank.close()
    assert running.host.finish(timeout=3)
    assert monitor_lines(open_run(running.out)) == [
        "monitor: 2 problems",
        "monitor: the call action failed: ValueError: too late",
        "monitor: the call action failed: it had not finished when the run ended",
    ]


def test_idle_actions_have_not_failed_when_there_is_no_time_to_wait_for_them():
    dispatcher = dispatch.Dispatcher(
        [actions.CallAction(function="os:getcwd")] * 20, "runs/a", print
    )
    assert dispatcher.close(timeout=0) and dispatcher.failures == []


def test_sns_subscribes_the_email_and_publishes(moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    action = actions.Sns(email="team@example.com", phone="+15555550100")
    sns = boto3.client("sns")
    sqs = boto3.client("sqs")
    action.check("actions[0]")
    [subscription] = sns.list_subscriptions()["Subscriptions"]
    queue = sqs.create_queue(QueueName="copy")["QueueUrl"]
    attributes = sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["QueueArn"])
    arn = attributes["Attributes"]["QueueArn"]
    sns.subscribe(TopicArn=subscription["TopicArn"], Protocol="sqs", Endpoint=arn)
    assert act(action, alert()) == []
    assert subscription["Endpoint"] == "team@example.com"
    [message] = sqs.receive_message(QueueUrl=queue)["Messages"]
    assert "NaN in" in json.loads(message["Body"])["Message"]


def test_a_topic_is_reached_in_the_region_of_its_arn(moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    topic = boto3.client("sns", "eu-west-1").create_topic(Name="abroad")["TopicArn"]
    action = actions.Sns(topic=topic, email="team@example.com", retries=0)
    action.check("actions[0]")
    assert act(action, alert()) == []
    [failure] = act(actions.Sns(topic=topic.replace("eu-west-1", "eu-west-2"), retries=0), alert())
    assert "NotFound" in failure


@pytest.mark.parametrize(
    ("region", "default", "used"),
    [
        ("eu-west-1", None, "eu-west-1"),
        ("eu-west-1", "us-east-2", "eu-west-1"),
        ("", "us-east-2", "us-east-2"),
    ],
)
def test_every_aws_client_takes_aws_region_first(server, monkeypatch, region, default, used):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.root)
    monkeypatch.setenv("AWS_REGION", region)
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    if default:
        monkeypatch.setenv("AWS_DEFAULT_REGION", default)
    assert act(actions.StopTrainingJob(job_name="a"), alert(severity="critical")) == []
    storage_at("s3://bucket/run").get("run.json")
    scopes = [headers["Authorization"].split("/")[2:4] for headers, _ in server.seen]
    assert scopes == [[used, "sagemaker"], [used, "s3"]]


def test_the_sagemaker_job_is_stopped_but_not_for_the_monitors_own_trouble(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("TRAINING_JOB_NAME", "job-7")
    action = actions.StopTrainingJob(on=("warning",))
    assert act(action, alert(rule="monitor", incident="m"), alert()) == []
    [(headers, body)] = server.seen
    assert headers["X-Amz-Target"] == "SageMaker.StopTrainingJob"
    assert body == {"TrainingJobName": "job-7"}
