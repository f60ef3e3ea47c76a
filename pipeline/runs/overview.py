"""Verifies a run's checkpoints, and says where the run stands."""

from collections.abc import Iterator

from ..config.recipes import stored_config
from ..errors import Damaged, TigerError
from .advice import advice
from .checkpoint import Checkpoint
from .run import LogFollower, Run
from .scores import Series, all_series, in_use
from .timeline import timeline


def inspect_run(run: Run) -> Iterator[str]:
    """The report's lines. Damage is an error, after them."""
    config, steps = stored_config(run.config_path), list(filter(run.has_checkpoint, run.numbers("checkpoints")))
    yield f"Run         {run.root}, {(state := run.state())}"
    if why := run.facts().get("reason"):
        yield "Reason      " + why.replace("\n", "\n            ")
    yield f"Checkpoints {', '.join(map(str, steps)) or 'none'}, of {config.train.steps} steps"
    for record in (records := LogFollower(run).new_records())[-1:]:
        shown = ("step", "loss/d", "loss/g", "loss/clip_cosine", "speed/pictures_per_second")
        yield f"Last logged {_figures({key: record[key] for key in shown if key in record})}"
    for series in (scored := all_series(run)):
        yield from score_lines(series)
    for text in advice(run, config, state, records, in_use(scored)):
        yield "Next        " + text.replace("\n", "\n              ")
    for event in timeline(run.facts(), config, {number: run.read_note(number) for number in run.numbers("notes")}):
        yield f"Note        {event}"
    faults = []
    for step in steps:
        try:
            Checkpoint(run.checkpoint_path(step)).verify()
        except Damaged as error:
            if run.has_checkpoint(step):  # a live run removes old ones
                faults.append(str(error))
    if faults:
        raise TigerError("\n".join(faults))
    yield "Verified    every checkpoint's checksums"


def score_lines(series: Series) -> Iterator[str]:
    for step, result in series.results.items():
        samples = {"samples": count} if (count := result.get("protocol", {}).get("samples")) else {}
        yield f"Scores {series.number:<4} step {step}  {_figures(result['scores'] | samples | result.get('cost', {}))}"


def _figures(values: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value}" if isinstance(value, int) else f"{name} {value:.4g}" for name, value in values.items()
    )
