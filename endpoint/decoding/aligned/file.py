"""A trie in a file. docs/alignment.md describes the format: safetensors, which runs no code when read."""

import hashlib
import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from endpoint.decoding.aligned.store import MASKS, Setup
from endpoint.decoding.aligned.trie import EDGE_BYTES, NODE_BYTES, ROWS, Trie, TrieNode
from endpoint.errors import RequestError

log = logging.getLogger(__name__)

_FORMAT = "grammar-endpoint-trie"
_VERSION = "1"
_Arrays = dict[str, NDArray[Any]]


def save_trie(path: Path, trie: Trie, setup: Setup, runs: int) -> None:
    write_state(path, encode_trie(trie, setup, runs))


def encode_trie(trie: Trie, setup: Setup, runs: int) -> bytes:
    """The contents of a state file. While requests use the trie, only the model thread may call this."""
    nodes = [(-1, 0, trie.root)] if trie.root else []
    for place, (_, _, node) in enumerate(nodes):
        nodes.extend((place, edge, child) for edge, child in node.children.items())
    links = [(parent, edge, node.table.shape[1], node.settled) for parent, edge, node in nodes]
    arrays: _Arrays = {
        "nodes": np.array(links, dtype=np.int64).reshape(-1, 4),
        "rest": np.array([node.rest for _, _, node in nodes], dtype=np.float64),
        "edges": np.ascontiguousarray(
            np.hstack([np.zeros((ROWS, 0)), *(node.table for _, _, node in nodes)])
        ),
    }
    digests = {name: digest for name, digest in setup.items() if name != MASKS}
    header = {"format": _FORMAT, "version": _VERSION, "setup": json.dumps(digests), "runs": str(runs)}
    return save(arrays, header | {MASKS: setup.get(MASKS, "1"), "sha256": _digest(arrays)})


def write_state(path: Path, data: bytes) -> None:
    """Replaces the file in one step, so that a crash leaves the old one whole."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            staged = Path(folder, path.name)
            with open(staged, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(staged, path)
    except OSError as error:
        raise RequestError(str(path), f"cannot be written: {error.strerror}") from None


def load_trie(path: Path, trie: Trie, setup: Setup) -> None:
    """Fills an empty trie."""
    header, arrays = _read(path)
    if changed := _changed_parts(header, setup):
        reason = f"was learned under another setup (it differs in: {', '.join(changed)})"
        raise RequestError(str(path), f"{reason}; repeat that setup or name another file")
    trie.runs = int(header["runs"])
    if header.get(MASKS, "1") != setup.get(MASKS, "1"):
        # Its bounds were summed over other tokens, and would keep `exact` from the newly allowed ones.
        log.warning("%s was learned when this grammar allowed other tokens, so learning starts afresh", path)
        return
    size = NODE_BYTES * len(arrays["nodes"]) + EDGE_BYTES * arrays["edges"].shape[1]
    if not trie.grow(size):
        raise RequestError(str(path), f"needs {size / 2**20:.1f} MB of memory; raise trie_cache_mb")
    nodes: list[TrieNode] = []
    start = 0
    for (parent, edge, count, settled), rest in zip(
        arrays["nodes"].tolist(), arrays["rest"].tolist(), strict=True
    ):
        nodes.append(TrieNode(arrays["edges"][:, start : start + count].copy(), rest, bool(settled)))
        start += count
        if parent >= 0:
            nodes[parent].children[edge] = nodes[-1]
    trie.root = next(iter(nodes), None)


def was_learned_under(path: Path, setup: Setup) -> bool:
    header, _ = _read(path)
    return not _changed_parts(header, setup)


def _changed_parts(header: dict[str, str], setup: Setup) -> list[str]:
    saved = json.loads(header["setup"])
    names = (saved.keys() | setup.keys()) - {MASKS}
    return sorted(name for name in names if saved.get(name) != setup.get(name))


def _read(path: Path) -> tuple[dict[str, str], _Arrays]:
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != _FORMAT:
                raise RequestError(str(path), "is not a state file; name another file")
            if header.get("version") != _VERSION:
                reason = (
                    f"has format version {header.get('version')}, and this release reads {_VERSION}; upgrade"
                )
                raise RequestError(str(path), reason)
            arrays = {name: file.get_tensor(name) for name in ("nodes", "rest", "edges")}
    except (SafetensorError, OSError) as error:
        raise RequestError(str(path), f"is not a readable state file ({error}); name another file") from None
    if header.get("sha256") != _digest(arrays):
        raise RequestError(
            str(path), "is damaged: its checksum does not match; delete it or name another file"
        )
    return header, arrays


def _digest(arrays: _Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
