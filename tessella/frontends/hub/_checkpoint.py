"""A checkpoint's files, from the Hugging Face hub or from a folder."""

import functools
import os
import pathlib
import re
from typing import Any

from tessella._files import PathLike, parsed_json, user_path
from tessella.errors import TessellaError, _ArgumentError
from tessella.frontends._extras import extra

Source = PathLike

_LARGEST_JSON = 2**26
_COMMIT = re.compile("[0-9a-f]{40}")


class MissingFileError(TessellaError, FileNotFoundError):
    pass


class UnreachableError(MissingFileError):
    """The hub did not say whether it has the file."""


class _OfflineError(UnreachableError):
    """The hub cannot be asked at all, and the cache lacks the file."""


class Checkpoint:
    """A folder, or one commit of a model on the hub: that of the first file that is fetched."""

    def __init__(self, source: Source) -> None:
        self._path = user_path(source)
        self.name = str(source)
        is_name = isinstance(source, str) and not source.startswith((".", "/", "~"))
        self.is_on_hub = is_name and not os.path.exists(self._path)
        self._snapshot: pathlib.Path | None = None
        self._download_options: dict[str, Any] = {}

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The contents of config.json, or of the source itself if that is a file."""
        if os.path.isfile(self._path):
            return read_json(self._path)
        config = read_json(path := self.fetch("config.json"))
        if not (versions := config.get("configuration_files")):
            return config
        choose = extra("transformers.configuration_utils").get_configuration_file
        try:
            filename = choose(versions)
        except (AttributeError, TypeError, ValueError) as error:
            raise damaged(path, f"in configuration_files, {error}") from None
        return read_json(self.fetch(filename))

    def fetch(self, filename: str) -> pathlib.Path:
        """Returns a file's path. Its name may come from a stranger, so it is checked first."""
        # Windows has the most ways out. Links are not resolved: the hub's cache is made of them.
        pieces = map(pathlib.PureWindowsPath, (filename, *filename.split("/")))
        if any(piece.anchor or ".." in piece.parts for piece in pieces):
            raise _ArgumentError(
                f"{self.name} names the file {filename!r:.80}, which is outside its folder; move "
                "the file inside, and name it from there"
            )
        if self.is_on_hub:
            return self._download(pathlib.PurePosixPath(filename))
        if not os.path.isfile(self._path / filename):
            raise MissingFileError(
                f"there is no {filename} in {self._path}; give a checkpoint's folder"
            )
        return self._path / filename

    def find(self, filename: str) -> pathlib.Path | None:
        """Returns None if the file is absent, or offline not cached. The hub's refusal raises."""
        try:
            return self.fetch(filename)
        except _OfflineError:
            return None
        except UnreachableError:
            raise
        except MissingFileError:
            return None

    def _download(self, file: pathlib.PurePosixPath) -> pathlib.Path:
        hub, commit = extra("huggingface_hub"), self._download_options.get("revision")
        if commit:
            cached = hub.try_to_load_from_cache(self.name, str(file), revision=commit)
            if cached is hub._CACHED_NO_EXIST:
                raise MissingFileError(self._not_given(file, "it has none"))
        try:
            path = pathlib.Path(hub.hf_hub_download(self.name, str(file), **self._download_options))
        except Exception as error:  # the hub's HTTP client has exception classes of its own
            raise self._failure(file, error) from error
        snapshot = path.parents[len(file.parts) - 1]
        if self._snapshot not in (None, snapshot):
            raise UnreachableError(self._not_given(file, "it gave another commit's; try again"))
        self._snapshot = snapshot
        if _COMMIT.fullmatch(snapshot.name):  # the hub would take any other name for a branch
            self._download_options["revision"] = snapshot.name
        return path

    def _failure(self, file: pathlib.PurePosixPath, error: Exception) -> MissingFileError:
        hub, http = extra("huggingface_hub"), extra("huggingface_hub.utils").httpx
        cause = error.__cause__ or error
        no_network = (hub.errors.OfflineModeIsEnabled, http.ConnectError, http.ConnectTimeout)
        is_offline = hub.is_offline_mode() or isinstance(cause, no_network)
        if is_offline or "local_files_only" in self._download_options:
            # The cache now stands for the commit, so nothing more may be downloaded beside it.
            self._download_options["local_files_only"] = True
            return _OfflineError(self._not_given(file, "offline, and it is not in the cache"))
        status = getattr(getattr(cause, "response", None), "status_code", None)
        is_absent = isinstance(error, hub.errors.EntryNotFoundError)
        if isinstance(error, hub.errors.LocalEntryNotFoundError):
            is_absent = status == 404  # a mirror's answer has no error code
        why = type(cause).__name__ + (f", status {status}" if status else "")
        return (MissingFileError if is_absent else UnreachableError)(self._not_given(file, why))

    def _not_given(self, file: pathlib.PurePosixPath, why: str) -> str:
        return (
            f"{self.name} is no folder, and the hub did not give its {file} ({why}); check the "
            "name, the network and your access to it"
        )


def read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_JSON + 1)
        if len(data) > _LARGEST_JSON:
            raise ValueError(f"it is over the limit of {_LARGEST_JSON:,} bytes")
        content = parsed_json(data)
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    if not isinstance(content, dict):
        raise damaged(path, "it is not a JSON object")
    return content


def damaged(path: pathlib.Path, why: object) -> _ArgumentError:
    return _ArgumentError(f"cannot read {path} ({why}); mend it, or download it again")
