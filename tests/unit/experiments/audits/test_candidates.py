"""Which defences an audit tries, and which each verdict spares it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitaudit.audits.prescribing.candidates import Leaks, candidates_for
from splitaudit.audits.prescribing.configs import defended, write_prescription
from splitaudit.config.loading import ConfigTables, load_config
from splitaudit_core.data.images.format import ImageFormat

IMAGES = ImageFormat(shape=(3, 32, 32))
BOTH = [Leaks(cut, (64, 8, 8), stolen=True, exposed=True) for cut in (9, 10)]


def names(candidate):
    return [entry["name"] for entry in candidate.entries]


@pytest.mark.parametrize(
    ("stolen", "exposed", "first"),
    [
        (True, False, ["decoy"]),
        (False, True, ["contrast-normalisation"]),
        (True, True, ["contrast-normalisation", "decoy"]),
    ],
)
def test_the_first_candidate_has_only_what_the_leak_needs(stolen, exposed, first):
    found = candidates_for([Leaks(9, (64, 8, 8), stolen, exposed)], IMAGES, 12)
    assert names(found[0]) == first
    assert all("decoy" in names(each) for each in found) == stolen
    assert all(names(each) != ["decoy"] for each in found) == exposed


@given(st.integers(1, 300), st.sampled_from([(64, 8, 8), (3, 1, 1), (100,), (17, 48)]))
def test_candidates_are_valid_configs_with_names_of_their_own(epochs, activation):
    found = candidates_for([Leaks(9, activation, stolen=False, exposed=False)], IMAGES, epochs)
    assert len({each.name for each in found}) == len(found)
    for each in found[:: len(found) // 3]:
        assert defended(ConfigTables.read({"training": {"epochs": epochs}}, ()), each).config().defence


def test_theft_from_a_trained_client_half_does_not_rule_out_a_public_one():
    cuts = [Leaks(9, (64, 8, 8), stolen=True, exposed=False), Leaks(4, (256, 2, 2), True, False, from_public=True)]
    first, *others = candidates_for(cuts, IMAGES, 12)
    assert (first.cut, first.from_public) == (9, False)
    assert not any(first.rules_out(each, "stolen") for each in others if each.cut == 4)


def test_a_failure_rules_out_only_those_that_would_share_it():
    first, *others = candidates_for(BOTH, IMAGES, 12)
    assert (first.cut, first.entries[-1]) == (9, {"name": "decoy", "epochs": 1})

    def left(failing):
        return [each for each in others if not first.rules_out(each, failing)]

    assert {each.entries[-1]["epochs"] for each in left("stolen") if each.cut == 9} == {0}
    assert {each.entries[-1]["epochs"] for each in left("stolen") if each.cut == 10} == {0, 1, 4, 12}
    assert all(len(each.entries) == 3 or "ressfl" in names(each) for each in left("exposed"))
    cheaper = [each for each in left("costly") if each.cut == 9 and "ressfl" not in names(each)]
    assert {each.entries[-1]["epochs"] for each in cheaper} == {4, 12}


def test_a_config_from_python_is_written_as_a_file_that_reads_back(config, inputs, tmp_path):
    settings = config(data={"source": inputs / "digits.npz", "size": None}, training={"epochs": 0})
    tables = defended(ConfigTables.read(settings, ()), candidates_for(BOTH, IMAGES, 12)[0])
    written = write_prescription(tables, tmp_path, 0)
    assert written.weights is None
    assert load_config(tmp_path / written.config) == tables.config()
