"""Read and commit to one Hub repository. Every write request to the Hub is made here."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationDelete,
    DatasetInfo,
    HfApi,
    ModelInfo,
    SpaceHardware,
    SpaceInfo,
    get_token,
)
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id as validate_hub_repo_id

from ..checkpoints import limit_hub_timeout
from ..utils.retry import iter_causes

Files = Mapping[str, bytes | Path]

ADVICE_BY_STATUS = {
    401: "The token is invalid or has expired: run `hf auth login`.",
    402: "The account's plan does not allow this.",
    403: "The token has no write access: use a write token, and a repo_id under your account or organization.",
    412: "The repository changed during the upload: publish again.",
}


def validate_repo_id(repo_id: str) -> None:
    try:
        validate_hub_repo_id(repo_id)
    except HFValidationError:
        raise ValueError(
            f"repo_id={repo_id!r} is invalid. Write it as account/name, in letters, digits, '-', '_' and '.'."
        ) from None


def resolve_token(token: str | bool | None = None) -> str:
    if resolved := token if isinstance(token, str) else token is not False and get_token():
        return resolved
    raise ValueError("Publishing needs a Hugging Face token with write access. Run `hf auth login`, or set HF_TOKEN.")


class Repository:
    """A snapshot of a repository, which may not exist yet. The constructor only reads."""

    def __init__(
        self, repo_id: str, token: str, repo_type: Literal["model", "space"] = "model", revision: str | None = None
    ) -> None:
        self.id, self.type, self.token, self.revision = repo_id, repo_type, token, revision
        self._api = HfApi(token=token)
        with self._translate_errors():
            self.id = repo_id if "/" in repo_id else self._api.get_full_repo_name(repo_id)
            branch_info = self._fetch_info(revision) if revision else None
            info = branch_info or self._fetch_info(None)
        self._has_branch = branch_info is not None
        self._head = info.sha if info else None
        self.paths = {file.rfilename for file in info.siblings or []} if info else set()
        # For a new repository, None selects the Hub's default visibility.
        self.private = bool(info.private) if info else None

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{'spaces/' if self.type == 'space' else ''}{self.id}"

    @property
    def is_empty(self) -> bool:
        """Whether the repository has only the file that the Hub creates it with."""
        return self.paths <= {".gitattributes"}

    def make_private(self) -> None:
        with self._translate_errors():
            self._api.update_repo_settings(self.id, private=True, repo_type=self.type)
        self.private = True

    def request_visibility(self, private: bool | None, has_user_data: bool = False) -> None:
        """Set a new repository's visibility, or refuse a public one if the upload must be private.

        With `private=None`, a model trained on user data is private. An existing repository keeps its visibility.
        """
        needs_private = private or (private is None and has_user_data)
        if self._head is None:
            self.private = needs_private or private
        elif needs_private and not self.private:
            reason = "the upload must be private" if private else "the model is trained on your data"
            raise ValueError(
                f"The {self.type} repository {self.id} exists and is public, but {reason}. Nothing was uploaded. "
                "Make it private in its settings, choose another repo_id, or ask for a public model: private=False "
                "or --public to publish, hub_private_repo=False to train."
            )

    def validate_write_access(self) -> None:
        """Raise `ValueError` unless the token can commit to the repository or create it. Nothing is written."""
        with self._translate_errors():
            account = self._api.whoami()
            if self._head is not None:
                return self._api.auth_check(self.id, repo_type=self.type, write=True)
        namespace, access = self.id.partition("/")[0], account.get("auth", {}).get("accessToken", {})
        if access.get("role") == "fineGrained":
            scopes = access["fineGrained"].get("scoped", [])
            namespaces = [scope["entity"].get("name", "") for scope in scopes if "repo.write" in scope["permissions"]]
        else:
            organizations = [org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read"]
            namespaces = [] if access.get("role") == "read" else [account["name"], *organizations]
        if namespace.lower() not in map(str.lower, namespaces):
            raise ValueError(f"The {self.type} repository {self.id} cannot be created. {ADVICE_BY_STATUS[403]}")
        return None

    def read_file(self, path: str) -> bytes | None:
        if path not in self.paths:
            return None
        with self._translate_errors(), limit_hub_timeout(), TemporaryDirectory() as cache:
            file = self._api.hf_hub_download(self.id, path, repo_type=self.type, revision=self._head, cache_dir=cache)
            return Path(file).read_bytes()

    def commit(
        self,
        files: Files,
        message: str,
        description: str | None = None,
        create_pr: bool = False,
        delete_patterns: Collection[str] = (),
    ) -> CommitInfo:
        """Add `files` and delete the other paths that match `delete_patterns`, in one commit.

        The Hub rejects the commit if the repository has changed since the snapshot.
        """
        other_paths = sorted(self.paths - set(files))
        stale_paths = [path for path in other_paths if any(fnmatch(path, pattern) for pattern in delete_patterns)]
        additions = [CommitOperationAdd(path, content) for path, content in files.items()]
        with self._translate_errors():
            if self._head is None:
                self._create()
            if self.revision and not self._has_branch:
                self._api.create_branch(self.id, branch=self.revision, repo_type=self.type, exist_ok=True)
            return self._api.create_commit(
                self.id,
                [*additions, *map(CommitOperationDelete, stale_paths)],
                commit_message=message,
                commit_description=description,
                repo_type=self.type,
                revision=self.revision,
                create_pr=create_pr,
                parent_commit=self._head,
            )

    def _create(self) -> None:
        sdk = hardware = None
        if self.type == "space":
            sdk, account = "gradio", self._api.whoami()
            # A free personal account can create a Gradio Space only on ZeroGPU.
            if self.id.lower().startswith(f"{account['name'].lower()}/") and not account.get("isPro"):
                hardware = SpaceHardware.ZERO_A10G
        self._api.create_repo(
            self.id, repo_type=self.type, private=self.private, space_sdk=sdk, space_hardware=hardware
        )

    def _fetch_info(self, revision: str | None) -> ModelInfo | DatasetInfo | SpaceInfo | None:
        try:
            return self._api.repo_info(self.id, repo_type=self.type, revision=revision)  # type: ignore[return-value]
        except (RepositoryNotFoundError, RevisionNotFoundError):
            return None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise `ValueError` for an HTTP 4xx response, and `ConnectionError` for any other failure."""
        try:
            yield
        # The HTTP client's errors share no base class with the Hub's, and a failed upload wraps them.
        except Exception as error:
            for cause in iter_causes(error):
                if 400 <= (status := getattr(getattr(cause, "response", None), "status_code", 0)) < 500:
                    detail = getattr(cause, "server_message", None) or str(error).strip().splitlines()[-1]
                    raise ValueError(
                        f"The Hub rejected a request for the {self.type} repository {self.id} ({status}: {detail}). "
                        f"{ADVICE_BY_STATUS.get(status, '')}".strip()
                    ) from error
            detail = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ConnectionError(
                f"The connection to the Hub failed while publishing {self.id} ({detail}). Commits are atomic and the "
                "local model is unchanged, so it is safe to publish again."
            ) from error
