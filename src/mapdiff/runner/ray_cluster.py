"""The same jobs on Ray actors: one for each GPU, or else one for each machine."""

import logging
import os
import socket
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from mapdiff.errors import AmendmentAdvised, Refusal
from mapdiff.progress import console
from mapdiff.runner.jobs import Job, Models, Workers
from mapdiff.runner.ray_worker import Worker, devices_asked, environment, portable

T = TypeVar("T")

LOCAL = "local"
CONNECT_SECONDS = 5
START_SECONDS = 120
TRIES = 3  # workers that one job may take down
TRIES_VARIABLE = "RAY_gcs_server_port_wait_time_s"  # in fact a count of tries to connect
KEPT = "Finished work is kept."


def import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # On every system, this keeps a cluster started here on loopback, and stops Ray from finding this
    # machine's address by opening a socket towards a public one. A driver that joins takes its node's.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        import ray
    except ImportError:
        raise Refusal("--ray-address needs Ray. Install it with `pip install 'mapdiff[ray]'`.") from None
    return ray


@contextmanager
def without_api_server() -> Iterator[None]:
    """Even with no dashboard and no usage reports, a head's API server asks cloud metadata services.

    Ray has no setting for this, so its method is replaced. If Ray renames it, this fails before any start.
    """
    from ray._private.node import Node

    start_api_server = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        Node.start_api_server = start_api_server


@contextmanager
def connected(address: str) -> Iterator[None]:
    ray = import_ray()
    try:
        if address == LOCAL:
            with without_api_server():
                ray.init(LOCAL, include_dashboard=False, logging_level=logging.ERROR)
        else:
            _join(ray, address)
        yield
    finally:
        ray.shutdown()


def _join(ray: Any, address: str) -> None:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise Refusal(f"--ray-address is {LOCAL}, or the HOST:PORT of a cluster's head, and not {address!r}.")
    remedy = "Give the address that `ray start --head` printed, and run mapdiff on a machine of that cluster."
    os.environ[TRIES_VARIABLE] = "1"  # Ray would go on trying for minutes
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, UnicodeError) as error:
        raise Refusal(f"No Ray cluster can be joined at {address} ({error}). {remedy}") from None
    finally:
        del os.environ[TRIES_VARIABLE]


def places(nodes: Sequence[dict[str, Any]], asked: set[str]) -> list[dict[str, float]]:
    """The resources of each worker. A machine's cores share one copy of the models."""
    held = [node["Resources"] for node in nodes if node["Alive"]]
    gpus = sum(int(resources.get("GPU", 0)) for resources in held)
    if gpus and asked != {"cpu"}:
        return [{"num_gpus": 1, "num_cpus": 0}] * gpus
    if "cuda" in asked:
        raise Refusal("The plan asks for CUDA, and the Ray cluster has no GPU. See `ray status`.")
    cores = sorted((int(resources.get("CPU", 0)) for resources in held), reverse=True)
    if not any(cores):
        raise Refusal("The Ray cluster offers no CPU or GPU that the plan can use. See `ray status`.")
    return [{"num_cpus": count} for count in cores if count]


@dataclass(eq=False)
class _Actor:
    handle: Any
    place: dict[str, float]
    started: Any  # resolves once its process is up
    checking: Any  # resolves to the result of `Worker.describe`
    where: dict[str, str] | None = None  # None until it has passed its check
    job: int | None = None
    result: Any = None


class Cluster(Workers):
    """Ray's own retries are off: a worker that replaces a dead one must first pass the same check."""

    def __init__(self, models: Models, address: str, stack: ExitStack) -> None:
        super().__init__(portable(models))
        self._ray = import_ray()
        self._address = address
        self._stack = stack
        self._actors: list[_Actor] = []
        self._done: Counter[_Actor] = Counter()

    def start(self) -> None:
        self._stack.enter_context(connected(self._address))
        self._actors = [self._spawn(p) for p in places(self._ray.nodes(), devices_asked(self._models))]
        console.print(f"Starting Ray workers: {len(self._actors)}")
        for actor in self._await(len(self._actors)):
            self._admit(actor)
        if waiting := sum(actor.where is None for actor in self._actors):
            console.print(f"  {waiting} of them still wait for resources, and will join when those are free.")

    def map(self, jobs: Sequence[Job[T]]) -> Iterator[tuple[int, T]]:
        waiting = deque(range(len(jobs)))
        deaths = Counter[int]()
        left = len(jobs)
        for actor in self._actors:
            actor.job = None  # of a call that ended in an error
        while left:
            if not any(actor.where for actor in self._actors):
                self._admit(self._await(1)[0])
            for actor in self._actors:
                if actor.where and actor.job is None and waiting:
                    actor.job = waiting.popleft()
                    actor.result = actor.handle.run.remote(jobs[actor.job])
            watched = {a.result: a for a in self._actors if a.job is not None}
            watched |= {a.checking: a for a in self._actors if not a.where}
            actor = watched[self._ray.wait(list(watched))[0][0]]
            if (number := actor.job) is None:
                self._admit(actor)
                continue
            try:
                result = self._get(actor.result)
            except _Lost as lost:
                deaths[number] += 1
                if deaths[number] == TRIES:
                    raise AmendmentAdvised(
                        f"{TRIES} Ray workers in turn died on one shard ({lost}). Most often memory ran out: "
                        f"use larger machines, or lower the plan's batch_size. {KEPT}",
                        "checkpoints.batch_size",
                    ) from None
                console.print(f"  A Ray worker died, and its shard runs again ({lost}).")
                waiting.appendleft(number)
                self._replace_dead(actor)
                continue
            actor.job = None
            actor.result = None
            left -= 1
            self._done[actor] += 1
            yield number, result

    def take_record(self) -> dict[str, Any]:
        done = self._done
        self._done = Counter()
        workers = [{**(actor.where or {}), "shards": count} for actor, count in done.items()]
        return {"workers": workers} if workers else {}

    @cached_property
    def _environment(self) -> dict[str, str]:
        return environment(self._models)

    def _spawn(self, place: dict[str, float]) -> _Actor:
        handle = self._ray.remote(Worker).options(**place).remote(self._models)
        return _Actor(handle, place, handle.__ray_ready__.remote(), handle.describe.remote())

    def _replace_dead(self, known: _Actor) -> None:
        """Idle workers that went down with their machine would otherwise count against the next job."""
        for number, actor in enumerate(self._actors):
            idle = actor.where and actor.job is None
            if actor is known or (idle and not self._answers(actor)):
                self._ray.kill(actor.handle)
                self._actors[number] = self._spawn(actor.place)

    def _answers(self, actor: _Actor) -> bool:
        try:
            return self._get(actor.handle.__ray_ready__.remote())
        except _Lost:
            return False

    def _await(self, count: int) -> list[_Actor]:
        """The workers whose processes are up, once `count` are or the time is over."""
        starting = {actor.started: actor for actor in self._actors}
        ready, _ = self._ray.wait(list(starting), num_returns=count, timeout=START_SECONDS)
        if not ready:
            raise Refusal(
                f"No Ray worker started in {START_SECONDS} seconds. See with `ray status` whether other work "
                f"holds the cluster's resources, then repeat the command. {KEPT}"
            )
        return [starting[started] for started in ready]

    def _admit(self, actor: _Actor) -> None:
        remedy = "Every machine needs this mapdiff, these libraries, and local models at the same paths."
        try:
            worker_environment, where = self._get(actor.checking)
        except (_Lost, self._ray.exceptions.RayTaskError) as error:
            raise Refusal(f"A Ray worker could not start ({_cause(error)}). {remedy}") from None
        if differences := [
            f"{name} ({worker_environment.get(name, 'none')}, against {value} here)"
            for name, value in self._environment.items()
            if worker_environment.get(name) != value
        ]:
            raise Refusal(
                f"The Ray worker on node {where['node']} differs in {', '.join(differences)}. {remedy}"
            )
        actor.where = where

    def _get(self, reference: Any) -> Any:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, Refusal):
                raise Refusal(str(error.cause)) from None
            if isinstance(error.cause, OSError):
                raise Refusal(f"On a Ray worker: {error.cause}. Mend that, and try again. {KEPT}") from None
            raise
        except self._ray.exceptions.RayError as error:
            raise _Lost(_cause(error)) from None


class _Lost(Exception):
    """The worker is gone, with whatever it was doing."""


def _cause(error: Exception) -> str:
    """Ray's messages end with the cause, after a traceback or a list of ids."""
    return str(error).strip().rpartition("\n")[2][:300]
