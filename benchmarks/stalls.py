"""How long a warm save stalls training, on disk and in a store: `python -m benchmarks.stalls URL`."""

import argparse
import statistics
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

from meshwright import Callback, Config, Trainer
from meshwright.observe.history import read_history
from meshwright.runtime.urls import Url

MODEL = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
STEPS = 8


class Pause(Callback):
    """Gives each write time to end, as the steps between the saves of a real job do."""

    def on_step(self, trainer: Trainer, metrics: Any) -> None:
        time.sleep(1.5)


def stall(store: str | None) -> float:
    """The median of the seconds that the loop spends on a save, without the first."""
    with tempfile.TemporaryDirectory() as folder:
        config = Config.model_validate(
            {
                "run": {"dir": folder},
                "model": {"config": MODEL | {"num_attention_heads": 4, "vocab_size": 257}},
                "data": {"train": {"path": __file__, "format": "text"}, "seq_len": 64},
                "train": {"steps": STEPS, "global_batch_size": 2},
                "checkpoint": {"every": 1, "dir": store},
            }
        )
        with Trainer(config, callbacks=[Pause()]) as trainer:
            trainer.fit()
        return statistics.median(line["time/checkpoint"] for line in list(read_history(Path(folder)))[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="a prefix to write under")
    prefix = Url(parser.parse_args().url) / uuid.uuid4().hex
    rounds = [(stall(None), stall(str(prefix / str(number)))) for number in range(3)]
    prefix.remove()
    for name, seconds in zip(("disk", "store"), zip(*rounds, strict=True), strict=True):
        print(f"{name:6}", ", ".join(f"{1000 * value:.1f} ms" for value in seconds))


if __name__ == "__main__":
    main()
