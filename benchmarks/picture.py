"""The README's picture: `python -m benchmarks.picture TEXT docs/layouts.svg`."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.steering import MODEL, fit
from meshwright import Config
from meshwright.launch.local import launch
from meshwright.observe.history import read_history

STEPS, CHANGE = 120, 60
TP_PP, FSDP, HSDP_CP = (4, {"tp": 2, "pp": 2}), (3, {}), (4, {"dp_replicate": 2, "cp": 2})
RUNS = {
    "one process": [(1, {})],
    "tensor 2 × pipeline 2": [TP_PP],
    "replicas 2 × context 2": [HSDP_CP],
    f"FSDP 3, then tensor 2 × pipeline 2 from step {CHANGE + 1}": [FSDP, TP_PP],
}
COLOURS = ("#444", "#0072b2", "#009e73", "#d55e00")


def losses(text: Path, layouts: list[tuple[int, dict[str, int]]]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        config = Config().replace(
            run={"dir": folder},
            model={"config": MODEL | {"num_attention_heads": 4}},
            data={"train": str(text), "seq_len": 64},
            train={"steps": STEPS, "global_batch_size": 12, "micro_batch_size": 6},
            optimizer={"lr": 3e-3},
        )
        for (nproc, layout), stop in zip(layouts, [CHANGE, STEPS][-len(layouts) :], strict=True):
            launch(
                fit, nproc, config.replace(train={"stop_at": stop}, distributed=layout | {"device": "cpu"})
            )
        return [line["loss"] for line in read_history(Path(folder))]


def draw(curves: dict[str, list[float]]) -> str:
    """The first curve is a line. The others take turns to put a dot on it, since their lines would hide."""
    first, *others = curves.values()
    worst = max(abs(a - b) / a for other in others for a, b in zip(first, other, strict=True))

    def x(step: int) -> str:
        return f"{50 + 650 * step / STEPS:.1f}"

    def y(loss: float) -> str:
        return f"{250 - 62 * (loss - 2):.1f}"

    line = " ".join(f"{x(step)},{y(loss)}" for step, loss in enumerate(first, 1))
    parts = [
        '<rect width="720" height="290" fill="#fff"/>',
        '<path d="M50 20V250H700" fill="none" stroke="#999"/>',
        *(f'<text x="42" y="{y(loss - 0.06)}" text-anchor="end">{loss}</text>' for loss in range(2, 6)),
        *(
            f'<text x="{x(step)}" y="267" text-anchor="middle">{step}</text>'
            for step in range(0, STEPS + 1, 20)
        ),
        '<text x="14" y="22">loss</text><text x="375" y="284" text-anchor="middle">step</text>',
        f'<path d="M{x(CHANGE)} 160V250" stroke="{COLOURS[-1]}" stroke-dasharray="3"/>',
        f'<polyline points="{line}" fill="none" stroke="{COLOURS[0]}"/>',
        f'<text x="330" y="132">The losses differ by at most {worst:.0e} of their value.</text>',
    ]
    for place, ((name, curve), colour) in enumerate(zip(curves.items(), COLOURS, strict=True)):
        parts.append(
            f'<text x="330" y="{40 + 21 * place}" fill="{colour}">{"●" if place else "—"} {name}</text>'
        )
        for step in range(place, STEPS + 1, len(others)) if place else ():
            parts.append(f'<circle cx="{x(step)}" cy="{y(curve[step - 1])}" r="2.4" fill="{colour}"/>')
    font = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 290" {font}>'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    curves = {name: losses(options.text, layouts) for name, layouts in RUNS.items()}
    options.out.write_text(draw(curves), encoding="utf-8")


if __name__ == "__main__":
    main()
