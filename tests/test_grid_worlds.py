import math
from pathlib import Path

import jax
import numpy as np
import pytest

import jempower as jem
from jempower.systems import box_world, grid_world, taxi

TAXI_PANELS = {
    "waiting at B, bound for R": [
        [1.1544, 1.2010, 1.3380, 1.4687, 1.2990],
        [1.4304, 1.5349, 1.6532, 1.6749, 1.5347],
        [1.6324, 1.8225, 1.8897, 1.8790, 1.6722],
        [1.3189, 1.5324, 1.5638, 1.7471, 1.5061],
        [0.8698, 1.2010, 1.2010, 1.7929, 1.4432],
    ],
    "in the car, bound for R": [
        [2.1408, 1.5947, 1.3380, 1.4687, 1.2990],
        [1.7515, 1.5895, 1.6532, 1.6749, 1.5347],
        [1.6980, 1.8225, 1.8897, 1.8276, 1.6722],
        [1.3189, 1.5324, 1.5638, 1.5442, 1.4465],
        [0.8698, 1.2010, 1.2010, 1.2010, 1.1544],
    ],
}
MAZE = "#####\n#S..#\n#.#.G\n#####"


@pytest.fixture(scope="module")
def taxi_map():
    return jem.empowerment_map(taxi(), horizon=3)


def test_taxi_reference_values(taxi_map):
    model, values = taxi(), taxi_map.value
    assert [values.min(), values.max(), values.mean()] == pytest.approx(
        [0.86979, 2.25336, 1.50143], abs=1.5e-5
    )
    for panel, expected in TAXI_PANELS.items():
        states = [[model.state_at(row, column, panel) for column in range(5)] for row in range(5)]
        assert values[states] == pytest.approx(np.array(expected), abs=6e-5)


def test_taxi_picture_and_file(taxi_map, tmp_path):
    taxi_map.save(tmp_path / "taxi.nc")
    loaded = jem.load_map(tmp_path / "taxi.nc")
    jax.tree.map(np.testing.assert_array_equal, loaded, taxi_map)
    for ax, (panel, expected) in zip(loaded.plot(), TAXI_PANELS.items(), strict=True):
        assert ax.get_title() == f"taxi, {panel}"
        assert np.asarray(ax.images[0].get_array()) == pytest.approx(np.array(expected), abs=6e-5)
        assert len(ax.lines) == 6
    with pytest.raises(ValueError, match="no panel 'nowhere'"):
        loaded.plot(panels="nowhere")


@pytest.mark.parametrize("horizon", [1, 2, 5, 12])
def test_open_grid(horizon):
    model = grid_world("\n".join(["." * 25] * 25))
    result = jem.empowerment_map(model, model.state_at(12, 12), horizon)
    assert result.value == pytest.approx(math.log(2 * horizon**2 + 2 * horizon + 1))


@pytest.mark.parametrize(
    ("options", "least", "greatest"),
    [({"sensed": False}, 5.93, 5.93), ({}, 5.93, 7.79), ({"pushable": False}, 5.86, 5.93)],
)
def test_box_world_in_bits(options, least, greatest):
    bits = jem.empowerment_map(box_world(size=13, **options), horizon=5).value / math.log(2)
    assert [bits.min(), bits.max()] == pytest.approx([least, greatest], abs=0.005)


def test_format_version_1_opens_with_its_layout_and_sequences():
    result = jem.load_map(Path(__file__).parent / "data" / "taxi-format-1.nc")
    assert result.layout.cells[:, 1:].tolist() == [[0, 0], [2, 2]]
    assert result.value == pytest.approx([2.1408, 1.8897], abs=6e-5)
    assert result.distribution.sum(1) == pytest.approx([1, 1])
    assert result.sequences.shape == (*result.distribution.shape, 3)
    assert result.plot()[1].get_title() == "taxi, in the car, bound for R"


def test_walls_and_slip():
    model = grid_world(MAZE, slip=0.2)
    corner, east, south = (model.state_at(*cell) for cell in [(1, 1), (1, 2), (2, 1)])
    table = model.to_dense()[corner][:, [corner, east, south]]
    expected = [[0.9, 0.1, 0], [0.1, 0.1, 0.8], [0.1, 0.8, 0.1], [0.9, 0, 0.1], [1, 0, 0]]
    assert table == pytest.approx(np.array(expected))
    assert grid_world(MAZE, stay=False).num_actions == 4


@pytest.mark.parametrize(
    "text",
    [
        MAZE.replace("\n", "\r\n") + "\r\n\r\n",
        "\n\n" + MAZE + "\n \n\n",
        MAZE.replace("\n", "  \n\n"),
        "\n    " + MAZE.replace("\n", "\n    ") + "\n    ",
        MAZE.replace(".", " "),
        MAZE.replace(".", " ").replace("\n", "  \r\n"),
        MAZE.lower(),
    ],
)
def test_drawings_as_people_save_them(text):
    assert grid_world(text).layout.drawing == tuple(MAZE.split("\n"))


def test_spaces_at_the_edge_are_floor_if_they_are_there():
    assert grid_world("###\n   \n#  \n###").layout.drawing == ("###", "...", "#..", "###")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n  ###\n  #x#\n  ###", "unknown character 'x' at line 3, column 4"),
        ("My maze\n" + MAZE, "unknown character 'M' at line 1"),
        ("# . #\n# . #", "unknown character ' ' at line 1, column 2"),
        ("###\n#.\n###", "line 2 has 2 cells, but another has 3"),
        ("###\n#\n###", "line 2 has 1 cells"),
        (" \n", "empty"),
        ("##", "only walls"),
    ],
)
def test_bad_drawings(text, message):
    with pytest.raises(ValueError, match=message):
        grid_world(text)


def test_bad_slip():
    with pytest.raises(ValueError, match="between 0 and 1"):
        grid_world(MAZE, slip=20)


MOVINGAI = "type octile\r\nheight 2\r\nwidth 3\r\nmap\r\n.G@\r\nTS.\r\n"


@pytest.mark.parametrize(
    "maze",
    [
        ["..#", "#.."],
        [list("..#"), list("#..")],
        [[0, 0, 1], [1, 0, 0]],
        np.array([[0, 0, 1], [1, 0, 0]], bool),
        "0, 0, 1\n1, 0, 0\n",
        MOVINGAI,
    ],
)
def test_every_form_of_a_maze_is_the_same_world(maze, tmp_path):
    expected = grid_world("..#\n#..").to_dense()
    assert (grid_world(maze).to_dense() == expected).all()
    if isinstance(maze, str):
        (path := tmp_path / "a.map").write_text(maze)
        assert (grid_world(path).to_dense() == grid_world(str(path)).to_dense()).all()
        assert (grid_world(path).to_dense() == expected).all()


def test_faulty_arrays_and_maps_are_refused():
    with pytest.raises(ValueError, match="1 for wall and 0 for floor"):
        grid_world([[0, 2]])
    with pytest.raises(ValueError, match="height of 3, but it has 2"):
        grid_world(MOVINGAI.replace("height 2", "height 3"))
