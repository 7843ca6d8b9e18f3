from splitaudit.config.derived import DEFENDED, UNDEFENDED, cost_trials, training_alone, victim_config, victim_keys
from splitaudit.config.loading import load_config
from splitaudit_core.data.images.format import ImageFormat

STATISTICS = {"mean": (0.5,), "std": (0.25,)}


def test_a_victim_that_was_trained_here_is_its_own_cost_trial(tmp_path):
    plain = load_config({"data": {"source": "digits", **STATISTICS}})
    defended = load_config({"data": {"source": "digits", **STATISTICS}, "defence": [{"name": "decoy"}]})
    trained = defended.changed(
        **victim_keys(defended, tmp_path / "weights", ImageFormat(shape=(1, 8, 8), **STATISTICS))
    )
    trials = {name: training_alone(each, finetuned=False).model_dump() for name, each in cost_trials(trained).items()}
    assert trials[DEFENDED] == victim_config(defended, None).model_dump()
    assert trials[UNDEFENDED] == victim_config(plain, None).model_dump()
