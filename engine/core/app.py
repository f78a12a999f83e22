"""An app's settings: one table of the config file, or the options of a replay."""

from typing import Annotated, Any

from msgspec import Meta, Struct

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Cost = Annotated[float, Meta(ge=0, le=1e12)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[int, Meta(ge=1, le=2**62)]
Bound = Annotated[float, Meta(ge=-1e150, le=1e150)]


class App(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    """The settings that every kind of app has. Each kind has its own default `policy`."""

    policy: str
    params: dict[str, Any] = {}
    seed: Count = 0
    loss_range: tuple[Bound, Bound] = (0.0, 1.0)
    label_timeout: Annotated[float, Meta(gt=0)] = 7 * 86400.0
    """The number of seconds after a lease ends during which its labels reach the policy."""
    fleet_learning: bool = True
    """Whether devices share statistics, if the policy defines any."""

    def __post_init__(self) -> None:
        if self.loss_range[0] >= self.loss_range[1]:
            raise ValueError("loss_range must be [lowest, highest], such as [0, 1]")

    @property
    def kind(self) -> str:
        """The kind of app: hosting or staged."""
        return str(self.__struct_config__.tag)

    def build_problem(self) -> Any:
        """Return the problem of a device that has no constraints."""
        raise NotImplementedError
