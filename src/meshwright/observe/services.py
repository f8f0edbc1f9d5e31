"""The trackers for TensorBoard, Weights & Biases and MLflow. Each imports its library when it starts."""

import importlib.util
import json
import math
import os
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from meshwright.config import Config
from meshwright.errors import InputError
from meshwright.observe.trackers import RunIdTracker, Tracker

_MLFLOW_BATCH_SEC = 1.0  # Steps can be shorter than a request, so each request takes the lines of this long.
_MLFLOW_TAG = "meshwright.run"


class TensorBoard(Tracker):
    def start(self, config: Config, hyperparameters: Mapping[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what a crashed job logged after its last checkpoint.
        self._writer = SummaryWriter(str(Path(config.run.dir, "tensorboard")), purge_step=step and step + 1)
        self._writer.add_text("hyperparameters", f"```\n{json.dumps(hyperparameters, indent=1)}\n```", step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def log_samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        for number, sample in enumerate(samples, 1):  # Indented, so that it is not read as Markdown.
            lines = "\n\n".join(sample).splitlines()
            self._writer.add_text(f"samples/{number}", "\n".join(f"    {line}" for line in lines), step)

    def state_dict(self) -> dict[str, Any]:
        self._writer.flush()  # A resume will not log these steps again.
        return {}

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases(RunIdTracker):
    def __init__(self) -> None:
        # The id is chosen here, so that a checkpoint has it before the service has answered.
        self._id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self._is_resumed = False

    def run_id(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id, self._is_resumed = state["id"], True

    def start(self, config: Config, hyperparameters: Mapping[str, Any], step: int) -> None:
        import wandb

        self._run = wandb.init(
            id=self._id,
            resume="allow" if self._is_resumed else None,
            project=config.log.project,
            name=_name(config),
            dir=config.run.dir,
            config=dict(hyperparameters),
            reinit="create_new",
            settings=wandb.Settings(console="off"),  # Its capture of stdout breaks the progress bar.
        )
        self._id, self._first = self._run.id, self._run.step

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if step >= self._first:  # It refuses steps that a crashed job has logged already.
            self._run.log(dict(metrics), step=step, commit=True)

    def log_samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        import wandb

        if step >= self._first:
            table = wandb.Table(columns=["prompt", "text"], data=list(map(list, samples)))
            self._run.log({"samples": table}, step=step, commit=False)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MLflow(RunIdTracker):
    def __init__(self) -> None:
        # The server chooses the id. A checkpoint that is saved before it answers finds the run by this tag.
        self._id: str | None = None
        self._tag = uuid.uuid4().hex
        self._pending: list[Any] = []
        self._sent_at = -math.inf

    def run_id(self) -> dict[str, Any]:
        return {"id": self._id, "tag": self._tag}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id, self._tag = state["id"], state.get("tag", self._tag)

    def start(self, config: Config, hyperparameters: Mapping[str, Any], step: int) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        # Leaving `start_run` and `set_experiment` alone keeps a run of the user's own out of our way.
        self._client = client = mlflow.MlflowClient()
        if self._id is None:
            project = config.log.project or "Default"
            found = client.get_experiment_by_name(project)
            experiment = found.experiment_id if found else client.create_experiment(project)
            runs = client.search_runs([experiment], f"tags.`{_MLFLOW_TAG}` = '{self._tag}'") if step else []
            tags = {_MLFLOW_TAG: self._tag}
            run = runs[0] if runs else client.create_run(experiment, tags=tags, run_name=_name(config))
            self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        # A parameter cannot change, so what a resume changes, such as the layout, becomes a tag.
        old = client.get_run(self._id).data.params
        new = {_mlflow_key(key): str(value) for key, value in hyperparameters.items()}
        client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in new.items() if key not in old],
            tags=[RunTag(key, value) for key, value in new.items() if old.get(key, value) != value],
            synchronous=True,
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._pending += [Metric(_mlflow_key(name), value, now, step) for name, value in metrics.items()]
        if time.monotonic() - self._sent_at >= _MLFLOW_BATCH_SEC:
            self._send()

    def log_samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        rows = [{"prompt": prompt, "text": text} for prompt, text in samples]
        self._client.log_text(self._id, json.dumps(rows, indent=1), f"samples/step-{step:06}.json")

    def state_dict(self) -> dict[str, Any]:
        self._send()  # A resume will not log these steps again.
        return super().state_dict()

    def close(self, failed: bool) -> None:
        try:
            self._send()
        finally:
            self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    def _send(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            # MLflow's own background queue has no bound, and keeps the process from exiting while it retries.
            self._client.log_batch(self._id, pending, synchronous=True)
            self._sent_at = time.monotonic()


def named_trackers(config: Config) -> list[Tracker]:
    """Create the trackers that `log.trackers` names, without starting them."""
    classes = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
    for name in config.log.trackers:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"log.trackers has {name!r}, which needs: pip install 'meshwright[{name}]'.")
    return [classes[name]() for name in dict.fromkeys(config.log.trackers)]


def _name(config: Config) -> str:
    return config.log.name or Path(config.run.dir).name


def _mlflow_key(name: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", name)
