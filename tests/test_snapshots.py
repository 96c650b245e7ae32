"""A model is a snapshot of its functions, and refuses those that it cannot capture."""

import gc
import math
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jempower as jem
from jempower.runtime import kernels

THREE, TURN = [-1.0, 0.0, 1.0], 2 * math.pi
SCALE = [1.0]


def line(step, std=0.5, **options):
    return jem.Simulator(step, options.pop("actions", THREE), sensor_std=std, **options)


def is_that_of(result, gain, std=0.5):
    exact = reference.gaussian_capacity(gain * np.arange(5.0)[:, None], [[std**2]])
    return result.converged.all() and (abs(result.value - exact) <= result.error).all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_edited_array_reaches_only_new_models(dtype):
    gain = np.ones(1, dtype)

    def step(x, u):
        return x + jax.jit(lambda u: gain * u)(u) / 2 + gain * u / 2

    held = jax.make_jaxpr(step)(np.zeros(1), 1.0)  # JAX now remembers its float32 copy.
    old = line(step)
    gain[0] = 0.2
    new = line(step)
    for model, expected in (old, 1.0), (new, 0.2):
        assert model.step([0.0], 1.0) == pytest.approx([expected])
        assert is_that_of(jem.empowerment(model, [0.0], 2), expected)
        assert is_that_of(
            jem.empowerment_map(model.replace(name="copy"), [[0.0], [1]], 2), expected
        )
        with jax.enable_x64():
            assert model.step([0.0], 1.0) == pytest.approx([expected])
    assert held.consts


def _body(carry, _):
    return (carry[0] + SCALE[0] * carry[1] / 2, carry[1]), None


def _scanned(x, u):
    return jax.lax.scan(_body, (x, u), length=2)[0][0]


def test_a_global_in_a_loop_reaches_only_new_models_and_their_agents():
    models = [line(_scanned) for SCALE[0] in (1.0, 0.2)]
    step = jax.jit(lambda model: model.step([0.0], 1.0))
    for model, gain in zip(models, (1.0, 0.2), strict=True):
        assert step(model) == pytest.approx([gain])
        assert is_that_of(jem.empowerment(model, [0.0], 2), gain)
    agent = jem.control.greedy(models[0], 2, plan=jem.Plan(lattice=(32,)))
    exact = reference.gaussian_capacity(np.arange(5.0)[:, None], [[0.25]])
    assert agent.step(agent.init(), [0.0])[1].score == pytest.approx(exact, abs=0.01)
    with pytest.raises(ValueError, match="have changed since this model was made"):
        models[0].step([0.0, 0.0], 1.0)


def test_the_same_code_in_a_new_function_compiles_nothing(compilations):
    jem.empowerment(line(lambda x, u: x + 0.7 * u), [0.0], 2)
    compilations.clear()
    assert is_that_of(jem.empowerment(line(lambda x, u: x + 0.7 * u), [0.0], 2), 0.7)
    assert not compilations


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it counts Linux's mappings")
def test_edited_models_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(kernels, "_cache", type(kernels._cache)())
    monkeypatch.setattr(kernels, "MOST_KERNELS", 3)
    counts = []
    for gain in np.linspace(0.5, 0.6, 7).tolist():
        jem.empowerment(line(lambda x, u, gain=gain: x + gain * u), [0.0], 2)
        gc.collect()
        counts.append(Path("/proc/self/maps").read_text().count("\n"))
    assert counts[-1] - counts[2] < 60


KEY, GENERATOR = jax.random.key(0), np.random.default_rng(0)


def _called_back(x, u):
    def gusty(x, u):
        return x + u + np.float32(GENERATOR.random() < 0.3)

    return jax.pure_callback(gusty, x, x, u, vmap_method="sequential")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, u: x + u + jax.random.bernoulli(KEY, 0.3), "key of its own.*Environment"),
        (lambda x, u: x + u + (np.random.rand() < 0.3), "NumPy's.*process_std"),  # noqa: NPY002
        (lambda x, u: x + u + (GENERATOR.random() < 0.01), "NumPy's.*process_std"),
        (lambda x, u: x + u + (np.random.default_rng().random() < 0.5), "NumPy's"),
        (lambda x, u: x + u + (random.random() < 0.3), "Python's"),
        (_called_back, "different results for the same input"),
        (lambda key, x, u: x + u, "takes \\(key, x, u\\).*Environment"),
        (lambda x, u: np.sin(x) + u, "written in JAX.*jax.numpy"),
        (lambda x, u: np.array([x[0] + u]), "written in JAX"),
        (lambda x, u: x + u if u > 0 else x, "jnp.where"),
    ],
)
def test_steps_that_cannot_be_captured_are_refused(step, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jem.empowerment(line(step), [0.0], 2)


def test_a_sensor_keeps_the_angles_that_it_reads():
    model = jem.systems.pendulum().replace(sensor=lambda state: state[0])
    result = jem.empowerment(model, [math.pi, 0.0], 3)
    assert abs(result.value - 1.4277) <= result.error


@pytest.mark.parametrize(
    ("sensor", "periods"),
    [
        (lambda s: s[::-1], (None, 360, TURN)),
        (lambda s: jnp.rad2deg(s[0]) % 360, (360,)),
        (lambda s: jnp.array([jnp.sin(s[0]), s[2] * jnp.cos(s[0])]), (None, None)),
        (lambda s: jnp.array([s[0], s[0] + jnp.deg2rad(s[1])]), (TURN, TURN)),
        (lambda s: s[0] ** 2 + s[0], None),
        (lambda s: jnp.array([s[0], 2 * s[0]]), None),
    ],
)
def test_a_sensor_s_periods_are_worked_out_or_asked_for(sensor, periods):
    model = line(lambda s, u: s + u, periods=(TURN, 360, None), sensor=sensor)
    if periods is None:
        with pytest.raises(ValueError, match="give sensor_periods"):
            model.ready(np.zeros(3))
    else:
        assert model.ready(np.zeros(3))[0].observed_periods == periods


def test_everything_works_under_strict_promotion():
    model = line(lambda x, u: x + u, periods=[50.0], terminal=lambda x: x[0] > 9)
    maze, plan = jem.systems.grid_world("...", slip=0.1), jem.Plan(lattice=(32,))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_nans():
        result = jem.empowerment_map(model, jem.Grid(x=(-1, 1, 70)), 2)
        value = jax.value_and_grad(lambda x: jem.empowerment(model, x, 2, plan=plan).value)
        assert jax.jit(jax.vmap(value))(np.zeros((2, 1)))[1] == pytest.approx(0, abs=1e-4)
        assert result.interpolate([0.0]) == pytest.approx(result.value[0], abs=1e-3)
        assert jem.capacity(np.eye(3)).converged
        assert jem.empowerment(model, [0.0], power=1).converged
        assert jem.control.run(maze, jem.control.greedy(maze, 1), 0, 3).states[-1] in (0, 1, 2)
        assert jem.exploration.run(maze, jem.exploration.rdia(3, 5), 50).visits.sum() == 50
        assert model.predict([0.0], [1.0]).mean[-1] == 1
    assert is_that_of(result, 1.0)
