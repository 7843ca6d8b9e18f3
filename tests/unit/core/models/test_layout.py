"""A layout holds a model's classes, and none of its weights."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import splitaudit
from samples import OWN_BLOCKS, PRETRAINED
from splitaudit_core.models.architecture import build_split
from splitaudit_core.models.layout import pack_layout
from splitaudit_core.parties import AttackerParty


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.spectral_norm, nn.utils.weight_norm, lambda layer: prune.identity(layer, "weight")]
)
def test_a_reparametrised_weight_stays_out_of_the_layout(wrap):
    layer = wrap(nn.Linear(8, 8))
    assert layer.weight.detach().numpy().tobytes()[:16] not in pack_layout(nn.Sequential(layer), [])


def test_weights_that_a_class_loads_from_a_global_stay_out_of_the_layout():
    trained = nn.Linear(8, 8).state_dict()

    class Head(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.load_state_dict(trained)

    layout = pack_layout(nn.Sequential(Head()), [])
    assert [value.numpy().tobytes()[:16] in layout for value in trained.values()] == [False, False]


def test_classes_from_another_folder_travel_with_the_layout(config, tmp_path):
    (tmp_path / "own_blocks.py").write_text(OWN_BLOCKS)
    (model := tmp_path / "nested" / "model.py").parent.mkdir()
    model.write_text(f"import sys\nsys.path.append({str(tmp_path)!r})\n{PRETRAINED}")
    run = splitaudit.prepare(
        config(model={"name": f"{model}:build", "server_layers": 2}, attack=[{"name": "gm"}]), tmp_path / "run"
    )
    (tmp_path / "own_blocks.py").unlink()
    server = build_split(AttackerParty.read(run / "attacker-gm").architecture, run / "attacker-gm").server
    assert server(torch.rand(2, 144)).shape == (2, 10)
