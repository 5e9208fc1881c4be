"""The detectors that assess each client independently, mostly in whole runs of a small federation."""

import jax
import numpy as np
import pytest

import frida_jax
from experiments.arena.sweeps import ADAPTIVE_ATTACKS, PLAIN_ATTACKS
from experiments.arena.switch import Switch
from frida_jax.detection.evidence.assessment import Assessment
from frida_jax.detection.evidence.data_signature import SignatureScores, correct_canary_dilution
from frida_jax.detectors import Combined, Strict, Structure
from tests.fixtures import assert_close

SMALL = {
    "rounds": 8,
    "clients": 8,
    "data": {"samples_per_client": 256, "test_samples": 64, "generated": 6_000},
    "model": {"name": "mlp", "hidden": [48, 32]},
    "train": {"learning_rate": 0.03},
    "canary": {"size": 0},
    "detectors": ["combined"],
}
COPIES = ["Copy with noise of 0×", "Copy with noise of 1×"]


def make_attack_sweep(names):
    sweep = []
    for name in names:
        # `Switch` compiles once for any number of attacks.
        attack = Switch.make_overrides(name, names) if len(names) > 1 else {"attack.name": name}
        counts = (1, 7) if name in PLAIN_ATTACKS else (1,)
        # The flag rate is pooled over the basic attacks, so a single one needs more rounds.
        round_count = 4 if name in PLAIN_ATTACKS and len(names) > 1 else 8
        sweep += [
            {"name": f"{name}|{count}", "attack.count": count, "rounds": round_count} | attack for count in counts
        ]
    return sweep


@pytest.mark.parametrize(
    ("names", "detectors"),
    [
        (["norm_matched"], ["combined"]),
        pytest.param(PLAIN_ATTACKS + ADAPTIVE_ATTACKS + COPIES, ["combined", "strict"], marks=pytest.mark.exhaustive),
    ],
)
def test_attacks_are_flagged_without_honest_majority(names, detectors):
    sweep = make_attack_sweep(names)
    rows = frida_jax.run(SMALL, model={"hidden": [128, 96]}, detectors=detectors, sweep=sweep).detections
    rows["attack"] = rows["point"].str.split("|").str[0]
    rows["is_correct"] = rows["flagged"] == rows["free_rider"]
    combined = rows.query("detector == 'combined'")
    # About one draw of noise in 300 lies along the peers' directions, and four of the attacks use the same draws.
    assert combined[combined["attack"].isin(PLAIN_ATTACKS)].query("free_rider")["flagged"].mean() >= 0.97
    assert not combined.query("not free_rider")["flagged"].any()
    if "strict" in detectors:
        strict = rows.query("detector == 'strict' and round >= 5")
        # Only `fake_data` needs `strict`.
        assert (
            combined[combined["attack"].isin(set(ADAPTIVE_ATTACKS) - {"fake_data"})]
            .query("round >= 5")["is_correct"]
            .all()
        )
        assert combined[combined["attack"].isin(COPIES)].query("free_rider")["score"].isna().all()
        assert strict[strict["attack"].isin(ADAPTIVE_ATTACKS)].query("free_rider")["flagged"].all()
        assert strict.query("not free_rider")["flagged"].mean() < 0.02


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "horizon"), [("combined", 30), ("structure", 3)])
def test_replay_older_than_history_is_flagged_only_with_replay_buffer(name, horizon):
    detectors = [{"name": name, "history": 3, "horizon": horizon}]
    attack = {"name": "stale_replay", "start": 12, "youngest": 6, "oldest": 10}
    sweep = [
        {"name": f"{mixed}, {noisy}", "attack.mixed": mixed, "attack.noisy": noisy}
        for mixed, noisy in ((0, 0), (1, 0), (0, 1))
    ]
    rows = frida_jax.run(SMALL, rounds=18, detectors=detectors, attack=attack, sweep=sweep).detections
    if horizon > 3:
        assert (rows["flagged"] == rows["free_rider"])[rows["attack.noisy"] == 0].all()
        # The noise is much larger than the honest residuals, so a bound takes more rounds than these.
        assert not (rows.query("free_rider")["score"] > 4).any()
    else:
        assert rows.query("free_rider")["flagged"].mean() < 0.2


@pytest.mark.exhaustive
def test_intermittent_free_rider_is_flagged_and_evicted(tmp_path):
    attack = {"count": 2, "start": 3, "probability": [0.5, 1]}
    evict = {"name": "evict", "policy.name": "evict"}
    sweep = [{"name": "fedavg", "detectors": ["l2"]}, evict, evict | {"name": "lenient", "policy.strikes": 99}]
    results = frida_jax.run(SMALL, tmp_path, rounds=12, seeds=2, attack=attack, sweep=sweep)
    rows = results.detections.query("detector == 'combined'")
    assert (rows["flagged"] == rows["free_rider"]).all()
    free_riding_fractions = rows.query("point == 'lenient'").groupby("client")["free_rider"].mean()
    assert (
        not free_riding_fractions[:6].any()
        and 0.1 < free_riding_fractions[6] < 0.7
        and free_riding_fractions[7] == pytest.approx(10 / 12)
    )
    last = rows.query("point == 'evict' and client == 7 and seed == 0")
    assert (last["present"].tolist(), last["evicted"].tolist()) == ([True] * 5 + [False] * 7, [False] * 4 + [True] * 8)
    row, _ = results.evictions.to_dict("records")
    assert (row["free_riders"], row["honest"], row["honest_evicted"]) == (4, 12, 0) and row["rounds_to_eviction"] >= 3
    assert row["accuracy_regained"] == pytest.approx(np.diff(results.summary["accuracy"])[0])
    assert "Free-riders evicted" in frida_jax.write_report(results, points=0).read_text()


@pytest.mark.exhaustive
def test_challenge_is_accurate_under_label_skew():
    config = SMALL | {"canary": {"size": 64, "kind": "noise"}, "detectors": ["challenge"]}
    rows = frida_jax.run(config, attack={"count": 4}, data={"alpha": 0.1}).detections.query("round >= 5")
    assert (rows["flagged"] == rows["free_rider"]).mean() > 0.9
    with pytest.raises(frida_jax.InputError, match=r"canary\.kind"):
        frida_jax.run(config, canary={"kind": "samples"})


@pytest.mark.parametrize(
    ("canary_cosines", "expected"),
    [
        ([0.7, 0.7, 0.7, 0.1, 0], [0.2, 0.5, np.nan, np.nan, 0.1]),
        ([0.7, 0.7, 0.1, 0.1, 0], [0.2, 0.5, np.nan, np.nan, np.nan]),
    ],
)
def test_signature_is_nan_unless_canary_dilution_is_known(canary_cosines, expected):
    fractions = np.array([0.5, 0.2, 0.01, 0.5, 0.5])
    signatures = jax.jit(correct_canary_dilution)(np.full(5, 0.1), np.array(canary_cosines), fractions)
    assert_close(signatures, np.array(expected))


@pytest.mark.parametrize(
    ("peer_signatures", "control", "flagged"),
    [([0.7, 0.7], [], True), ([0.7, 0.3], [], False), ([0.7, 0.3], [0.7], True), ([0.7, 0.7], [0.2], False)],
)
def test_strict_enables_a_test_only_with_quorum_or_control(peer_signatures, control, flagged):
    def make_scores(signatures):
        high_z = np.full(len(signatures), 100.0)
        return SignatureScores(alignment=high_z, signature=np.array(signatures), renewal=high_z)

    detector = Strict(control=bool(control))
    assessment = Assessment(score=np.full(3, 100.0), cause=None, bound=None, peer=None)
    state = detector.init(None, 3)
    for signatures in ([*peer_signatures, 0], [np.nan, np.nan, 0]):  # An absent client's last margins still count.
        features = assessment, (make_scores(signatures), make_scores(control))
        state, scores = jax.jit(Strict.score)(detector, state, features, np.isfinite(signatures), None)
        assert (scores <= 1).tolist() == [False, False, flagged]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("detector", "is_noise_flagged"),
    [
        (Structure(), True),
        (Combined(), True),
        (Structure(witnesses=3), False),
    ],
)
def test_noise_is_flagged_only_with_a_quorum(detector, is_noise_flagged):
    inputs, noise = np.asarray(jax.random.normal(jax.random.key(0), (2, 4, 64, 48)))
    gradients = inputs[0, :, :3] @ (inputs[1:3, :3, :3] @ inputs[0, :3]) / 3
    updates = 0.3 * noise
    updates[3] = 0
    _, verdict = detector({"kernel": updates})
    assert verdict.flagged.tolist() == [False, False, False, True] and np.isnan(verdict.score[:3]).all()
    _, verdict = detector({"kernel": np.concatenate([gradients, updates[2:]])})
    assert verdict.flagged.tolist() == [False, False, is_noise_flagged, True]
