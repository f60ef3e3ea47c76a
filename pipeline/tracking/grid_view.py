"""A saved view in MLflow that pages through a run's grids.

MLflow's own chart on a run's page prints every parameter above the image, and only a saved view can turn that off.
"""

import json
from typing import Any

IMAGE_KEY = "samples"


def view_link(info: Any) -> str:
    query = f"workflowType=machine_learning&compareRunsMode=CHART&viewStateShareKey={info.run_id}"
    return f"#/experiments/{info.experiment_id}/runs?{query}"


def save_view(client: Any, info: Any, step: int) -> None:
    """The view opens at `step`."""
    chart = {"type": "IMAGE", "imageKeys": [IMAGE_KEY], "step": step, "showRunParams": False, "uuid": "chart"}
    section = {"uuid": "grids", "name": "Grids", "display": True, "columns": 1, "cardHeight": 420}
    view = {
        "searchFilter": f"attributes.run_id = '{info.run_id}'",
        "compareRunCharts": [chart | {"metricSectionId": "grids"}],
        "compareRunSections": [section],
        "isAccordionReordered": True,
        "runListHidden": True,
    }
    client.set_experiment_tag(info.experiment_id, f"mlflow.sharedViewState.{info.run_id}", json.dumps(view))
