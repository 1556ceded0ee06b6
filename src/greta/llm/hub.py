"""From a model's name to a folder, by way of the Hugging Face hub."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from greta.errors import ModelError

_DESCRIPTION = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_WEIGHTS = ["model*.safetensors"]


def download(
    name: str,
    revision: str | None,
    check: Callable[[Path], object],
    complete: Callable[[Path], object],
) -> Path:
    """The folder of a repository's files. One that is already complete needs no network.

    Both tests raise ModelError. `check` sees the folder before any weights are fetched.
    """
    # Importing the client takes a good part of a second, which `import greta` must not.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import (
        GatedRepoError,
        HFValidationError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    def fetch(patterns: list[str], offline: bool = False) -> Path:
        try:
            return Path(
                snapshot_download(
                    name, revision=revision, allow_patterns=patterns, local_files_only=offline
                )
            )
        except GatedRepoError:
            reason = "it is gated; accept its licence on huggingface.co and run `hf auth login`"
        except RevisionNotFoundError:
            reason = f"it has no revision {revision!r}"
        except (HFValidationError, RepositoryNotFoundError):
            reason = "there is no such folder, and no such model on the hub"
        except Exception as error:  # The client lets its HTTP library's own errors through.
            first_line = str(error).strip().partition("\n")[0]
            reason = f"there is no such folder, and the download failed: {first_line}"
        raise ModelError(f"cannot get {name}: {reason}")

    with suppress(ModelError):
        folder = fetch(_DESCRIPTION + _WEIGHTS, offline=True)
        complete(folder)
        return folder
    check(fetch(_DESCRIPTION))
    return fetch(_DESCRIPTION + _WEIGHTS)
