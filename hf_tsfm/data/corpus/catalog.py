"""List the subsets and shards of a corpus, in a directory or on the Hub, without reading any series."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile

from ...utils.digests import compute_digest
from ...utils.messages import format_list, warn_user
from ...utils.retry import retry_with_backoff
from .names import get_family, is_in_lotsa
from .shard_cache import DEFAULT_CACHE_GB, Shard, open_shard

PRIVATE_MARKER = "private"
FINGERPRINTS_FILE = "fingerprints.json"
MAX_HASHED_BYTES = 2**24
# `Dataset.map` leaves cache files beside the shards.
SHARD_PATTERN = re.compile(r"(?!cache-).+\.(arrow|parquet)")
EVALUATION_SPLIT_PATTERN = re.compile(r".*/(test|validation)[-/.].*")
OTHER_DATA_SUFFIXES = (".csv", ".tsv", ".gz", ".zip", ".jsonl", ".tsf", ".feather", ".npy", ".npz", ".h5", ".xlsx")
LAYOUT_HINT = "Each subset is a directory of .arrow or .parquet files; `hf-tsfm prepare` makes one from a table."


@dataclass(frozen=True)
class Subset:
    """A directory of shards. `fingerprints_file` holds hashes of its rows, if `prepare` wrote it."""

    name: str
    shards: tuple[Shard, ...]
    is_public: bool
    fingerprints_file: Shard | None = None

    @property
    def family(self) -> str:
        return get_family(self.name)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def digest(self) -> str:
        return compute_digest(*(shard.digest for shard in self.shards))[:16]

    @property
    def label(self) -> str:
        """The subset in a model's provenance: its name if it is public, and otherwise only a digest."""
        return self.name if self.is_public else f"sha256:{self.digest}"

    def read_fingerprints(self) -> list[dict[str, Any]]:
        if self.fingerprints_file is None:
            return []
        with open_shard(self.fingerprints_file) as file:
            return list(json.loads(file.read()))


@dataclass(frozen=True)
class Corpus:
    """`origin` is `repository@commit` for a public dataset on the Hub, and otherwise `None`."""

    subsets: tuple[Subset, ...]
    origin: str | None = None


def open_corpus(data_root: str, cache_gb: float = DEFAULT_CACHE_GB) -> Corpus:
    """List a directory, or else a Hub dataset, whose shards will be cached on disk up to `cache_gb`."""
    directory = Path(data_root).expanduser()
    if directory.is_dir():
        corpus = _list_directory(directory.resolve())
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data_root) and not directory.parent.is_dir():
        corpus = _list_repository(data_root, cache_gb)
    else:
        raise ValueError(f"data_root={data_root!r} is neither a directory nor a Hub dataset id. {LAYOUT_HINT}")
    if not corpus.subsets:
        raise ValueError(f"There is no subset in data_root={data_root!r}. {LAYOUT_HINT}")
    return corpus


def _list_directory(root: Path) -> Corpus:
    published: set[str] = set()
    if (index := root / "index.csv").exists():
        with index.open(encoding="utf-8-sig", newline="") as rows:
            published = {row.get("subset", "") for row in csv.DictReader(rows) if row.get("publisher")}

    def is_public(name: str) -> bool:
        is_prepared = any((directory / PRIVATE_MARKER).exists() for directory in (root, root / name))
        return name in published or (is_in_lotsa(name) and not is_prepared)

    # The first pattern follows a subset that is a symbolic link.
    paths = {file.relative_to(root).as_posix() for file in (*root.glob("*/*"), *root.rglob("*")) if file.is_file()}
    return Corpus(_group_subsets(paths, root.name, lambda path: _describe_file(root / path), is_public))


def _describe_file(file: Path) -> Shard:
    """A large file is identified by its size and its two ends, since hashing a whole corpus could take hours."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        content = stream.read() if size <= MAX_HASHED_BYTES else str(size).encode() + stream.read(2**16)
        stream.seek(max(size - 2**16, stream.tell()))
        return Shard(file.as_posix(), size, compute_digest(content, stream.read()))


def _list_repository(repository: str, cache_gb: float) -> Corpus:
    api = HfApi()
    try:
        # A mistyped directory looks like a Hub id, so an unreachable Hub is reported at once.
        info = retry_with_backoff(lambda: api.dataset_info(repository), retry_connection_errors=False)
    except ConnectionError as error:
        raise ValueError(f"data_root={repository!r} is not a directory, and the Hub could not be reached.") from error
    except RepositoryNotFoundError:
        raise ValueError(
            f"data_root={repository!r} is neither a directory nor a Hub dataset that you can read. "
            "Check the spelling; for a private dataset, run `hf auth login`."
        ) from None
    tree = retry_with_backoff(
        lambda: list(api.list_repo_tree(repository, recursive=True, revision=info.sha, repo_type="dataset"))
    )
    origin = f"{repository}@{info.sha}"
    files = {
        file.path: Shard(file.path, file.size, file.blob_id, origin, cache_gb)
        for file in tree
        if isinstance(file, RepoFile)
    }
    subsets = _group_subsets(files, repository.partition("/")[2], files.__getitem__, lambda _: not info.private)
    return Corpus(subsets, None if info.private else origin)


def _group_subsets(
    paths: Iterable[str], root_name: str, get_shard: Callable[[str], Shard], is_public: Callable[[str], bool]
) -> tuple[Subset, ...]:
    """Make a subset of each directory with shards, at any depth, and warn about data files that are left out."""
    shards: dict[str, list[Shard]] = defaultdict(list)
    fingerprints, ignored = {}, []
    for path in map(PurePosixPath, sorted(paths)):
        name = str(path.parent) if path.parent.name else root_name
        if any(part.startswith(".") for part in path.parts):
            continue
        if path.name == FINGERPRINTS_FILE:
            fingerprints[name] = get_shard(str(path))
        elif SHARD_PATTERN.fullmatch(path.name) and not EVALUATION_SPLIT_PATTERN.fullmatch(str(path)):
            shards[name].append(shard := get_shard(str(path)))
            if not shard.size:
                raise ValueError(f"The shard {shard.path} is empty. Copy it again, or remove it.")
        elif SHARD_PATTERN.fullmatch(path.name) or (path.suffix in OTHER_DATA_SUFFIXES and path.name != "index.csv"):
            ignored.append(path)
    if ignored and shards:
        warn_user(f"Pretraining ignores test and validation splits, and other file formats: {format_list(ignored)}.")
    return tuple(Subset(name, tuple(shards[name]), is_public(name), fingerprints.get(name)) for name in sorted(shards))
