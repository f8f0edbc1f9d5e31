"""A frozen copy of the model as the run began, split like the one that is trained."""

from dataclasses import replace

from meshwright.checkpoint.store import find_checkpoint
from meshwright.runtime.session import Runtime
from meshwright.train.assemble import Model, build_model, fill_model
from meshwright.train.resolve import Resolved
from meshwright.train.state import read_weights


def build_reference(resolved: Resolved, runtime: Runtime) -> Model:
    """A collective call. Its weights come from where the run's first did, so no checkpoint holds them."""
    config = resolved.config.replace(optimizer={"fp32_main_params": False})
    model, have = build_model(replace(resolved, config=config), runtime), set[str]()
    if (branch := config.checkpoint.branch_from) is not None:
        with runtime.together():
            have = read_weights(model, find_checkpoint(branch), exact=False)
    fill_model(model, config.train.seed, runtime, have)
    return model
