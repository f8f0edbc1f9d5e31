"""Direct preference optimisation (arXiv:2305.18290) of the built-in decoder, in any layout.

The preferred answer counts on from the prompt, and the other is random. To tune a pretrained model, give
`model.source` and your own pairs.

meshwright train examples/dpo.toml --nproc 2
"""

import torch
import torch.nn.functional as F

import meshwright as mw

VOCABULARY, PROMPT, ANSWER = 32, 3, 5


def pair():
    chosen = (torch.randint(VOCABULARY, ()) + torch.arange(PROMPT + ANSWER)) % VOCABULARY
    rejected = torch.cat([chosen[:PROMPT], torch.randint(VOCABULARY, (ANSWER,))])
    ids = torch.stack([chosen, rejected])  # One sample is both, so that no micro-batch parts them.
    targets = torch.full_like(ids, -100)
    targets[:, PROMPT - 1 : -1] = ids[:, PROMPT:]
    return {"input_ids": ids, "targets": targets}


def data():
    return mw.Data(train=[pair() for _ in range(500)], eval=[pair() for _ in range(50)])


class Preferences(mw.Task):
    beta = 0.1

    def inputs(self, batch, context):
        # The decoder reads ids on the host, to work out which tokens it must compute.
        rows = {key: pairs.flatten(0, 1).numpy() for key, pairs in context.host.items()}
        return rows | {"output": "logprobs"}

    def reference(self, outputs, batch, context):
        """Defining this makes the trainer run a frozen copy of the initial model first."""
        return preference(outputs)

    def loss(self, outputs, batch, context):
        margin = self.beta * (preference(outputs) - context.reference)
        context.metrics["margin"].update(margin)
        context.metrics["wins"].update(margin > 0)
        return -F.logsigmoid(margin)

    def metrics(self):
        return {"margin": mw.Mean(), "wins": mw.Mean()}

    def tokens(self, batch):
        return torch.ones_like(batch["input_ids"]).sum((1, 2))


def preference(outputs):
    """For each pair, log p(chosen) - log p(rejected)."""
    chosen, rejected = outputs["logprobs"].sum(1).view(-1, 2).unbind(1)
    return chosen - rejected
