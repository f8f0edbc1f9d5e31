"""Devices and their links: the makers' figures, or the user's own."""

import tomllib
from pathlib import Path
from typing import Annotated

from pydantic import Field

from meshwright.config.explain import validate
from meshwright.config.section import Number, Positive, Section
from meshwright.errors import InputError

# Dense bfloat16 TFLOP/s from the makers' data sheets. A device gets the first entry in its name.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "MI300X": 1307,
}
Figure = Annotated[Number, Field(ge=1e-6, le=1e9)]


class Hardware(Section):
    """One device and its links. A GB is 10⁹ bytes, and a link's rate is that of one direction."""

    name: str = "custom"
    tflops: Figure
    """The peak of dense matrix products in the dtype of forward and backward. MFU is a share of it."""
    memory_gb: Figure
    memory_gb_per_s: Figure
    link_gb_per_s: Figure
    """The rate from one device to the others of its node, all links together."""
    network_gb_per_s: Figure
    """The rate out of the node, for each device."""
    gpus_per_node: Positive = 8
    sustained: Annotated[Number, Field(ge=0.01, le=1)] = 0.78
    """The share of `tflops` that large products keep up, at the clock that the power limit allows."""
    float8_speedup: Annotated[Number, Field(ge=1, le=16)] = 1
    """The peak in float8, divided by `tflops`."""
    accelerator: bool = True
    """Off for a CPU, where `auto` means float32 and no compilation."""


def _preset(name: str, memory: float, bandwidth: float, link: float, network: float, float8: int) -> Hardware:
    return Hardware(
        name=name,
        tflops=PEAK_TFLOPS[name],
        memory_gb=memory,
        memory_gb_per_s=bandwidth,
        link_gb_per_s=link,
        network_gb_per_s=network,
        float8_speedup=float8,
    )


# SXM boards with NVLink, and one InfiniBand port for each device. "80 GB" on a data sheet is nearer 80 GiB.
PRESETS = {
    "a100": _preset("A100", 85.0, 2039, 300, 25, 1),
    "h100": _preset("H100", 85.0, 3350, 450, 50, 2),
    "h200": _preset("H200", 150.0, 4800, 450, 50, 2),
    "b200": _preset("B200", 191.0, 8000, 900, 50, 2),
    # Cards of 24 and 48 GB, on PCIe 4 and with Ethernet.
    "rtx4090": _preset("RTX 4090", 25.7, 1008, 32, 1.25, 2),
    "l40s": _preset("L40S", 48.3, 864, 32, 12.5, 2),
}
_MAX_BYTES = 1 << 16


def data_sheet_flops(device_name: str) -> float | None:
    return next((rate * 1e12 for model, rate in PEAK_TFLOPS.items() if model in device_name), None)


def read_hardware(name: str) -> Hardware:
    """Read a preset, or a TOML file of `Hardware`'s keys, which may start from a `preset`."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    if not name.endswith(".toml"):
        raise InputError(f"--hardware {name!r} is not {', '.join(PRESETS)}, local or a .toml file.")
    try:
        with Path(name).open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES:,} bytes")
        values = {"name": Path(name).stem} | tomllib.loads(raw.decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the hardware file {name}: {error}.") from None
    if (preset := values.pop("preset", None)) is not None:
        if str(preset).lower() not in PRESETS:
            raise InputError(f"{name}: preset={preset!r} is not one of {', '.join(PRESETS)}.")
        values = PRESETS[preset.lower()].model_dump() | values
    try:
        return validate(Hardware, values)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
