"""Open shards, downloading those on the Hub into a size-limited disk cache that a machine's processes share."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from filelock import FileLock, Timeout
from huggingface_hub import cached_assets_path, constants, hf_hub_download

from ...utils.retry import retry_with_backoff

logger = logging.getLogger(__name__)

DEFAULT_CACHE_GB = 20.0


@dataclass(frozen=True)
class Shard:
    """A local file, or a path in the Hub dataset `origin`, which is `repository@commit`. `size` is in bytes."""

    path: str
    size: int
    digest: str
    origin: str | None = None
    cache_gb: float = DEFAULT_CACHE_GB


def open_shard(shard: Shard) -> pa.NativeFile:
    """Return the memory-mapped file. One process downloads it while the others wait."""
    if shard.origin is None:
        return pa.memory_map(shard.path)
    cache = cached_assets_path("hf_tsfm", "corpus", "shards", assets_dir=constants.HF_ASSETS_CACHE)
    entry = cache / shard.digest
    with FileLock(entry.with_suffix(".lock")):
        if not (entry / shard.path).exists():
            _evict_entries(cache, int(shard.cache_gb * 1e9) - shard.size)
            logger.info("Downloading %s (%.1f MB).", shard.path, shard.size / 1e6)
            repository, _, commit = shard.origin.partition("@")
            retry_with_backoff(
                lambda: hf_hub_download(repository, shard.path, repo_type="dataset", revision=commit, local_dir=entry)
            )
        entry.touch()
        return pa.memory_map(str(entry / shard.path))


def _evict_entries(cache: Path, max_bytes: int) -> None:
    """Delete the least recently used entries beyond `max_bytes`. An open memory map outlives its file."""
    with FileLock(cache / "eviction.lock"):
        entries = sorted((entry for entry in cache.iterdir() if entry.is_dir()), key=lambda e: -e.stat().st_mtime)
        for entry in entries:
            try:
                with FileLock(entry.with_suffix(".lock"), timeout=0):
                    max_bytes -= sum(file.stat().st_size for file in entry.rglob("*") if file.is_file())
                    if max_bytes < 0:
                        shutil.rmtree(entry, ignore_errors=True)
            except Timeout:
                continue
