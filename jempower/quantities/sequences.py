"""What is asked about a state's action sequences, whichever method then answers."""

from typing import Any

import equinox as eqx

from jempower.base import AnyArray
from jempower.channels.plans import Plan
from jempower.quantities import tree


class Sequences(eqx.Module):
    """The capacity from sequences of this length or, with a `policy`, its information.

    Attributes:
        budget: The most prefixes to extend, or None if there is room for all.
        policy: A chance for each action at every step, or for each sequence.
    """

    horizon: int = eqx.field(static=True)
    budget: int | None = eqx.field(static=True, default=None)
    plan: Plan | None = eqx.field(static=True, default=None)
    policy: AnyArray = None

    def describe(self) -> dict[str, Any]:
        return {"horizon": self.horizon} | ({"budget": self.budget} if self.budget else {})

    def policy_of_sequences(self, actions: int) -> AnyArray:
        if self.policy is None or len(self.policy) == actions**self.horizon:
            return self.policy
        return self.policy[tree.sequences(actions, self.horizon)].prod(1)
