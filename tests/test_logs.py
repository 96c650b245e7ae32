"""CSV logs, and `jempower fit`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jempower as jem

SAMPLE = Path(__file__).parents[1] / "docs/data/pendulum.csv"
SERIES = """episode,time,x,u
a,0.0,1.5,1
a,0.1,2.5,-1
a,0.2,3.5,1
a,0.5,4.5,-1
a,0.6,5.5,
b,0.7,6.5,1
b,0.8,7.5,
"""
EXPECTED = [[1.5, 1, 2.5], [2.5, -1, 3.5], [4.5, -1, 5.5], [6.5, 1, 7.5]]
ROWS = "x,u,next_x\n" + "".join(f"{x},{u},{y}\n" for x, u, y in EXPECTED)


@pytest.fixture
def read(tmp_path):
    def transitions(text, **options):
        (tmp_path / "log.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        log = jem.gp.read_log(tmp_path / "log.csv", **{"state": "x", "action": "u"} | options)
        return np.column_stack(log[:3]).tolist()

    return transitions


@pytest.mark.parametrize("text", [SERIES, ROWS], ids=["series", "rows"])
@pytest.mark.parametrize(
    "vary",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.upper().replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: "Run 3, x of the cart\n\n" + text.replace("\n", "\n,,,\n\n"),
        lambda text: text.replace("\n", ",\n"),
        lambda text: text.replace(
            "\n", "\n" + ",".join(["[m]"] * text.split()[0].count(",")) + ",N\n", 1
        ),
        lambda text: "# " + text.replace("x,u", 'x (m/s),"u"'),
    ],
)
def test_variations_give_the_same_transitions(read, text, vary):
    assert read(vary(text)) == EXPECTED


def test_rounded_times_and_numpy_files(read):
    rows = "".join(f"{k / 60:.3f} {k} 1\n" for k in range(100) if k != 50)
    assert len(read("# time x u\n# at sixty hertz\n" + rows, episode=False)) == 97


def test_time_orders_the_rows(read):
    header, *rows = SERIES.splitlines()
    assert sorted(read("\n".join([header, *rows[::2], *rows[::-1]]))) == EXPECTED
    assert read(SERIES.replace(",0.", ",2026-03-01T10:00:00.")) == EXPECTED
    assert read("x,u\n1,0\n2,1\n3,0\n", episode=False) == [[1, 0, 2], [2, 1, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SERIES.replace("2.5", "inf"), "line 3, column 'x': 'inf' is not a finite number"),
        ('x,u,episode,note\n0,1,1,"a\nb"\n#REF!,1,1,c\n', "line 4, column 'x': '#REF!'"),
        (
            "x,u,next_x\n" + "1,1,2\n1,,2\n" * 5,
            "line 3, column 'u': the cell is empty.* 5 of the 10",
        ),
        (ROWS.replace("\n", ",1\n").replace("x,1", "x,done"), "--terminated done or"),
        (ROWS.replace("\n", ",2\n").replace("x,2", "x,terminated"), "line 2.*neither true nor"),
        (SERIES.replace(",x,", ",y,"), "no column 'x'; its columns are 'episode', 'time', 'y'"),
        (SERIES.replace("time", "x"), "2 columns named 'x'"),
        (SERIES.replace("2.5", "2,5"), "line 3: 5 cells"),
        (SERIES.replace("a,0.1", "a,0.0"), "line 3, column 'time'.*those of line 2"),
        (SERIES.replace("episode", "run"), "no 'episode' column"),
        ("episode,x,u\n1,1,1\n2,2,1\n1,3,1\n", "line 4.*an earlier episode comes back"),
        ("x;u;next_x\n1,234;1;2\n", "line 2, column 'x'.*thousands separator"),
        ("episode,t,x,u\n" + "".join(f"0,{t**2},1,1\n" for t in range(9)), "one length of step"),
        (SERIES.encode("utf-16"), "not UTF-8"),
        ("\n", "is empty"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_from_a_log_to_a_map(command):
    shutil.copy(SAMPLE, "log.csv")
    fit = "fit log.csv --state angle,speed --action Torque --noise 0.1"
    code, out, err = command(f"{fit} --angle angle")
    assert (code, err) == (0, "")
    assert "400 transitions: 40 episodes" in out
    assert command("map log-model.nc --horizon 2 --axis angle=0:pi:2 --axis speed=0")[0] == 0
    true = jem.empowerment_map(jem.systems.pendulum(), [[0, 0], [np.pi, 0]], 2)
    assert jem.load_map("log-map.nc").value == pytest.approx(true.value, abs=0.02)
    assert "would overwrite the model" in command("map log-model.nc -o log-model.nc")[2]
    assert "not one of the state's columns" in command(f"{fit} --angle theta")[2]
    assert jem.gp.load("log-model.nc").names == ("angle", "speed")


def test_rows_without_a_time_are_counted(tmp_path):
    (tmp_path / "log.csv").write_text(SERIES.replace("a,0.0", "a,NaN"))
    log = jem.gp.read_log(tmp_path / "log.csv", state="x", action="u")
    assert np.column_stack(log[:3]).tolist() == EXPECTED[1:]
    assert "1 rows without a time" in log.description
