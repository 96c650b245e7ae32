"""Fitting, and learned models wherever a model goes."""

import math
from pathlib import Path

import jax
import numpy as np
import problems
import pytest
import reference
import reference_gp
import xarray

import jempower as jem
from jempower.gp import hyperparameters, limits

PENDULUM = jem.systems.pendulum()
DATA = Path(__file__).parent / "data"


def line(count=60, noise=0.0, seed=0):
    """Transitions of x' = 0.9 x + u."""
    rng = np.random.default_rng(seed)
    x, u = rng.uniform(-2, 2, count), rng.choice([-1.0, 1.0], count)
    return x, u, 0.9 * x + u + noise * rng.normal(size=count)


def test_the_likelihood_and_its_gradient_are_gpjax_s():
    gpjax = pytest.importorskip("gpjax")
    rng, columns = np.random.default_rng(0), np.array([1, 0, 0, 2])  # Input 0 is an angle.
    x, y = rng.normal(size=(40, 4)), rng.normal(size=40)

    def loss(logs):
        values = jax.numpy.exp(logs)
        kernel = gpjax.kernels.RBF(lengthscale=values[columns], variance=values[-2] ** 2)
        prior = gpjax.gps.Prior(kernel, gpjax.mean_functions.Zero(), jitter=0.0)
        model = prior * gpjax.likelihoods.Gaussian(obs_stddev=values[-1])
        likelihood = gpjax.objectives.conjugate_mll(model, gpjax.Dataset(x, y[:, None]))
        surprise = ((logs[:-2] - math.log(2)) ** 2).sum() / 8
        return (surprise - likelihood) / len(y) - math.log(2 * math.pi) / 2

    with jax.enable_x64():
        theirs = jax.jit(jax.value_and_grad(loss))
        for logs in rng.normal([0, 1, 2, 0, -3], 1, (5, 5)):
            value, gradient = jax.device_get(theirs(logs))
            found = hyperparameters.loss(logs, x, y, columns)
            assert found[0] == pytest.approx(value, rel=1e-7)
            assert found[1] == pytest.approx(gradient, rel=1e-6, abs=1e-9)


def test_map_from_400_transitions(learned_pendulum, tmp_path):
    model, grid = learned_pendulum, jem.Grid.of(PENDULUM, 12)
    assert model.actions.tolist() == [-5, -2.5, 0, 2.5, 5]
    assert model.limits[1].tolist() == [-10, 10]
    assert model.report.converged.all()
    assert (model.report.rmse < 0.002).all()
    result = jem.empowerment_map(model, grid)
    assert result.value == pytest.approx(jem.empowerment_map(PENDULUM, grid).value, abs=0.01)
    assert not result.thin.any()
    result.save(tmp_path / "map.nc")
    assert (jem.load_map(tmp_path / "map.nc").uncertainty == result.uncertainty).all()


def test_thin_data_is_marked_and_its_value_is_exact():
    states, actions, after = problems.random_transitions(PENDULUM, 60, [math.pi, 2])
    model = jem.gp.fit(states, actions, after, sensor_std=0.1, periods=PENDULUM.periods)
    result = jem.empowerment_map(model, jem.Grid(angle=[0.0, 3.0], speed=[-1.0, 0.0, 9.0]), 2)
    assert result.thin.tolist() == [[False, False, True]] * 2
    assert result.plot().get_legend().get_texts()[0].get_text() == "too little data"
    for state, index in ((3, 9), (1, 2)), ((0, -1), (0, 0)):
        means, covariances = reference_gp.Exact(model).leaves(state, model.actions, 2)
        covariances += 0.01 * np.eye(2)
        exact = reference.gaussian_capacity(means, covariances, model.periods, points=2**15)
        assert result.value[index] == pytest.approx(exact, abs=2e-3)
        added = np.linalg.slogdet(covariances / 0.01)[1].mean() / 2
        assert result.uncertainty[index] == pytest.approx(added, rel=0.02)


def test_jit_vmap_and_grad(learned_pendulum):
    plan = jem.Plan(lattice=(48, 16))

    def slopes(model):
        one = jax.value_and_grad(lambda state: jem.empowerment(model, state, 2, plan=plan).value)
        return np.column_stack(jax.jit(jax.vmap(one))(np.array([[0.5, 1.0], [3.0, -2.0]])))

    assert slopes(learned_pendulum.replace(has_limits=False)) == pytest.approx(
        slopes(PENDULUM), abs=0.01
    )
    learned, true = (
        jax.jacfwd(m.step)(np.array([3.1, 1]), 0.7) for m in (learned_pendulum, PENDULUM)
    )
    assert learned == pytest.approx(np.array(true), abs=2e-3)


def test_adding_transitions_teaches_and_compiles_nothing(compilations):
    model, state = jem.gp.fit(*line(), sensor_std=0.1), [12.0]
    own = jax.jit(lambda model: model.latent_std(state, 1.0))
    doubt, before = own(model), jem.empowerment(model, [0.0], 2)
    compilations.clear()
    grown = model.add([12.0], 1.0, [11.8]).add([11.0, 13.0], [-1.0, -1.0], [8.9, 10.7])
    assert np.array(own(grown)) < 0.2 * np.array(doubt)
    assert jem.empowerment(grown, [0.0], 2).value == pytest.approx(before.value, abs=2e-3)
    assert not compilations
    assert [len(m.transitions.states) for m in (model, grown)] == [60, 63]
    assert (grown.posterior.hyper.lengths == model.posterior.hyper.lengths).all()
    assert (grown.refit().posterior.hyper.lengths != model.posterior.hyper.lengths).any()
    with pytest.raises(ValueError, match=r"states must have shape \[row, 1\]"):
        model.add([[1, 2]], [1], [[1, 2]])


def test_measurement_noise_is_not_propagated():
    data = line(250, noise=0.2)
    measured, driven = (
        jem.gp.fit(*data, sensor_std=0.1, noise=k) for k in ("measurement", "process")
    )
    assert measured.report.noise_std == pytest.approx([0.2], rel=0.15)
    assert 0.9 < measured.report.coverage[0] < 0.99
    assert measured.predict([0.0], [1.0, -1.0]).std[-1] < 0.05
    assert driven.predict([0.0], [1.0, -1.0]).std[-1] == pytest.approx(0.2 * 1.81**0.5, rel=0.15)
    assert jem.empowerment(driven, [0.0], 2).uncertainty < 0.03


def test_large_data_moves_to_inducing_points():
    data = problems.random_transitions(PENDULUM, 5000, [math.pi, 6])
    model = jem.gp.fit(*data, sensor_std=0.1, periods=PENDULUM.periods, max_centres=64)
    assert model.posterior.weights.shape == (2, 64)
    states, actions, after = problems.random_transitions(PENDULUM, 200, [math.pi, 6], seed=1)
    misses = reference_gp.Exact.wrap(model, jax.vmap(model.step)(states, actions) - after)
    assert np.abs(misses).max() < 0.02
    assert np.mean(abs(misses) < 2 * jax.vmap(model.latent_std)(states, actions) + 1e-4) > 0.9


def test_repeats_constants_and_extreme_scales():
    x, u, after = line(40)
    scale, shift = np.array([1e-7, 1e6, 1]), np.array([0, 5e6, 3.0])
    columns = [
        np.column_stack([a, b, 0 * x]) * scale + shift for a, b in ((x, -x), (after, -after))
    ]
    data = (np.tile(part.T, 3).T for part in (columns[0], 1e4 * u, columns[1]))
    model = jem.gp.fit(*data, sensor_std=0.3 * scale)
    assert np.isinf(model.limits).all()
    found = model.predict(columns[0][0], [1e4 * u[0]])
    assert (found.mean[1] - shift) / scale == pytest.approx([after[0], -after[0], 0], abs=2e-3)
    assert (found.std[1] / scale < 2e-3).all()


def test_a_rounded_column_has_no_limits():
    x, u, after = line(2000)
    data = jem.gp.transitions.Transitions.of(x.round(1), u, after.round(1))
    assert np.isinf(limits.piled_up(data, [None])).all()


def test_a_model_that_cannot_predict_says_so():
    x, u, _ = line()
    with pytest.warns(jem.AccuracyWarning, match="x0 hardly better"):
        jem.gp.fit(x, u, x + np.random.default_rng(5).normal(size=len(x)), sensor_std=10)


POLICIES = {
    "linear": lambda x, rng: x @ np.arange(1, 1 + x.shape[1]),
    "clipped": lambda x, rng: np.clip(9 * x.sum(1), -1, 1),
    "bang-bang": lambda x, rng: np.sign(x.sum(1)),
    "pumping": lambda x, rng: np.sign(x[:, 0] * x[:, 1]),
    "random": lambda x, rng: rng.choice([-1.0, 1.0], len(x)),
    "held": lambda x, rng: rng.choice([-1.0, 1.0], len(x) // 20).repeat(20),
    "dithered": lambda x, rng: x.sum(1) + 0.3 * rng.normal(size=len(x)),
    "exploring": lambda x, rng: np.sign(x.sum(1)) * rng.choice([1, -1], len(x), p=[0.9, 0.1]),
}


@pytest.mark.parametrize("dims", [2, 6])
@pytest.mark.parametrize("policy", POLICIES)
def test_feedback_without_excitation_is_refused(policy, dims):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2 if policy == "pumping" else dims))
    data = jem.gp.transitions.Transitions.of(x, POLICIES[policy](x, rng), x)
    if list(POLICIES).index(policy) < 4:
        with pytest.raises(ValueError, match="action is a function of the state"):
            jem.gp.fit(*data, sensor_std=0.1, action_set=[-1, 1])
    else:
        assert jem.gp.excitation.require_excitation(data, [None] * dims, ("u",)) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": np.where(np.arange(60) == 7, np.nan, 1)}, r"states\[7\] is nan"),
        ({"states": [1, 2], "actions": [0, 1], "next_states": [2, 3]}, "at least 10.*got 2"),
        ({"next_states": np.zeros(59)}, r"next_states \(59, 1\)"),
        ({"actions": np.linspace(0, 1, 60)}, "seem continuous.*action_set"),
        ({"actions": np.ones(60)}, "only one action"),
        ({"action_set": [[1, 2]]}, r"action_set must have shape \[action\]"),
        ({"periods": [1, 2]}, "each of the 1 dimensions"),
        ({"noise": "white"}, "'measurement' or 'process'"),
        ({"limits": [(1, 0)]}, r"limits\[0\] must be"),
        ({"sensor_std": [1, 2]}, "sensor_std has 2"),
    ],
)
def test_bad_input(change, message):
    arguments = dict(zip(("states", "actions", "next_states"), line(), strict=True), sensor_std=0.1)
    with pytest.raises(ValueError, match=message):
        jem.gp.fit(**arguments | change)


def test_files(learned_pendulum, tmp_path):
    path, model = tmp_path / "model.nc", learned_pendulum.replace(hold=2, process_std=0.1)
    model.save(path)
    loaded = jem.gp.load(path)
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, loaded, model)))
    with pytest.raises(ValueError, match="not a jempower map: it is a jempower model"):
        jem.load_map(path)
    with pytest.raises(ValueError, match="cannot hold the functions"):
        model.replace(terminal=lambda x: x[0] > 1).save(path)
    xarray.load_dataset(path).assign_attrs(format_version=3).to_netcdf(path)
    with pytest.raises(ValueError, match="format version 3"):
        jem.gp.load(path)


def test_format_1_opens():
    model = jem.gp.load(DATA / "line-model-format-1.nc")
    assert model.step([1.0], -1.0) == pytest.approx([-0.1], abs=2e-3)
    assert model.transitions.states[:, 0] == pytest.approx(line()[0])
    assert (model.names, model.sensor_std) == (("x",), 0.1)


def test_limits_survive_rounding_and_integer_actions_stay_integers():
    x, u = line()[0] * 0.15, np.resize([-1, 0, 1], 60)
    model = jem.gp.fit(x, u, np.clip(x + 0.1 * u, -0.3, 0.3), sensor_std=0.1)
    assert model.actions.dtype.kind == "i"
    grown = model.add([0.25], 1, [np.float32(0.3)])
    assert grown.limits == pytest.approx(np.array([[-0.3, 0.3]]))
    assert grown.step([0.19], 1) == pytest.approx([0.29], abs=1e-3)
    past = model.add([0.25], 1, [0.35])
    assert past.limits[0, 1] == np.inf
    assert past.report.odd_rows > 0  # those that the limit had explained
