"""A disk cache for results that are slow to compute.

If the cache cannot be read or written, it acts as if it were empty.
"""

import contextlib
import hashlib
import json
import logging
import os
import uuid
from pathlib import Path
from typing import Any

_LOG = logging.getLogger("memsaver")
_UNUSABLE = (OSError, RuntimeError)  # `Path.home` raises the second where there is no home
MOST_OF_A_KIND = 2000  # files of one kind; beyond that, the older half is deleted


def load(kind: str, key: str) -> Any:
    """Return the value stored under the key, or `None` if it is absent, unreadable or damaged."""
    try:
        checksum, _, payload = _path(kind, key).read_bytes().partition(b"\n")
    except _UNUSABLE:
        return None
    return json.loads(payload) if checksum == _checksum(key, payload) else None


def store(kind: str, key: str, value: Any) -> None:
    """Store a JSON value, if the disk allows. The key must name all that the value depends on."""
    payload = json.dumps(value).encode()
    try:
        _write_whole(path := _path(kind, key), _checksum(key, payload) + b"\n" + payload)
        _drop_the_oldest(path.parent, kind)
    except _UNUSABLE as error:
        _LOG.debug("not cached: %s. Set MEMSAVER_CACHE_DIR to a folder that can be written.", error)


def _path(kind: str, key: str) -> Path:
    if chosen := os.environ.get("MEMSAVER_CACHE_DIR", "").strip():
        folder = Path(chosen).expanduser()
    else:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "memsaver"
    return folder / f"{kind}-{hashlib.sha256(key.encode()).hexdigest()}"


def _drop_the_oldest(folder: Path, kind: str) -> None:
    """Delete the older half of a kind's files if there are too many.

    Deleting half at once means that the folder seldom has to be sorted.
    """
    if len(paths := list(folder.glob(f"{kind}-{'[0-9a-f]' * 64}"))) > MOST_OF_A_KIND:
        for path in sorted(paths, key=os.path.getmtime)[: len(paths) // 2]:
            path.unlink(missing_ok=True)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).hexdigest().encode()


def _write_whole(path: Path, content: bytes) -> None:
    """Write a temporary file and rename it, so that no other process reads half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            draft.unlink()
