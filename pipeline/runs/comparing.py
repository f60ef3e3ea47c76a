"""Puts runs side by side: the settings that differ, and the scores that can be compared."""

import json
from collections import defaultdict
from os.path import basename
from typing import Any

from ..config.changes import at
from ..config.recipes import stored_config
from .run import Run
from .scores import Series, all_series


def compare(runs: list[Run]) -> str:
    """Markdown tables, with a column for each run."""
    names = [basename(run.root) for run in runs]
    if len(set(names)) < len(runs):
        names = [run.root for run in runs]
    settings = [_settings(run) for run in runs]
    keys = [key for key in dict.fromkeys(k for one in settings for k in one) if len({s.get(key) for s in settings}) > 1]
    rows = [["state", *(run.state() for run in runs)], ["newest step", *(str(run.latest_step()) for run in runs)]]
    parts = [markdown_table([["", *names], *rows, *([key, *(one.get(key, "") for one in settings)] for key in keys)])]
    by_protocol: dict[str, dict[str, Series]] = defaultdict(dict)
    for name, run in zip(names, runs, strict=True):
        for series in all_series(run):
            protocol = series.results[series.best].get("protocol", {}) | {"checkpoint": None, "step": None}
            by_protocol[json.dumps([protocol, series.metric], sort_keys=True)][name] = series
    parts += [_scores(scored) for scored in sorted(by_protocol.values(), key=len, reverse=True)]
    if len(by_protocol) > 1:
        parts.append("Each table of scores has its own protocol. Compare scores only within a table.")
    if unscored := [name for name in names if not any(name in scored for scored in by_protocol.values())]:
        parts.append(f"Not scored: {', '.join(unscored)}. `tiger eval RUN --watch --data HELD_OUT` scores a run.")
    return "\n\n".join(parts)


def _settings(run: Run) -> dict[str, str]:
    """Each setting's first value and its changes, and what the run began with."""
    config = stored_config(run.config_path)
    values = {key: str(value) for key, value in at(config, 0).flat().items() if key != "changes"}
    for change in config.changes:
        values[change.key] += f", {change.new} after step {change.step}"
    if latest := run.latest():
        values["data"] = f"{latest.record['data']['samples']:,} samples, {latest.record['data']['fingerprint'][:8]}"
    if parent := run.facts().get("parent"):
        values["parent"] = f"{parent['kind']} of {parent['path']}"
    return values


def _scores(scored: dict[str, Series]) -> str:
    first = next(iter(scored.values()))
    best: list[dict[str, Any]] = [series.results[series.best]["scores"] for series in scored.values()]
    rows = [
        [f"best of {first.samples:,} samples" if first.samples else "best", *scored],
        ["step", *(str(series.best) for series in scored.values())],
        ["checkpoints scored", *(str(len(series.results)) for series in scored.values())],
    ]
    for metric in dict.fromkeys([first.metric, *(name for scores in best for name in scores)]):
        cells = (f"{scores[metric]:.4g}" if metric in scores else "" for scores in best)
        rows.append([f"{metric} ({first.direction(metric)})", *cells])
    return markdown_table(rows)


def markdown_table(rows: list[list[str]]) -> str:
    """A Markdown table whose columns line up as plain text too. The first row is its head."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
