"""Checks the examples and links in the docs. Experiments that would train for long are built but not run."""

import ast
import re
import runpy
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import frida_jax
from frida_jax.cli.main import main
from frida_jax.config.build import build_experiment
from frida_jax.detectors import Verdict
from frida_jax.federation import CohortUpdates
from tests.fixtures import make_case

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXTENDING = ROOT / "docs/extending.md"
CONFIG_COMMANDS = ("run", "bench", "submit")


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def read_commands(page, *subcommands):
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line.rstrip(" &"), comments=True)[1:] for line in lines if line.startswith("frida-jax ")]
    return [command for command in commands if command[0] in subcommands]


def read_links(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def parametrize_pages(pages, exhaustive=()):
    assert pages
    cases = [make_case(page, is_exhaustive=page.name in exhaustive, id=page.name) for page in pages]
    return pytest.mark.parametrize("page", cases)


class BuildFinishedError(Exception):
    pass


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a copy of examples/own, with its data and the files that extending.md lists in full."""
    directory = shutil.copytree(ROOT / "examples/own", tmp_path / "own", ignore=shutil.ignore_patterns("results"))
    monkeypatch.chdir(directory)
    runpy.run_path("make_data.py")
    for block in read_code_blocks(EXTENDING, "python"):
        if match := re.match(r"# (\w+\.py)\n", block):
            Path(match[1]).write_text(block, encoding="utf-8")
    return directory


@parametrize_pages([page for page in PAGES if read_code_blocks(page, "python")])
def test_python_blocks_run(page, tmp_path, monkeypatch):
    def build_only(config=None, out=None, **overrides):
        build_experiment(config, overrides)
        return frida_jax.load(ROOT / "tests/store/format-1")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(frida_jax, "run", build_only)
    source = "\n".join(read_code_blocks(page, "python"))
    assert source.strip()
    exec(compile(source, page, "exec"), {"__name__": "__main__"})


@parametrize_pages(
    [page for page in PAGES if read_commands(page, *CONFIG_COMMANDS)],
    exhaustive={"README.md", "extending.md", "performance.md"},
)
@pytest.mark.usefixtures("no_downloads")
def test_command_configs_build(page, monkeypatch, request):
    def build_only(config, overrides):
        build_experiment(config, overrides)
        raise BuildFinishedError

    monkeypatch.chdir(request.getfixturevalue("example_directory") if page == EXTENDING else ROOT)
    commands = read_commands(page, *CONFIG_COMMANDS)
    assert commands
    for command in commands:
        monkeypatch.setattr(f"frida_jax.cli.{command[0]}.build_experiment", build_only)
        with pytest.raises(BuildFinishedError):
            main(command)


@parametrize_pages([page for page in [*PAGES, ROOT / "CHANGELOG.md"] if read_links(page)])
def test_links_resolve(page):
    for path, anchor in read_links(page):
        target = page.parent / (path or page.name)
        assert target.exists(), f"{page.name} links to the missing file {path}"
        assert not anchor or anchor in read_anchors(target), f"{page.name} links to the missing heading {path}#{anchor}"


def test_api_reference_is_current():
    expected = runpy.run_path(str(ROOT / "docs/generate_api.py"))["format_reference"]()
    is_current = (ROOT / "docs/api.md").read_text(encoding="utf-8") == expected
    assert is_current, "docs/api.md is out of date: run `python docs/generate_api.py`"


def test_game_commands_with_explicit_rewards_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for command in read_commands(ROOT / "docs/games.md", "game"):
        if command[1].startswith("--rewards"):
            assert main(command) == 0
    assert "0.1875" in capsys.readouterr().out


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("record_options", "detect_options"),
    [
        pytest.param(
            ["--config.detectors=l2", "--config.model.name=mlp", "--config.canary.size=0"], ["--detectors=l2"], id="l2"
        ),
        pytest.param([], [], id="as_documented"),
    ],
)
def test_detect_finds_the_recorded_free_rider(record_options, detect_options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("record", "detect"):
        monkeypatch.setattr(f"frida_jax.cli.{name}.configure", lambda: None)
    *_, record, detect = read_commands(ROOT / "docs/federations.md", "record", "detect")
    assert main([*record, "--config.rounds=4", *record_options]) == 0
    assert main([*detect, *detect_options]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if " free-rider  " in line] == ["client-3"]


def test_extending_quotes_the_example_components():
    source = (ROOT / "examples/own/components.py").read_text(encoding="utf-8")
    quoted = "\n".join(read_code_blocks(EXTENDING, "python"))
    _, *statements = ast.parse(source).body  # The first is the module's docstring.
    assert statements
    for statement in statements:
        assert ast.get_source_segment(source, statement) in quoted


@pytest.mark.usefixtures("example_directory")
def test_median_example_ignores_absent_clients():
    aggregator = runpy.run_path("median.py")["Median"]()
    kernels = np.random.default_rng(0).normal(size=(4, 3, 2)).astype(np.float32)
    present = np.array([True, False, True, True])
    updates = CohortUpdates(stacked={"kernel": kernels}, mean=None, sizes=np.ones(4, np.int32), present=present)
    _, update = jax.jit(aggregator.aggregate)(None, updates, None)
    np.testing.assert_allclose(update["kernel"], np.median(kernels[present], axis=0), rtol=1e-6)


@pytest.mark.usefixtures("example_directory")
def test_admission_example_evicts_at_max_flags():
    policy = runpy.run_path("flag_limit.py")["FlagLimit"](max_flags=2)
    state = policy.init(parameters=1, clients=3)
    for flagged in ([True, True, False], [True, False, False]):
        state = policy.review(state, {"l2": Verdict(np.zeros(3), np.zeros(3), np.array(flagged))})
    assert policy.evicted(state).tolist() == [True, False, False]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("example_directory")
def test_example_sweep_produces_the_latex_table(capsys):
    run, bench, report, *_ = read_commands(EXTENDING, "run", "bench", "report")
    assert main(run) == 0
    assert main([*report, "--points=0"]) == 0
    results = frida_jax.load("results")
    assert results.summary.query("detector == 'novelty'")["f1"].tolist() == [1, 1]
    assert results.summary["accuracy"].min() > 0.7
    assert results.splits["client_name"].iloc[-1] == "Essen"
    (table_path,) = re.findall(r"\\input\{(.*?)\}", Path("paper.tex").read_text())
    assert r"0.5 & novelty & 3 & \textbf{1.00 $\pm$ 0.00}" in Path(table_path).read_text()
    assert frida_jax.run("results/config.json", "results").summary.equals(results.summary)
    capsys.readouterr()
    assert main([*bench, '--config.detectors=["components.py:Novelty"]', "--repeats=1"]) == 0
    assert "components.py:Novelty" in capsys.readouterr().out
