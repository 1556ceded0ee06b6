"""A repository's files, from the Hugging Face hub or from the cache of earlier downloads."""

import errno
import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from greta.errors import ModelError

_ADDRESS = re.compile(r"^(https?://)?(www\.)?(huggingface\.co|hf\.co)/|^hf://")
_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_UNWRITABLE = (errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.ENOTDIR, errno.EROFS)


def repository(name: str) -> str | None:
    """The owner/name in a model's name or URL, or None if it is not a valid repository name."""
    bare = _ADDRESS.sub("", name).removesuffix("/")
    return bare if _NAME.fullmatch(bare) and not bare.endswith(".gguf") else None


def cached(repo: str, revision: str | None) -> list[Path]:
    """The cached snapshots, which may be partial. The snapshot of `revision` comes first.

    With no revision any will do, since fetching one quantisation moves `main` away from the others.
    The cache is read directly: its layout is documented, and the client is slow to import.
    """
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    others = [] if revision else sorted(folder.glob("snapshots/*"), key=os.path.getmtime)[::-1]
    return list(dict.fromkeys(filter(None, [snapshot(folder, revision), *others])))


def snapshot(folder: Path, revision: str | None) -> Path | None:
    """The snapshot of `revision` in a repository's cache folder, if it is there."""
    try:
        commit = (folder / "refs" / (revision or "main")).read_text("ascii").strip()
    except (OSError, ValueError):
        commit = revision or ""
    found = folder / "snapshots" / commit
    return found if re.fullmatch(r"[0-9a-f]{40}", commit) and found.is_dir() else None


def list_files(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import HfApi

    with _explained(repo, revision):
        # `list_repo_files` would retry aloud for half a minute on a machine with no network.
        files = HfApi().model_info(repo, revision=revision).siblings
        return [file.rfilename for file in files or ()]


def download(repo: str, revision: str | None, names: list[str]) -> Path:
    """Download these files, and return the folder of their snapshot."""
    from huggingface_hub import snapshot_download

    with _explained(repo, revision):
        patterns = [glob.escape(name) for name in names]
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
        return
    except errors.GatedRepoError:
        reason = "it is gated; accept its licence on huggingface.co and run `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        reason = "there is no such folder or file, and no such model on the hub"
    except Exception as error:  # The client lets its HTTP library's own errors through.
        first_line = str(error).strip().partition("\n")[0]
        reason = f"there is no such folder or file, and the download failed: {first_line}"
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            reason = (
                f"{constants.HF_HUB_CACHE} cannot be written ({error.strerror}); "
                "set HF_HOME to a folder that can"
            )
    raise ModelError(f"cannot get {repo}: {reason}")
