"""Judging two traces of a job against the promise, and the table that shows it."""

import math
from dataclasses import dataclass, field

TOLERANCE = 1e-4
_NOISE = 1e-7  # float32's resolution. Beside the whole gradient, a smaller one is rounding and nothing else.


@dataclass(frozen=True)
class Difference:
    error: float
    """‖a − b‖"""
    size: float
    """‖b‖, of the one process."""

    @property
    def relative(self) -> float:
        if not math.isfinite(self.error):
            return math.inf
        return self.error / self.size if self.size else math.inf if self.error else 0.0


@dataclass
class Trace:
    """What one run of the job gave. Lists have an entry for each step."""

    weights: dict[str, Difference] = field(default_factory=dict)
    gradients: dict[str, Difference] = field(default_factory=dict)
    batches: list[set[tuple[int, str]]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    loads: list[list[list[int]]] = field(default_factory=list)
    """[sparse layers][experts]"""


@dataclass(frozen=True)
class Flip:
    """A few tokens whose best experts were so close that rounding chose differently."""

    step: int
    layer: int
    tokens: int


@dataclass(frozen=True)
class Check:
    what: str
    difference: float
    limit: float
    detail: str = ""
    excused: bool = False

    @property
    def passed(self) -> bool:
        return self.difference <= self.limit or self.excused


@dataclass(frozen=True)
class Verdict:
    layout: str
    checks: list[Check]
    flip: Flip | None
    seeds_tried: int = 1

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __str__(self) -> str:
        lines = [f"{self.layout} against one process", "", f"{'':24}{'difference':>10}  {'limit':>7}"]
        for check in self.checks:
            word = "ok" if check.difference <= check.limit else "flipped" if check.excused else "DIFFERS"
            lines.append(
                f"{check.what:24}{check.difference:10.1e}  {check.limit:7.0e}  {word:8}{check.detail}"
            )
        lines.append("")
        if self.seeds_tried > 1:
            lines.append(
                f"A routing choice flipped in the first step, so {self.seeds_tried} seeds were tried."
            )
        if flip := self.flip:
            lines.append(
                f"In step {flip.step}, {flip.tokens} routing choice(s) flipped in sparse layer {flip.layer}. "
                "Rounding does that to near ties; it is no fault, but later numbers can differ."
            )
        failed = next((check for check in self.checks if not check.passed), None)
        if failed is None:
            lines.append("The same run.")
        elif flip and flip.step == 1 and all(check.passed for check in self.checks[:2]):
            lines.append(
                "Undecided: no fault is shown, but after a flip gradients prove nothing. Try --shrink."
            )
        else:
            lines.append(f"Not the same run: {failed.what}, {failed.detail}.")
        return "\n".join(line.rstrip() for line in lines)


def judge(layout: str, expected: Trace, found: Trace) -> Verdict:
    whole = math.hypot(*(difference.size for difference in found.gradients.values()))
    gradients = {name: d for name, d in found.gradients.items() if not max(d.error, d.size) < _NOISE * whole}
    odd_steps = [
        step for step, (a, b) in enumerate(zip(expected.batches, found.batches, strict=True), 1) if a != b
    ]
    checks = [
        _tensors("initial weights", found.weights, 0),
        Check("batches", len(odd_steps), 0, f"first in step {odd_steps[0]}" if odd_steps else ""),
        _tensors("gradients", gradients, TOLERANCE),
    ]
    flip = _first_flip(expected, found)
    for index in range(len(expected.losses)):
        excused = flip is not None and 1 < flip.step <= index + 1
        for what, ours, theirs in (
            ("loss", found.losses, expected.losses),
            ("norm", found.norms, expected.norms),
        ):
            a, b = ours[index], theirs[index]
            has_no_weight = math.isnan(a) and math.isnan(b) and expected.norms[index] == 0
            relative = 0.0 if has_no_weight else Difference(abs(a - b), abs(b)).relative
            checks.append(
                Check(f"{what} in step {index + 1}", relative, TOLERANCE, f"{a:.6f} against {b:.6f}", excused)
            )
    return Verdict(layout, checks, flip)


def _tensors(what: str, differences: dict[str, Difference], limit: float) -> Check:
    worst = max(differences, key=lambda name: differences[name].relative, default=None)
    if worst is None:
        return Check(what, 0, limit)
    if failed := [name for name, difference in differences.items() if difference.relative > limit]:
        detail = f"first in {failed[0]} ({len(failed)} of {len(differences)} tensors)"
    else:
        detail = f"{len(differences)} tensors" + f", worst in {worst}" * (limit > 0)
    return Check(what, differences[worst].relative, limit, detail)


def _first_flip(expected: Trace, found: Trace) -> Flip | None:
    """The first difference in routing, if it is small. A fault moves many tokens, or miscounts them."""
    for step, layers in enumerate(zip(expected.loads, found.loads, strict=True), 1):
        for layer, (ours, theirs) in enumerate(zip(*layers, strict=True)):
            if ours != theirs:
                moved = sum(abs(a - b) for a, b in zip(ours, theirs, strict=True)) // 2
                is_small = sum(ours) == sum(theirs) and moved <= max(2, sum(ours) // 1000)
                return Flip(step, layer, moved) if is_small else None
    return None
