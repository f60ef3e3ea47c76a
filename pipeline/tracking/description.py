"""The text on a run's overview in MLflow, in Markdown. What is indented, such as a note or a path, stays plain text."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from ..config.schema import Config
from ..runs.advice import advice
from ..runs.run import Run
from ..runs.scores import Series
from ..runs.timeline import STATES, timeline

EVENTS_CHARACTERS = 2000  # MLflow limits a description's length
FROM_REGISTRY = """import mlflow, PIL.Image
mlflow.set_tracking_uri({uri!r})
model = mlflow.pyfunc.load_model("models:/{model}@best")
PIL.Image.fromarray(model.predict(["a red bird"])[0]).save("bird.png")"""
FROM_FOLDER = """from tiger_gan import Tiger
Tiger.load({root!r}).generate(["a red bird"])[0].save("bird.png")"""
# How the lines begin that the first release wrote, which kept no copy of them.
FIRST_RELEASE = re.compile(
    r"    |At step |The (job ended|best checkpoint|\w+ head ignores)|Nothing is scored|None of the |It is still "
    r"|Diversity within|\d+% of the time|`mlflow\.pyfunc|Curves are under"
)


def describe(
    run: Run,
    config: Config,
    state: str,
    records: Sequence[dict[str, Any]],
    series: Series | None,
    notes: dict[int, str],
    snippet: str | None,
    grid: tuple[str, str] | None,
) -> str:
    """`grid` has the addresses of the newest grid and of the chart of them all."""
    facts = run.facts()
    step = f" at step {records[-1]['step']:,} of {config.train.steps:,}" if records else ""
    lines = [f"**{STATES[state]}**{step}."]
    if series:
        lines[0] += f" The main score is **{series.metric}**, and {series.direction()}. Losses do not measure quality."
    if state == "FAILED" and facts.get("reason"):
        lines.append(_plain(facts["reason"][:800]))
    lines += [text.replace("\n", "\n\n    ") for text in advice(run, config, state, records, series)]
    events = "\n".join(timeline(facts, config, notes))
    if len(events) > EVENTS_CHARACTERS:
        events = "(`tiger inspect` has the earlier ones)\n" + events[-EVENTS_CHARACTERS:].partition("\n")[2]
    lines += ["What has happened:", _plain(events)] if events else []
    lines += [f"![The newest grid]({grid[0]})", f"[Page through the `samples` chart]({grid[1]})"] if grid else []
    lines += ["To generate an image:", f"```python\n{snippet}\n```"] if snippet else []
    lines.append("Curves are under **Model metrics**, and the grid of each checkpoint under **Artifacts**, in `grids`.")
    return "\n\n".join(lines)


def _plain(text: str) -> str:
    return textwrap.indent(text, "    ")


def users_part(description: str, ours: str | None) -> str:
    """What the user has written into a description, of which `ours` was the rest."""
    if ours and ours in description:
        return description.replace(ours, "").strip()
    known = set((ours or "").splitlines()) - {""}
    lines = [line for line in description.splitlines() if not (line in known if ours else FIRST_RELEASE.match(line))]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
