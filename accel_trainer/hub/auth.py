"""Logging in, and making sure before training that a push can succeed."""

import logging
import sys
from typing import TYPE_CHECKING

from accel_trainer.errors import ConfigError, HubError
from accel_trainer.hub.network import LIMITS, status_of, with_retries

if TYPE_CHECKING:
    from huggingface_hub import HfApi

logger = logging.getLogger(__name__)

HOW_TO_LOG_IN = "set HF_TOKEN, or run `accel-trainer login`"


def login(token: str | None = None) -> str:
    """Log in to the Hugging Face Hub, and return the account's name.

    A given token is checked and replaces the stored one. Without one, HF_TOKEN or the stored token is checked. If
    there is none, or the Hub rejects it, the user is asked to log in; outside a terminal or notebook that is an error.
    """
    import huggingface_hub
    from huggingface_hub.utils import is_notebook

    if token is not None:
        given = token.strip()
        if (name := _account_of(given)) is None:
            raise HubError("the Hub rejected this token; make a new one at https://huggingface.co/settings/tokens")
        with_retries(lambda: huggingface_hub.login(given), "log in", LIMITS.start_attempts)
        return name

    current = huggingface_hub.get_token()
    if current and (name := _account_of(current)):
        return name
    if not (is_notebook() or (sys.stdin is not None and sys.stdin.isatty())):
        cause = "the Hub rejected the current token" if current else "there is no Hugging Face token"
        raise HubError(f"{cause}, and no terminal to ask for one; set HF_TOKEN, or pass a token to login")
    with_retries(lambda: huggingface_hub.login(skip_if_logged_in=False), "log in", attempts=1)
    current = huggingface_hub.get_token()
    if current and (name := _account_of(current)):
        return name
    raise HubError("the login gave no working token; if HF_TOKEN is set, unset it, as it overrides the stored login")


def open_for_writing(repo_id: str, private: bool, longest_wait: float | None = None) -> str:
    """Check the token, create the repo if needed, check its visibility and write access, and return its full name."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo_id)
    except ValueError:
        raise ConfigError(f"hub.repo_id: {repo_id!r} is not a repo's name; write it as user/model") from None
    if not (token := get_token()):
        raise HubError(f"pushing to {repo_id} needs a Hugging Face token with write access; {HOW_TO_LOG_IN}")
    if (account := _account_of(token, longest_wait)) is None:
        raise HubError(f"the Hub rejected the token; {HOW_TO_LOG_IN} (HF_TOKEN overrides the stored login)")
    full_name = repo_id if "/" in repo_id else f"{account}/{repo_id}"
    api = HfApi(token=token)

    def prepare() -> bool:
        try:
            api.create_repo(full_name, private=private, exist_ok=True)
            _check_write_access(api, full_name)
        except Exception as error:
            if status_of(error) not in (401, 403, 404):
                raise
            raise HubError(
                f"the token of {account} has no write access to {full_name}; "
                f"choose another repo, or make a token that may write to this one and {HOW_TO_LOG_IN}"
            ) from error
        return bool(api.model_info(full_name, revision="main").private)

    is_private = with_retries(prepare, f"open {full_name}", LIMITS.start_attempts, longest_wait=longest_wait)
    if private and not is_private:
        raise HubError(
            f"{full_name} is public, and a private repo was asked for, so nothing was uploaded; "
            "make it private on the Hub, choose another repo, or set hub.private=false"
        )
    if is_private and not private:
        logger.warning("%s is private and stays so despite hub.private=false; change that on the Hub", full_name)
    return full_name


def _check_write_access(api: "HfApi", repo_id: str) -> None:
    from huggingface_hub import CommitOperationAdd

    try:
        api.auth_check(repo_id, write=True)
    except Exception as error:
        if status_of(error) != 404:
            raise
        # Self-hosted servers may lack that route. Announcing a file needs the same right, and commits nothing.
        api.preupload_lfs_files(repo_id, [CommitOperationAdd("README.md", b"")])


def _account_of(token: str, longest_wait: float | None = None) -> str | None:
    """The account's name, or None if the token is invalid."""
    from huggingface_hub import HfApi

    # The HTTP library would quote a token that is not a valid header in its error.
    if not (token and token.isascii() and token.isprintable()):
        return None

    def ask() -> str | None:
        try:
            return HfApi().whoami(token)["name"]
        except Exception as error:
            if status_of(error) == 401:
                return None
            raise

    return with_retries(ask, "check the token", LIMITS.start_attempts, longest_wait=longest_wait)
