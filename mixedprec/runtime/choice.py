"""The base of the enums that users may also give as strings."""

import enum
from typing import Self

from mixedprec.config.errors import suggestion


class Choice(enum.StrEnum):
    """An enum whose constructor takes a member's name in any case.

    Each value is the member's name, so a member can also be passed to a `Config`'s constructor.
    """

    @classmethod
    def _missing_(cls, value: object) -> Self:
        name = str(value).strip().upper()
        if name in cls.__members__:
            return cls[name]
        raise ValueError(
            f"{value!r} is not a {cls.__name__}.{suggestion(name, cls.__members__)} "
            f"The choices are {', '.join(cls.__members__)}."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"
