"""What splitaudit works out about a model of rows or signals that the user brings."""

import numpy as np
import pytest
import torch
from torch import nn

import splitaudit
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import load_config
from splitaudit.victim.resolve import resolve_model


def config_for(source, model):
    return {"data": {"source": str(source)}, "model": {"module": model, "server_layers": 1}}


def threshold(inputs, column, at):
    """Names class 1 where this entry of a row is over `at`."""
    model = nn.Sequential(nn.Linear(inputs, 1), nn.Linear(1, 2)).requires_grad_(False)
    model[0].weight.copy_(torch.eye(inputs)[column])
    model[0].bias.fill_(-at)
    model[1].weight.copy_(torch.tensor([[-1.0], [1.0]]))
    model[1].bias.zero_()
    return model.requires_grad_()


def write_table(path, first, second, labels):
    rows = (f"{a:.4f},{b},{c:d}" for a, b, c in zip(first, second, labels, strict=True))
    path.write_text("\n".join(["a,b,label", *rows]))
    return path


def test_a_normalisation_does_not_win_by_naming_the_common_class(tmp_path):
    standard = np.random.default_rng(0).normal(size=(2, 6000))
    source = write_table(tmp_path / "rows.csv", standard[0] - 50, standard[1], (standard[0] > 2).astype(int))
    # It finds every rare row, but with false alarms that leave it less accurate than the common class.
    config, _ = resolve_model(load_config(config_for(source, threshold(2, 0, 1.2))), Inputs())
    assert config.data.mean[0] == pytest.approx(-50, abs=0.1)


@pytest.mark.parametrize(("column", "misread"), [(0, False), (2, True)])
def test_weights_that_expect_another_encoding_block_a_pass(tmp_path, column, misread):
    random = np.random.default_rng(0)
    numbers = random.normal(size=1000)
    source = write_table(tmp_path / "rows.csv", numbers, random.choice(["x", "z"], 1000), (numbers > 0.5).astype(int))
    _, caveats = resolve_model(load_config(config_for(source, threshold(3, column, 0.5))), Inputs())
    assert any("another encoding" in each.text and each.blocks for each in caveats) == misread


class Embeds(nn.Module):
    def __init__(self, codes):
        super().__init__()
        self.codes, self.embed, self.hidden, self.head = codes, nn.Embedding(3, 4), nn.Linear(5, 4), nn.Linear(4, 2)

    def forward(self, rows):
        return self.head(self.hidden(torch.cat([rows[:, :1], self.embed(self.codes(rows))], 1)).relu())


def test_categories_as_whole_numbers_are_refused_with_a_way_that_works(tmp_path):
    random = np.random.default_rng(0)
    numbers, codes = random.normal(size=300), random.integers(0, 3, 300)
    np.savez(tmp_path / "rows.npz", x=np.stack([numbers, codes], 1), y=codes % 2)
    with pytest.raises(splitaudit.InputError, match=r"whole numbers.*argmax"):
        splitaudit.prepare(config_for(tmp_path / "rows.npz", Embeds(lambda x: x[:, 1].long())), tmp_path / "codes")
    source = write_table(tmp_path / "rows.csv", numbers, np.array(["x", "y", "z"])[codes], codes % 2)
    run = splitaudit.prepare(config_for(source, Embeds(lambda x: x[:, 1:4].argmax(1))), tmp_path / "one-hot")
    assert (run / "run.json").exists()


def test_positive_signals_are_not_taken_for_images(tmp_path):
    np.savez(tmp_path / "pulse.npz", x=np.random.default_rng(0).uniform(60, 180, (100, 2, 64)), y=np.arange(100) % 2)
    config = config_for(tmp_path / "pulse.npz", nn.Sequential(nn.Flatten(), nn.Linear(128, 4), nn.Linear(4, 2)))
    with pytest.raises(splitaudit.InputError, match=r"may hold signals or grey images .* data\.kind"):
        splitaudit.cuts(config)
    assert splitaudit.cuts(config, overrides=["data.kind=signals"])
