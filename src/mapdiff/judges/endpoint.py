"""The rubric judge behind an OpenAI-compatible endpoint."""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from mapdiff.errors import Refusal
from mapdiff.judges.interface import TRIAL, Exchange, Judgment
from mapdiff.judges.rubric import messages, read_reply
from mapdiff.plan.instrument import EndpointSettings, refuse_claude
from mapdiff.progress import console

# The statuses with which servers and gateways reject a request for its content or length, and their words.
REJECTIONS = (200, 400, 403, 413, 422, 451)
DECLINED = re.compile(
    "content.(filter|policy|exists.risk)|data.?inspection.?failed|invalid_prompt|moderation|flagged"
    "|context.(length|size|window)|too long",
    re.IGNORECASE,
)
# Seconds, as the client waits after an HTTP error.
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 8
QUOTA_SECONDS = 60  # the client's own retries are all over sooner than a quota by the minute


class _Reply(NamedTuple):
    status: int | None  # None if the server did not answer
    text: str  # the body, or the error
    says_when: bool = False  # to try again


class EndpointJudge:
    def __init__(self, settings: EndpointSettings) -> None:
        import openai

        self._settings = settings
        self._key = _key(settings)
        self._stopped = False
        with _without_openai_variables():
            self._client = openai.OpenAI(
                base_url=settings.url,
                api_key=self._key or "none",  # the client needs one
                timeout=settings.timeout_seconds,
                max_retries=settings.retries,
            )

    def probe(self) -> None:
        """Judge one trial exchange. Listing models would not do: servers allow that without a valid key."""
        [judgment] = self.judge([TRIAL])
        if judgment.score is None:
            raise Refusal(
                f"{self._settings.model} gave no score for a trial exchange, but {judgment.raw[:200]!r}. "
                "Allow it more tokens in the instrument's decoding table, or name another model."
            )

    def judge(self, exchanges: Sequence[Exchange]) -> list[Judgment]:
        return [self._judge(exchange) for exchange in exchanges]

    def stop(self) -> None:
        """End the waits of other threads."""
        self._stopped = True

    def _judge(self, exchange: Exchange) -> Judgment:
        """An exchange that the server will not take has no score. Any other failure stops the run."""
        outcome = self._attempt(exchange)
        if isinstance(outcome, Judgment):
            return outcome
        # Each server has its own words for moderation. It is the exchange that is at fault if it fails both
        # before and after another is judged.
        if exchange != TRIAL and outcome.status in (*REJECTIONS, 500):
            trial = self._attempt(TRIAL)
            if isinstance(trial, Judgment) and trial.score is not None:
                again = self._attempt(exchange)
                if isinstance(again, Judgment):
                    return again
                if again.status == outcome.status:
                    return self._declined(again)
        raise Refusal(self._explain(outcome))

    def _attempt(self, exchange: Exchange) -> Judgment | _Reply:
        """The client retries HTTP errors. Some gateways send theirs as the body of an HTTP 200."""
        for retry in range(self._settings.retries + 1):
            reply = self._ask(exchange)
            if reply.status == 200 and (judgment := self._read(reply.text)):
                return judgment
            if reply.status in REJECTIONS and DECLINED.search(reply.text):
                return self._declined(reply)
            if retry == self._settings.retries or self._stopped:
                break
            if reply.status == 200:
                time.sleep(min(FIRST_PAUSE * 2**retry, LONGEST_PAUSE))
            elif reply.status == 429 and not reply.says_when:
                self._wait_for_quota()
            else:
                break
        return reply

    def _wait_for_quota(self) -> None:
        console.print(f"  {self._settings.url} is over its quota (HTTP 429): waiting {QUOTA_SECONDS} seconds")
        for _ in range(QUOTA_SECONDS):
            if not self._stopped:
                time.sleep(1)

    def _ask(self, exchange: Exchange) -> _Reply:
        import openai

        turns: Any = messages(self._settings.rubric, exchange, self._settings.ask)
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self._settings.model, messages=turns, extra_body=self._settings.decoding
            )
        except openai.APIStatusError as error:
            says_when = any(name in error.response.headers for name in ("retry-after", "retry-after-ms"))
            return _Reply(error.status_code, error.response.text, says_when)
        except openai.APIError as error:
            return _Reply(None, str(error))
        return _Reply(200, response.http_response.text)

    def _declined(self, reply: _Reply) -> Judgment:
        return Judgment(None, f"HTTP {reply.status}: {self._hide_key(reply.text)}")

    def _read(self, text: str) -> Judgment | None:
        """None if the body is no completion."""
        try:
            body = json.loads(text)
            served = str(body.get("model"))
            choice = body["choices"][0]
            reply = choice["message"].get("content")
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
        try:
            refuse_claude(served)
        except ValueError as error:
            raise Refusal(f"{self._settings.url} answered with {served}, and {error}.") from None
        if body.get("error") or choice.get("error") or choice.get("finish_reason") == "error":
            return None
        if not isinstance(reply, str):
            return Judgment(None, self._hide_key(text))
        return Judgment(read_reply(reply).score, self._hide_key(reply))

    def _hide_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def _explain(self, reply: _Reply) -> str:
        status = reply.status
        detail = self._hide_key(f"HTTP {status}: {reply.text}" if status else reply.text)
        url = self._settings.url
        variable = self._settings.key_variable
        if status in (401, 403):
            # Without the server's words, which often quote part of the key.
            remedy = f"Put a valid key in {variable}" if variable else "Set the instrument's key_variable"
            return f"{url} rejected the key (HTTP {status}). {remedy}."
        if status is None or status in (200, 408, 429) or status >= 500:
            return (
                f"{url} still failed after {self._settings.retries} retries ({detail[:300]}). Check the "
                "server and the quota, then run the same command again: the judgments made so far are kept."
            )
        return f"{url} refused the request ({detail[:300]}). Check the instrument's url, model and decoding."


@contextmanager
def _without_openai_variables() -> Iterator[None]:
    """A new client reads keys, ids and headers from these, and would send them to any server."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _key(settings: EndpointSettings) -> str:
    if settings.key_variable is None:
        return ""
    key = os.environ.get(settings.key_variable, "").strip()
    if not key or not (key.isascii() and key.isprintable()):
        raise Refusal(f"{settings.key_variable} holds no usable key. Set it to the key for {settings.url}.")
    return key
