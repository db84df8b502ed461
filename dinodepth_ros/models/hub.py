"""Fetches files from the Hugging Face hub or its local cache, and translates its errors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dinodepth_ros.core.errors import DinoDepthError

_NETWORK_ERRORS = {
    "ConnectionError",
    "LocalEntryNotFoundError",
    "OfflineModeIsEnabled",
    "TransportError",
}

logger = logging.getLogger(__name__)


def find_cached_file(repository: str, file_name: str, revision: str = "main") -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, file_name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def fetch_file(repository: str | Path, file_name: str, revision: str = "main") -> Path:
    """Return a file of a directory or of a hub repository. A cached file needs no network."""
    if isinstance(repository, Path):
        if not (repository / file_name).is_file():
            raise DinoDepthError(f"{repository} has no {file_name}")
        return repository / file_name
    with translate_hub_errors(repository):
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

        if path := find_cached_file(repository, file_name, revision):
            return path
        # Fail early: the download would retry first, and then raise a less specific error.
        get_hf_file_metadata(hf_hub_url(repository, file_name, revision=revision))
        logger.info("Downloading %s of %s", file_name, repository)
        return Path(hf_hub_download(repository, file_name, revision=revision))


@contextmanager
def translate_hub_errors(repository: str | Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client propagates its HTTP library's exception types
        reason = _describe_error(repository, error)
        raise DinoDepthError(f"cannot get {repository}: {reason}") from None


def _describe_error(repository: str | Path, error: BaseException) -> str:
    """Search the exception chain, as the client and transformers wrap the specific error."""
    type_names: set[str] = set()
    cause: BaseException | None = error
    while cause:
        type_names |= {base.__name__ for base in type(cause).__mro__}
        cause = cause.__cause__
    if "GatedRepoError" in type_names:
        return (
            f"it is gated. Accept its license at https://huggingface.co/{repository}, "
            "then run `hf auth login`"
        )
    if "SafetensorError" in type_names:
        return "its weights are corrupt or truncated: delete them, and download or copy them again"
    if "RepositoryNotFoundError" in type_names:
        return "the Hugging Face hub has no such model, or it is private"
    if type_names & _NETWORK_ERRORS:
        return (
            "the Hugging Face hub is unreachable. Connect once, or copy a directory "
            "that `dinodepth export` has written on another machine"
        )
    return " ".join(str(error).split())[:300]
