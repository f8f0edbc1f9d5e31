"""A pretrained model's files, in a folder or on the Hub. Only JSON and safetensors are ever read."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub as hub

from meshwright.config.paths import expanded
from meshwright.errors import InputError
from meshwright.weights.hub_lock import taking_turns
from meshwright.weights.index import INDEX, SINGLE, dequantized_scheme, indexed_files, read_json

if TYPE_CHECKING:
    from meshwright.weights.lazy import LazyTensor

logger = logging.getLogger(__name__)
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
SIDE_FILES = ("generation_config.json", *PROCESSOR_FILES)
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_SAMPLES, _SAMPLE_BYTES = 1024, 32 * 2**10
_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class Source:
    name: str
    """A Hub id, or the absolute path of a folder."""
    revision: str | None
    """The commit on the Hub. None for a folder."""
    config: dict[str, Any]
    files: Path | None = None
    """A folder that replaces the source's config and `SIDE_FILES`. The source itself may then be gone."""

    def file(self, *names: str) -> Path | None:
        """One of these files, if the model has any. The Hub is asked only if none is cached."""
        if self.revision is None:
            return next((path for name in names if (path := Path(self.name, name)).is_file()), None)
        cached = [self._look_in_cache(name) for name in names]
        if path_text := next((found for found in cached if isinstance(found, str)), None):
            return Path(path_text)
        unknown = (name for name, found in zip(names, cached, strict=True) if found is None)
        return next(filter(None, (_download(self.name, name, self.revision) for name in unknown)), None)

    def _look_in_cache(self, name: str) -> object:
        """The file's path as text, None if the Hub was never asked, or a marker if the model lacks it."""
        return hub.try_to_load_from_cache(self.name, name, revision=self.revision)

    @cached_property
    def has_tokenizer(self) -> bool:
        try:
            return self.file(*_TOKENIZER_FILES) is not None
        except InputError:  # None is cached, and the Hub is out of reach.
            return False

    def fetch(self) -> list[Path]:
        """The files of weights, downloaded if need be. Of the ranks that share a cache, one downloads."""
        if self.revision is None or self._is_cached():
            return self._weight_files()
        with taking_turns(self.name):
            return self._weight_files()

    def _is_cached(self) -> bool:
        index = self._look_in_cache(INDEX)
        names = indexed_files(Path(index)) if isinstance(index, str) else [SINGLE]
        return all(isinstance(self._look_in_cache(name), str) for name in names)

    def _weight_files(self) -> list[Path]:
        if self.revision is None and not Path(self.name).is_dir():
            raise InputError(f"model.source={self.name!r} is gone; if it has moved, name it with --source.")
        first = self.file(SINGLE, INDEX)
        if first is None:
            raise InputError(f"model.source={self.name!r} has no {SINGLE}{self._why_no_weights()}")
        if first.name == SINGLE:
            return [first]
        names = indexed_files(first)
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "download") as pool:
            paths = dict(zip(names, pool.map(self.file, names), strict=True))
        if missing := [name for name, path in paths.items() if path is None]:
            raise InputError(f"model.source={self.name!r} lacks {', '.join(missing)}, named in its index.")
        return list(filter(None, paths.values()))

    def side_file(self, name: str) -> Path | None:
        """One of the `SIDE_FILES`, if the model has it."""
        if self.files is not None:
            return self.files / name if (self.files / name).is_file() else None
        if name in PROCESSOR_FILES and "text_config" not in self.config:
            return None
        try:
            return self.file(name)
        except InputError:
            logger.warning("%s has no cached %s; its settings are left out.", self.name, name)
            return None

    def generation_config(self) -> dict[str, Any]:
        path = self.side_file("generation_config.json")
        return read_json(path) if path else {}

    def tensors(self) -> dict[str, "LazyTensor"]:
        from meshwright.weights.files import open_tensors  # Reading `config` alone needs no torch.
        from meshwright.weights.quantized import dequantized

        tensors, scheme = open_tensors(self.fetch()), dequantized_scheme(self.config)
        return dequantized(tensors, scheme) if scheme else tensors

    @cached_property
    def identity(self) -> str:
        """The commit, or a digest of a folder's weights that survives a copy or a move.

        The digest covers all of a model up to 32 MiB, and 1,024 evenly spaced pieces of a larger one.
        """
        if self.revision is not None:
            return f"{self.name}@{self.revision}"
        sizes = {path: path.stat().st_size for path in self.fetch()}
        stride = max(_SAMPLE_BYTES, sum(sizes.values()) // _SAMPLES)
        digest = hashlib.sha256(str(list(sizes.values())).encode())
        for path, size in sizes.items():
            with path.open("rb") as file:
                for offset in range(0, size, stride):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        return f"sha256:{digest.hexdigest()[:32]}"

    def _why_no_weights(self) -> str:
        if self.revision is None:
            pickled = self.file(*_PICKLES) is not None
        else:
            pickled = any(hub.file_exists(self.name, name, revision=self.revision) for name in _PICKLES)
        if not pickled:
            return f" and no {INDEX}."
        return (
            ", only pickled weights, which can run code when they are read. If you trust them, load the "
            "model in Transformers and use the folder that `save_pretrained` writes."
        )


def open_source(
    source: str, revision: str | None = None, files: str | None = None, config_name: str = "config.json"
) -> Source:
    """Open a folder, or else a Hub id, which is pinned to a commit. Only `config.json` is fetched."""
    folder = expanded(source)
    if files is not None and (revision is not None or folder.is_absolute() or folder.is_dir()):
        kept = expanded(files)
        name = source if revision else str(folder.resolve())
        return Source(name, revision, read_json(kept / "config.json"), kept)
    if files is not None:
        return open_source(source, open_source(source).revision, files)
    if folder.is_dir():
        if revision is not None:
            raise InputError(f"model.revision={revision!r} is for Hub models, and {source} is a folder.")
        if (folder / config_name).is_file():
            return Source(str(folder.resolve()), None, read_json(folder / config_name))
        if (folder / "adapter_config.json").is_file():
            raise InputError(
                f"model.source={source!r} holds only an adapter; name it as lora.init_from, "
                "or export it with --merge."
            )
    elif folder.exists():
        raise InputError(f"model.source={source!r} is a file; give the folder that holds {config_name}.")
    elif source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise InputError(f"model.source={source!r}: there is no such folder.")
    elif path := _download(source, config_name, revision):
        return Source(source, path.parent.name, read_json(path))  # The cache names the folder by its commit.
    raise InputError(f"model.source={source!r} has no {config_name}.")


def _download(repository: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors  # It imports the HTTP client, which a local job does not need.

    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        cause = "is gated; accept its terms on the Hub, and run `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = f"has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "is neither a folder nor a model on the Hub (a private one needs `hf auth login`)"
    except Exception as error:  # The HTTP client's errors are no `OSError`s.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        cause = (
            f"is not a folder, and its {name} is neither cached nor to be had from the Hub ({reason}). "
            f"For a node without internet, run `hf download {repository}` into a cache that it shares"
        )
    raise InputError(f"model.source={repository!r} {cause}.")
