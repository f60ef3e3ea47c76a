"""Holds a run's folder for one job, and records how that job began and ended."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .. import storage
from ..config.recipes import stored_config
from ..config.schema import Config
from ..errors import Stopped
from ..storage import lease
from .logs import reason
from .reporting import showing_notes
from .resuming import Given, remember
from .rewinding import rewind, set_aside_damaged
from .run import FORMAT, Run
from .version import code_version

Follower = Callable[[Run, Config], AbstractContextManager[None]]


@contextmanager
def claimed(run: Run, config: Config, given: Given, inputs: dict[str, Any], follower: Follower) -> Iterator[None]:
    """`inputs` are what a later job needs to resume without them. The `follower` lasts until the end is recorded."""
    with lease.leased(run.root), showing_notes(run):
        run.check(config)
        set_aside_damaged(run)
        step = run.latest_step()
        rewind(run, not storage.is_file(run.config_path) or stored_config(run.config_path).changes != config.changes)
        facts = run.facts() if storage.is_file(run.marker) else {}
        if step is None:  # until there is a checkpoint, any config may have the folder, as a new run
            facts = {"id": uuid.uuid4().hex, "attempt": facts.get("attempt", 0)}
        facts.pop("reason", None)
        facts |= {"format": FORMAT, "code": code_version(), "status": "RUNNING"}
        facts["inputs"] = facts.get("inputs", {}) | inputs
        facts["jobs"] = [*facts.get("jobs", ()), {"began": time.time(), "from": step}]
        storage.write_json(run.marker, facts)
        run.write_config(config)
        remember(run, given, fresh=step is None)
        run.ask_to_stop(False)
        with follower(run, config):
            try:
                yield
            except BaseException as error:
                run.end("KILLED" if isinstance(error, KeyboardInterrupt | Stopped) else "FAILED", reason(error))
                raise
            run.end("FINISHED")
