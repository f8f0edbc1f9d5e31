"""The trackers for TensorBoard, Weights & Biases and MLflow. Each imports its library when it starts."""

import importlib.util
import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.config import Config
from meshwright.errors import InputError
from meshwright.observe.trackers import Tracker


class TensorBoard(Tracker):
    def start(self, config: Config, hyperparameters: Mapping[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what a crashed job logged after its last checkpoint.
        self._writer = SummaryWriter(str(Path(config.run.dir, "tensorboard")), purge_step=step + 1)
        self._writer.add_text("hyperparameters", f"```\n{json.dumps(hyperparameters, indent=1)}\n```", step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def state_dict(self) -> dict[str, Any]:
        self._writer.flush()  # A resume will not log these steps again.
        return {}

    def close(self, failed: bool) -> None:
        self._writer.close()


class _WithRunId(Tracker):
    _id: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id = state["id"]


class WeightsAndBiases(_WithRunId):
    def start(self, config: Config, hyperparameters: Mapping[str, Any], step: int) -> None:
        import wandb

        self._run = wandb.init(
            id=self._id,
            resume="allow" if self._id else None,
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

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MLflow(_WithRunId):
    def start(self, config: Config, hyperparameters: Mapping[str, Any], step: int) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        # Leaving `start_run` and `set_experiment` alone keeps a run of the user's own out of our way.
        self._pending: list[Any] = []
        self._client = client = mlflow.MlflowClient()
        if self._id is None:
            project = config.log.project or "Default"
            found = client.get_experiment_by_name(project)
            experiment = found.experiment_id if found else client.create_experiment(project)
            self._id = client.create_run(experiment, run_name=_name(config)).info.run_id
        client.update_run(self._id, "RUNNING")
        # A parameter cannot change, so what a resume changes, such as the layout, becomes a tag.
        old = client.get_run(self._id).data.params
        new = {_mlflow_key(key): str(value) for key, value in hyperparameters.items()}
        client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in new.items() if key not in old],
            tags=[RunTag(key, value) for key, value in new.items() if old.get(key, value) != value],
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        batch = [Metric(_mlflow_key(name), value, now, step) for name, value in metrics.items()]
        self._pending.append(self._client.log_batch(self._id, batch, synchronous=False))

    def state_dict(self) -> dict[str, Any]:
        self._drain()  # A resume will not log these steps again.
        return super().state_dict()

    def close(self, failed: bool) -> None:
        try:
            self._drain()
        finally:
            self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    def _drain(self) -> None:
        pending, self._pending = self._pending, []
        for operation in pending:
            operation.wait()


def named_trackers(config: Config) -> list[Tracker]:
    """Those of `log.trackers`, not yet started."""
    classes = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
    for name in config.log.trackers:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"log.trackers has {name!r}, which needs: pip install 'meshwright[{name}]'.")
    return [classes[name]() for name in dict.fromkeys(config.log.trackers)]


def _name(config: Config) -> str:
    return config.log.name or Path(config.run.dir).name


def _mlflow_key(name: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", name)
