import json

import pytest
from ml_collections import ConfigDict, FieldReference, config_dict

from frida_jax import InputError
from frida_jax.config.build import build_experiment
from frida_jax.config.loader import parse_value, read_config

EXPECTED = {
    "rounds": 3,
    "train": {"learning_rate": 0.001},
    "detectors": ["l2", {"name": "std", "label": "no"}],
    "sweep": {"data.alpha": [None, 0.5]},
}
YAML = """
rounds: 3  # A comment.
train:
  learning_rate: 1e-3
detectors: [l2, {name: std, label: no}]
sweep:
  data.alpha: [null, 0.5]
"""
TOML = """
rounds = 3  # A comment.
detectors = ["l2", {name = "std", label = "no"}]
[train]
learning_rate = 1e-3
[sweep]
"data.alpha" = ["null", 0.5]
"""
ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("a.YML", YAML), ("a.toml", TOML)])
def test_yaml_and_toml_give_the_same_config(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert read_config(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "seeds: 1\nseeds: 2", 'line 2: found duplicate key "seeds"'),
        ("a.yaml", "train:\n\tepochs: 1", "line 2"),
        ("a.yaml", "seeds: !!python/object/apply:os.getpid []", "line 1.*constructor"),
        ("a.yaml", "", "expected a mapping"),
        ("a.yaml", ALIAS_BOMB, "aliases expand"),
        ("a.yaml", "a: &a [*a]", "aliases expand"),
        ("a.toml", "seeds = 1\nseeds = 2\n", "line 2"),
        ("a.toml", "", "no keys"),
    ],
    ids=range(8),
)
def test_invalid_files_are_refused_with_the_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_config(tmp_path / name)


def test_get_config_receives_the_argument(tmp_path):
    (tmp_path / "config.py").write_text("def get_config(name='lin'):\n    return {'attack': name}")
    assert read_config(f"{tmp_path}/config.py:attacks.py:Echo") == {"attack": "attacks.py:Echo"}
    assert read_config(tmp_path / "config.py") == {"attack": "lin"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("null", None),
        ("None", None),
        ("1e-3", 0.001),
        (".5", 0.5),
        ("lin", "lin"),
        ("[null,1]", [None, 1]),
        ("[lin,zero]", ["lin", "zero"]),
        ("(8,4)", [8, 4]),
        ("(8,)", [8]),
        ("(lin, zero)", ["lin", "zero"]),
        ("file.py:Name", "file.py:Name"),
    ],
)
def test_parse_value(text, expected):
    assert parse_value(text) == expected


@pytest.fixture
def config_with_references(tiny):
    config = ConfigDict(tiny | {"rounds": 40})
    config.attack = {"name": "lin"}
    config.attack.start = config.get_ref("rounds") // 2
    return config


def list_attack_starts(experiment):
    return [point.record.settings["attack.start"] for point in experiment.points]


def test_references_follow_overrides(config_with_references):
    for overrides, expected in [({"rounds": 10}, 5), ({"rounds": 10, "attack": {"start": 2}}, 2), ({}, 20)]:
        assert list_attack_starts(build_experiment(config_with_references, overrides)) == [expected]


def test_references_in_a_detector_follow_overrides(tiny):
    vote = FieldReference(3)
    config = tiny | {"detectors": [{"name": "l2", "vote": vote}, {"name": "std", "vote": vote + 1}]}
    assert build_experiment(config, {"detectors.l2.vote": 7}).points[0].record.settings["detectors.std.vote"] == 8


@pytest.mark.parametrize("sweep", [{"rounds": [10, 40]}, [{"name": "short", "rounds": 10}, {"name": "long"}]])
def test_references_follow_sweep_and_survive_in_resolved_config(config_with_references, sweep):
    experiment = build_experiment(config_with_references, {"sweep": sweep})
    resolved = json.loads(json.dumps(experiment.config))
    rebuilt = build_experiment(resolved)
    assert list_attack_starts(experiment) == list_attack_starts(rebuilt) == [5, 20]
    assert rebuilt.config == experiment.config
    with pytest.raises(InputError, match="sweep_references lacks this sweep point"):
        build_experiment(resolved, {"sweep": {"rounds": [6]}})


def test_edits_of_resolved_config_take_precedence_over_stored_references(tiny):
    clients = FieldReference(4)
    config = tiny | {"clients": clients, "attack": {"count": clients // 2}, "sweep": {"clients": [4, 8]}}
    resolved = build_experiment(config | {"detectors": [{"name": "l2", "threshold": clients / 4}]}).config
    resolved["attack"]["count"] = 1
    resolved["detectors"].append("std")
    settings = [point.record.settings for point in build_experiment(resolved, {"detectors.l2.vote": 3}).points]
    keys = "attack.count", "detectors", "detectors.l2.vote", "detectors.l2.threshold"
    assert [[point[key] for key in keys] for point in settings] == [[1, ["l2", "std"], 3, value] for value in (1, 2)]


def test_a_required_placeholder_takes_an_override(tiny):
    config = ConfigDict(tiny | {"rounds": config_dict.required_placeholder(int)})
    assert build_experiment(config, {"rounds": 2}).points[0].record.rounds == 2
    with pytest.raises(InputError, match="RequiredValueError"):
        build_experiment(config)
