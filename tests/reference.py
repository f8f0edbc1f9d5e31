"""Independent references: plain torch and Transformers, with none of the package's arithmetic."""

import itertools

import torch
import torch.nn.functional as F
import transformers

from meshwright.kernels.attention import Spans


def attention_case(dtype=torch.float32, device="cpu"):
    """Whole documents, two of one length, and pieces that see earlier keys."""
    torch.manual_seed(0)
    sizes = [(5, 5), (5, 5), (1, 1), (3, 9), (2, 4), (8, 8)]
    q, k = (
        torch.tensor([0, *itertools.accumulate(side)], dtype=torch.int32) for side in zip(*sizes, strict=True)
    )
    shapes = [(int(q[-1]), 4, 16), (int(k[-1]), 2, 16), (int(k[-1]), 2, 16)]
    inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    return inputs, Spans(q.to(device), k.to(device), 9)


def plain_attention(q, k, v, spans, window, cap=None, sinks=None):
    allowed = torch.zeros(len(q), len(k), dtype=torch.bool, device=q.device)
    for (top, bottom), (left, right) in zip(
        *(itertools.pairwise(b.tolist()) for b in spans[:2]), strict=True
    ):
        for row in range(top, bottom):
            end = right - (bottom - row) + 1
            allowed[row, max(left, end - (window or end)) : end] = True
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    scores = (scores if cap is None else (scores / cap).tanh() * cap).masked_fill(~allowed, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


def saved_model(folder, arch):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**arch), experts_implementation="eager"
    )
    model.save_pretrained(folder)
    return model


def row_loss(model, row, **options):
    """One row by itself, with no padding: the summed loss, its tokens, and the model's outputs."""
    ids = torch.tensor(row["input_ids"])
    targets = torch.tensor(row.get("labels", row["input_ids"]))[1:]
    outputs = model(ids[None], use_cache=False, **options)
    return (
        F.cross_entropy(outputs.logits[0, :-1], targets, reduction="sum"),
        int((targets != -100).sum()),
        outputs,
    )


def plain_training(model, batches, lr, max_norm, row_loss=row_loss):
    """AdamW at a constant rate, clipped by a float64 norm. Returns each step's loss and norm."""
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": 0.1},
        {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, steps = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95)), []
    for rows in batches:
        sums, counts, _ = zip(*(row_loss(model, row) for row in rows), strict=True)
        loss = sum(sums) / sum(counts)
        loss.backward()
        norm = sum(w.grad.double().square().sum() for w in weights).sqrt().item()
        for weight in weights:
            weight.grad *= min(1.0, max_norm / (norm + 1e-6))
        optimizer.step()
        optimizer.zero_grad()
        steps += [loss.item(), norm]
    return steps
