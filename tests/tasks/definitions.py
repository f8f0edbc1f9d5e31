"""The post-training losses in plain Transformers, one row at a time, with none of the package's code."""

import random

import torch
import torch.nn.functional as F
import transformers
from torch.func import functional_call


def rows_for(task, count=7, seed=0):
    """Rows of ids. Prompts and answers are of uneven length, and some answers begin alike."""
    draw = random.Random(seed)

    def ids(least, most):
        return draw.choices(range(1, 257), k=draw.randint(least, most))

    rows = []
    for index in range(count):
        prompt, start = ids(1, 12), ids(0, 2)
        if task == "distill":
            rows.append(
                {"input_ids": prompt + (answer := ids(1, 9)), "labels": [-100] * len(prompt) + answer}
            )
        elif task == "kto":
            rows.append({"prompt_ids": prompt, "completion_ids": ids(1, 9), "label": index % 3 > 0})
        else:
            pair = {"prompt_ids": prompt, "chosen_ids": start + ids(1, 9), "rejected_ids": start + ids(1, 9)}
            rows.append(pair | ({"margin": draw.random()} if task == "reward" else {}))
    return rows


def load(folder, scores=False):
    kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
    options = {"num_labels": 1} if scores else {}
    return kind.from_pretrained(folder, experts_implementation="eager", **options).eval()


def with_weights(model, leaves, scale):
    """The model as a function of the `leaves`, which may hold adapters, and experts in two halves."""
    weights = {name: leaf for name, leaf in leaves.items() if "lora_" not in name}
    for name in leaves:
        if name.endswith("lora_A.weight"):
            base, delta = name.replace("lora_A.", ""), leaves[name.replace("lora_A", "lora_B")] @ leaves[name]
            weights[base] = weights[base] + scale * (delta.T if ".c_" in name else delta)
        if name.endswith("experts.gate_proj"):
            halves = weights.pop(name), weights.pop(name.replace("gate_proj", "up_proj"))
            weights[name.replace("gate_proj", "gate_up_proj")] = torch.cat(halves, 1)
    return lambda ids: functional_call(model, weights, (ids,), {"use_cache": False})


def log_prob(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(answer), reduction="sum")


def log_ratio(model, frozen, prompt, answer):
    return log_prob(model, prompt, answer) - log_prob(frozen, prompt, answer).detach()


def dpo(model, frozen, rows, beta=0.1, loss="sigmoid", language_weight=0):
    total = 0
    for row in rows:
        c, r = (
            log_ratio(model, frozen, row["prompt_ids"], row[key]) for key in ("chosen_ids", "rejected_ids")
        )
        if loss == "ipo":
            total += (c / len(row["chosen_ids"]) - r / len(row["rejected_ids"]) - 1 / (2 * beta)) ** 2
        else:
            total += F.relu(1 - beta * (c - r)) if loss == "hinge" else -torch.sigmoid(beta * (c - r)).log()
    likelihood = sum(log_prob(model, row["prompt_ids"], row["chosen_ids"]) for row in rows)
    return total / len(rows) - language_weight * likelihood / sum(len(row["chosen_ids"]) for row in rows)


def kl_estimate(model, frozen, rows):
    pairs = zip(rows, rows[1:] + rows[:1], strict=True)
    return sum(log_ratio(model, frozen, a["prompt_ids"], b["completion_ids"]) for a, b in pairs) / len(rows)


def kto(model, frozen, rows, beta=0.1, desirable_weight=1, undesirable_weight=1):
    k, total = kl_estimate(model, frozen, rows).detach().clamp(min=0), 0
    for row in rows:
        q = log_ratio(model, frozen, row["prompt_ids"], row["completion_ids"])
        if row["label"]:
            total += desirable_weight * (1 - torch.sigmoid(beta * (q - k)))
        else:
            total += undesirable_weight * (1 - torch.sigmoid(beta * (k - q)))
    return total / len(rows)


def reward(model, _, rows):
    total = 0
    for row in rows:
        c, r = (
            model(torch.tensor([row["prompt_ids"] + row[k]])).logits for k in ("chosen_ids", "rejected_ids")
        )
        total += -torch.sigmoid(c - r - row.get("margin", 0)).log().sum()
    return total / len(rows)


def distill(model, teacher, rows, divergence="forward", temperature=1, language_weight=0):
    def kl(p, q):
        return (p * (p / q).log()).sum()

    total = count = 0
    for row in rows:
        ids, targets = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:])
        ours, theirs = (m(ids).logits[0, :-1][targets != -100].double() for m in (model, teacher))
        size = min(ours.shape[1], theirs.shape[1])
        s, t = ((logits[:, :size] / temperature).softmax(1) for logits in (ours, theirs.detach()))
        jsd = (kl(s, (s + t) / 2) + kl(t, (s + t) / 2)) / 2
        total += {"forward": kl(t, s), "reverse": kl(s, t), "jsd": jsd}[divergence]
        total += language_weight * F.cross_entropy(ours, targets[targets != -100], reduction="sum")
        count += len(ours)
    return total / count


LOSSES = {"dpo": dpo, "kto": kto, "reward": reward, "distill": distill}
