"""Versions and aliases in the model registry."""

import hashlib
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from mlflow.entities import Run
from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from ...errors import SettingError, TrackingError
from ..store.store import Store, is_not_found, iter_search_results
from .writer import truncate_text

_MODEL_ID_TAG = "model_id"  # on a model version, without the prefix `regtrack.`
_MODEL_VERSIONS_TAG = "mlflow.modelVersions"  # on a logged model
_MAX_TEXT_LENGTH = 5000  # of a version's tag value or description, within MLflow's limits
_MAX_UNITY_TAG_LENGTH = 1000  # of a tag value: Unity Catalog's limit
# Version numbers in a history tag, chosen so that they fit within `_MAX_UNITY_TAG_LENGTH`.
_MAX_HISTORY_LENGTH = 150


@dataclass(frozen=True, kw_only=True)
class ModelVersion:
    """A version of a registered model."""

    number: str
    uri: str
    run_id: str | None
    tags: Mapping[str, str]
    # For a refit: the held-out model that was evaluated on its behalf.
    holdout_model: ModelVersion | None = None
    # For a version created by `copy_model_version`, which copies the tags: its creation time.
    copied_at: str | None = None


def _is_forbidden(error: MlflowException) -> bool:
    return error.error_code == "PERMISSION_DENIED"


def find_run(store: Store, run_id: str | None) -> Run | None:
    """Return the run, even if deleted, or None if it was purged or the user may not read it."""
    try:
        return store.client.get_run(run_id) if run_id else None
    except MlflowException as error:
        if is_not_found(error) or _is_forbidden(error):
            return None
        raise


def check_registry_names(name: str, alias: str) -> None:
    """Raise SettingError unless `models:/<name>@<alias>` is a URI that MLflow can load."""
    is_valid_name = isinstance(name, str) and re.fullmatch(r"[^/:?#%@\\\x00-\x1f]{1,250}", name)
    if not is_valid_name or name.isspace():
        raise SettingError(
            f"MLflow could not load a model registered as {name!r}. "
            "Use a name of 1 to 250 characters, without / : ? # % @ or \\."
        )
    is_valid_alias = isinstance(alias, str) and re.fullmatch(r"(?a)[\w-]{1,200}", alias)
    is_reserved = re.fullmatch(r"(?i)latest|v\d+", str(alias))
    if is_reserved or not is_valid_alias:
        raise SettingError(
            f"{alias!r} cannot be an alias. Use letters, digits, '-' and '_'. "
            "MLflow reserves 'latest' and names such as 'v1'."
        )


class RegistryAlias:
    """One alias of one registered model. Its methods take tag names without `regtrack.`."""

    def __init__(self, store: Store, name: str, alias: str) -> None:
        check_registry_names(name, alias)
        self._is_unity_catalog = store.registry_uri.startswith("databricks-uc")
        if self._is_unity_catalog and not re.fullmatch(r"[^. ]+\.[^. ]+\.[^. ]+", name):
            raise SettingError(
                f"Unity Catalog needs name as catalog.schema.model, with no spaces; got {name!r}."
            )
        self.store = store
        self.client = store.client
        self.name = name
        self.alias = alias.lower() if self._is_unity_catalog else alias
        self.is_forbidden = False  # whether the server denied access to the registered model

    def get_lock(self) -> FileLock:
        """Return a lock for promotions on this machine: the registry has no compare-and-swap."""
        identity = f"{self.store.registry_uri} {self.name.casefold()} {Path.home()}"
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return FileLock(Path(tempfile.gettempdir(), f"regtrack-{digest}.lock"))

    def _get_tag_key(self, tag_name: str) -> str:
        key = f"regtrack.{tag_name}"
        # Unity Catalog rejects . , - = / and : in a key.
        return re.sub(r"\W", "_", key) if self._is_unity_catalog else key

    def _encode_tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        """Return `tags` with prefixed keys, and with values truncated to the registry's limit."""
        max_length = _MAX_UNITY_TAG_LENGTH if self._is_unity_catalog else _MAX_TEXT_LENGTH
        return {
            self._get_tag_key(tag_name): truncate_text(value, max_length)
            for tag_name, value in tags.items()
        }

    def _find_registered_model(self) -> RegisteredModel | None:
        try:
            return self.client.get_registered_model(self.name)
        except MlflowException as error:
            # A server with access control also denies access to a model that does not exist yet.
            self.is_forbidden = _is_forbidden(error)
            if self.is_forbidden or is_not_found(error):
                return None
            raise

    def get_version(self, number: str) -> ModelVersion | None:
        """Return the version `number`, or None if it was deleted."""
        try:
            version = self.client.get_model_version(self.name, number)
        except MlflowException as error:
            if is_not_found(error):
                return None
            raise
        holdout_model = None
        if holdout_uri := version.tags.get(self._get_tag_key("twin")):
            holdout_run_id = version.tags.get(self._get_tag_key("twin_run"))
            holdout_model = ModelVersion(
                number=str(number), uri=holdout_uri, run_id=holdout_run_id, tags={}
            )
        is_copy = re.fullmatch(r"models:/[^/]+[/@].+", version.source or "")
        return ModelVersion(
            number=str(number),
            uri=f"models:/{self.name}/{number}",
            run_id=version.run_id,
            tags=version.tags,
            holdout_model=holdout_model,
            copied_at=str(version.creation_timestamp) if is_copy else None,
        )

    def get_current_version(self) -> ModelVersion | None:
        """Return the version that the alias points to, if any."""
        registered_model = self._find_registered_model()
        if registered_model is None:
            return None
        self._use_stored_names(registered_model)
        number = registered_model.aliases.get(self.alias)
        return self.get_version(number) if number else None

    def _use_stored_names(self, registered_model: RegisteredModel) -> None:
        """Use the stored spelling of the model and the alias, if the registry ignores case."""
        self.name = registered_model.name
        similar_aliases = [
            name for name in registered_model.aliases if name.lower() == self.alias.lower()
        ]
        if not similar_aliases or self.alias in similar_aliases:
            return
        try:
            self.client.get_model_version_by_alias(self.name, self.alias)
        except MlflowException as error:
            if is_not_found(error):  # the registry is case-sensitive, so this alias is new
                return
            raise
        self.alias = similar_aliases[0]

    def is_version_of(self, version: ModelVersion, model_id: str) -> bool:
        """Return whether `version` was registered from the logged model `model_id`."""
        return version.tags.get(self._get_tag_key(_MODEL_ID_TAG)) == model_id

    def _find_version_number(self, model_id: str, run_id: str) -> str | None:
        """Return the number of a ready version of the logged model `model_id`, if it has one."""
        # Unity Catalog can search only by name, and its search results have no tags.
        quote = next((character for character in "'\"" if character not in self.name), None)
        query = f"name = {quote}{self.name}{quote}" if quote else f"run_id = '{run_id}'"
        for candidate in iter_search_results(self.client.search_model_versions, query):
            if candidate.run_id == run_id and candidate.status == "READY":
                version = self.get_version(candidate.version)
                if version and self.is_version_of(version, model_id):
                    return version.number
        return None

    def register(
        self, model_id: str, run_id: str, tags: Mapping[str, str], description: str
    ) -> str:
        """Set `tags` and `description` on the version of `model_id`, and return its number.

        The registered model and the version are created only if they do not exist.
        """
        if self._find_registered_model() is None:
            self._create_registered_model()
        tags = {**tags, _MODEL_ID_TAG: model_id}
        description = truncate_text(description, _MAX_TEXT_LENGTH)
        number = self._find_version_number(model_id, run_id)
        if number is not None:
            self.set_tags(number, tags)
            self.client.update_model_version(self.name, number, description)
            return number
        source = self.client.get_logged_model(model_id).artifact_location
        version = self.client.create_model_version(
            self.name,
            source,
            run_id,
            tags=self._encode_tags(tags),
            description=description,
            model_id=model_id,
        )
        number = str(version.version)
        self._mark_registered(model_id, number)
        return number

    def _mark_registered(self, model_id: str, number: str) -> None:
        """Tag the logged model as `mlflow.register_model` does, so its page shows the version."""
        with suppress(MlflowException):  # a user who may promote a model may not be able to tag it
            tags = self.client.get_logged_model(model_id).tags
            versions = json.loads(tags.get(_MODEL_VERSIONS_TAG, "[]"))
            versions.append({"name": self.name, "version": number})
            self.client.set_logged_model_tags(model_id, {_MODEL_VERSIONS_TAG: json.dumps(versions)})

    def _create_registered_model(self) -> None:
        try:
            self.client.create_registered_model(self.name)
        except MlflowException as error:
            if self._find_registered_model() is not None:  # another process has just created it
                return
            if self.is_forbidden and error.error_code == "RESOURCE_ALREADY_EXISTS":
                raise TrackingError(
                    f"The registered model {self.name!r} exists, and you have no permission to "
                    "read it. Ask its owner for access, or choose another name."
                ) from None
            raise

    def set_tags(self, number: str, tags: Mapping[str, str]) -> None:
        """Set `tags` on the version `number`."""
        for key, value in self._encode_tags(tags).items():
            self.client.set_model_version_tag(self.name, number, key, value)

    def get_history(self, current_version: ModelVersion) -> list[str]:
        """Return the numbers of the versions that had the alias before `current_version`.

        The most recent is first, and versions that were rolled back are excluded.
        """
        numbers: list[str] = []
        version: ModelVersion | None = current_version
        # A version of format 1 has no history tag, but names the version that it replaced.
        while version and self._has_valid_history(version):
            history = version.tags.get(self._get_tag_key(f"history.{self.alias}"))
            if history is not None:
                return numbers + re.findall(r"\d+", history)
            replaced_number = version.tags.get(self._get_tag_key(f"replaced.{self.alias}"), "none")
            if replaced_number == "none":
                break
            is_cycle = replaced_number in (current_version.number, *numbers)
            numbers.append(replaced_number)
            version = None if is_cycle else self.get_version(replaced_number)
        return numbers

    def _has_valid_history(self, version: ModelVersion) -> bool:
        """Return False if `version`'s history tag was copied from another version.

        The version numbers in such a tag belong to the registered model that it was copied from.
        """
        owner = version.tags.get(self._get_tag_key(f"history_owner.{self.alias}"))
        return version.copied_at in (None, owner)

    def move(
        self, number: str, expected_version: ModelVersion | None, history: Sequence[str]
    ) -> None:
        """Point the alias to the version `number`, provided it still points to `expected_version`.

        `history` lists the version numbers that later rollbacks will restore, most recent first.
        """
        current_version = self.get_current_version()
        current_number = current_version.number if current_version else None
        expected_number = expected_version.number if expected_version else None
        if current_number != expected_number:
            raise TrackingError(
                f"The alias {self.alias!r} was moved by someone else during this operation, and "
                "has been left as they set it. Try again."
            )
        tags = {f"history.{self.alias}": " ".join(history[:_MAX_HISTORY_LENGTH]) or "none"}
        version = self.get_version(number)
        if version and version.copied_at:
            tags[f"history_owner.{self.alias}"] = version.copied_at
        self.set_tags(number, tags)
        self.client.set_registered_model_alias(self.name, self.alias, number)
