"""Draws the manual's pictures of control and exploration.

python docs/pictures/make.py

The others come from the commands beside them.
"""

import math
from pathlib import Path

from matplotlib import pyplot

import jempower as jem
from jempower.systems.pendulum import swing_up_cost

HERE, HANGING = Path(__file__).parent, [math.pi, 0.0]


def control(pendulum):
    figure, axes = pyplot.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    optimal = jem.control.value_iteration(pendulum, swing_up_cost)
    jem.empowerment_map(pendulum).plot(axes[0])
    optimal.plot(axes[1])
    agents = {"empowerment": jem.control.greedy(pendulum), "value iteration": optimal}
    for ax, (name, agent) in zip(axes, agents.items(), strict=True):
        jem.plot.phase(jem.control.run(pendulum, agent, HANGING, 30), ax).set_title(name)
    figure.savefig(HERE / "control.png", dpi=90)


def exploration(pendulum):
    explorers = {
        jem.exploration.optimistic(pendulum): 3,
        jem.exploration.rmax(pendulum, swing_up_cost, 25): 40,
    }
    results = [
        jem.exploration.run(
            pendulum, explorer, 500 * episodes, seeds=2, start=HANGING, cost=swing_up_cost
        )
        for explorer, episodes in explorers.items()
    ]
    jem.plot.exploration(results)
    pyplot.savefig(HERE / "exploration.png", dpi=90)


if __name__ == "__main__":
    control(jem.systems.pendulum())
    exploration(jem.systems.pendulum())
