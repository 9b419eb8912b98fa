"""Runs a Ray cluster on this machine's loopback, until Ctrl-C or SIGTERM.

It stands in for `ray start`, whose head always runs a usage-statistics process. Even with the
statistics turned off, that process asks cloud metadata addresses where it is and tells a public
server that they are off, and no setting leaves it out. So this starts Ray's nodes itself.
"""

import argparse
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams

from knnmt.distributed.cluster import ray, restrain_ray

_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 256 << 20  # it carries only text and queries
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name: no process looks for the machine's address by way of a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class QuietNode(Node):
    def start_api_server(self, **settings: Any) -> None:
        """Neither the dashboard nor usage statistics."""


def start_node(folder: str, cores: int, head: Node | None, port: int) -> Node:
    parameters = RayParams(
        node_ip_address=_LOOPBACK,
        gcs_address=head.gcs_address if head else None,
        gcs_server_port=None if head else port,
        num_cpus=cores,
        resources={"TPU": 0},  # Ray would ask a metadata address about any that it found
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=folder,
        min_worker_port=0,
        max_worker_port=0,
        no_monitor=True,
        include_log_monitor=False,
        include_dashboard=False,
    )
    return QuietNode(parameters, head=head is None, shutdown_at_exit=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m knnmt.distributed", description=__doc__)
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--cores", type=int, default=1, help="of each node")
    parser.add_argument("--port", type=int, default=6379, help="0 takes any that is free")
    args = parser.parse_args()
    if not (1 <= args.nodes <= 64 and 1 <= args.cores <= 1024 and 0 <= args.port <= 65535):
        parser.error("expected 1 to 64 nodes, 1 to 1024 cores, and a port up to 65535")
    if "start_api_server" not in Node.start_head_processes.__code__.co_names:
        sys.exit(f"Cannot start Ray {ray.__version__} without usage statistics. Install Ray 2.61.")
    os.environ.update(_ENVIRONMENT)
    restrain_ray()
    ensure_token_if_auth_enabled()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit())
    with ExitStack() as running:
        folder = running.enter_context(
            tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        )
        nodes: list[Node] = []
        for _ in range(args.nodes):
            nodes.append(start_node(folder, args.cores, nodes[0] if nodes else None, args.port))
            running.callback(nodes[-1].kill_all_processes, check_alive=False, wait=True)
        print(nodes[0].gcs_address, flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
