"""The repo that a run pushes to: opening it, committing one push, and deleting the run's replaced files."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from accel_trainer.config.schema import HubConfig
from accel_trainer.errors import HubError
from accel_trainer.files import is_url
from accel_trainer.hub.auth import open_for_writing
from accel_trainer.hub.ledger import Ledger
from accel_trainer.hub.network import LIMITS, status_of, with_retries
from accel_trainer.hub.push import Files, Push
from accel_trainer.hub.record import Record, Revision, large_file_ids, list_files

if TYPE_CHECKING:
    from huggingface_hub import CommitOperationAdd, HfApi

logger = logging.getLogger(__name__)

# The Hub applies the repo's .gitignore to uploads unless the request brings its own. An empty one may count as none.
_IGNORE_NOTHING = "# ignore nothing\n"
_FREE_PRIVATE_BYTES = 100e9
_WARN_BELOW_PUSHES = 200  # the note on storage is a warning if fewer pushes than this would fill the free quota


class Destination:
    """Used by one thread at a time. `announce` reports progress, and raises if the push was abandoned."""

    def __init__(
        self, run_dir: Path, config: HubConfig, settings: Mapping[str, Any], announce: Callable[[str], None]
    ) -> None:
        self.repo_id = str(config.repo_id)
        self.is_open = False
        self.commits = 0
        self._run_dir, self._config, self._settings, self._announce = run_dir, config, settings, announce
        self._ledger = Ledger(run_dir, self.repo_id)
        self._not_ours: set[str] | None = None  # large files that the repo had before this launch uploaded any
        self._warned: set[str] = set()
        self._storage_explained = False

    def open(self, longest_wait: float | None = None) -> None:
        """Check access, create the repo if needed, and warn if it holds another run's model."""
        from huggingface_hub import HfApi

        self.repo_id = open_for_writing(self.repo_id, self._config.private, longest_wait)
        self._ledger = Ledger(self._run_dir, self.repo_id)

        def look() -> None:
            repo = Revision(HfApi(token=True), self.repo_id)
            with tempfile.TemporaryDirectory() as scratch:
                self._check_owner(repo, repo.record(Path(scratch)))

        with_retries(look, f"read {self.repo_id}", LIMITS.start_attempts, longest_wait=longest_wait)
        self.is_open = True

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def send(self, push: Push, *, more_will_follow: bool) -> str:
        """Bring the repo up to date with `push` in one commit, and return the commit's URL. Safe to repeat."""
        from huggingface_hub import CommitOperationDelete, HfApi

        api = HfApi(token=True)
        repo = Revision(api, self.repo_id)
        if self._config.private and not repo.private:
            raise HubError(f"{self.repo_id} has been made public; set hub.private=false to push to it")
        before = push.record_of(repo)
        self._check_owner(repo, before)
        if self._not_ours is None:
            self._delete_superseded(api)  # an earlier launch may have filled the quota
            self._not_ours = self._stored_by_others(api)
        self._announce("preparing the files")
        record, files = push.prepare(repo, before)
        if not files:  # also when a commit arrived but its reply did not
            self._delete_superseded(api)
            return f"{api.endpoint}/{self.repo_id}/commit/{repo.sha}"
        if more_will_follow and repo.private:
            self._explain_storage(files)

        additions = self._upload(api, files)
        self._ledger.checkpoints = (self._ledger.checkpoints & before.steps.keys()) | record.steps.keys()
        self._ledger.save()  # before the commit, whose reply may be lost
        self._announce("committing")
        outdated = sorted((before.files - record.files) & repo.files.keys())
        operations: list[Any] = [*additions, *(CommitOperationDelete(name, is_folder=False) for name in outdated)]
        # With a parent commit, a concurrent edit or our own late commit makes this one fail, and it is redone.
        commit = api.create_commit(
            self.repo_id, operations, commit_message=f"Push step {push.step}", parent_commit=repo.sha
        )
        self.commits += 1
        self._require_none_skipped(sorted(files.keys() - list_files(api, self.repo_id, commit.oid).keys()))
        self._delete_superseded(api)
        return commit.commit_url

    def _upload(self, api: "HfApi", files: Files) -> list["CommitOperationAdd"]:
        from huggingface_hub import CommitOperationAdd

        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        sent, total = 0, sum(addition.upload_info.size for addition in additions)
        weights = [addition for addition in additions if addition.path_in_repo.endswith(".safetensors")]
        others = [addition for addition in additions if not addition.path_in_repo.endswith(".safetensors")]
        # Weights go one at a time: that gives progress, and the client starts no threads that would delay an exit.
        for batch in [*([addition] for addition in weights), others]:
            self._announce(f"{sent / 1e6:,.1f} of {total / 1e6:,.1f} MB sent, now {batch[0].path_in_repo}")
            api.preupload_lfs_files(self.repo_id, batch, free_memory=False, gitignore_content=_IGNORE_NOTHING)
            # The client's flag is private, so the commit's files are checked too.
            self._require_none_skipped([each.path_in_repo for each in batch if getattr(each, "_should_ignore", False)])
            sent += sum(addition.upload_info.size for addition in batch)
            if batch is not others and self._not_ours is not None:
                self._ledger.uploads |= {batch[0].upload_info.sha256.hex()} - self._not_ours
                self._ledger.save()
        return additions

    def _require_none_skipped(self, names: list[str]) -> None:
        if names:
            raise HubError(
                f"{self.repo_id} did not accept {', '.join(names)}; remove the rules that match from its .gitignore"
            )

    def _check_owner(self, repo: Revision, record: Record) -> None:
        """Warn before another run's model is replaced, and keep that commit's files from ever being deleted."""
        if not record.steps or record.steps.keys() <= self._ledger.checkpoints:
            return
        self._ledger.uploads -= large_file_ids(repo.files)
        if self._not_ours is not None:
            self._not_ours |= large_file_ids(repo.files)
        if not self._continues(repo, record):
            source = f"hf://{self.repo_id}@{repo.sha}"
            advice = (
                f"To continue that run instead, launch with run.resume={source}"
                if record.checkpoint
                else f"It has no checkpoint for run.resume=hf://{self.repo_id}, but run.init_from={source} loads it"
            )
            self.warn_once(
                f"{self.repo_id} holds step {max(record.steps.values())} of another run, which this run's pushes will "
                f"replace; commit {repo.sha} keeps its files. {advice}. To keep both, choose another hub.repo_id"
            )
        # From here on it counts as seen, since a push may leave a part of it in place.
        self._ledger.checkpoints |= record.steps.keys()

    def _continues(self, repo: Revision, record: Record) -> bool:
        """Whether the repo's files come from this run, or from the run that it resumes."""
        own = self._ledger.own_checkpoints()
        resumed = str(self._settings.get("run.resume") or "")
        if resumed.startswith("hf://"):
            name, _, revision = resumed.removeprefix("hf://").partition("@")
            if name.rstrip("/").lower() == self.repo_id.lower() and revision in ("", "main", repo.sha):
                return True
        elif is_url(resumed):
            return True  # a mirror does not say what was pushed, and the user has asked to continue
        elif resumed:
            folder = Path(resumed).expanduser().absolute()
            for run_dir in (folder, folder.parent.parent):  # a run, or one of its checkpoints
                own |= Ledger(run_dir, self.repo_id).own_checkpoints()
        newest = max(record.steps, key=record.steps.__getitem__)
        return newest in own

    def _stored_by_others(self, api: "HfApi") -> set[str] | None:
        """Files are stored by content, so a rerun can upload the very file that an older commit needs."""
        try:
            return {file.file_oid for file in api.list_lfs_files(self.repo_id)} - self._ledger.uploads
        except Exception as error:
            if status_of(error) not in (401, 403, 404):
                raise
            if self._config.delete_superseded:
                self.warn_once(f"hub.delete_superseded does nothing: the Hub does not list the files of {self.repo_id}")
            return None

    def _delete_superseded(self, api: "HfApi") -> None:
        """Delete this run's uploads that no branch or tag uses. A failure only postpones that to the next push."""
        if not (self._config.delete_superseded and self._ledger.uploads):
            return
        self._announce("deleting replaced files")
        try:
            refs = api.list_repo_refs(self.repo_id)
            superseded = set(self._ledger.uploads)
            for commit in {ref.target_commit for ref in (*refs.branches, *refs.tags)}:
                superseded -= large_file_ids(list_files(api, self.repo_id, commit))
            if superseded:
                files = [file for file in api.list_lfs_files(self.repo_id) if file.file_oid in superseded]
                # Rewriting the history would change the commit ids that users and our own messages refer to.
                api.permanently_delete_lfs_files(self.repo_id, files, rewrite_history=False)
                self._ledger.uploads -= superseded
                self._ledger.save()
        except Exception as error:
            cause = f"status {status}" if (status := status_of(error)) else type(error).__name__
            self.warn_once(
                f"could not delete the replaced files in {self.repo_id} ({cause}); the next push tries again"
            )

    def _explain_storage(self, files: Files) -> None:
        if self._storage_explained or self._config.delete_superseded:
            return
        self._storage_explained = True
        size = sum(len(content) if isinstance(content, bytes) else content.stat().st_size for content in files.values())
        pushes = _FREE_PRIVATE_BYTES / size
        logger.log(
            logging.WARNING if pushes < _WARN_BELOW_PUSHES else logging.INFO,
            "Each push adds up to %s to the history of %s. Replaced files still count towards private storage, and "
            "the 100 GB of a free account hold about %s such pushes; hub.delete_superseded=true deletes this run's "
            "replaced files for good",
            *(decimal(size), self.repo_id, f"{pushes:,.0f}"),
        )
