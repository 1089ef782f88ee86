"""A timestamp authority on loopback, answered by `openssl ts`."""

import subprocess
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

CONFIG = """
[tsa]
default_tsa = local
[local]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
certs = intermediate.pem
signer_digest = sha256
ess_cert_id_alg = sha256
default_policy = 1.2.3.4.1
clock_precision_digits = 3
digests = {digests}
"""


@contextmanager
def authority(folder: Path, *, digests="sha256", expires_in=timedelta(days=1)):
    """Yield the URL of a new authority and the path of its root certificate. Its files go in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tsa.cnf").write_text(CONFIG.format(digests=digests))
    now = datetime.now(UTC)
    # Public authorities sign through an intermediate, which travels in the response.
    root = _certify(folder, "roots", None, now + timedelta(days=1))
    intermediate = _certify(folder, "intermediate", root, now + timedelta(days=1))
    _certify(folder, "signer", intermediate, now + expires_in)
    with serve(lambda query: (200, reply(folder, query))) as url:
        yield url, folder / "roots.pem"


def reply(folder: Path, query: bytes) -> bytes:
    """What the authority in `folder` answers to a DER query."""
    (folder / "query.tsq").write_bytes(query)
    command = ["openssl", "ts", "-reply", "-config", "tsa.cnf", "-queryfile", "query.tsq"]
    return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout


@contextmanager
def serve(answer):
    """Yield a URL at which each POST gets the status and the body that `answer` makes of its own body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            query = self.rfile.read(int(self.headers["Content-Length"]))
            well_typed = self.headers["Content-Type"] == "application/timestamp-query"
            status, body = answer(query) if well_typed else (415, b"")
            self.send_response(status)
            self.send_header("Content-Type", "application/timestamp-reply")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
            thread.join()


def expire_root(folder: Path, when: datetime) -> None:
    """Issue the root certificate in `folder` again, with the same key, to expire at `when`."""
    key = serialization.load_pem_private_key((folder / "roots.key").read_bytes(), None)
    _certify(folder, "roots", None, when, key)


def _certify(folder, name, issuer, expiry, key=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN=Test {name}")
    issuer_name, issuer_key = issuer or (subject, key)
    builder = x509.CertificateBuilder(
        issuer_name,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        expiry - timedelta(days=3),
        expiry,
    ).add_extension(x509.BasicConstraints(ca=name != "signer", path_length=None), critical=True)
    for identifier in [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
    ]:
        builder = builder.add_extension(identifier, critical=False)
    if name == "signer":
        usage = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.TIME_STAMPING])
        builder = builder.add_extension(usage, critical=True)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / f"{name}.key").write_bytes(pem)
    certificate = builder.sign(issuer_key, hashes.SHA256())
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    return subject, key
