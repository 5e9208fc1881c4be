"""Runs the FRIDA paper's tables and figures: `python -m experiments.paper`. A second run resumes."""

import argparse
import itertools
import sys
from pathlib import Path

import frida_jax
from experiments.paper import figures, tables
from experiments.paper.results import SettingResults
from experiments.paper.settings import BASE_CONFIG_PATH, SCALES, Setting, load_published_cells
from frida_jax.config.loader import parse_values


def main() -> None:
    parts = _list_parts()
    all_settings = list(dict.fromkeys(itertools.chain.from_iterable(parts.values())))
    selectors = parts | {setting.name: [setting] for setting in all_settings}
    parser = _make_parser(list(parts))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(selectors):
        parser.error(f"unknown part {unknown.pop()!r}, expected any of {', '.join(selectors)}")
    data_paths = _parse_assignments(arguments.data)
    if unknown := set(data_paths) - {setting.data for setting in all_settings}:
        parser.error(f"--data NAME must be cifar10 or cifar100, got {unknown.pop()!r}")
    output_directory = arguments.out / arguments.scale
    frida_jax.configure()
    if not arguments.no_run:
        settings = dict.fromkeys(setting for part in arguments.parts or parts for setting in selectors[part])
        for number, setting in enumerate(settings, 1):
            if arguments.scale == "cpu" and setting.model == "vgg19":
                continue
            print(f"{setting.name}, {number} of {len(settings)}", file=sys.stderr, flush=True)
            overrides = setting.make_overrides(arguments.scale)
            overrides["data.name"] = data_paths.get(setting.data, setting.data)
            overrides["execution.keep_checkpoints"] = False
            overrides |= parse_values(_parse_assignments(arguments.set))
            frida_jax.run(BASE_CONFIG_PATH, output_directory / setting.name, shard=tuple(arguments.shard), **overrides)
    _write_report(output_directory, all_settings)


def _make_parser(part_names: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(part_names)}, or a setting; by default all"
    )
    parser.add_argument("--scale", choices=SCALES, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("results/paper"), help="gets a subdirectory for each scale")
    parser.add_argument("--data", action="append", default=[], metavar="NAME=FILE", help="an .npz for a data set")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="overrides every config")
    parser.add_argument(
        "--shard", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="run shard I of N of each setting"
    )
    parser.add_argument("--no-run", action="store_true", help="only write the tables and figures of finished runs")
    return parser


def _parse_assignments(assignments: list[str]) -> dict[str, str]:
    return {key: value for key, _, value in (assignment.partition("=") for assignment in assignments)}


def _list_parts() -> dict[str, list[Setting]]:
    """Return the settings of each table and figure, starting with the main result, Table IV."""
    cells = load_published_cells()
    settings_by_table = cells.groupby(cells["table"].str.removesuffix(" off"))["setting"].agg(list)
    parts = {f"table-{name}": settings_by_table[name] for name in ("IV", "III", "V", "VI", "VII")}
    return parts | {f"figure-{name}": figures.list_settings(name) for name in figures.FIGURES}


def _write_report(directory: Path, settings: list[Setting]) -> None:
    results = SettingResults(directory)
    summary = results.load_summary(settings)
    if summary.empty:
        print(f"No split in {directory} is finished yet.")
        return
    summary.to_csv(directory / "summary.csv", index=False, float_format="%.3f")
    markdown = tables.format_markdown(tables.join_published_cells(summary), scale=directory.name)
    (directory / "tables.md").write_text(markdown, encoding="utf-8")
    for name in figures.FIGURES:
        if all(map(results.is_finished, figures.list_settings(name))):
            figures.draw_figure(name, results, directory / f"figure-{name}.png")
    finished_count = sum(map(results.is_finished, settings))
    print(f"{finished_count} of {len(settings)} settings are finished. Tables and figures: {directory}")


if __name__ == "__main__":
    try:
        main()
    except frida_jax.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
