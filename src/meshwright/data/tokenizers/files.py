"""Saving a tokenizer as the files that it was loaded from.

Transformers writes a tokenizer in the format of its own version, which older versions and other programs may
not read, and it does not write a SentencePiece model back.
"""

import json
from pathlib import Path
from typing import Any

CONFIG, TEMPLATE, MORE_TEMPLATES = "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"
_USUAL = (
    *(CONFIG, TEMPLATE, "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)

Files = dict[str, bytes]


def read_files(folder: Path, tokenizer: Any) -> Files:
    """The tokenizer's files in a folder. They are kept in memory, since the folder may change or go."""
    paths = [folder / name for name in (*_USUAL, *tokenizer.vocab_files_names.values())]
    paths += folder.glob(f"{MORE_TEMPLATES}/*.jinja")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def with_template(files: Files, template: str) -> Files:
    """The files with this chat template in place of all that they had."""
    kept = {name: content for name, content in files.items() if not name.startswith(MORE_TEMPLATES)}
    if "chat_template" in (config := json.loads(files.get(CONFIG, b"{}"))):
        kept[CONFIG] = _encoded(config | {"chat_template": template})
    return kept | {TEMPLATE: template.encode()}


def with_special(files: Files, role: str, token: str) -> Files:
    """The files with this token in a `role` such as `eos_token`."""
    names = {CONFIG} | files.keys() & {"special_tokens_map.json"}
    return files | {name: _encoded(json.loads(files.get(name, b"{}")) | {role: token}) for name in names}


def with_tokens(files: Files, added: list[dict[str, Any]], eos: str | None) -> Files:
    """The files with these entries of `tokenizer.json`'s added tokens, in each place that lists those."""
    values = {
        name: json.loads(files[name])
        for name in (CONFIG, "tokenizer.json", "added_tokens.json")
        if name in files
    }
    values.get(CONFIG, {}).pop("split_special_tokens", None)
    for entry in added:
        values.get("tokenizer.json", {}).get("added_tokens", []).append(entry)
        values.get("added_tokens.json", {})[entry["content"]] = entry["id"]
        described = {key: value for key, value in entry.items() if key != "id"}
        values.get(CONFIG, {}).get("added_tokens_decoder", {})[str(entry["id"])] = described
    files = files | {name: _encoded(content) for name, content in values.items()}
    return files if eos is None else with_special(files, "eos_token", eos)


def write_files(folder: Path, files: Files, tokenizer: Any) -> None:
    """Write the files, and what they lack to load without the model's config and the repository's code."""
    given = json.loads(files.get(CONFIG, b"{}"))
    config = {key: value for key, value in given.items() if key != "auto_map"}
    if not config.get("tokenizer_class"):
        config = tokenizer.special_tokens_map | config | {"tokenizer_class": type(tokenizer).__name__}
    if config["tokenizer_class"] == "TokenizersBackend":  # Only Transformers 5 knows it by this name.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    files = files if config == given else files | {CONFIG: _encoded(config)}
    if "tokenizer.json" not in files:
        files = files | {"tokenizer.json": tokenizer.backend_tokenizer.to_str().encode()}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _encoded(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2, ensure_ascii=False) + "\n").encode()
