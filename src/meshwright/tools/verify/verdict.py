"""Judging whether a job in its layout is the same run as in one process, and showing the result."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from meshwright.tools.tables import format_table

TOLERANCE = 1e-4
_NOISE = 1e-7  # float32's resolution. Beside the whole gradient, a smaller one is rounding and nothing else.
# By precision, and by whether the model has experts: the limits of the whole gradient and of each matrix's.
# They are about twice the most that sound runs gave; docs/layouts.md has those figures.
KERNEL_LIMITS = {
    ("float32", False): (TOLERANCE, TOLERANCE),
    ("float32", True): (0.2, 0.5),  # One flipped routing choice is as large in any precision.
    ("bfloat16", False): (0.2, 0.3),
    ("bfloat16", True): (0.2, 0.5),
    ("float8", False): (0.8, 1.5),
    ("float8", True): (0.8, 1.5),
}
LOSS_LIMITS = {"float32": 1e-3, "bfloat16": 1e-2, "float8": 0.1}
_SMALL = 1e-3  # A tensor's gradient below this share of the whole is judged as if it had that size.


@dataclass(frozen=True)
class Difference:
    error: float
    """‖a − b‖"""
    size: float
    """‖b‖, where b is the single process's value."""

    @property
    def relative(self) -> float:
        if not math.isfinite(self.error):
            return math.inf
        if not self.size:
            return math.inf if self.error else 0.0
        return self.error / self.size


@dataclass
class Trace:
    """What one run of the job gave. Lists have an entry for each step."""

    weights: dict[str, Difference] = field(default_factory=dict)
    gradients: dict[str, Difference] = field(default_factory=dict)
    batches: list[set[tuple[int, str]]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    loads: list[list[list[int]]] = field(default_factory=list)
    """How many tokens chose each expert, as [sparse layer][expert]."""
    has_experts: bool = False
    vectors: set[str] = field(default_factory=set)
    """The parameters with one dim, such as norms' weights and biases."""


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
    """True after a flipped routing choice, which explains a difference."""

    @property
    def passed(self) -> bool:
        return self.difference <= self.limit or self.excused

    def cells(self) -> tuple[str, ...]:
        word = "ok" if self.difference <= self.limit else "flipped" if self.excused else "DIFFERS"
        return self.what, f"{self.difference:.1e}", f"{self.limit:.1e}", word, self.detail


@dataclass(frozen=True)
class Arithmetic:
    """The settings that choose a job's kernels."""

    dtype: str = "float32"
    reduce_dtype: str = "float32"
    compiled: bool = False
    float8: str | None = None

    @property
    def precision(self) -> str:
        """The coarsest precision among these settings."""
        return "float8" if self.float8 else self.dtype if self.dtype != "float32" else self.reduce_dtype

    def __str__(self) -> str:
        parts = [
            self.dtype,
            f"reduced in {self.reduce_dtype}" if self.reduce_dtype != "float32" else "",
            f"{self.float8} float8" if self.float8 else "",
            "compiled" if self.compiled else "",
        ]
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class KernelVerdict:
    """The first step with the job's own arithmetic, against float32 in one process."""

    place: str
    arithmetic: Arithmetic
    checks: list[Check]


@dataclass(frozen=True)
class Verdict:
    layout: str
    checks: list[Check]
    flip: Flip | None
    seeds_tried: int = 1
    kernels: list[KernelVerdict] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (_first_failed(self.checks) or self._failed_kernels)

    @property
    def _failed_kernels(self) -> Check | None:
        return _first_failed([check for kernels in self.kernels for check in kernels.checks])

    def __str__(self) -> str:
        lines = _table(f"{self.layout} against one process", self.checks)
        for kernels in self.kernels:
            lines += _table(f"{kernels.place} ({kernels.arithmetic}) against float32", kernels.checks)
        if self.seeds_tried > 1:
            lines.append(
                f"A routing choice flipped in the first step, so {self.seeds_tried} seeds were tried."
            )
        if flip := self.flip:
            lines.append(
                f"In step {flip.step}, {flip.tokens} routing choice(s) flipped in sparse layer {flip.layer}. "
                "Rounding does that to near ties; it is no fault, but later numbers can differ."
            )
        failed = _first_failed(self.checks)
        if failed is None and (odd := self._failed_kernels):
            lines.append(
                f"The layout is sound, but the job's kernels differ from float32 by more than rounding "
                f"should: {odd.what}, {odd.detail}."
            )
        elif failed is None:
            lines.append("The same run.")
        elif flip and flip.step == 1 and all(check.passed for check in self.checks[:2]):
            lines.append(
                "Undecided: no fault is shown, but after a flip gradients prove nothing. Try --shrink."
            )
        else:
            lines.append(f"Not the same run: {failed.what}, {failed.detail}.")
        return "\n".join(lines)


def _table(title: str, checks: list[Check]) -> list[str]:
    rows = [("", "difference", "limit", "", ""), *(check.cells() for check in checks)]
    return [title, "", format_table(rows, right=(1, 2)), ""]


def _first_failed(checks: list[Check]) -> Check | None:
    return next((check for check in checks if not check.passed), None)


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
            check = _numbers(
                f"{what} in step {index + 1}", ours[index], theirs[index], expected.norms[index], TOLERANCE
            )
            checks.append(replace(check, excused=excused))
    return Verdict(layout, checks, flip)


def judge_kernels(place: str, arithmetic: Arithmetic, expected: Trace, found: Trace) -> KernelVerdict:
    whole_limit, tensor_limit = KERNEL_LIMITS[arithmetic.precision, found.has_experts]
    whole = _joined(found.gradients.values())
    gradients = {name: d for name, d in found.gradients.items() if name not in found.vectors}
    # A vector's gradient is a sum of terms that nearly cancel, so rounding can swamp a single one.
    if vectors := [d for name, d in found.gradients.items() if name in found.vectors]:
        gradients["the vectors together"] = _joined(vectors)
    gradients = {name: replace(d, size=max(d.size, _SMALL * whole.size)) for name, d in gradients.items()}
    loss_limit = LOSS_LIMITS[arithmetic.precision]
    checks = [
        _tensors("gradients", gradients, tensor_limit),
        Check("whole gradient", whole.relative, whole_limit, "all tensors as one"),
        _numbers("loss in step 1", found.losses[0], expected.losses[0], expected.norms[0], loss_limit),
    ]
    return KernelVerdict(place, arithmetic, checks)


def _joined(parts: Collection[Difference]) -> Difference:
    return Difference(math.hypot(*(part.error for part in parts)), math.hypot(*(part.size for part in parts)))


def _numbers(what: str, found: float, expected: float, expected_norm: float, limit: float) -> Check:
    has_no_weight = math.isnan(found) and math.isnan(expected) and expected_norm == 0
    relative = 0.0 if has_no_weight else Difference(abs(found - expected), abs(expected)).relative
    return Check(what, relative, limit, f"{found:.6f} against {expected:.6f}")


def _tensors(what: str, differences: dict[str, Difference], limit: float) -> Check:
    worst = max(differences, key=lambda name: differences[name].relative, default=None)
    if worst is None:
        return Check(what, 0, limit)
    if failed := [name for name, difference in differences.items() if difference.relative > limit]:
        detail = f"first in {failed[0]} ({len(failed)} of {len(differences)} tensors)"
    else:
        detail = f"{len(differences)} tensors" + (f", worst in {worst}" if limit > 0 else "")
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
