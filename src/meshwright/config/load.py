"""Reading a job from TOML or YAML and overrides, and writing it back."""

import json
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from ruamel.yaml import YAML, MappingNode, SafeConstructor, YAMLError

from meshwright.config.explain import takes_text, validate
from meshwright.config.job import Config
from meshwright.config.paths import expanded
from meshwright.errors import InputError, check_version

ConfigLike = Config | dict[str, Any] | str | Path | None

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
FORMAT_VERSION = 1
_LENGTHS = ("steps", "epochs", "tokens")


class _YamlConstructor(SafeConstructor):
    """Bounds what merge keys expand to, and refuses a repeated key beside one, which ruamel lets pass."""

    def flatten_mapping(self, node: MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_VALUES:
            raise YAMLError(f"its merge keys expand to more than {MAX_VALUES:,} values")
        seen = set()
        for key, _ in node.value[len(node.merge or ()) :]:
            if not isinstance(key.value, str):
                raise YAMLError(f"line {key.start_mark.line + 1}: a key may not be a list or a table")
            if key.value in seen:
                raise YAMLError(f"line {key.start_mark.line + 1}: {key.value!r} is given twice")
            seen.add(key.value)


def _load_yaml(text: str) -> Any:
    yaml = YAML(typ="safe", pure=True)  # The parser in C knows only YAML 1.1.
    yaml.Constructor = _YamlConstructor
    try:
        return yaml.load(text)
    except (AssertionError, KeyError) as error:  # An unknown %YAML version, or a value that its tag forbids.
        raise YAMLError(error) from None


# YAML 1.2 has no dates, and neither has a job.
_YamlConstructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def load_config(path: str | Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Read a job file, apply `section.key=value` overrides, and validate the result."""
    values: dict[str, Any] = {}
    if path is not None:
        values = _merge({"run": {"dir": f"runs/{Path(path).stem}"}}, _read_chain(Path(path), ()))
        values = _in_its_own_folder(values, Path(path))
    for text in overrides:
        values = _merge(values, _parse_override(text))
    if path is not None and isinstance(values.get("code"), dict):
        values["code"] = {"path": str(Path(path).parent), **values["code"]}
    return validate(Config, values)


def _in_its_own_folder(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """A run's `config.toml` means the folder that it lies in, also after that was copied or renamed."""
    was, now = isinstance(values["run"], dict) and values["run"].get("dir"), path.absolute().parent
    if not (path.name == "config.toml" and (now / "events.jsonl").is_file() and isinstance(was, str)):
        return values
    moved, export = {"run": {"dir": str(now)}}, values.get("export")
    if isinstance(export, dict) and Path(str(export.get("dir"))).is_relative_to(was):
        moved["export"] = {"dir": str(now / Path(export["dir"]).relative_to(was))}
    return _merge(values, moved)


def override(config: Config, overrides: Iterable[str]) -> Config:
    """A copy of the job with `section.key=value` changes."""
    values = config.model_dump(exclude_unset=True)
    for text in overrides:
        values = _merge(values, _parse_override(text))
    return validate(Config, values)


def dump_config(config: Config) -> str:
    """The job as TOML that `load_config` reads back to an equal job."""
    values = config.model_dump(mode="json")
    if config.lora and config.lora.init_from:  # A default that is written out would contradict the adapter.
        values["lora"] = config.lora.model_dump(mode="json", exclude_unset=True)
    return tomli_w.dumps({"format_version": FORMAT_VERSION, **_without_nulls(values)})


def _without_nulls(value: Any, keep: bool = False) -> Any:
    # TOML has no null. A null setting is left to its default, but one in `model.config` overrides the source.
    if isinstance(value, dict):
        return {
            key: "null" if item is None else _without_nulls(item, keep or key == "config")
            for key, item in value.items()
            if keep or item is not None
        }
    return [_without_nulls(item, keep) for item in value] if isinstance(value, list) else value


def _read_chain(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"{path} extends itself, by way of {children[-1]}.")
    if len(children) >= MAX_DEPTH:
        raise InputError(f"{path}: a job may extend at most {MAX_DEPTH} files.")
    values = _read_file(path)
    check_version(path, values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    base = values.pop("extends", None)
    if base is None:
        return values
    if not isinstance(base, str):
        raise InputError(f"{path}: extends={base!r} must be the path of one job file.")
    return _merge(_read_chain(path.parent / expanded(base), (*children, path.resolve())), values)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {error.strerror}.") from None
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml"):
        raise InputError(f"{path} is not a job file: its name must end in .toml, .yaml or .yml.")
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than a job file may be ({MAX_BYTES:,} bytes).")
    try:
        text = re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
        values = tomllib.loads(text) if suffix == ".toml" else _load_yaml(text)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid {error.encoding}; save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} nests more than {MAX_DEPTH} levels deep.") from None
    except (ValueError, YAMLError) as error:
        odd = re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", text)
        hint = f" It holds a {unicodedata.name(odd[0]).lower()}, as word processors write." if odd else ""
        raise InputError(
            f"{path} is not valid {'TOML' if suffix == '.toml' else 'YAML'}: {error}{hint}"
        ) from None
    if not isinstance(values, dict) or not values:
        raise InputError(f"{path} holds no sections; a job needs at least [model] and [data].")
    _check_size(values, str(path))
    return {name: {} if section is None else section for name, section in values.items()}


def _check_size(values: Any, origin: str) -> None:
    """Refuse values that nest too deeply, or that YAML's aliases expand too far, before they are copied."""
    pending, count = [(values, 0)], 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if depth > MAX_DEPTH:
            raise InputError(f"{origin} nests more than {MAX_DEPTH} levels deep.")
        if count > MAX_VALUES:
            raise InputError(f"{origin} holds more than {MAX_VALUES:,} values.")
        if isinstance(value, dict | list):
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    names = key.strip().split(".")
    if not equals or len(names) < 2 or not all(names):
        raise InputError(f"The override {override!r} must have the form section.key=value.")
    value = _parse_value(text, names)
    for name in reversed(names):
        value = {name: value}
    _check_size(value, f"The override of {key}")
    return value


def _parse_value(text: str, names: list[str]) -> Any:
    if text == "null":
        return None
    if takes_text(Config, names) and not text.startswith(("[", "{", '"', "'")):
        return text  # A folder may be called 007 or true.
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        pass
    try:  # JSON objects, lists of bare words, `True`.
        value = _load_yaml(text)
    except (ValueError, RecursionError, YAMLError):
        return text
    return value if isinstance(value, bool | float) or text.startswith(("[", "{")) else text


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any], at: tuple[str, ...] = ()) -> dict[str, Any]:
    merged = dict(base)
    # Of the keys that set the same thing, a later one removes an earlier one.
    for where, names in ((("train",), _LENGTHS), (("distributed",), ("timeout_sec", "nccl_timeout_sec"))):
        if at == where and any(changes.get(name) is not None for name in names):
            merged = {key: value for key, value in merged.items() if key not in names}
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value, (*at, key)) if both_tables else value
    return merged


def as_config(config: ConfigLike) -> Config:
    if isinstance(config, dict):
        return validate(Config, config)
    if isinstance(config, str | Path | None):
        return load_config(config)
    if not isinstance(config, Config):
        raise InputError(
            f"config is a Config, a job file or a dict of sections; not a {type(config).__name__}."
        )
    return config
