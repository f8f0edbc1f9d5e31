"""The summary that opens a run's log, and each step's metrics with its speed."""

import logging
import math
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from meshwright.config import Config, dump_config
from meshwright.data.corpus.corpus import Samples
from meshwright.data.progress import printable
from meshwright.errors import RunError
from meshwright.kernels.choose import peak_flops
from meshwright.observe.console import StepDisplay, show_evaluation
from meshwright.observe.events import Event, Kind, record_event
from meshwright.observe.history import History
from meshwright.observe.samples import Sample, record_samples
from meshwright.observe.trackers import Trackers
from meshwright.runtime.device import peak_memory
from meshwright.runtime.disk import write_atomically
from meshwright.step.engine import Engine, merged
from meshwright.train.rollback import Rollback

logger = logging.getLogger(__name__)
_UNITS = {"documents": "document", "pairs": "pair", "labelled": "row"}


def log_opening(engine: Engine) -> None:
    runtime, model, config = engine.runtime, engine.model, engine.config
    hosts = Counter(runtime.all_gather_objects(socket.gethostname()))
    places = ", ".join(f"{host} ({ranks})" for host, ranks in list(hosts.items())[:8])
    if len(hosts) > 8:
        places += ", ..."
    sizes = {name: math.prod(shape) for name, shape in model.shapes.items()}
    total, trained = sum(sizes.values()), sum(sizes[name] for name in model.trained)
    source = "@".join(filter(None, [config.model.source, config.model.revision]))
    origin = f" from {source}" if source else ""
    partly_trained = f", {trained:,} trained" if trained < total else ""
    dtype, compiled = str(runtime.dtype).removeprefix("torch."), ", compiled" if model.compiled else ""
    size, corpus = config.train.global_batch_size, engine.resolved.datasets.corpus
    size = min(size, engine.resolved.total_samples or size)
    kind = engine.task.traits.rows
    step = f"{size} {_UNITS[kind]}s" if kind != "documents" else f"{size} sequences"
    if corpus is not None:
        shares = [(size * w / len(s), s.stats) for s, w in zip(corpus.train, corpus.weights, strict=True)]
        documents = sum(share * stats.documents for share, stats in shares)
        tokens = sum(share * stats.tokens for share, stats in shares)
        step += f" of {config.data.seq_len}: {documents:.3g} documents and" if kind == "documents" else ":"
        step += f" {tokens:,.0f} tokens on average"
    steps = engine.resolved.total_steps
    lines = {
        "job": f"{config.run.dir}, {steps:,} step{'s' * (steps != 1)}",
        "model": f"{model.provider.describe()}{origin}: {total:,} parameters{partly_trained}",
        **({} if config.task.name == "language" else {"task": _describe_task(config)}),
        "hosts": f"{runtime.world_size} × {runtime.device.type} on {places}",
        "layout": f"{runtime.layout.describe()}; {dtype}{compiled}",
        "a step": f"{step}; {engine.plan.count} × {engine.plan.rows} on each rank",
    }
    for companion in engine.resolved.companions.values():
        origin = "@".join(filter(None, [companion.source.name, companion.source.revision]))
        lines[companion.name] = f"{companion.provider.describe()} from {origin}"
    for name, text in lines.items():
        logger.info("%-7s %s", name, text)
    for note in engine.resolved.language.notes(runtime.layout) if engine.resolved.language else ():
        logger.warning("%s", note)
    _warn_of_idle_settings(config, engine.resolved.total_steps)
    if corpus is not None:
        _log_data("train", corpus.train, _UNITS[kind])
        _log_data("eval", corpus.eval.values(), _UNITS[kind])


def _describe_task(config: Config) -> str:
    settings = config.task.model_dump(exclude={"name", "reference", "teacher", "revision"}, exclude_none=True)
    return ", ".join([config.task.name, *(f"{key} {value}" for key, value in settings.items())])


def _log_data(use: str, sets: Iterable[Samples], unit: str) -> None:
    for sequences in sets:
        stats = sequences.stats
        documents = f"1 {unit}" if stats.documents == 1 else f"{stats.documents:,} {unit}s"
        logger.info("%-7s %s: %s, %s tokens", use, sequences.name, documents, f"{stats.tokens:,}")
        if stats.truncated or stats.dropped:
            equal = f", {stats.equal} of them for equal answers" if stats.equal else ""
            logger.warning(
                "%s: %d rows are truncated and %d dropped%s.",
                sequences.name,
                stats.truncated,
                stats.dropped,
                equal,
            )


def _warn_of_idle_settings(config: Config, total_steps: int) -> None:
    """Warn of settings that have no effect. One job file serves many layouts, so they are not refused."""
    layout = config.distributed
    by_degree = {
        "pp": {"pp_schedule", "pp_split", "pp_stages_per_rank"},
        "tp": {"sequence_parallel", "loss_parallel"},
    }
    for degree, keys in by_degree.items():
        if getattr(layout, degree) == 1:
            for key in layout.model_dump(include=keys, exclude_defaults=True):
                logger.warning("distributed.%s has no effect, since %s is 1.", key, degree)
    if (warmup := config.schedule.warmup(total_steps)) > total_steps:
        logger.warning(
            "schedule.warmup_steps=%d is longer than the run, which never reaches its peak rate.", warmup
        )


class Reporter:
    """Times a step's phases and writes its line. Only the main rank writes, but every rank may call."""

    def __init__(self, engine: Engine, last_step: int, trackers: Trackers, parent: str = "") -> None:
        """`parent` is the checkpoint that a branch starts from."""
        self.trackers, self._parent = trackers, parent
        self._engine, self._last_step, self._dir = engine, last_step, Path(engine.config.run.dir)
        self._history: History | None = None
        self._display: StepDisplay | None = None
        self._resources = ExitStack()
        self._seconds: dict[str, float] = defaultdict(float, checkpoint=0.0)

    def __enter__(self) -> Self:
        engine, runtime = self._engine, self._engine.runtime
        self._peak = runtime.all_reduce(peak_flops(runtime.device, runtime.dtype), "sum")
        with runtime.raise_on_all_ranks(), self._writing():
            if runtime.is_main_process:
                write_atomically(self._dir / "config.toml", dump_config(engine.config).encode())
                self.note("start", self._parent, engine.resolved.total_steps)
                self._history = History(self._dir, engine.progress.step)
                self._resources.callback(self._history.close)
                self.trackers.start(engine.config, engine.progress.step)
                self._resources.push(
                    lambda kind, *_: self.trackers.close(failed=kind not in (None, Rollback))
                )
                self._display = StepDisplay(engine.progress.step, self._last_step)
                self._resources.callback(self._display.close)
        self._tokens, self._clock = engine.progress.tokens, time.perf_counter()
        return self

    def __exit__(self, *error: Any) -> None:
        self._resources.__exit__(*error)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - start

    def write(self, record: dict[str, Any]) -> dict[str, Any]:
        """Add the speed to a step's metrics, write them and return them. Evaluation's time does not count."""
        now, tokens = time.perf_counter(), record["tokens"] - self._tokens
        seconds = now - self._clock - self._seconds.get("evaluation", 0)
        flops = self._engine.model.flops_per_token + self._engine.passes.flops_per_token
        speed = {
            "tokens_per_s": tokens / seconds,
            "mfu": tokens / seconds * flops / self._peak,
            "memory_bytes": peak_memory(self._engine.runtime.device),
            "time/step": seconds,
            **{f"time/{phase}": round(spent, 6) for phase, spent in self._seconds.items()},
        }
        self._tokens, self._clock, self._seconds = record["tokens"], now, defaultdict(float, checkpoint=0.0)
        record = merged(speed, record)
        record = {key: record[key] for key in ("step", "loss")} | record
        if self._history is not None and self._display is not None:
            with self._writing():
                self._history.append(record)
            self.trackers.log(record)
            self._display.show(record)
        return record

    def write_baseline(self, evaluated: dict[str, float]) -> None:
        """Write the evaluation before the first step, whose time does not count for that step."""
        if self._history is not None:
            with self._writing():
                self._history.append(record := {"step": 0, **evaluated})
            self.trackers.log(record)
            show_evaluation(record)
        self._clock, self._seconds = time.perf_counter(), defaultdict(float, checkpoint=0.0)

    def write_samples(self, step: int, samples: list[Sample]) -> None:
        if self._history is not None:
            record_samples(self._dir, step, samples)
            self.trackers.log_samples(step, samples)
            for prompt, text in samples:
                logger.info("%s", printable(f"step {step}  {prompt!r} -> {text!r}"))

    def note(self, kind: Kind, text: str = "", total_steps: int | None = None) -> None:
        """Record an event at the step that the run is at."""
        step, runtime = self._engine.progress.step, self._engine.runtime
        if runtime.is_main_process:
            record_event(self._dir, Event(kind, step, runtime.layout.describe(), text, total_steps))

    def sync(self) -> None:
        if self._history is not None:
            with self._writing():
                self._history.sync()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write in {self._dir}: {error.strerror}.") from None
