"""Loads the results of one scale."""

import functools
from pathlib import Path

import pandas as pd

import frida_jax
from experiments.paper.settings import Setting, get_split_names

_SUMMARY_COLUMNS = ["setting", "split", "detector", "seeds", "diverged", "f1", "f1_std", "fpr", "accuracy"]


class SettingResults:
    """The result directories under `directory`, one for each setting."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._load_results = functools.cache(frida_jax.load)

    def is_finished(self, setting: Setting) -> bool:
        return self._is_started(setting) and self.load_frame(setting, "missing").empty

    def load_frame(self, setting: Setting, frame_name: str) -> pd.DataFrame:
        """Return a data frame of `Results`, with an added column `split`."""
        frame = getattr(self._load_results(self._directory / setting.name), frame_name)
        return frame.assign(split=get_split_names(frame["data.alpha"]))

    def load_summary(self, settings: list[Setting]) -> pd.DataFrame:
        """Return the summary rows of each split whose runs are all finished."""
        frames = [self._load_finished_splits(setting) for setting in settings if self._is_started(setting)]
        return pd.concat(frames)[_SUMMARY_COLUMNS] if frames else pd.DataFrame(columns=_SUMMARY_COLUMNS)

    def _load_finished_splits(self, setting: Setting) -> pd.DataFrame:
        summary = self.load_frame(setting, "summary")
        is_missing = summary["split"].isin(self.load_frame(setting, "missing")["split"])
        return summary[~is_missing].assign(setting=setting.name)

    def _is_started(self, setting: Setting) -> bool:
        return (self._directory / setting.name / "manifest.json").exists()
