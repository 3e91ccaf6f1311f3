"""What counts as a secret in a text, and what must stay readable."""

import json
from urllib.parse import quote

import pytest

from smdebug_stream.masking import masked
from smdebug_stream.protocol.link import Link
from smdebug_stream.rank.lifecycle.session import MAX_ERROR_LENGTH, Session

VALUE = "p@ss w/rd\n'of' 20\\26"


@pytest.mark.parametrize(
    "name",
    "HF_TOKEN WANDB_API_KEY PGPASSWORD DB_PASS AWS_SECRET_ACCESS_KEY SLACK_WEBHOOK_URL MYSQL_PWD"
    " OPENAI_KEY GITHUB_PAT my_apikey".split(),
)
def test_a_secret_variables_value_is_masked_however_it_is_written(monkeypatch, name):
    monkeypatch.setenv(name, VALUE)
    assert masked(f"{VALUE}, {quote(VALUE, '')}, {VALUE!r}") == '***, ***, "***"'
    assert masked(repr(OSError(repr(VALUE)))).count("***") == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "disabled"),
        ("MAX_TOKENS", "1048576"),
        ("HF_TOKEN_PATH", "/home/me/.cache"),
        ("PAD_TOKEN", "<|endoftext|>"),
        ("LABEL_KEY", "input_ids"),
        ("PWD", "/home/me/a/long/way/down"),
        ("USE_TOKEN", "true"),
    ],
)
def test_other_variables_stay(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert masked(f"KeyError: {value}") == f"KeyError: {value}"


@pytest.mark.parametrize(
    "text",
    [
        "git clone https://{}@example.org/a.git",
        "GET /a?page=1&X-Amz-Signature={}&b=2 failed",
        "https://example.org/a?access_token={}",
        "https://hooks.slack.com/services/{}",
        "['login', '--api-key', '{}', '--quiet']",
        "login --password={} --quiet",
        "login --hf_token {}",
        "curl -H 'Authorization: Basic {}'",
        "login(token='{}')",
        "host=db password={} port=5",
        json.dumps({"client_secret": "{}"}),
    ],
)
def test_a_credential_is_known_by_its_place(text):
    assert masked(text.replace("{}", "s3cr3t-value")) == text.replace("{}", "***")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("redis://:p@ss@db:6379/0", "redis://***@db:6379/0"),
        ("s3://id:with/slash@bucket/a", "s3://***@bucket/a"),
        (f"401 for hf_{'a' * 34}.", "401 for ***."),
    ],
)
def test_a_credential_is_known_by_its_form(text, expected):
    assert masked(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "http://example.org:8080/package@1.2?page=2",
        "x = attend(query, key=keys, token=self.fc1(tokens))",
        "pad_token = '<|endoftext|>'",
        "Unexpected token: 'x' in --max-tokens 4096",
        "/env/hf_transfer/tokenizer.py:12 in get_token",
    ],
)
def test_ordinary_text_stays(text):
    assert masked(text) == text


def test_no_half_of_a_secret_is_left_where_a_text_is_cut(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "abcdefghijkl")
    sent = []
    session = Session(Link(address="", token="", spool=str(tmp_path)))
    session.emit = lambda _, data: sent.append(data)
    session.fault(
        "testing", OSError("x" * (MAX_ERROR_LENGTH - len("OSError('abcdef")) + "abcdefghijkl")
    )
    assert sent[0]["error"].endswith("x***')")
