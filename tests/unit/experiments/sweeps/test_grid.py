from splitaudit.config.loading import ConfigTables
from splitaudit.sweeps.grid import expand


def test_a_grid_is_the_product_of_its_axes_and_seeds():
    sweep = {"seeds": [4, 5], "grid": {"attack.*.queries": [10, 20], "model": {"width": [0.5]}}}
    cells = expand(ConfigTables.read({"attack": [{"name": "gm"}, {"name": "gan"}], "sweep": sweep}, ()))
    found = [
        (cell.config.seed, cell.config.model.width, [each.queries for each in cell.config.attack]) for cell in cells
    ]
    assert found == [(4, 0.5, [10, 10]), (5, 0.5, [10, 10]), (4, 0.5, [20, 20]), (5, 0.5, [20, 20])]
