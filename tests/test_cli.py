import math
import os
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest

import jempower as jem
from jempower.cli import cache

DATA = Path(__file__).parent / "data"
MODELS = """
import jax.numpy as jnp
import jempower as jem

def step(state, action, params):
    return state + params["gain"] * action * jnp.sqrt(state[0])

cart = jem.Simulator(step, [-1.0, 1.0], sensor_std=0.978694, params={"gain": 0.5})

def build(gain=1.0):
    return cart.replace(params={"gain": gain}, names=["x"], region=[(1, 2)])

broken = jem.Simulator(lambda state, action: 1 / 0, [0, 1], sensor_std=1, periods=[1])
"""


@pytest.fixture(autouse=True)
def models_file(tmp_path):
    (tmp_path / "mine.py").write_text(MODELS)


def test_pendulum(command):
    code, out, err = command("map pendulum --grid 3 --axis speed=-1:1:5 --noise 0.3")
    assert (code, err) == (0, "")
    assert "15 of 15 states converged" in out
    result = jem.load_map("pendulum.nc")
    assert result.value[:2, 2] == pytest.approx([1.70201, 2.35429], abs=1e-3)
    assert (result.settings["sensor_std"], result.settings["horizon"]) == (0.3, 3)
    assert matplotlib.image.imread("pendulum.png").std() > 0.1


def test_acrobot_slice(command):
    assert command("map acrobot --horizon 2 --hold 3 --grid 4 --axis elbow=pi/2 -o a.nc")[0] == 0
    result = jem.load_map("a.nc")
    assert result.grid.fixed == {"elbow": math.pi / 2, "shoulder_speed": 0, "elbow_speed": 0}
    model = jem.systems.acrobot(hold=3)
    assert result.value == pytest.approx(jem.empowerment_map(model, result.grid, 2).value)


def test_taxi_and_gymnasium(command):
    code, out, _ = command("map taxi")
    assert code == 0
    assert "0.8698 to 2.2534 nats, mean 1.5014" in out
    assert command("map gym:FrozenLake-v1 --param is_slippery=false --horizon 2")[0] == 0
    assert jem.load_map("FrozenLake-v1.nc").value[0] == pytest.approx(math.log(6))
    assert matplotlib.image.imread("FrozenLake-v1.png").std() > 0.1


def test_a_maze_saved_on_windows(command, tmp_path):
    (tmp_path / "maze.txt").write_bytes(b"\xef\xbb\xbf..#\r\n#..\r\n\r\n")
    assert command("map maze.txt --param slip=0.1")[0] == 0
    expected = jem.empowerment_map(jem.systems.grid_world("..#\n#..", slip=0.1))
    assert jem.load_map("maze.nc").value == pytest.approx(expected.value)


def test_a_users_model_with_states_that_diverge(command):
    code, out, err = command("map mine.py:cart --axis x=-1:1:3 --horizon 1 --param gain=1 --bits")
    assert code == 0
    assert "0.0000 to 0.500" in out.replace("0.4999", "0.500")
    assert err.startswith("warning: 1 of 3 states have no value")
    assert jem.load_map("cart.nc").status.tolist() == [jem.Status.DIVERGED, 0, 0]


def test_a_users_function_in_a_fresh_process_fills_the_cache(command, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    line = "-m jempower map mine.py:build --horizon 1 --grid 2 --float64 --tol 1e-7"
    subprocess.run(
        [sys.executable, *line.split()],
        check=True,
        env=environment | {"XDG_CACHE_HOME": str(tmp_path)},
    )
    assert jem.load_map("build.nc").value[0] == pytest.approx(math.log(2) / 2, abs=1e-6)
    assert any((tmp_path / "jempower").iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pendlum", "unknown model 'pendlum'"),
        ("pendulum --noise 0", "sensor_std must be positive"),
        ("pendulum --noise 1,2,3", "one entry for each dimension"),
        ("pendulum --tol -1", "tol must be positive"),
        ("pendulum --horizon 30", "fit in memory"),
        ("pendulum --horizon three", "--horizon"),
        ("pendulum --grid 3x3x3", "one count for each"),
        ("pendulum --grid 1000000000", "1,000,000,000,000,000,000 states"),
        ("pendulum --horizon 12", "horizon of at most 5"),
        ("pendulum --grid many", "--grid expected"),
        ("pendulum --axis tilt=0", "no dimension 'tilt'"),
        ("pendulum --axis speed=a:b", "expected a number"),
        ("pendulum --param weight=2", "no parameter 'weight'"),
        ("pendulum --colour red", "--colour"),
        ("pendulum --out missing/map.nc", "does not exist"),
        ("pendulum --out mine.py", "must end in .nc"),
        ("taxi --noise 1", "--noise is for simulators"),
        ("taxi --panel home", "no panel 'home'"),
        ("gym:Nowhere-v0", "Nowhere"),
        ("gym:CartPole-v1", "no transition table"),
        ("absent.txt", "absent.txt"),
        ("absent.py:model", "no file absent.py"),
        ("mine.py:car", "its models are cart, broken"),
        ("mine.py:step", "wrap a step function"),
        ("mine.py:cart", "give an axis"),
        ("mine.py:broken", "mine.py, line 13: ZeroDivisionError"),
        ("mine.py:cart --axis x=-2:-1:3 --horizon 1", "NaN or infinity"),
    ],
)
def test_a_failure_is_one_line_and_damages_nothing(command, tmp_path, line, message):
    for name in "pendulum.nc", "pendulum.png", "cart.nc", "broken.png":
        (tmp_path / name).write_text("old")
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    code, out, err = command(f"map {line} --force")
    assert code != 0
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("error: ")
    assert message in err
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


def test_only_its_own_files_of_the_same_kind_are_replaced(command, tmp_path):
    (tmp_path / "maze.txt").write_text("..#\n#..")
    model = (DATA / "line-model-format-1.nc").read_bytes()
    for name, content in ("maze.png", b"a photograph"), ("maze.nc", b"CDF"), ("maze.nc", model):
        (tmp_path / name).write_bytes(content)
        code, _, err = command("map maze.txt")
        assert (code, f"{name} exists" in err, "--force" in err) == (1, True, True)
        assert (tmp_path / name).read_bytes() == content
        (tmp_path / name).unlink()
    (tmp_path / "maze.png").write_text("a photograph")
    assert [command(f"map maze.txt {x}")[0] for x in ("--force", "", "")] == [0, 0, 0]
    assert "is a jempower map" in command("control maze.txt --start 0 -o maze.nc")[2]
    twice = "control maze.txt --start 0 --steps 2 --animate a.gif"
    assert [command(twice)[0], command(twice)[0]] == [0, 0]
    assert "a.gif" not in command(twice)[2]


def test_the_cache_is_kept_small_and_a_torn_entry_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 250)
    for k in range(5):
        (file := tmp_path / f"jit_{k}-a-cache").write_bytes(bytes(100))
        os.utime(file, (k, k))
    cache.trim(tmp_path)
    assert sorted(x.name[4] for x in tmp_path.glob("jit*")) == ["3", "4"]
    (tmp_path / "maze.txt").write_text("..#\n#..")
    line = [sys.executable, "-m", "jempower", "map", "maze.txt", "--param", "slip=0.1"]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder := tmp_path / "kernels")}
    subprocess.run(line, check=True, env=environment, cwd=tmp_path)
    for file in (torn := list(folder.glob("*solve*"))):
        file.write_bytes(b"torn")
    again = subprocess.run(line, check=True, env=environment, cwd=tmp_path, capture_output=True)
    assert torn
    assert not again.stderr
    assert not any(file.exists() and file.read_bytes() == b"torn" for file in torn)
