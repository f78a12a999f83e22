"""The database's schema, and the migrations between its formats."""

import secrets
import sqlite3
from pathlib import Path

from armful.adapters.sqlite import label_table, metric_table
from armful.engine.protocol.errors import ArmfulError

_FORMAT_1 = """
CREATE TABLE engine (client_id TEXT NOT NULL);
CREATE TABLE devices (
    id INTEGER PRIMARY KEY, app TEXT NOT NULL, device TEXT NOT NULL, summary BLOB NOT NULL,
    UNIQUE (app, device));
-- A snapshot covers the device's log up to and including `position`.
CREATE TABLE snapshots (
    device INTEGER PRIMARY KEY, position INTEGER NOT NULL, snapshot BLOB NOT NULL);
-- `position` counts the bytes ever logged, so the size of any range is a subtraction.
CREATE TABLE log (
    position INTEGER PRIMARY KEY, device INTEGER NOT NULL, at REAL NOT NULL,
    checkpoint INTEGER NOT NULL, entries BLOB NOT NULL);
CREATE INDEX log_by_device ON log (device);
CREATE TABLE orders (id INTEGER PRIMARY KEY AUTOINCREMENT, body BLOB NOT NULL);
"""
_FORMAT_2 = f"""
{label_table.SCHEMA}
{metric_table.SCHEMA}
CREATE TABLE documents (
    revision INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, body BLOB NOT NULL);
"""
_MIGRATIONS = (_FORMAT_1, _FORMAT_2)
FORMAT = len(_MIGRATIONS)


def generate_client_id() -> str:
    """Return a new MQTT client id for an engine."""
    return f"armful{secrets.token_hex(8)}"


def read_format(connection: sqlite3.Connection, path: Path, may_create: bool) -> int:
    """Return the format of the database at `path`: 0 if it is empty and `may_create` is true."""
    [(version,)] = connection.execute("PRAGMA user_version")
    if version > FORMAT:
        raise ArmfulError(
            f"{path} is in format {version}, and this Armful reads up to {FORMAT}. Upgrade Armful."
        )
    if version == 0 and (
        not may_create or connection.execute("SELECT 1 FROM sqlite_master").fetchall()
    ):
        raise ArmfulError(f"{path} is not Armful's state.")
    return int(version)


def migrate_schema(connection: sqlite3.Connection, version: int) -> None:
    """Upgrade a database from format `version` to `FORMAT`, in one transaction."""
    with connection:
        connection.executescript(f"BEGIN IMMEDIATE; {''.join(_MIGRATIONS[version:])}")
        if version == 0:
            connection.execute("INSERT INTO engine VALUES (?)", [generate_client_id()])
        connection.execute(f"PRAGMA user_version = {FORMAT}")


def create_temporary_tables(connection: sqlite3.Connection) -> None:
    """Let this connection query a format 1 file as if it had format 2's tables, empty."""
    connection.executescript(_FORMAT_2.replace("CREATE TABLE", "CREATE TEMP TABLE"))
