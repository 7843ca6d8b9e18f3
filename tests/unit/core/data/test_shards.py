import pytest
import torch

from splitaudit_core.data.shards import Sampling, draw
from splitaudit_core.errors import InputError
from splitaudit_core.runtime.seeds import generator_for

LABELS = torch.arange(10_000) % 100


def classes_held(seed, **sampling):
    return len(LABELS[draw(LABELS, 200, Sampling(**sampling), generator_for(seed), "shard")].unique())


def test_pooled_shards_choose_their_classes_independently():
    assert classes_held(0, classes=2) == 2
    pooled = [classes_held(seed, classes=2, pooled=10) for seed in range(50)]
    assert sum(pooled) / 50 == pytest.approx(100 * (1 - 0.98**10), abs=0.5)


def test_too_few_rows_are_counted_by_the_classes_that_were_drawn():
    with pytest.raises(InputError, match="those 3 classes have 300 rows, and 400 are wanted"):
        draw(LABELS, 400, Sampling(classes=1, pooled=3), generator_for(0), "shard")
