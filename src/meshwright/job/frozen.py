"""A frozen copy of the model as the run began, split like the one that is trained."""

from dataclasses import replace

from meshwright.checkpoint.store import find_checkpoint
from meshwright.job.build import Model, build_model, without_masters
from meshwright.job.fill import fill_rest, read_weights
from meshwright.job.resolve import Resolved
from meshwright.runtime.session import Runtime


def build_reference(resolved: Resolved, runtime: Runtime) -> tuple[Model, str | None]:
    """Build the reference model with the run's initial weights, so that it is never saved. A collective call.

    If the run is a branch, also describe its checkpoint, so that a resume can insist on the same one.
    """
    config, have, checkpoint, origin = resolved.config, set[str](), None, None
    model = build_model(replace(resolved, config=without_masters(config)), runtime)
    if config.checkpoint.branch_from is not None:
        checkpoint = find_checkpoint(config.checkpoint.branch_from, runtime)
        origin = f"step {checkpoint.step}, saved at {checkpoint.run.time}"
        with runtime.raise_on_all_ranks():
            have = read_weights(model, checkpoint, exact=False)
    fill_rest(model, config.train.seed, runtime, have, checkpoint)
    return model, origin
