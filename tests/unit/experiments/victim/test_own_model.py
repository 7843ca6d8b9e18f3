"""Users' own models and weights that cannot be used."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import splitaudit


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return nn.Linear(64, 10)", "each side needs at least one"),
        ("return 3", "returned int"),
        ("return missing", r"model\.py, line 3: NameError"),
        ("return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))", "the model has 1 layers"),
        (
            "return nn.Sequential(nn.Flatten(), nn.Linear(9, 9), nn.Linear(9, 10))",
            r"cannot take images shaped \(1, 8, 8\)",
        ),
        (
            "return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.Linear(9, 4))",
            r"4 outputs, but data\.source has 10",
        ),
        (
            "return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.Linear(9, 10), nn.Softmax(1))",
            "returns probabilities",
        ),
        ("return nn.Sequential(nn.Flatten(), tied := nn.Linear(64, 64), tied)", "both sides of that cut use"),
    ],
)
def test_an_unusable_model_is_explained(config, tmp_path, body, message):
    (tmp_path / "model.py").write_text(f"from torch import nn\ndef build():\n    {body}\n")
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare(
            config(model={"name": f"{tmp_path / 'model.py'}:build", "server_layers": 1}), tmp_path / "run"
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"4.bias": None}, r"it lacks 4\.bias"),
        ({"extra": torch.ones(1)}, "the model has no extra"),
        ({"4.bias": torch.ones(3)}, r"shapes differ for 4\.bias"),
        ({"4.bias": torch.full((10,), torch.nan)}, r"NaN or infinity in 4\.bias"),
    ],
)
def test_weights_that_do_not_fit_are_explained(frozen, trained_weights, tmp_path, change, message):
    weights = {name: value for name, value in (load_file(trained_weights) | change).items() if value is not None}
    save_file(weights, tmp_path / "weights.safetensors")
    with pytest.raises(splitaudit.InputError, match=message):
        splitaudit.prepare(frozen(model={"weights": str(tmp_path / "weights.safetensors")}), tmp_path / "run")
