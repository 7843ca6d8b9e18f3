from splitaudit.config.loading import load_config


def test_server_side_defences_bring_an_adapted_attack_for_each_attacker_and_the_floor():
    attacks = [{"name": "craft", "queries": 50}, {"name": "gan", "queries": 70}, {"name": "softtrain", "queries": 90}]
    added = load_config({"attack": attacks, "defence": [{"name": "guard"}]}).attack[3:]
    assert [(each.id, each.samples, each.queries, each.attackers) for each in added[:4]] == [
        ("adaptive", None, 70, 30),
        ("probe", None, 70, 30),
        ("adaptive-2", "usual", 90, 30),
        ("probe-2", "usual", 90, 30),
    ]
    assert [(each.id, each.name) for each in added[4:]] == [("floor", "train")]
    weak = load_config({"attack": [*attacks, {"name": "adaptive", "queries": 9}], "defence": [{"name": "guard"}]})
    assert ("adaptive", 70, 30) in [(each.name, each.queries, each.attackers) for each in weak.attack]
    assert len(load_config({"attack": attacks, "defence": [{"name": "l1"}]}).attack) == 3
