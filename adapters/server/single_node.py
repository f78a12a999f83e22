"""An engine on one machine: SQLite, and an external or embedded broker."""

import gc
from contextlib import AsyncExitStack
from pathlib import Path

from msgspec.structs import replace

from armful.adapters.mqtt.bus import MqttBus
from armful.adapters.mqtt.embedded_broker import run_embedded_broker
from armful.adapters.server.http_listeners import HttpOptions
from armful.adapters.server.supervisor import Supervisor
from armful.adapters.sqlite.store import SqliteStore


async def serve_single_node(
    config_path: Path,
    state_directory: Path,
    broker_url: str | None,
    embedded_port: int,
    http: HttpOptions,
) -> None:
    """Serve until SIGTERM or SIGINT.

    `broker_url` overrides the config's. Without either, a broker starts on `embedded_port`.
    """
    supervisor = Supervisor(config_path)
    async with AsyncExitStack() as stack:
        store = stack.enter_context(SqliteStore(state_directory, serve=True))
        await stack.enter_async_context(
            supervisor.start_services(store, state_directory=state_directory, http=http)
        )
        broker = supervisor.config.broker
        client_id = broker.client_id or store.client_id
        if not (url := broker_url or broker.url):
            url = await stack.enter_async_context(run_embedded_broker(embedded_port, client_id))
            broker = replace(broker, connections=1)  # it has no shared subscriptions
        bus = MqttBus(replace(broker, url=url), client_id)
        gc.freeze()  # otherwise each full collection traverses every imported library
        await supervisor.serve(bus, store, supervisor.stopping)
