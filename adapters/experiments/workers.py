"""Running jobs in this process, in local workers or on a Dask cluster, with equal results."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import TextIO

import numpy as np

from armful.adapters.experiments.job import Advance, Job, Run, run_job
from armful.adapters.experiments.settings import RunOptions
from armful.adapters.traces.recording import Recording
from armful.engine.protocol.errors import ArmfulError

MAX_CLUSTER_BYTES = 2 << 30
_CONNECT_TIMEOUT_SECONDS = 10
# Starting workers takes over a second, so shorter sweeps are faster in this process.
_MIN_PARALLEL_SECONDS = 4.0
_MIN_PARALLEL_STEPS = 2_000_000


def run_jobs(
    jobs: Sequence[Job],
    recording: Recording,
    options: RunOptions,
    advance: Advance | None,
    log: TextIO | None = None,
) -> Generator[Run, None, None]:
    """Yield the run of each of `jobs` in order. The first writes `log`; all call `advance`."""
    # A class from a notebook cannot be imported by another process.
    is_importable = not log and not any(job.policy for job in jobs)
    if options.scheduler and not is_importable:
        raise ArmfulError("A cluster cannot import a class. Name its file: ./mine.py:Mine.")
    completed_count = 0
    if not options.scheduler:
        if options.workers == 1 or not is_importable or len(jobs) == 1:
            for job in jobs:
                yield run_job(job, recording, advance, log)
                log = None
            return
        if options.workers is None and recording.steps < _MIN_PARALLEL_STEPS:
            for run in _run_until_slow(jobs, recording, advance):
                completed_count += 1
                yield run
    for run in (
        _run_in_parallel(jobs[completed_count:], recording, options)
        if jobs[completed_count:]
        else ()
    ):
        if advance:
            advance(recording.steps)
        yield run


def _run_until_slow(
    jobs: Sequence[Job], recording: Recording, advance: Advance | None
) -> Iterator[Run]:
    """Run jobs in this process until the estimated time of the rest justifies workers."""
    yield run_job(jobs[0], recording, advance)  # not timed, because it includes the imports
    start_time = time.monotonic()
    for timed_count, job in enumerate(jobs[1:], 1):
        yield run_job(job, recording, advance)
        remaining_count = len(jobs) - 1 - timed_count
        remaining_seconds = (time.monotonic() - start_time) / timed_count * remaining_count
        if remaining_count > 1 and remaining_seconds > _MIN_PARALLEL_SECONDS:
            return


def _run_in_parallel(
    jobs: Sequence[Job], recording: Recording, options: RunOptions
) -> Iterator[Run]:
    from joblib import Parallel, cpu_count, delayed

    if options.scheduler:
        recording = _load_into_memory(recording)
        with _connect_to_cluster(options.scheduler, recording):
            parallel = Parallel(options.workers or -1, return_as="generator")
            yield from parallel(delayed(run_job)(job, recording) for job in jobs)
    else:
        worker_count = min(options.workers or cpu_count(), len(jobs))
        # Copy-on-write arrays count as writable, so Numba need not compile its loop again.
        parallel = Parallel(worker_count, return_as="generator", mmap_mode="c")
        yield from parallel(delayed(run_job)(job, recording) for job in jobs)


def _load_into_memory(recording: Recording) -> Recording:
    """Return a copy that needs no temporary file, which a cluster's workers could not read."""
    size_bytes = recording.steps * len(recording.arms) * 8
    if size_bytes > MAX_CLUSTER_BYTES:
        raise ArmfulError(
            f"{recording.name}: the losses take {size_bytes / 2**30:.1f} GB, and at most "
            f"{MAX_CLUSTER_BYTES >> 30} GB are sent to a cluster. Leave out --scheduler."
        )
    traces = {
        device: replace(
            trace,
            losses=np.asarray(trace.losses[:]),
            contexts=None if trace.contexts is None else trace.contexts[:],
            fleet_steps=None if trace.fleet_steps is None else trace.fleet_steps[:],
        )
        for device, trace in recording.traces.items()
    }
    return replace(recording, traces=traces)


@contextmanager
def _connect_to_cluster(address: str, recording: Recording) -> Iterator[None]:
    from joblib import parallel_config

    try:
        from distributed import Client
    except ImportError:
        raise ArmfulError("--scheduler needs Dask: install Armful's `cluster` extra.") from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError) as error:
        raise ArmfulError(
            f"No Dask scheduler answers at {address!r} ({error}). Give a running one's address, "
            "as tcp://HOST:PORT."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_TIMEOUT_SECONDS)
        except TimeoutError:
            raise ArmfulError(f"The Dask scheduler at {address} has no workers.") from None
        if not all(client.run(lambda: find_spec("armful") is not None).values()):
            raise ArmfulError(f"A Dask worker of {address} lacks Armful. Install it on each one.")
        with parallel_config("dask", client=client, scatter=[recording]):
            yield
