"""What is asked about a state's action sequences, whichever method then answers."""

from typing import Any

import equinox as eqx

from jempower.channels.plans import Plan
from jempower.numerics.pytrees import AnyArray
from jempower.quantities import tree


class Sequences(eqx.Module):
    """The capacity from sequences of this length or, with a `policy`, its information.

    Attributes:
        budget: The most prefixes to extend, or None if there is room for all.
        policy: A chance for each action at every step, or for each sequence.
        listed: [sequence, step, ...]: if only some sequences count, their actions.
    """

    horizon: int = eqx.field(static=True)
    budget: int | None = eqx.field(static=True, default=None)
    plan: Plan | None = eqx.field(static=True, default=None)
    policy: AnyArray = None
    listed: AnyArray = None

    @property
    def are_all(self) -> bool:
        return self.budget is None and self.listed is None

    def count(self, actions: int) -> int:
        """The channel's rows."""
        if self.listed is not None:
            return len(self.listed)
        return self.budget * actions if self.budget else actions**self.horizon

    def describe(self) -> dict[str, Any]:
        return {"horizon": self.horizon} | ({"budget": self.budget} if self.budget else {})

    def policy_of_sequences(self, actions: int) -> AnyArray:
        if (
            self.policy is None
            or self.listed is not None
            or len(self.policy) == actions**self.horizon
        ):
            return self.policy
        return self.policy[tree.sequences(actions, self.horizon)].prod(1)
