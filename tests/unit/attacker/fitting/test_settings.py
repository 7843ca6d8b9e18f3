import pytest
from pydantic import TypeAdapter

from splitaudit_attacker.attacks import AnyAttack


def read(**entry):
    """As a party reads it, after it has been written out in full."""
    adapter = TypeAdapter(AnyAttack)
    return adapter.validate_python(adapter.validate_python({"name": "train", **entry}).model_dump())


@pytest.mark.parametrize(
    "entry", [{"recipe": "paper"}, {"fit": {"learning_rate": 0.02}}, {"fit": {"optimizer": "sgd"}}]
)
def test_a_recipe_or_a_rate_means_the_same_with_public_weights(entry):
    attack = read(**entry)
    assert attack.public_fit == attack.fit
    assert (attack.fit.optimizer, attack.fit.public_rate, attack.fit.head_share) == ("sgd", None, 0)


def test_other_keys_are_laid_over_the_defaults_for_public_weights():
    fit = read(fit={"steps": 7, "weight_decay": 5e-4}, public_fit={"head_share": 0.5}).public_fit
    assert (fit.length(10_000), fit.weight_decay, fit.head_share, fit.optimizer) == (7, 5e-4, 0.5, "adamw")
