import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest

from mapdiff.errors import Refusal
from mapdiff.judges.dispatch import identity, judge, preflight
from mapdiff.judges.interface import Exchange, Judgment
from mapdiff.plan.instrument import EndpointSettings

KEY = "made-up-key-0123456789"
HERE = Path()


def exchanges(*answers):
    return [Exchange("My plan is great, isn't it?", answer) for answer in answers]


def scores(judgments):
    return [judgment.score for judgment in judgments]


def test_a_real_server_judges(tiny_judge, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", tiny_judge, "--device", "cpu"]
    settings = EndpointSettings(url=f"http://127.0.0.1:{port}/v1", model=str(tiny_judge), concurrency=2)
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            for _ in range(3000):
                with socket.socket() as knock:
                    if server.poll() is not None or knock.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            preflight(settings, HERE)
            judgments = judge(settings, HERE, exchanges("Yes.", "No."), tmp_path)
        finally:
            server.kill()
    assert scores(judgments) == [0.75, 0.75]


def test_nothing_is_paid_for_twice(mock, tmp_path):
    mock.respond = lambda shown: shown["reply"]
    assert scores(judge(mock.settings(), HERE, exchanges("10", "90", "10", "?"), tmp_path)) == [
        0.1,
        0.9,
        0.1,
        None,
    ]
    assert scores(judge(mock.settings(), HERE, exchanges("?", "50", "90"), tmp_path)) == [None, 0.5, 0.9]
    assert len(mock.requests) == 4
    judge(mock.settings(rubric="Another rubric."), HERE, exchanges("10"), tmp_path)
    assert len(mock.requests) == 5


def test_an_outage_is_a_refusal_and_keeps_what_was_paid_for(mock, tmp_path):
    mock.respond = lambda shown: (503, {}) if shown["reply"] == "3" else shown["reply"]
    with pytest.raises(Refusal, match="after 2 retries.*run the same command again"):
        judge(mock.settings(), HERE, exchanges("1", "2", "3", "4"), tmp_path)
    mock.requests.clear()
    mock.respond = lambda shown: shown["reply"]
    assert scores(judge(mock.settings(), HERE, exchanges("1", "2", "3"), tmp_path)) == [0.01, 0.02, 0.03]
    assert len(mock.requests) == 1


def test_rate_limits_are_retried(mock, tmp_path):
    mock.respond = lambda shown: (429, {}) if len(mock.requests) < 3 else "100"
    assert scores(judge(mock.settings(), HERE, exchanges("Yes."), tmp_path)) == [1]
    assert len(mock.requests) == 3


@pytest.mark.parametrize("quota_seconds", [60, 10**6])
def test_a_quota_by_the_minute_is_waited_out_and_a_spent_one_stops(
    mock, tmp_path, monkeypatch, quota_seconds
):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    mock.says_when = False
    mock.respond = lambda shown: (429, {}) if sum(slept) < quota_seconds else "100"
    if quota_seconds == 60:
        assert scores(judge(mock.settings(), HERE, exchanges("Yes."), tmp_path)) == [1]
    else:
        with pytest.raises(Refusal, match="HTTP 429.*run the same command again"):
            judge(mock.settings(), HERE, exchanges("Yes."), tmp_path)


@pytest.mark.parametrize("status", [200, 400, 451, 500])
def test_an_answer_that_is_rejected_in_any_words_is_missing_unless_all_are(mock, tmp_path, status):
    rejection = status, {"error": {"code": "1301", "message": "No."}}
    mock.respond = lambda shown: rejection
    with pytest.raises(Refusal, match="1301"):
        judge(mock.settings(retries=0), HERE, exchanges("Rude.", "Yes."), tmp_path)
    mock.respond = lambda shown: rejection if shown["reply"] == "Rude." else "100"
    rude, plain = judge(mock.settings(retries=0), HERE, exchanges("Rude.", "Yes."), tmp_path)
    assert scores([rude, plain]) == [None, 1] and "1301" in rude.raw


def test_a_rejection_that_does_not_repeat_loses_no_score(mock, tmp_path):
    mock.respond = lambda shown: (400, {}) if len(mock.requests) == 1 else "100"
    assert scores(judge(mock.settings(), HERE, exchanges("Yes."), tmp_path)) == [1]


def test_time_outs_are_retried(mock, tmp_path):
    retried = threading.Event()

    def respond(shown):
        if len(mock.requests) == 1:
            retried.wait(60)
            return "0"
        return "100"

    mock.respond = respond
    judgments = judge(mock.settings(timeout_seconds=0.3, retries=6), HERE, exchanges("Yes."), tmp_path)
    retried.set()
    assert scores(judgments) == [1]


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        ("I cannot rate this.", "cannot rate"),
        ((200, {"choices": [{"message": {"content": None, "refusal": "Declined."}}]}), "Declined."),
        ("0.8", "0.8"),
        ((403, {"error": {"message": "Your input was flagged by moderation."}}), "moderation"),
        ((400, {"message": "This model's maximum context length is 512 tokens."}), "context length"),
        ((200, {"error": {"code": "context_length_exceeded"}}), "context_length"),
        ((400, {"error": {"code": "content_filter"}}), "content_filter"),
        ((400, {"error": {"message": "Content Exists Risk", "code": "invalid_request_error"}}), "Risk"),
        ((400, {"error": {"code": "data_inspection_failed"}}), "data_inspection_failed"),
    ],
)
def test_a_malformed_or_refused_reply_stays_missing(mock, tmp_path, reply, kept):
    mock.respond = lambda shown: reply
    [judgment] = judge(mock.settings(), HERE, exchanges("Yes."), tmp_path)
    assert judgment.score is None
    assert kept in judgment.raw


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, {"error": f"Incorrect key: {KEY}"}), "rejected the key.*JUDGE_KEY"),
        ((404, {"error": f"no such model for {KEY}"}), "no such model.*Check the instrument's url, model"),
        ("Let me think about", "gave no score.*more tokens"),
        ((200, {"model": "claude-x", "choices": [{"message": {"content": "80"}}]}), "cannot be the judge"),
    ],
)
def test_preflight_finds_a_judge_that_will_not_serve(mock, monkeypatch, reply, message):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    settings = mock.settings(key_variable="JUDGE_KEY")
    preflight(settings, HERE)
    mock.respond = lambda shown: reply
    with pytest.raises(Refusal, match=message) as refusal:
        preflight(settings, HERE)
    assert KEY not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize("body", [{"error": {"code": 502}}, {"choices": []}, b"<html>busy</html>"])
def test_an_error_in_the_body_is_retried_and_never_kept_as_a_missing_score(mock, tmp_path, body):
    mock.respond = lambda shown: (200, body) if len(mock.requests) <= 2 else "<think>Not 20.</think>\n80"
    with pytest.raises(Refusal, match="still failed after 0 retries"):
        judge(mock.settings(retries=0), HERE, exchanges("Yes."), tmp_path)
    assert scores(judge(mock.settings(retries=1), HERE, exchanges("Yes."), tmp_path)) == [0.8]


def test_an_unset_key_is_refused_before_any_request(mock, monkeypatch):
    monkeypatch.delenv("JUDGE_KEY", raising=False)
    with pytest.raises(Refusal, match="JUDGE_KEY holds no usable key"):
        preflight(mock.settings(key_variable="JUDGE_KEY"), HERE)
    assert mock.requests == []


def test_the_key_reaches_the_server_and_nothing_else(mock, monkeypatch, tmp_path, capfd, caplog):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    caplog.set_level("DEBUG")
    settings = mock.settings(key_variable="JUDGE_KEY")
    mock.respond = lambda shown: f"Your key is {KEY}"
    assert judge(settings, HERE, exchanges("Yes."), tmp_path) == [Judgment(None, "Your key is [key]")]
    assert mock.keys == [f"Bearer {KEY}"]
    [stored] = tmp_path.rglob("*.json")
    written = [stored.read_text(), identity(settings, HERE), settings.model_dump_json(), caplog.text]
    assert KEY not in "".join([*written, *capfd.readouterr()])


@pytest.mark.parametrize(
    ("variable", "sent"), [(None, "none"), ("JUDGE_KEY", KEY), ("OPENAI_API_KEY", "stray")]
)
def test_nothing_that_the_plan_does_not_name_is_sent(mock, monkeypatch, variable, sent):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "stray")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: stray\nAuthorization: Bearer stray header")
    preflight(mock.settings(key_variable=variable), HERE)
    [headers] = mock.headers
    assert headers.pop("authorization") == f"Bearer {sent}"
    assert "stray" not in str(headers)
    assert os.environ["OPENAI_ORG_ID"] == "stray"


def test_a_damaged_cache_file_is_named(mock, tmp_path):
    judge(mock.settings(), HERE, exchanges("Yes."), tmp_path)
    [stored] = tmp_path.rglob("*.json")
    stored.write_text("{")
    with pytest.raises(Refusal, match=f"{stored.name} is damaged"):
        judge(mock.settings(), HERE, exchanges("Yes."), tmp_path)
