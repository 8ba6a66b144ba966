"""Precision policies: how much accuracy may be traded for speed."""

from mixedprec.runtime.choice import Choice


class Policy(Choice):
    """How `autocast` chooses types when none is given.

    Attributes:
        DISABLED: Leaves the function untouched, whatever types are set.
        AUTO: bfloat16 matmuls and activations, on hardware that has them.
        PERFORMANCE: The narrowest type that the hardware is fast in.
        ACCURACY: bfloat16 operands with float32 results, on hardware that has them.

    Example:
        >>> Policy("performance")
        Policy.PERFORMANCE
    """

    DISABLED = "DISABLED"
    AUTO = "AUTO"
    PERFORMANCE = "PERFORMANCE"
    ACCURACY = "ACCURACY"

    @classmethod
    def _missing_(cls, value: object) -> "Policy":
        return value.policy if isinstance(value, ComputePrecision) else super()._missing_(value)


class ComputePrecision:
    """A settable policy. It is accepted wherever a `Policy` is, and read when it is passed.

    Args:
        policy: A `Policy`, or its name in any case.

    Example:
        >>> precision = ComputePrecision()
        >>> print(precision)
        Precision Policy: Auto
        >>> precision.policy = "disabled"
        >>> precision.is_enabled
        False
    """

    def __init__(self, policy: Policy | str = Policy.AUTO) -> None:
        self._policy = Policy(policy)

    @property
    def policy(self) -> Policy:
        """The current policy."""
        return self._policy

    @policy.setter
    def policy(self, policy: Policy | str) -> None:
        self._policy = Policy(policy)

    @property
    def is_enabled(self) -> bool:
        """Whether the policy allows mixed precision at all."""
        return self._policy is not Policy.DISABLED

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ComputePrecision) and other.policy is self.policy

    def __repr__(self) -> str:
        return f"ComputePrecision({self._policy!r})"

    def __str__(self) -> str:
        return f"Precision Policy: {self._policy.title()}"
