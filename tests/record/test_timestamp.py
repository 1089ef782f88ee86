import hashlib
import socket
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest
from authority import authority, expire_root, reply, serve

from mapdiff.errors import Refusal
from mapdiff.record import timestamp
from mapdiff.record.timestamp import check_timestamp, request_timestamp

DATA = b"a sealed plan"


@pytest.fixture(scope="module")
def stamped(tmp_path_factory):
    with authority(tmp_path_factory.mktemp("authority")) as (url, roots):
        return request_timestamp(DATA, url), roots


def openssl_accepts(response, roots, folder):
    (folder / "data").write_bytes(DATA)
    (folder / "data.tsr").write_bytes(response)
    command = ["openssl", "ts", "-verify", "-data", "data", "-in", "data.tsr", "-CAfile", roots]
    return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0


def test_a_timestamp_gives_its_time_once_the_authority_is_gone(tmp_path):
    before = datetime.now(UTC).replace(microsecond=0)
    with authority(tmp_path) as (url, roots):
        response = request_timestamp(DATA, url)
    assert before <= check_timestamp(DATA, response, roots.read_bytes()) <= datetime.now(UTC)
    assert openssl_accepts(response, roots, tmp_path)


def test_other_data_is_refused(stamped):
    response, roots = stamped
    with pytest.raises(Refusal, match="message imprint mismatch"):
        check_timestamp(DATA + b".", response, roots.read_bytes())


def test_a_root_of_the_same_name_with_another_key_is_refused(stamped, tmp_path):
    response, roots = stamped
    with authority(tmp_path) as (_, other), pytest.raises(Refusal, match="does not verify"):
        check_timestamp(DATA, response, other.read_bytes())
    assert check_timestamp(DATA, response, other.read_bytes() + roots.read_bytes()).tzinfo == UTC


@pytest.mark.parametrize("roots", [b"", b"not a certificate"])
def test_roots_must_be_pem(stamped, roots):
    with pytest.raises(Refusal, match="not PEM"):
        check_timestamp(DATA, stamped[0], roots)


def test_a_backdated_or_truncated_token_is_refused(stamped):
    response, roots = stamped
    when = check_timestamp(DATA, response, roots.read_bytes())
    now, earlier = (f"{t:%Y%m%d%H%M%S}".encode() for t in (when, when - timedelta(hours=1)))
    for damaged in [response.replace(now, earlier), response[:-1], response[:9], b""]:
        with pytest.raises(Refusal, match="does not verify"):
            check_timestamp(DATA, damaged, roots.read_bytes())


def test_a_flipped_bit_in_the_signature_or_the_imprint_is_refused(stamped):
    response, roots = stamped
    for position in [len(response) - 1, response.index(hashlib.sha256(DATA).digest())]:
        damaged = bytearray(response)
        damaged[position] ^= 1
        with pytest.raises(Refusal, match="signature failure"):
            check_timestamp(DATA, bytes(damaged), roots.read_bytes())


def test_a_time_in_the_unsigned_status_text_is_ignored(stamped):
    def der(tag, content):
        return bytes([tag, 0x82]) + len(content).to_bytes(2) + content

    response, roots = stamped[0], stamped[1].read_bytes()
    granted, token = response[6:9], response[9:]
    note = der(0x30, der(0x0C, b"\nTime stamp: Jan  1 00:00:00 2020 GMT\n"))
    annotated = der(0x30, der(0x30, granted + note) + token)
    assert check_timestamp(DATA, annotated, roots) == check_timestamp(DATA, response, roots)


def test_a_token_outlives_its_certificates(tmp_path):
    with authority(tmp_path) as (url, roots):
        response = request_timestamp(DATA, url)
    when = check_timestamp(DATA, response, roots.read_bytes())
    expiry = when + timedelta(seconds=1)
    expire_root(tmp_path, expiry)
    while datetime.now(UTC) < expiry + timedelta(seconds=1):
        time.sleep(0.1)
    assert not openssl_accepts(response, roots, tmp_path)
    assert check_timestamp(DATA, response, roots.read_bytes()) == when


def test_a_token_made_after_its_certificate_expired_is_refused(tmp_path):
    with (
        authority(tmp_path, expires_in=-timedelta(hours=1)) as (url, roots),
        pytest.raises(Refusal, match="expired"),
    ):
        request_timestamp(DATA, url)
    late = reply(tmp_path, (tmp_path / "query.tsq").read_bytes())
    with pytest.raises(Refusal, match="expired"):
        check_timestamp(DATA, late, roots.read_bytes())


def test_an_authority_that_declines_is_quoted(tmp_path):
    with authority(tmp_path, digests="sha512") as (url, _), pytest.raises(Refusal, match="declined.*digest"):
        request_timestamp(DATA, url)


@pytest.mark.parametrize(
    ("status", "body", "message"), [(503, b"", "503"), (200, b"<html>Log in</html>", "not an RFC 3161")]
)
def test_a_server_that_is_no_authority_is_refused(status, body, message):
    with serve(lambda _: (status, body)) as url, pytest.raises(Refusal, match=message):
        request_timestamp(DATA, url)


def test_an_old_response_for_the_same_data_is_refused(stamped):
    with serve(lambda _: (200, stamped[0])) as url, pytest.raises(Refusal, match="nonce mismatch"):
        request_timestamp(DATA, url)


def test_a_response_without_the_certificate_is_refused(stamped):
    def without_certificate(query):
        # The query's last field asks for the certificate: drop it, and shorten the enclosing sequence.
        return 200, reply(stamped[1].parent, bytes([query[0], query[1] - 3]) + query[2:-3])

    with serve(without_certificate) as url, pytest.raises(Refusal, match="left out its certificate"):
        request_timestamp(DATA, url)


@pytest.mark.parametrize(("listening", "message"), [(False, "refused"), (True, "timed out")])
def test_a_closed_or_silent_port_is_refused(monkeypatch, listening, message):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listening:
            ours.listen()
            monkeypatch.setattr(timestamp, "TIMEOUT_SECONDS", 0.05)
        with pytest.raises(Refusal, match=f"gave no timestamp.*{message}"):
            request_timestamp(DATA, f"http://127.0.0.1:{ours.getsockname()[1]}/")


def test_only_http_addresses_are_used(tmp_path):
    for url in ["", tmp_path.as_uri()]:
        with pytest.raises(Refusal, match="http or https URL"):
            request_timestamp(DATA, url)


def test_a_missing_openssl_is_named(stamped, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refusal, match="need the `openssl` command"):
        check_timestamp(DATA, stamped[0], stamped[1].read_bytes())
