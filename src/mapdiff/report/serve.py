"""Serving a run's site, and nothing else of the run."""

import contextlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from mapdiff.errors import Refusal
from mapdiff.report.build import SITE
from mapdiff.runner.stops import command


class _Handler(SimpleHTTPRequestHandler):
    # So that a browser shows an artifact, and does not download it.
    extensions_map = dict.fromkeys((".csv", ".jsonl", ".toml", ".md"), "text/plain; charset=utf-8")

    def log_message(self, format: str, *args: object) -> None:
        """Log no requests, so that the URLs stay on the screen."""


def serve(run: Path, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Until interrupted. Port 0 takes any free one."""
    site = run / SITE
    if not (site / "index.html").is_file():
        raise Refusal(f"{run} has no site yet. Make it with `{command('report', run)}`.")
    try:
        server = ThreadingHTTPServer((host, port), partial(_Handler, directory=str(site)))
    except (OSError, OverflowError) as error:
        raise Refusal(f"Cannot serve on {host}, port {port} ({error}). Give another port or host.") from None
    address = f"http://{host}:{server.server_port}"
    figures = [f"Figure: {address}/figures/{path.name}" for path in sorted(site.glob("figures/*.svg"))]
    with server, contextlib.suppress(KeyboardInterrupt):
        print(f"Report: {address}/", *figures, "Press Ctrl-C to stop.", sep="\n", flush=True)
        server.serve_forever()
