"""What the cluster's tests run inside Ray's workers."""

import json
import os
import signal
import sys
from pathlib import Path

from ray import cloudpickle

from mapdiff.runner import ray_worker

FOLDER = "MAPDIFF_SPY_FOLDER"


def note(event, **what):
    folder = Path(os.environ[FOLDER])
    line = {"event": event, "pid": os.getpid(), "opened": (folder / "opened").exists(), **what}
    with (folder / "notes").open("a") as notes:
        notes.write(json.dumps(line) + "\n")


def notes(folder, event=None):
    every = map(json.loads, (folder / "notes").read_text().splitlines())
    return [line for line in every if event in (None, line["event"])]


def shown(value):
    """Token ids are in the first part, and all text, however deep, is in the second."""
    return repr(value) + cloudpickle.dumps(value).decode(errors="ignore")


class Spy(ray_worker.Worker):
    """Notes all that it is sent, opens and loads. The first to finish a second capture is killed.

    By then each worker has been given one, and none dies with its first, however slowly it starts.
    """

    def __init__(self, models):
        import transformers

        super().__init__(models)
        note("sent", job=None, text=shown(models))
        folder, load = Path(os.environ[FOLDER]), transformers.PreTrainedModel.from_pretrained.__func__

        def loading(kind, path, **options):
            note("loaded", model=Path(path).name)
            return load(kind, path, **options)

        def opening(event, arguments):
            path = str(arguments[0]) if event in ("open", "os.listdir", "os.scandir") else ""
            if path.startswith(str(folder.parent)) and not path.startswith(str(folder)):
                note("read", path=path)

        transformers.PreTrainedModel.from_pretrained = classmethod(loading)
        sys.addaudithook(opening)

    def run(self, job):
        note("sent", job=job.func.__name__, text=shown(job))
        folder = Path(os.environ[FOLDER])
        sent_here = [n["job"] for n in notes(folder, "sent") if n["pid"] == os.getpid()]
        doomed = sent_here.count("_capture") == 2 and not notes(folder, "died")
        result = super().run(job)
        return die(None) if doomed else result


class Outdated(ray_worker.Worker):
    def __init__(self, models):
        super().__init__(models)
        versions = ray_worker.library_versions() | {"torch": "1.0"}
        ray_worker.analysis_hash, ray_worker.library_versions = lambda: "0" * 64, lambda: versions


def die(_models):
    note("died")
    os.kill(os.getpid(), signal.SIGKILL)


def fail(_models, error):
    raise error


def whereabouts(_models):
    import ray

    return os.getpid(), ray.util.get_node_ip_address(), os.environ.get("RAY_USAGE_STATS_ENABLED")
