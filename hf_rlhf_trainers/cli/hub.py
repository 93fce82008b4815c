"""Uploading an export to the Hugging Face Hub."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..checkpoints.names import HEAD_NAME, PICKLED_HEAD_NAME
from ..errors import WriteError
from .usage import UsageError

_NOT_EXPORTED = "_*"  # `export_model` takes a folder as empty if all its files have such names.
# If they stayed in the repository, they could be loaded in place of the new weights or beside them.
_EARLIER_WEIGHTS = ["model*.safetensors*", HEAD_NAME, PICKLED_HEAD_NAME]


@dataclass(frozen=True)
class HubRepository:
    """A model repository, which need not exist yet. `private` applies when it is created."""

    repo_id: str
    private: bool | None

    @classmethod
    def checked(cls, name: str, private: bool | None) -> Self:
        """The repository `name`. It raises a `UsageError` if an upload is sure to fail, and changes nothing."""
        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise UsageError(f"{name!r} is not a valid name on the Hub. Set --hub_model_id. {error}") from None
        if get_token() is None:
            raise UsageError("--push_to_hub needs a login. Run `hf auth login`, or set HF_TOKEN.")
        try:
            account = HfApi().whoami()
            repository = cls(name if "/" in name else f"{account['name']}/{name}", private)
            role = account.get("auth", {}).get("accessToken", {}).get("role")
            owners = [each["name"] for each in (account, *account.get("orgs", ()))]
            problem = repository._access_problem(role, owners) or repository._content_problem()
        except Exception as error:  # Each release of huggingface_hub has the errors of another HTTP client.
            problem = f"--push_to_hub cannot use the Hub: {_described(error)}"
        if problem:
            raise UsageError(problem)
        return repository

    def upload(self, folder: str) -> str:
        """Upload the export in `folder`, and return the repository's address. A failure says how to try again."""
        api, retry = HfApi(), ["hf", "upload", self.repo_id, str(Path(folder).absolute()), "."]
        retry += ["--exclude", _NOT_EXPORTED, *(part for each in _EARLIER_WEIGHTS for part in ("--delete", each))]
        advice = f"The export is complete in {folder}. To upload it, run: {shlex.join(retry)}"
        advice += " --private" * bool(self.private)
        try:
            url = api.create_repo(self.repo_id, private=self.private, exist_ok=True)
            api.upload_folder(
                repo_id=self.repo_id,
                folder_path=folder,
                commit_message="Upload the exported model",
                ignore_patterns=_NOT_EXPORTED,
                delete_patterns=_EARLIER_WEIGHTS,
            )
        except KeyboardInterrupt:
            raise KeyboardInterrupt(advice) from None
        except Exception as error:
            raise WriteError(f"The upload to {self.repo_id} failed: {_described(error)}\n{advice}") from None
        return str(url)

    def _access_problem(self, role: str | None, owners: list[str]) -> str | None:
        if role == "read":
            return "Your token for the Hub can only read. Run `hf auth login` with a token that can write."
        # A fine-grained token may not list the organisations that it can write to.
        if role == "write" and self.repo_id.partition("/")[0].lower() not in map(str.lower, owners):
            return f"You cannot write to {self.repo_id}. Start --hub_model_id with one of: {', '.join(owners)}."
        return None

    def _content_problem(self) -> str | None:
        try:
            existing = HfApi().model_info(self.repo_id)
        except RepositoryNotFoundError:
            return None
        if self.private and not existing.private:
            return f"{self.repo_id} exists and is public. Make it private on the Hub, or choose another --hub_model_id."
        if any(file.rfilename == "adapter_config.json" for file in existing.siblings or ()):
            return (
                f"{self.repo_id} holds an adapter, which transformers would load on top of the merged model. Choose "
                "another --hub_model_id."
            )
        return None


def _described(error: Exception) -> str:
    """The error in one line. An HTTP client or a proxy may quote the header that holds the token."""
    text, token = str(error) or type(error).__name__, get_token()
    return " ".join((text.replace(token, "<token>") if token else text).split())
