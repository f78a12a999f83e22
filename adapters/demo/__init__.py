"""The demo: a fleet of cameras that read digits, with a broker and an engine, in one process."""

from pathlib import Path

DATA_DIRECTORY = Path(__file__).with_name("data")
TRACE = DATA_DIRECTORY / "digits.csv"
