"""What every kind of data must do, and how tables and signals become inputs."""

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter

from splitaudit import InputError
from splitaudit_core.data.kinds import AnyModality
from splitaudit_core.data.reading.dataset import Reading
from splitaudit_core.data.sources import load_auxiliary, load_dataset

ROWS = 60


def saved(path, x, **more):
    np.savez(path, x_train=x, y_train=np.arange(len(x)) % 2, x_test=x[:10], y_test=np.arange(10) % 2, **more)
    return str(path)


def noise(*shape):
    return np.random.default_rng(0).normal(size=(ROWS, *shape))


def table(folder):
    colours, ages = ["red", "blue", "?", "green"], ["20", "40", "", "60"]
    rows = [
        f"{colours[row % 4]},{ages[row // 4 % 4]},{1000 * (row % 7)},{'yes' if row % 3 else 'no'}"
        for row in range(ROWS)
    ]
    for part in ("train", "test"):
        (folder / f"{part}.csv").write_text("\n".join(["colour,age,pay,label", *rows]))
    return str(folder)


SOURCES = {
    "images": lambda folder: saved(folder / "x.npz", np.abs(noise(3, 12, 12)).clip(0, 1)),
    "table": table,
    "features": lambda folder: saved(folder / "x.npz", noise(5) * [1e-3, 1, 1e4, 1, 0] + [0, -5, 1e5, 0, 3]),
    "signals": lambda folder: saved(folder / "x.npz", 300 * noise(3, 20) - 40),
    "signals, time first": lambda folder: saved(folder / "x.npz", noise(20, 3) * [1, 10, 100]),
}


@pytest.mark.parametrize("as_they_are", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_keeps_the_contract(kind, as_they_are, tmp_path):
    dataset, generator = load_dataset(SOURCES[kind](tmp_path)), torch.Generator().manual_seed(0)
    own, *_ = dataset.modality.normalisations(dataset.train.data).values()
    modality = dataset.modality.normalised_by(((0.0,), (1.0,)) if as_they_are else own)
    assert modality.kind == kind.partition(",")[0]
    assert TypeAdapter(AnyModality).validate_json(modality.model_dump_json()).model_dump() == modality.model_dump()

    inputs = modality.prepare(dataset.train.data)
    made = [
        inputs,
        modality.augmented(dataset.train.data, generator),
        modality.prepare(modality.synthetic(ROWS, generator)),
        modality.realistic(ROWS, generator),
        modality.varied(inputs, dataset.train.data, generator),
    ]
    for each in made:
        assert (each.shape, each.dtype) == ((ROWS, *modality.shape), torch.float32)
        assert 0.1 < modality.to_standard(each).square().mean() < 5, "attacks search at about unit size"
    assert not made[-1].allclose(inputs)

    values = modality.to_values(inputs)
    torch.testing.assert_close(modality.from_values(values), inputs, rtol=1e-4, atol=1e-4)
    assert modality.similarity(values, values).min() > 0.999
    assert modality.similarity(values.roll(1, 0), values).mean() < 0.3
    for shape in ((7,), (4, 5), (20, 6)):
        assert modality.decoder("L1", shape)(torch.randn(4, *shape)).shape == (4, *modality.shape)


def test_a_row_is_its_numbers_then_its_categories_then_its_gaps(tmp_path):
    dataset = load_dataset(table(tmp_path))
    inputs = dataset.modality.normalised_by(((0.0,), (1.0,))).prepare(dataset.train.data)
    mean_age = float(dataset.train.data[:, 1].nanmean())
    # age, pay; colour is missing, blue, green or red; age is missing
    assert inputs[0].tolist() == [20, 0, 0, 0, 0, 1, 0]
    assert inputs[6].tolist() == [40, 6000, 1, 0, 0, 0, 0]
    assert inputs[9].tolist() == pytest.approx([mean_age, 2000, 0, 1, 0, 0, 1])


def test_each_column_is_scored_in_its_own_units_beside_a_guess(tmp_path):
    dataset = load_dataset(table(tmp_path))
    modality = dataset.modality
    originals = modality.to_values(inputs := modality.prepare(dataset.train.data))
    rebuilt = modality.to_values(inputs + torch.tensor([0, 500 / modality.std[1], 0, 0, 0, 0, 0]))
    rebuilt[:6, 2:6] = rebuilt[:6, 2:6].roll(1, 1)
    colour, age, pay = modality.column_errors(rebuilt, originals, originals.mean(0))
    assert (colour.name, colour.error, colour.guess_error) == ("colour", pytest.approx(0.1), 0.75)
    assert (age.error, pay.error) == (0, pytest.approx(500))
    assert pay.guess_error == pytest.approx(float(dataset.train.data[:, 2].std(correction=0)), rel=1e-4)


def test_signals_are_standardised_by_channel_in_either_layout(tmp_path):
    signals = noise(3, 20) * np.array([1, 10, 100])[:, None] - 7
    first = load_dataset(saved(tmp_path / "first.npz", signals))
    last = load_dataset(saved(tmp_path / "last.npz", signals.transpose(0, 2, 1)))
    inputs = first.modality.prepare(first.train.data)
    torch.testing.assert_close(inputs.std((0, 2), correction=0), torch.ones(3), atol=1e-4, rtol=0)
    torch.testing.assert_close(last.modality.prepare(last.train.data), inputs.mT)


def test_signals_with_no_negative_value_must_be_named(tmp_path):
    source = saved(tmp_path / "x.npz", 5000 * np.abs(noise(3, 20)))
    with pytest.raises(InputError, match=r'data\.kind = "signals"'):
        load_dataset(source)
    assert load_dataset(source, Reading(kind="signals")).shape == (3, 20)


@pytest.mark.parametrize(
    ("x", "reading", "message"),
    [
        (np.where(noise(2, 9) > 2, np.nan, noise(2, 9)), Reading(), "holds NaN: fill its gaps"),
        (np.where(noise(4) > 2, np.inf, noise(4)), Reading(), "holds infinity"),
        (noise(4).astype(str), Reading(), "must hold real numbers"),
        (noise(2, 3, 4), Reading(kind="signals"), "signals must be shaped"),
        (noise(2, 9), Reading(size=(8, 8)), "data.size does not apply"),
        (noise(4), Reading(label="y"), "data.label does not apply"),
        (noise(4), Reading(kind="table"), "asks for a table"),
    ],
)
def test_arrays_that_cannot_be_read_are_refused(x, reading, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_dataset(saved(tmp_path / "x.npz", x), reading)


def test_auxiliary_data_must_be_of_the_victims_kind(tmp_path):
    source = saved(tmp_path / "x.npz", noise(3, 20))
    victim = load_dataset(source)
    assert load_auxiliary(source, victim, source, Reading()).equal(victim.train.data)
    with pytest.raises(InputError, match=r"shaped \(3, 21\)"):
        load_auxiliary(saved(tmp_path / "other.npz", noise(3, 21)), victim, source, Reading())
    with pytest.raises(InputError, match="digits holds images"):
        load_auxiliary("digits", victim, source, Reading())


def test_a_table_that_serves_as_its_own_auxiliary_data_keeps_its_test_rows_back(tmp_path):
    (source := tmp_path / "rows.csv").write_text(
        "\n".join(["size,label", *(f"{row}.5,{row % 2}" for row in range(50))])
    )
    victim = load_dataset(str(source))
    assert load_auxiliary(str(source), victim, str(source), Reading()).equal(victim.train.data)
