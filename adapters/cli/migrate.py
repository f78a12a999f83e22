"""`armful migrate`."""

import asyncio
from typing import Annotated

from typer import Option

from armful.adapters.cli.state_options import DEFAULT_STATE, State, connect
from armful.adapters.common.directories import DirectoryLockedError
from armful.adapters.sqlite.store import SqliteStore
from armful.engine.protocol.errors import ArmfulError


def command(
    cluster: Annotated[
        str, Option(metavar="URL,...", help="The NATS cluster: nats://HOST:PORT, or tls://.")
    ],
    state: State = DEFAULT_STATE,
) -> None:
    """Stop the machine's engine first. Everything is copied: devices, history, queued commands,
    pending labels, metrics, tokens and applied configs. If it is interrupted, run it again."""

    async def copy_state(source: SqliteStore) -> int:
        async with connect(cluster, create=True) as target:
            from armful.adapters.nats.migration import migrate_state

            return await migrate_state(source, target)

    SqliteStore(state).close()  # or a mistyped directory would be created, and copied empty
    try:
        source = SqliteStore(state, serve=True)
    except DirectoryLockedError:
        raise ArmfulError(f"An engine is running on {state}. Stop it, then migrate.") from None
    with source:
        device_count = asyncio.run(copy_state(source))
    print(f"Moved {device_count:,} devices from {state} into {cluster}. Point them at NATS now.")
