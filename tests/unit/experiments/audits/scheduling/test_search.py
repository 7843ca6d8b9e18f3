"""The order of an audit's steps, against made-up outcomes."""

import pytest

import splitaudit
from splitaudit.audits.scheduling.clock import allowed_seconds
from splitaudit.audits.scheduling.duration import Loads
from splitaudit.audits.scheduling.efforts import FULL, SHORT
from splitaudit.audits.scheduling.search import Search, Standing
from splitaudit.audits.scheduling.steps import steps_of
from splitaudit.audits.suite import Suite
from splitaudit.config.inputs import Inputs
from splitaudit.config.loading import ConfigTables

CUTS = range(1, 6)


@pytest.fixture
def search(config):
    """Runs a search in which each step at a cut up to `stolen`, or from `exposed`, shows a leak. Returns its steps."""

    def run(stolen, exposed, *, needs=SHORT, quick=False, **tables):
        read = ConfigTables.read(config(model={"name": "deep_without_batch_norm"}, **tables), ())
        del read.values["model"]["server_layers"]
        suite = Suite(read, inputs := Inputs(), quick=quick)
        steps = steps_of(suite, Loads(suite.model_cuts, inputs))
        search, taken = Search(steps, suite.efforts, stop_early=suite.settings.stop_early), []
        while True:
            found = [each for each in taken if each.telling and each.effort in (needs, FULL)]
            deepest = max(
                (each.setting[1] for each in found if each.kind == "attack" and each.setting[1] <= stolen), default=0
            )
            first = min(
                (each.setting[1] for each in found if each.kind == "inversion" and each.setting[1] >= exposed),
                default=9,
            )
            leaks = [
                frozenset(each for each in suite.judged if low <= each[1] <= high)
                for low, high in ((0, deepest), (first, 9))
            ]
            standing = Standing(*leaks, frozenset(suite.judged).difference(*leaks))
            batches = [batch for group in search.choices(standing, len) for batch in group]
            if not batches:
                assert search.needed(standing) == []
                assert not any(map(search.unfinished, standing.open)), "nothing passes on less than every attack"
                return taken, standing
            search.take(batches[0])
            taken += batches[0]

    return run


@pytest.mark.parametrize(("stolen", "exposed"), [(5, 9), (0, 1), (2, 3), (1, 4), (0, 9)])
def test_only_the_cuts_that_stay_open_get_full_attacks(search, stolen, exposed):
    taken, standing = search(stolen, exposed)
    assert {cut for _, cut in standing.open} == {cut for cut in CUTS if stolen < cut < exposed}
    assert {step.setting for step in taken if step.effort is FULL and step.kind != "outsider"} == standing.open
    assert any(step.effort is FULL for step in taken if step.kind == "outsider"), "the gain rests on it"


def test_a_leak_that_only_full_attacks_find_is_found(search):
    _, standing = search(2, 5, needs=FULL)
    assert {cut for _, cut in standing.open} == {3, 4}


def test_work_is_not_repeated_with_less_effort(search, monkeypatch):
    monkeypatch.setattr("splitaudit.audits.scheduling.efforts.SMALL_MODEL", 0)
    taken, _ = search(2, 3, quick=True, audit={"cuts": list(CUTS)})
    short = [(place, step) for place, step in enumerate(taken) if step.effort is SHORT]
    assert short
    assert not any(later.work <= step.work for place, step in short for later in taken[place + 1 :])


def test_cuts_are_bisected(search):
    taken, _ = search(5, 9, audit={"min_inversion_mse": 0, "max_inversion_ssim": 1})
    assert list(dict.fromkeys(step.setting[1] for step in taken if step.kind == "attack"))[:2] == [3, 5]


def test_without_stopping_early_every_attack_runs_to_its_end(search):
    taken, _ = search(5, 1, audit={"stop_early": False})
    assert all(step.effort is FULL for step in taken)
    assert {step.setting[1] for step in taken if [each.name for each in step.cell.config.attack] == ["gm"]} == {*CUTS}


def test_the_users_own_attack_runs_although_the_verdict_is_known(search):
    taken, _ = search(5, 1, attack=[{"name": "gan"}])
    assert {step.setting[1] for step in taken if [each.name for each in step.cell.config.attack] == ["gan"]} == {*CUTS}


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("30m", 1800), ("1h30m", 5400), (" 1.5 Hours", 5400)])
def test_a_time_is_read_as_people_write_it(text, seconds):
    assert allowed_seconds(text, quick=True) == seconds


@pytest.mark.parametrize("text", ["30", "-5m", "soon", "", "2s", "1:30", "5 miles", 30])
def test_a_time_that_is_unclear_or_too_short_is_refused(text):
    with pytest.raises(splitaudit.InputError, match="--time"):
        allowed_seconds(text, quick=False)


def test_a_plan_runs_nothing_and_grows_with_the_budget(frozen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan, larger = (splitaudit.plan_audit(frozen(audit={"queries": each})) for each in (10_000, 1_000_000))
    assert plan.least_seconds < plan.most_seconds < larger.most_seconds
    assert (plan.limit_seconds, splitaudit.plan_audit(frozen(), quick=True).limit_seconds) == (None, 600)
    assert not any(tmp_path.iterdir())
