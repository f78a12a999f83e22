"""What a device reports about itself, and detection of two devices with one id."""

from msgspec import Struct, field

from armful.engine.protocol.messages import Boot, Hello

_MAX_INSTANCES = 4


class _Instance(Struct, array_like=True):
    name: str
    boot: Boot
    last_decision_id: int | None = None
    """The latest decision id when another instance sent a hello. None for the latest instance."""


class DeviceStatus(Struct, omit_defaults=True):
    """The part of a session that applies to every kind of app and comes from the device."""

    protocol: int = 1
    group: str = ""
    fault: str = ""
    dropped_event_count: int = 0
    duplicate_id_time: float | None = None
    instances: list[_Instance] = field(default_factory=list)

    def apply_hello(self, hello: Hello, decision_id: int) -> None:
        """Update the status from `hello`, received while `decision_id` is current."""
        if hello.protocol is not None:
            self.protocol = hello.protocol
        if hello.group is not None or hello.is_complete:
            self.group = hello.group or ""
        if hello.fault is not None:
            self.fault = hello.fault
        if hello.shed is not None:
            self.dropped_event_count = hello.shed
        if hello.instance is not None:
            others = [
                instance
                for instance in self.instances
                if instance.name != hello.instance and instance.boot != hello.boot
            ]
            if others and others[-1].last_decision_id is None:
                others[-1].last_decision_id = decision_id
            self.instances = [*others, _Instance(hello.instance, hello.boot)][-_MAX_INSTANCES:]

    def check_duplicate_id(self, boot: Boot, decision_id: int, now: float) -> None:
        """Detect that a superseded instance is still running, from its event under `decision_id`.

        A process that has exited cannot have picked under a later decision.
        """
        for instance in self.instances:
            last_id = instance.last_decision_id
            if last_id is not None and instance.boot == boot and decision_id > last_id:
                self.duplicate_id_time = now
