"""What must see whole documents: layers that mix tokens outside attention, and some kinds of RoPE."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.kernels.attention import Spans
from meshwright.models.transformers.attention import Documents
from meshwright.models.transformers.call import Call, Calls, first_tensor, map_arguments
from meshwright.parallel.collectives import gather_over


def mix_by_document(mixer: nn.Module, calls: Calls) -> None:
    """Run a recurrent or convolutional layer on each document. Under cp every rank computes all of them."""
    forward = mixer.forward

    @torch.compiler.disable  # Each length would be another graph.
    def run(*args: Any, whole_call: Call | None, **kwargs: Any) -> Any:
        if whole_call is None:
            return forward(*args, **kwargs)
        stream, cp = whole_call.stream, whole_call.mesh.cp
        lengths = stream.lengths.tolist() or [1]  # Padding alone still runs the layer and its collectives.
        places = stream.indices.places if len(stream.lengths) else stream.upload(np.zeros(1, np.int64))

        def split(value: Any) -> Any:
            if isinstance(value, Documents):
                return (_one_document(value, length, whole_call) for length in lengths)
            if isinstance(value, Tensor) and value.shape[:2] == whole_call.shape:
                return iter(gather_over(value[0], cp).index_select(0, places)[None].split(lengths, 1))
            return itertools.repeat(value)

        parts = map_arguments(split, args, kwargs)
        outputs = [forward(*some, **more) for some, more in (map_arguments(next, *parts) for _ in lengths)]
        whole = torch.cat([first_tensor(output)[0] for output in outputs])
        mine = whole.index_select(0, stream.upload(stream.share.tokens))
        mine = F.pad(mine, (0, 0) * (mine.ndim - 1) + (0, stream.size - len(mine)))[None]
        return mine if isinstance(outputs[0], Tensor) else (mine, *outputs[0][1:])

    mixer.forward = run
    mixer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"whole_call": calls.current}), with_kwargs=True
    )


def _one_document(documents: Documents, length: int, call: Call) -> Documents:
    bounds = np.array([0, length], np.int32)
    spans, host_spans = (Spans(t, t, length) for t in (call.stream.upload(bounds), torch.from_numpy(bounds)))
    return documents._replace(spans=spans, host_spans=host_spans, keys=None)


def rope_thresholds(module: nn.Module) -> Iterator[int]:
    """The lengths past which a rotary embedding takes other frequencies for all of its input."""
    if hasattr(module, "rope_type"):
        config: Any = module.config
        tables = [table for table in config.rope_parameters.values() if isinstance(table, dict)]
        for table in tables or [config.rope_parameters]:
            if table.get("rope_type") == "dynamic":
                yield config.max_position_embeddings
            elif table.get("rope_type") == "longrope":
                yield table["original_max_position_embeddings"]


def rotate_by_document(rotary: nn.Module, calls: Calls) -> None:
    """Give each document the frequencies that it would get alone, whatever else its micro-batch holds."""
    forward, threshold = rotary.forward, min(rope_thresholds(rotary))

    def run(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (call := calls.current) is None:
            return forward(x, position_ids, *args, **kwargs)
        lengths = call.stream.lengths
        by_token = call.by_input(np.where(lengths > threshold, lengths, 1).repeat(lengths), 1)
        totals: Any = (0, 0)
        for length in np.unique(by_token).tolist():
            is_mine = call.stream.upload(by_token == length)
            # The module goes by the highest position. Position 0 makes it forget the last call's.
            positions = F.pad(position_ids * is_mine, (0, 1), value=length - 1)
            forward(x, positions[..., :1] * 0, *args, **kwargs)
            for name, first in list(rotary.named_buffers()):  # In Transformers 5.6 it never forgets.
                if name.endswith("original_inv_freq"):
                    setattr(rotary, name.replace("original_", ""), first.clone())
            parts = forward(x, positions, *args, **kwargs)
            totals = tuple(
                t + part[:, :-1] * is_mine[..., None] for t, part in zip(totals, parts, strict=True)
            )
        return totals

    rotary.forward = run
