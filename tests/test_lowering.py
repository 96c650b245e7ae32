"""The kernels lower for accelerators, stay on the device, and ask for full precision."""

import re

import jax
import numpy as np
import pytest

import jempower as jem
from jempower.runtime import devices

PENDULUM, ACROBOT = jem.systems.pendulum(), jem.systems.acrobot()


def batched(model, plan):
    kernel = jax.vmap(lambda state: jem.empowerment(model, state, 2, plan=plan).value)
    return kernel, np.zeros((4, model.dims))


def gaussian(**options):
    def kernel(means, covariances):
        return jem.gaussian_mixture_capacity(means, covariances, **options).value

    return kernel, np.zeros((4, 3)), np.zeros((4, 3, 3))


KERNELS = {
    "table": lambda: (lambda rows: jem.capacity(rows).value, np.eye(3)),
    "taxi": lambda: (
        jax.vmap(lambda s: jem.empowerment(jem.systems.taxi(), s).value),
        np.arange(2),
    ),
    "own noise": gaussian,
    "monte carlo": lambda: gaussian(method="monte_carlo", key=jax.random.key(0)),
    "one state": lambda: (jax.vmap(lambda s: jem.empowerment(PENDULUM, s).value), np.zeros((3, 2))),
    "gradient": lambda: (jax.grad(lambda s: jem.empowerment(PENDULUM, s, 2).value), np.zeros(2)),
    "lattice map": lambda: batched(PENDULUM, jem.Plan(lattice=(32, 16))),
    "neighbours": lambda: batched(PENDULUM, jem.Plan(points=1024, neighbours=8)),
    "pruned with process noise": lambda: (
        lambda s: (
            jem.empowerment(
                PENDULUM.replace(process_std=0.1), s, 4, budget=5, plan=jem.Plan(lattice=(32, 16))
            ).value
        ),
        np.zeros(2),
    ),
    "common points": lambda: batched(ACROBOT, jem.Plan(common=64)),
    "continuous actions": lambda: (
        jax.grad(lambda s: jem.empowerment(PENDULUM, s, 5, power=1).value),
        np.zeros(2),
    ),
    "pooled map": lambda: batched(ACROBOT, jem.Plan(points=1024)),
}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", KERNELS)
def test_lowering(name, platform, monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: platform)
    kernel, *arguments = KERNELS[name]()
    text = jax.export.export(jax.jit(kernel), platforms=[platform])(*arguments).mlir_module()
    assert not re.search(r"custom_call @\S*callback|stablehlo\.(send|recv|outfeed|infeed)", text)
    assert "xf64>" not in text or platform == "cuda"  # There it measures the rounding.
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products or name == "continuous actions"  # Its small products are written out.
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_the_kernel_for_hopper_lowers_beside_one_for_other_devices(monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    monkeypatch.setattr(devices, "is_hopper", lambda: True)
    kernel, states = batched(PENDULUM, jem.Plan(lattice=(32, 16)))
    traced = jax.jit(kernel).trace(states)
    for platform in "cuda", "cpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("mosaic_gpu" in text) == (platform == "cuda")


def test_learned_models_and_agents_lower(learned_pendulum):
    explorer = jem.exploration.planner(4, 2)

    def kernels(state):
        return (
            learned_pendulum.predict(state, [1.0]).covariance,
            jem.control.gradient(PENDULUM, 2).step(jax.random.key(0), state)[1],
            explorer.step(explorer.init(), 0)[1],
        )

    def leaves(state):
        return jax.tree.leaves(kernels(state))

    text = jax.export.export(jax.jit(leaves), platforms=["cuda", "tpu"])(np.zeros(2)).mlir_module()
    assert "callback" not in text
    assert "xf64>" in text
