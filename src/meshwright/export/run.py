"""From a checkpoint to a folder that Transformers or PEFT loads. Tensors stream through, a file at a time."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from meshwright.checkpoint.home import home_of, store_of
from meshwright.checkpoint.store import Checkpoint, find_checkpoint
from meshwright.config import Config
from meshwright.config.export import ExportDtype
from meshwright.errors import InputError, list_names
from meshwright.export.average import earlier_checkpoints, stored_weights
from meshwright.export.choice import check_choice, choose_checkpoint
from meshwright.export.folder import Contents, check_destination, write_folder
from meshwright.export.formats import adapter_format, config_dtype, model_files, needs_merge
from meshwright.export.rounding import Rounding
from meshwright.export.upload import check_url_destination, upload_folder
from meshwright.job.build import whole_model
from meshwright.job.fill import left_out_patterns, require_same_base
from meshwright.job.quantize import as_quantized, frozen_projections
from meshwright.job.resolve import Resolved
from meshwright.job.stored import reopen
from meshwright.models.lora.merge import merge_adapters
from meshwright.models.lora.names import initialize_adapter, is_adapter
from meshwright.models.lora.peft import PeftTensor, converted
from meshwright.observe.console import logging_to
from meshwright.runtime.fit import check_fit
from meshwright.runtime.session import Runtime, alone_on_cpu
from meshwright.runtime.shards import Box, Shard
from meshwright.runtime.urls import Location, locate
from meshwright.weights.files import size_of, split_into_files
from meshwright.weights.index import INDEX, dequantized_scheme
from meshwright.weights.lazy import LazyTensor
from meshwright.weights.load import saved_shapes
from meshwright.weights.mappers import Chain, Tensors

logger = logging.getLogger(__name__)
MAX_FILE_BYTES = 4 * 10**9
_GENERATION = "generation_config.json"
_NO_BIAS = (
    "Transformers' format has no place for the experts' balancing bias, and routes otherwise without it"
)


def check_export(job: Resolved) -> None:
    """Refuse, before training, a job whose `[export]` would fail after it."""
    config, language = job.config, job.language
    if config.export.dir is None:
        return
    folder, homes = _absolute(config.export.dir), (_absolute(config.run.dir), home_of(config))
    if any(f"{home}/".startswith(f"{folder}/") for home in homes):
        raise InputError(f"export.dir={config.export.dir!r} holds the run; use a folder inside or beside it.")
    _writer(folder)[0](folder, _run_id(config))
    check_choice(config, job.total_steps)
    model = _checked_model(job, config.export.merge)
    if config.model.balancing_bias_rate and _balancing_biases(job, model):
        raise InputError(f"export.dir cannot be used with model.balancing='bias': {_NO_BIAS}.")
    if config.export.merge:
        merge_adapters({name: LazyTensor.of(meta) for name, meta in model.state_dict().items()}, model)
    if config.lora and not config.export.merge:
        _adapter_format(job, model)
        if branch := config.checkpoint.branch_from:
            _check_base_is_source(stored_weights(find_checkpoint(branch, checksums=False)), job, model)
    elif language:
        model_files(config, language, None, torch.float32)


def export_run(
    path: str | Location,
    out_dir: str | Path,
    *,
    dtype: str | None = None,
    merge: bool = False,
    checkpoint: int | str = "last",
    source: str | None = None,
    runtime: Runtime | None = None,
    resolved: Resolved | None = None,
    average: int = 1,
) -> Location:
    """Export a checkpoint, or the one of a run that `checkpoint` chooses, or the mean of `average` up to it.

    With a `runtime` the call is collective. A caller that has resolved the job passes it as `resolved`.
    """
    if dtype not in (None, *get_args(ExportDtype)):
        raise InputError(f"dtype={dtype!r} is not one of {', '.join(get_args(ExportDtype))}.")
    runtime, folder = runtime or alone_on_cpu(), _absolute(out_dir)
    with logging_to(None, runtime.rank):
        chosen = choose_checkpoint(path, checkpoint, runtime)
        logger.info("Exporting %s.", chosen.folder)
        earlier = earlier_checkpoints(chosen, average, runtime)
        rounding = Rounding(getattr(torch, dtype) if dtype else None)
        with runtime.raise_on_all_ranks():
            job = resolved or reopen(str(path), chosen, source)
            contents = _contents(job, chosen, earlier, rounding, merge)
        _writer(folder)[1](folder, contents, {"run": _run_id(job.config), "step": chosen.step}, runtime)
        if (lost := rounding.lost_share(runtime)) > 0.25:
            logger.warning(
                "Rounding moved the weights by %.0f%% of what training moved them, so much of what was "
                "learned may be lost. Export with --dtype float32 (export.dtype in a job)%s.",
                100 * lost,
                ", or keep the adapter unmerged" if merge else "",
            )
        logger.info(
            "Exported %s to %s.", "the adapter" if job.config.lora and not merge else "the model", folder
        )
    return folder


def _writer(folder: Location) -> tuple[Callable[..., None], Callable[..., None]]:
    """The function that checks a destination of this kind, and the one that writes there."""
    return (
        (check_destination, write_folder)
        if isinstance(folder, Path)
        else (check_url_destination, upload_folder)
    )


def _contents(
    job: Resolved, checkpoint: Checkpoint, earlier: list[Checkpoint], rounding: Rounding, merge: bool
) -> Contents:
    config, provider, language = job.config, job.provider, job.language
    model = _checked_model(job, merge)
    require_same_base(provider, checkpoint)
    shapes = saved_shapes(model)
    optional = [] if checkpoint.has_frozen else _frozen(model)
    tensors = check_fit(
        str(checkpoint.folder),
        stored_weights(checkpoint, earlier),
        shapes,
        optional,
        left_out_patterns(provider),
    )
    if moved := [name for name in _balancing_biases(job, model) if tensors.pop(name).whole().any()]:
        raise InputError(f"{_NO_BIAS} ({list_names(moved, 1)}); only model.balancing='bias' has one.")
    tokenizer = job.tokenizer
    if tokenizer and language and language.options.scores:
        tokenizer = tokenizer.with_distinct_padding()
    save_tokenizer = tokenizer.save if tokenizer else lambda folder: None

    if config.lora and not merge:
        settings, wanted = _adapter_format(job, model)
        _check_base_is_source(tensors, job, model)
        if not tensors.keys() >= {tensor.name for tensor in wanted.values()}:
            tensors = _frozen_tensors(job, shapes, tensors, _base(job)) | tensors
        base = _base(job) if config.trained_tokens else {}
        adapter = {
            key: rounding.cast(name, converted(tensors[name], shape, partial(export, base=base)), None)
            for key, (name, shape, export, _) in wanted.items()
        }
        documents: dict[str, Any] = {"adapter_config.json": settings}
        if language and not language.options.scores:  # It names the tokens at which the tuned model stops.
            documents[_GENERATION] = model_files(config, language, tokenizer, torch.float32)[_GENERATION]
        return Contents({"adapter_model.safetensors": adapter}, documents, save_tokenizer)

    base = _base_as_it_was(job, checkpoint)
    if language and language.source and not base:
        if language.left_out:
            language.source.fetch()  # It says why the base cannot be read.
            raise InputError(f"{language.source.name} is not the base of {checkpoint.folder} any more.")
        rounding.dtype = rounding.dtype or config_dtype(language.config)
    unchanged = _frozen_tensors(job, {name: shapes[name] for name in optional}, tensors, base)
    tensors = unchanged | tensors
    if language and language.source and dequantized_scheme(language.source.config):
        rounding.dtype = rounding.dtype or config_dtype(language.config)
    if language and config.model.quantize:  # The adapters were trained on these values.
        tensors |= {name: as_quantized(tensors[name]) for name in frozen_projections(language, model)}
    if config.lora:
        tensors = merge_adapters(tensors, model)
    tensors = {name: rounding.cast(name, tensor, base.get(name)) for name, tensor in tensors.items()}
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += size_of(tensor)
    mapper = provider.mapper() or Chain()
    exported = language.exported_tensors(tensors) if language else mapper.inverse()(tensors)
    files, index = split_into_files(dict(exported), MAX_FILE_BYTES)
    documents = {INDEX: index}
    if language:
        documents |= model_files(config, language, tokenizer, sizes.most_common(1)[0][0])
    # A user's own module may have drawn other frozen weights on each rank; the main rank's were trained on.
    return Contents(files, documents, save_tokenizer, language is not None or not unchanged)


def _checked_model(job: Resolved, merge: bool) -> nn.Module:
    config = job.config
    if merge and config.lora is None:
        raise InputError("There is nothing to merge: the job has no [lora] section.")
    if config.lora and not merge and job.language and job.language.source is None:
        raise needs_merge("a base model that was drawn from the seed")
    return whole_model(config, job.provider, alone_on_cpu())


def _adapter_format(job: Resolved, model: nn.Module) -> tuple[dict[str, Any], dict[str, PeftTensor]]:
    if job.language and job.language.balancing.bias_rate and not _balancing_biases(job, model):
        raise needs_merge("the experts' balancing bias")
    return adapter_format(job.config, job.language, job.tokenizer, model)


def _check_base_is_source(stored: Tensors, job: Resolved, model: nn.Module) -> None:
    """Refuse an adapter whose frozen weights are not the source's, as after a branch from another run."""
    if frozen := [name for name in _frozen(model) if name in stored and not is_adapter(name)]:
        base = _base(job)
        for name in filter(base.__contains__, frozen):
            if not torch.equal(stored[name].whole(), base[name].to(stored[name].dtype).whole()):
                raise needs_merge(f"frozen weights that differ from the source's, such as {name}")


def _frozen_tensors(
    job: Resolved, shapes: dict[str, tuple[int, ...]], stored: Tensors, base: Tensors
) -> dict[str, LazyTensor]:
    """The frozen tensors that the checkpoint leaves out: the source's, or else drawn from the seed again."""

    def make(name: str, box: Box) -> torch.Tensor:
        shard, seed = Shard(name, shapes[name], box.start, torch.zeros(box.size)), job.config.train.seed
        if is_adapter(name):
            initialize_adapter(shard, seed)
        elif name not in job.provider.load([shard], alone_on_cpu()):
            job.provider.initialize(shard, seed)
        return shard.local

    return {
        name: base.get(name) or LazyTensor(shape, torch.float32, partial(make, name))
        for name, shape in shapes.items()
        if name not in stored
    }


def _base(job: Resolved) -> Tensors:
    return job.language.pretrained_tensors() if job.language else {}


def _base_as_it_was(job: Resolved, checkpoint: Checkpoint) -> Tensors:
    """The source's tensors, or none if the checkpoint has every weight and the source is gone or changed."""
    try:
        is_same = checkpoint.trainer and checkpoint.trainer.base == job.provider.identity().get(
            "model.source"
        )
        return _base(job) if is_same else {}
    except InputError:
        if not checkpoint.has_frozen:
            raise
        return {}


def _frozen(model: nn.Module) -> list[str]:
    return [name for name, weight in model.named_parameters() if not weight.requires_grad]


def _balancing_biases(job: Resolved, model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_buffers() if job.language and name.endswith(".balancing_bias")]


def _run_id(config: Config) -> str:
    """A digest of the run's path, since the path itself does not belong in a folder that is published."""
    return hashlib.sha256(os.fsencode(str(store_of(config) or _absolute(config.run.dir)))).hexdigest()[:16]


def _absolute(path: str | Path) -> Location:
    found = locate(path)
    return found.resolve() if isinstance(found, Path) else found
