"""Whole-file reads and atomic writes on a folder or an fsspec URL."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from rexflow.core.errors import InfrastructureError, InputError, Problem
from rexflow.store.layout import STAMP
from rexflow.utils.files import looked_up_afresh, remove_tree, replacing, scratch_folder

STORE_FORMAT = 1


class Store:
    """Reads and writes the files of a store, by relative paths with `/`.

    A missing file raises `FileNotFoundError`, and any other fault of the store `InfrastructureError`.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        given = os.fspath(location or os.environ.get("REXFLOW_RESULTS") or "results").removeprefix("file://")
        self.folder = None if "://" in given else Path(given).expanduser().resolve()
        self.url = str(self.folder) if self.folder else given.rstrip("/")

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return Store, (self.url,)

    def __repr__(self) -> str:
        return f"Store({self.url!r})"

    def locate(self, path: str) -> str:
        """The full path or URL, for messages and for other tools."""
        return f"{self.url}/{path}"

    def check(self, *, writing: bool = False) -> None:
        """Refuse a store that cannot be reached or written, or is from a later release. Changes nothing."""
        remedy = "Mend it, or choose another store with --results."
        try:
            if self.folder and self.folder.is_file():
                raise InputError(Problem(self.url, "is a file, not a store", "Give --results a folder."))
            if self.exists(STAMP) and (found := json.loads(self.read(STAMP))["format"]) > STORE_FORMAT:
                what = f"has format {found}, but this release reads up to {STORE_FORMAT}"
                raise InputError(Problem(self.url, what, "Upgrade rexflow."))
            if writing:
                self._try_a_write()
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(Problem(self.locate(STAMP), f"is damaged ({error})", remedy)) from error
        except (InfrastructureError, OSError) as error:
            what = f"the store cannot be {'written' if writing else 'read'} ({error.__cause__ or error})"
            raise InputError(Problem(self.url, what, remedy)) from error

    def create(self) -> None:
        self.write_if_absent(STAMP, json.dumps({"format": STORE_FORMAT}).encode())

    def exists(self, path: str) -> bool:
        with self._blaming("read", path):
            return (
                looked_up_afresh(self.folder, path).exists()
                if self.folder
                else bool(self._remote.exists(self.locate(path)))
            )

    def names(self, folder: str) -> list[str]:
        """The sorted names in a folder, less temporary files. A missing folder is empty."""
        try:
            with self._blaming("list", folder):
                if self.folder:
                    found = os.listdir(self.folder / folder)  # noqa: PTH208 - no Path for each of thousands
                else:
                    listed = self._remote.ls(self.locate(folder), detail=False)
                    found = [name.rpartition("/")[2] for name in listed]
        except FileNotFoundError:
            return []
        return sorted(name for name in found if name and not name.startswith("."))

    def versions(self, folder: str) -> dict[str, object]:
        """For each name in a folder, a value that changes whenever the file is written again."""
        with contextlib.suppress(FileNotFoundError), self._blaming("list", folder):
            if self.folder:
                found = {name: (self.folder / folder / name).stat() for name in self.names(folder)}
                return {name: (each.st_ino, each.st_mtime_ns, each.st_size) for name, each in found.items()}
            listed = self._remote.ls(self.locate(folder), detail=True)
            return {facts["name"].rpartition("/")[2]: repr(facts) for facts in listed}
        return {}

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of every file under a folder, by its path in the store."""
        with self._blaming("list", folder):
            if self.folder:
                files = (path for path in (self.folder / folder).rglob("*") if path.is_file())
                return {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files}
            found = self._remote.find(self.locate(folder), detail=True)
            root = self._remote._strip_protocol(self.url)
            return {name.removeprefix(f"{root}/"): facts["size"] for name, facts in found.items()}

    @contextlib.contextmanager
    def reading(self, path: str) -> Iterator[BinaryIO]:
        with self._blaming("read", path):
            file = (
                looked_up_afresh(self.folder, path).open("rb")
                if self.folder
                else self._remote.open(self.locate(path), "rb")
            )
        with file:
            yield file

    def read(self, path: str) -> bytes:
        with self._blaming("read", path):
            if self.folder:
                return looked_up_afresh(self.folder, path).read_bytes()
            return bytes(self._remote.cat_file(self.locate(path)))

    def read_end(self, path: str, size: int) -> bytes:
        with self.reading(path) as file, self._blaming("read", path):
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read()

    def download(self, path: str, target: Path) -> None:
        with self.reading(path) as source, self._blaming("copy", path), replacing(target) as copy:
            shutil.copyfileobj(source, copy)

    @contextlib.contextmanager
    def writing(self, path: str, *, durable: bool = True) -> Iterator[BinaryIO]:
        """A file that appears whole when the block ends, and not at all if it raises.

        One that is not `durable` is written sooner, but a loss of power may leave it empty.
        """
        with self._blaming("write", path):
            if self.folder:
                with replacing(self.folder / path, durable=durable) as file:
                    yield file
                return
            with scratch_folder("upload") as scratch:
                with (scratch / "file").open("wb") as file:
                    yield file
                self._remote.put_file(str(scratch / "file"), self.locate(path))

    def write(self, path: str, content: bytes) -> None:
        with self.writing(path) as file:
            file.write(content)

    def write_if_absent(self, path: str, content: bytes) -> None:
        if not self.exists(path):
            self.write(path, content)

    def upload(self, source: Path, path: str) -> None:
        with source.open("rb") as original, self.writing(path) as copy:
            shutil.copyfileobj(original, copy)

    def remove(self, path: str) -> None:
        """Delete a file or a whole folder, if it is there."""
        with contextlib.suppress(FileNotFoundError), self._blaming("remove", path):
            if not self.folder:
                # `rm` takes some names for globs, and on S3 it is silent about files that it may not delete.
                for file in self._remote.find(self.locate(path)):
                    self._remote.rm_file(file)
            elif (self.folder / path).is_dir():
                remove_tree(self.folder / path)
            else:
                (self.folder / path).unlink()

    @cached_property
    def _remote(self) -> Any:
        import fsspec

        # Other machines write to the store too, so no listing may be remembered.
        return fsspec.core.url_to_fs(self.url, use_listings_cache=False)[0]

    def _try_a_write(self) -> None:
        name = f".{uuid.uuid4().hex}.probe"
        if self.folder:
            probe = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists()) / name
            try:
                probe.write_bytes(b"probe")
            finally:
                probe.unlink(missing_ok=True)
        else:
            self.write(name, b"probe")
            self.remove(name)

    @contextlib.contextmanager
    def _blaming(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except (InfrastructureError, InputError):
            raise
        except Exception as error:
            # Each fsspec backend has exceptions of its own, so a remote store is blamed for all of them.
            missing = isinstance(error, FileNotFoundError) and action != "write"
            if missing or (self.folder and not isinstance(error, OSError)):
                raise
            reason = getattr(error, "strerror", None) or error
            raise InfrastructureError(f"cannot {action} {self.locate(path)}: {reason}") from error
