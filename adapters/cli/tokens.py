"""`armful tokens`."""

import sys
from typing import Annotated, cast, get_args

from typer import Argument, Option

from armful.adapters.cli import state_options as options
from armful.adapters.cli.formatting import format_time, print_lines
from armful.adapters.common.terminal import format_table
from armful.adapters.operations.records import Role
from armful.engine.protocol.errors import ArmfulError, format_suggestion

_Name = Annotated[str, Argument(metavar="NAME", help="The name that the change log shows.")]


def create_token(
    name: _Name,
    role: Annotated[str, Option(metavar="read|label|admin", help="What the token may do.")],
    state: options.State = options.DEFAULT_STATE,
    cluster: options.Cluster = None,
    server: options.Server = None,
) -> None:
    """Create a token, and print its secret."""
    if role not in get_args(Role):
        raise ArmfulError(f"There is no role {role!r}. {format_suggestion(role, get_args(Role))}")
    created = options.call_service(
        state, cluster, server, lambda service: service.create_token(name, cast(Role, role))
    )
    print(created.token)
    print(f"Created the {role} token {name}. Save it now: it is not shown again.", file=sys.stderr)


def list_tokens(
    as_json: options.AsJson = False,
    state: options.State = options.DEFAULT_STATE,
    cluster: options.Cluster = None,
    server: options.Server = None,
) -> None:
    """List the tokens' names and roles."""
    tokens = options.call_service(state, cluster, server, lambda service: service.list_tokens())
    if as_json:
        options.print_json({"tokens": tokens})
        return
    rows = [[token.name, token.role, format_time(token.created_at)] for token in tokens]
    table = format_table([["name", "role", "created"], *rows], 3)
    print_lines(table if rows else ["The state holds no token."])


def revoke_token(
    name: _Name,
    state: options.State = options.DEFAULT_STATE,
    cluster: options.Cluster = None,
    server: options.Server = None,
) -> None:
    """Revoke a token, with immediate effect."""
    options.call_service(state, cluster, server, lambda service: service.revoke_token(name))
    print(f"Revoked the token {name}.")


subcommands = {"create": create_token, "list": list_tokens, "revoke": revoke_token}
