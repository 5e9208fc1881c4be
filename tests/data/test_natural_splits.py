import unicodedata

import numpy as np
import pytest

import frida_jax
from frida_jax import InputError
from frida_jax.cli.printing import print_results
from frida_jax.config.build import build_experiment
from frida_jax.config.game import build_reward_sweep
from frida_jax.data import load_dataset
from tests.fixtures import make_blobs

# In each file, a character determines the next. The files have no character in common.
TEXTS = {"part-2.txt": "abcé\n" * 60 + "a", "part-10.txt": "vwxyz" * 40, "zeta\x1b.txt": "123" * 50}
IDS = np.repeat([10, 2, 7, 2], [600, 100, 3, 497])


def write_texts(directory, encode=str.encode):
    directory.mkdir()
    for name, text in TEXTS.items():
        (directory / name).write_bytes(encode(text))
    return str(directory)


def save_npz(directory, **arrays):
    np.savez(directory / "data.npz", **make_blobs(), **arrays)
    return str(directory / "data.npz")


def test_text_samples_are_sliding_windows_with_last_tenth_held_out(tmp_path):
    dataset = load_dataset(write_texts(tmp_path / "texts"), context=4)
    assert list(dataset.client_sample_counts.items()) == list(zip(TEXTS, (268, 177, 132), strict=True))
    train_rows = np.column_stack([dataset.train.values, dataset.train.labels])
    test_rows = np.column_stack([dataset.test.values, dataset.test.labels])
    characters = np.array(dataset.label_names)[np.vstack([train_rows[:268], test_rows[:29]])]
    text = TEXTS["part-2.txt"]
    assert ["".join(row) for row in characters] == [text[start : start + 5] for start in range(len(text) - 4)]


def test_text_normalization_and_file_selection(tmp_path):
    def encode_for_windows(text):
        return unicodedata.normalize("NFD", text + "\n").replace("\n", "\xa0 \r\n").encode("utf-8-sig")

    directory = write_texts(tmp_path / "saved", encode_for_windows)
    (tmp_path / "saved" / ".DS_Store").write_bytes(b"\0\xff")
    (tmp_path / "saved" / "results").mkdir()
    expected = load_dataset(write_texts(tmp_path / "clean")).fingerprint
    assert load_dataset(directory).fingerprint == expected
    (tmp_path / "saved" / "cover.png").write_bytes(b"\x89PNG")
    assert load_dataset(f"{directory}/*.txt").fingerprint == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é".encode("cp1252") * 99, "'bad'.*UTF-8"),
        ("text".encode("utf-16-le") * 99, "'bad'.*NUL"),
        (b"too short", "'bad' must have >= 34 characters.*got 9"),
        (b"x" * 2**24, "<= 16,777,216 bytes"),
        ("".join(map(chr, range(0x4E00, 0x8000))).encode(), "2 to 10,000 distinct characters"),
    ],
    ids=["cp1252", "utf-16", "too short", "too large", "too many characters"],
)
def test_invalid_text_file_is_rejected(tmp_path, content, message):
    directory = write_texts(tmp_path / "texts")
    (tmp_path / "texts" / "bad").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_dataset(directory)


@pytest.mark.parametrize(
    "model",
    [
        {"hidden": [16]},
        pytest.param({"name": "transformer", "width": 8, "heads": 2, "depth": 1}, marks=pytest.mark.exhaustive),
    ],
    ids=["lstm", "transformer"],
)
def test_text_model_learns_and_results_have_client_names(tmp_path, model, capsys):
    results = frida_jax.run(
        rounds=30,
        data={"name": write_texts(tmp_path / "texts"), "context": 3},
        model=model,
        train={"learning_rate": 0.05, "batch_size": 16},
        attack={"name": "zero", "count": 0},
        canary={"size": 0},
        detectors=["l2"],
    )
    assert results.summary["accuracy"].item() > 0.95
    labels_by_client = results.splits.query("samples > 0").groupby("client_name")["label"].agg(set)
    assert labels_by_client.to_dict() == {name: set(text) for name, text in TEXTS.items()}
    print_results(results)
    printed_names = [line.split()[0] for line in capsys.readouterr().out.splitlines() if " honest " in line]
    assert printed_names == ["part-2.txt", "part-10.txt", r"zeta\x1b.txt"]


@pytest.mark.parametrize("ids", [IDS, IDS.astype(float)[:, None], IDS.astype("S"), IDS.astype(str)])
def test_natural_partition_follows_ids_and_fills_pool_proportionally(tiny, tmp_path, ids):
    config = tiny | {"data": {"name": save_npz(tmp_path, client_train=ids)}}
    (point,) = build_experiment(config).points
    id_by_feature = dict(zip(make_blobs()["x_train"][:, 0], IDS, strict=True))
    partition = point.make_partition(1)
    client_ids = np.array([id_by_feature[value] for value in point.dataset.train.values[:, 0]])
    rows = [row[:size] for row, size in zip(partition.clients, partition.sizes, strict=True)]
    assert list(point.dataset.client_sample_counts) == ["2", "7", "10"]
    assert [set(client_ids[row]) for row in rows] == [{2}, {7}, {10}]
    assert partition.sizes == pytest.approx(0.75 * np.array([597, 3, 600]), abs=1)
    assert sorted(np.concatenate([*rows, partition.server, partition.canaries])) == list(range(1_200))
    assert set(partition.server) != set(point.make_partition(2).server)
    limited = build_experiment(config, {"clients": 2, "data.samples_per_client": 40})
    assert limited.points[0].make_partition(1).sizes.tolist() == [40, partition.sizes[1]]
    assert len(build_reward_sweep(config, {}).points) == 4


def test_client_ids_are_normalized_and_sorted_naturally(tmp_path):
    ids = np.repeat(["Zoë", unicodedata.normalize("NFD", "Zoë "), "Site-10", "site-2"], 300)
    owners = load_dataset(save_npz(tmp_path, client_train=ids)).client_sample_counts
    assert list(owners.items()) == [("site-2", 300), ("Site-10", 300), ("Zoë", 600)]


def test_undersized_vocabulary_is_rejected(tmp_path):
    config = {"data": {"name": write_texts(tmp_path / "texts")}, "model": {"vocabulary": 12}, "canary": {"size": 0}}
    with pytest.raises(InputError, match=r"model\.vocabulary must be >= 13.*got 12"):
        build_experiment(config)


@pytest.mark.parametrize(
    ("arrays", "overrides", "message"),
    [
        ({"client_ids": IDS}, {}, "named client_train, got client_ids"),
        ({"client_train": IDS[1:]}, {}, r"1,200 samples, got shape \(1199,\)"),
        ({"client_train": np.where(IDS == 7, np.nan, IDS)}, {}, "none missing"),
        ({"client_train": np.where(IDS == 7, "", "a")}, {}, "no id for sample 700"),
        ({"client_train": IDS}, {"clients": 4}, "from 1 to 3, got 4"),
        ({"client_train": IDS}, {"data.alpha": 0.1}, "data.alpha must be null.*got 0.1"),
        ({"client_train": IDS}, {"data.server_samples": 1_198}, "data.server_samples must be <= 1,197.*got 1,198"),
        ({}, {"model.name": "lstm"}, "lstm.*integers"),
    ],
)
def test_invalid_natural_split_is_rejected(tiny, tmp_path, arrays, overrides, message):
    with pytest.raises(InputError, match=message):
        build_experiment(tiny, {"data.name": save_npz(tmp_path, **arrays)} | overrides)
