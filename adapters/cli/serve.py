"""`armful serve`."""

import asyncio
import gc
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from armful.adapters.cli.state_options import DEFAULT_STATE, Cluster, State, check_cluster
from armful.adapters.common.logs import log_to_stderr
from armful.adapters.operations.state_location import StateLocation

GC_THRESHOLDS = (50_000, 20, 100)  # a batch of events is short-lived and has no cycles


def command(
    config: Annotated[Path, Option(metavar="FILE", help="The apps to serve, in TOML.")],
    broker: Annotated[
        str | None, Option(metavar="URL", help="mqtt://HOST:PORT, or mqtts://, ws:// or wss://.")
    ] = None,
    state: State = DEFAULT_STATE,
    cluster: Cluster = None,
    port: Annotated[
        int, Option(min=1, max=65535, metavar="N", help="The embedded broker's port.")
    ] = 1883,
    http: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT", help="Serve the API, dashboard, /metrics and /health here."),
    ] = None,
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="The PEM certificate chain for --http.")
    ] = None,
    tls_key: Annotated[
        Path | None, Option(metavar="FILE", help="The PEM private key for --http.")
    ] = None,
    metrics: Annotated[
        str | None, Option(metavar="[HOST:]PORT", help="Serve only /metrics and /health here.")
    ] = None,
    log_json: Annotated[bool, Option("--log-json", help="Log one JSON object per line.")] = False,
) -> None:
    """Without a broker here or in the config, it starts an embedded one on loopback.
    SIGHUP reloads the config, and SIGTERM drains and exits.
    With --cluster it is one of several workers, and --broker lists NATS's MQTT listeners."""
    log_to_stderr(as_json=log_json)
    gc.set_threshold(*GC_THRESHOLDS)
    if cluster is None and not os.access(Path(__file__).parent, os.W_OK):
        # Numba needs a writable cache, and reads this variable when it is imported.
        os.environ.setdefault("NUMBA_CACHE_DIR", str(state.absolute() / "numba-cache"))
    from armful.adapters.server.http_listeners import HttpOptions
    from armful.adapters.server.single_node import serve_single_node

    location = StateLocation(state) if cluster is None else StateLocation(cluster=cluster)
    options = HttpOptions(location, http, metrics, tls_cert, tls_key)
    if cluster is None:
        asyncio.run(serve_single_node(config, state, broker, port, options))
        return
    check_cluster(state)
    from armful.adapters.server.cluster_worker import serve_cluster  # needs the cluster extra

    asyncio.run(serve_cluster(config, cluster, broker, options))
