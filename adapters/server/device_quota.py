"""Division of the fleet-wide `max_devices` among engines, which each count their own devices."""

from collections.abc import Collection

from armful.engine.runtime.engine import Engine


class DeviceQuota:
    """Limits each engine to its present devices plus the fleet's unused quota."""

    def __init__(self) -> None:
        self._remote_device_count = 0

    def set_remote_device_count(self, device_count: int) -> None:
        """Record the number of devices that other processes serve."""
        self._remote_device_count = device_count

    def update_limits(self, engines: Collection[Engine], max_devices: int) -> None:
        """Set the limit of each of this process's `engines`."""
        local_count = sum(engine.sessions.device_count for engine in engines)
        unused_count = max_devices - local_count - self._remote_device_count
        for engine in engines:
            engine.set_max_devices(max(engine.sessions.device_count + unused_count, 0))
