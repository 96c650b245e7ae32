"""Writes pendulum.csv: the built-in pendulum under random torques, measured with a little noise.

python docs/data/make_pendulum_log.py
"""

from pathlib import Path

import jax
import numpy as np

import jempower as jem

EPISODES, STEPS, NOISE = 40, 10, 0.005

if __name__ == "__main__":
    pendulum, rng = jem.systems.pendulum(), np.random.default_rng(0)
    step, lines = jax.jit(pendulum.step), ["episode,time,angle,speed,torque"]
    for episode in range(EPISODES):
        state = rng.uniform([-np.pi, -4], [np.pi, 4])
        for count in range(STEPS + 1):
            torque = rng.choice(pendulum.actions)
            angle, speed = np.asarray(state) + NOISE * rng.normal(size=2)
            lines.append(f"{episode},{0.2 * count:.1f},{angle:.4f},{speed:.4f},{torque:g}")
            state = step(state, torque)
    Path(__file__).with_name("pendulum.csv").write_text("\n".join(lines) + "\n")
