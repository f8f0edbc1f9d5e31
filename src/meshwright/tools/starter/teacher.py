"""A teacher that needs no training and no download: a Llama that holds the counts of a text's byte pairs."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from meshwright.data.tokenizers.bytes import ByteTokenizer
from meshwright.models.spec.architecture import read_architecture
from meshwright.models.spec.parameters import EMBEDDING, HEAD, decoder_parameters
from meshwright.weights.index import SINGLE, write_json

_SIZE, _WIDTH = ByteTokenizer.vocab_size, 264
_CONFIG = {
    "model_type": "llama",
    "vocab_size": _SIZE,
    "hidden_size": _WIDTH,
    "intermediate_size": 8,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 8,
    "tie_word_embeddings": False,
}


def write_teacher(folder: Path, texts: list[str]) -> None:
    """Its layers add nothing, so each byte's one-hot embedding picks a column of the output layer."""
    ids = np.concatenate([np.append(ids, ByteTokenizer.eos_id) for ids in ByteTokenizer().encode(texts)])
    counts = np.bincount(ids[1:] * _SIZE + ids[:-1], minlength=_SIZE**2).reshape(_SIZE, _SIZE) + 0.01
    tensors = {name: np.zeros(shape) for name, shape, _ in decoder_parameters(read_architecture(_CONFIG))}
    tensors[EMBEDDING][:, :_SIZE] = np.eye(_SIZE)
    tensors["model.norm.weight"][:] = _WIDTH**-0.5
    tensors[HEAD][:, :_SIZE] = np.log(counts / counts.sum(0))
    folder.mkdir()
    save_file({name: values.astype(np.float32) for name, values in tensors.items()}, folder / SINGLE)
    write_json(folder / "config.json", _CONFIG)
    ByteTokenizer().save(folder)
