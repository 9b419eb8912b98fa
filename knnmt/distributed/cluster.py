"""Joining a Ray cluster, sizing work for it, and wording its failures."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

from knnmt.devices import count_threads, require_known
from knnmt.errors import DeviceError, InputError, KnnmtError

try:
    import ray
except ModuleNotFoundError as error:
    raise KnnmtError("A cluster needs Ray. Install its extra: pip install 'knnmt[ray]'.") from error

RETRIES = 5  # of work whose process or node was lost
_CONNECT_SECONDS = 10
_given_addresses: dict[str, str] = {}  # by the form that Ray gave them


def connect(address: str) -> None:
    """Joins the cluster for the rest of the process, unless that is on one already."""
    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address not in ("auto", joined, _given_addresses.get(joined)):
            raise InputError(f"ray: this process is on the cluster at {joined}, not {address}.")
        return
    if address != "auto":
        _require_answer(address)
    restrain_ray()
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (ConnectionError, RuntimeError) as error:
        raise KnnmtError(
            f"Cannot join the Ray cluster at {address} from here, which must be one of its nodes: "
            f"{_one_line(error)}"
        ) from error
    _given_addresses[ray.get_runtime_context().gcs_address] = address


def restrain_ray() -> None:
    """Turns off three defaults for which an imported Ray has no public setting."""
    # It swaps a loopback address for the one from which it would reach a public DNS server.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    # A call that comes after its shutdown starts a whole new cluster.
    ray._private.auto_init_hook.enable_auto_connect = False
    # It reports lost workers on standard output, where the translations go.
    ray._private.worker._worker_logs_enabled = False


def _require_answer(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"ray: expected HOST:PORT or auto, got {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise KnnmtError(f"No Ray cluster answers at {address}: {error}. Start one.") from error


def working_nodes() -> list[dict[str, Any]]:
    """The live nodes that offer cores, in an order that lasts."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    return sorted(nodes, key=lambda node: node["NodeID"])


def node_cores() -> list[int]:
    return [int(node["Resources"]["CPU"]) for node in working_nodes()]


class Workers(NamedTuple):
    """What each worker asks of the cluster, and runs its engine with."""

    device: str
    precision: str
    threads: int

    @classmethod
    def choose(cls, device: str, precision: str, threads: int | None) -> Workers:
        """Refuses what no node could run, because Ray would wait for one for ever."""
        require_known(device, precision)
        threads, cores = count_threads(threads or 1), max(node_cores(), default=0)
        if threads > cores:
            raise InputError(f"threads: no node of the cluster has {threads}; the most is {cores}.")
        has_gpu = bool(ray.cluster_resources().get("GPU"))
        if device == "cuda" and not has_gpu:
            raise DeviceError("The cluster has no GPU. Use the device cpu.")
        if device == "auto" and not (has_gpu and precision != "int8" and find_spec("knnmt._cuda")):
            device = "cpu"
        return cls(device, precision, threads)

    @property
    def on_gpus(self) -> bool:
        return self.device != "cpu"

    def tasks(self, function: Callable[..., Any]) -> Any:
        # max_calls=0: on a GPU too, one process runs many tasks and loads the model once.
        wanted = {"num_cpus": self.threads, "num_gpus": int(self.on_gpus), "max_calls": 0}
        return ray.remote(max_retries=RETRIES, **wanted)(function)

    def window(self) -> int:
        """How many tasks to keep submitted. The cluster may grow or shrink meanwhile."""
        has = ray.cluster_resources()
        running = has.get("GPU", 0) if self.on_gpus else has.get("CPU", 0) // self.threads
        return 3 * max(int(running), 1)


@contextmanager
def losing(what: str, kind: type[KnnmtError] = KnnmtError) -> Iterator[None]:
    """Raises a worker's error as it was raised there, and `kind` where Ray has given up."""
    try:
        yield
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, KnnmtError | OSError | MemoryError):
            raise cause from None
        raise kind(f"The cluster lost {what}: {_one_line(cause or error)}") from error


def _one_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
