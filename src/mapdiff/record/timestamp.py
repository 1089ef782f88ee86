"""RFC 3161 timestamps: an independent party's signature that some bytes existed at some time.

The `openssl` command does the cryptography. Strict DER parsers such as rfc3161-client's reject a response
whose certificates are in chain order, which is how an OpenSSL authority sends them.
"""

import re
import ssl
import subprocess
from datetime import UTC, datetime
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

from mapdiff.errors import Refusal
from mapdiff.files import sha256

TIMEOUT_SECONDS = 30.0
# A response with its certificates takes a few kilobytes.
MAX_RESPONSE_BYTES = 1 << 20


class _Invalid(Exception):
    """Why a response is no good. The caller adds the remedy."""


def request_timestamp(data: bytes, url: str) -> bytes:
    """The DER response of the authority at `url`, which is sent only the SHA-256 of `data` and a nonce."""
    if not url.lower().startswith(("http://", "https://")):
        raise Refusal(f"{url!r} is not the address of a timestamp authority. Give an http or https URL.")
    try:
        query = _openssl(f"ts -query -sha256 -digest {sha256(data)} -cert")
        request = Request(url, query, {"Content-Type": "application/timestamp-query"})
        with urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
            response: bytes = reply.read(MAX_RESPONSE_BYTES)
        token = _token(response)
        signers = _openssl("pkcs7 -inform DER -in token -print_certs", token=token)
        if not signers.strip():
            raise _Invalid("it left out its certificate, so the response could not be checked offline")
        # Trusting the response's own certificates shows only that it is intact and answers this request.
        _verify("-queryfile query -partial_chain", token=token, roots=signers, query=query)
    except Refusal:
        raise
    except (_Invalid, OSError, HTTPException, ValueError) as error:
        raise Refusal(
            f"The timestamp authority at {url} gave no timestamp: {error}. "
            "Check the address and the network, try another authority, or seal without a timestamp."
        ) from error
    return response


def check_timestamp(data: bytes, response: bytes, roots: bytes) -> datetime:
    """When `data` was stamped, in UTC, by an authority that one of the PEM `roots` vouches for. Offline."""
    if b"CERTIFICATE-----" not in roots:
        raise Refusal(
            "The trusted roots are not PEM certificates. Give the root certificate that the timestamp "
            "authority publishes; `openssl x509 -inform DER` converts a binary one."
        )
    try:
        return _verify("-data data", token=_token(response), roots=roots, data=data)
    except _Invalid as error:
        raise Refusal(
            f"The timestamp does not verify: {error}. Restore the stamped file and its timestamp from a "
            "good copy, and check that the trusted roots are that authority's."
        ) from error


def _token(response: bytes) -> bytes:
    """The signed part of a response that was granted."""
    try:
        text = _openssl("ts -reply -in response -text", response=response).decode(errors="replace")
    except _Invalid as error:
        raise _Invalid("the response is damaged, or is not an RFC 3161 response") from error
    if not text.startswith("Status info:\nStatus: Granted"):
        reason = " ".join(text.removeprefix("Status info:").partition("TST info:")[0].split())
        raise _Invalid(f"the request was declined ({reason})")
    return _openssl("ts -reply -in response -token_out", response=response)


def _verify(against: str, **files: bytes) -> datetime:
    """The time in the file `token`, if the file `roots` vouches for it and it matches `against`."""
    # Only the token is printed: the status text around it is unsigned, and could name another time.
    text = _openssl("ts -reply -in token -token_in -token_out -text", **files).decode(errors="replace")
    stated = re.search(r"^Time stamp: (\w+ +\d+ [\d:]+)(?:\.\d+)?( \d+ GMT)$", text, re.MULTILINE)
    if not stated:
        raise _Invalid("it states no valid time")
    seconds = ssl.cert_time_to_seconds("".join(stated.groups()))
    # Certificates must have been valid at the stamped time, not now, so a timestamp outlives them.
    _openssl(f"ts -verify -in token -token_in -CAfile roots -attime {seconds} {against}", **files)
    return datetime.fromtimestamp(seconds, UTC)


def _openssl(arguments: str, **files: bytes) -> bytes:
    """The output of `openssl`, run in a temporary folder that holds `files`."""
    with TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        try:
            done = subprocess.run(["openssl", *arguments.split()], cwd=folder, capture_output=True)
        except FileNotFoundError as error:
            raise Refusal("Timestamps need the `openssl` command. Put OpenSSL 3 on the PATH.") from error
    if done.returncode:
        report = done.stderr.decode(errors="replace")
        # An error line is thread:error:code:library:function:reason:file:line:detail.
        errors = [line.split(":", 8) for line in report.splitlines() if ":error:" in line]
        reasons = [" ".join(fields[5:6] + fields[8:]).strip() for fields in errors]
        raise _Invalid("; ".join(reasons) or " ".join(report.split()))
    return done.stdout
