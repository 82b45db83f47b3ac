"""Keeps a finished result on its worker's disk until the store has it, so that no outage loses it."""

import contextlib
import os
import random
import shutil
import stat
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from rexflow.core.errors import InfrastructureError
from rexflow.pool import allocation
from rexflow.store import layout
from rexflow.store.manifests import Execution, Generation
from rexflow.store.store import Store
from rexflow.store.trees import hash_file
from rexflow.utils.digests import digest_of
from rexflow.utils.files import home_folder, remove_tree, scratch_folder
from rexflow.utils.processes import in_background
from rexflow.utils.retries import with_retries

RENEW_SECONDS = 5.0
ABANDONED_SECONDS = 90.0
_LONGEST_PAUSE_SECONDS = 0.5

Result = TypeVar("Result", Execution, Generation)


class Outbox(Generic[Result]):
    """The result of one key on its way to the store. Its folder's and files' names outlast releases."""

    def __init__(self, store: Store, kind: type[Result], key: str) -> None:
        self.store = store
        self.key = key
        self._kind: type[Result] = kind
        name = {"key" if kind is Execution else "generation": key}
        self.folder = allocation.outbox_folder(digest_of(store=store.url, **name))

    def has_result(self) -> bool:
        """Whether the work is done, with its result here or in the store."""
        return bool(self._waiting() or self._kind.find(self.store, self.key))

    def deliver(self, work: Callable[[], None], cancelled: threading.Event) -> Result:
        """Return the store's result, which is another worker's if that came first.

        `work` is called only if there is no result yet, and must `put` one.
        """
        if not self._waiting():
            if stored := self._kind.find(self.store, self.key):
                return stored
            work()
        with allocation.keeping(self.folder, self._upload):
            return with_retries(self._upload, cancelled)

    def put(self, manifest: Result, outputs: Mapping[str, Path] | None = None, **contents: bytes) -> None:
        """Keep a result, whole or not at all: its `outputs` or artifacts, and the other files by name."""
        allocation.raise_if_ending(failed=isinstance(manifest, Generation) or bool(manifest.failure))
        try:
            with scratch_folder("result") as parcel:
                for name, file in _files(manifest).items():
                    if file.output and outputs:
                        _link_or_copy(outputs[file.output], parcel / name)
                    elif name in contents:
                        (parcel / name).write_bytes(contents[name])
                    elif (self.folder / name).exists():
                        _link_or_copy(self.folder / name, parcel / name)
                (parcel / "manifest").write_text(manifest.model_dump_json(), encoding="utf-8")
                for path in parcel.iterdir():
                    with path.open("rb") as written:
                        os.fsync(written.fileno())
                if not self._waiting():
                    remove_tree(self.folder)
                    shutil.move(parcel, self.folder)  # a cluster's outbox may be on another disk
        except OSError as error:
            raise InfrastructureError(f"cannot keep the result in {self.folder}: {error}") from error

    def _upload(self) -> Result:
        with sole_writer(self.store, layout.claims(self._kind.FOLDER, self.key)) as check:
            if not (manifest := self._kind.find(self.store, self.key)):
                if not (manifest := self._waiting()):
                    raise InfrastructureError(f"the result that waited in {self.folder} is damaged")
                for name, file in _files(manifest).items():
                    if not file.optional or (self.folder / name).exists():
                        check()
                        self.store.upload(self.folder / name, file.target)
                if verification := self._verification(manifest):
                    verification._upload()
                check()
                manifest.save(self.store)
        remove_tree(self.folder)
        return manifest

    def _waiting(self) -> Result | None:
        """The result that is here. A damaged one counts as none, so its work is done again."""
        try:
            manifest = self._kind.model_validate_json((self.folder / "manifest").read_bytes())
            is_whole = all(file.matches(self.folder / name) for name, file in _files(manifest).items())
        except (OSError, ValueError):
            return None
        verification = self._verification(manifest)
        return manifest if is_whole and (not verification or verification.has_result()) else None

    def _verification(self, manifest: Result) -> "Outbox[Execution] | None":
        """The outbox of the execution that was made in a generation's own sandbox, and goes with it."""
        key = manifest.execution if isinstance(manifest, Generation) else None
        return Outbox(self.store, Execution, key) if key else None


class _File(NamedTuple):
    """A file of a result: its path in the store, and what its manifest says of it."""

    target: str
    size: int | None = None
    digest: str | None = None
    output: str | None = None
    optional: bool = False

    def matches(self, path: Path) -> bool:
        if self.optional:
            return True
        return self.size in (path.stat().st_size, None) and self.digest in (hash_file(path), None)


def agent_records(key: str) -> dict[str, str]:
    """The files that grow while an agent works: their names in its outbox, and their paths in the store."""
    return {
        "log": layout.agent_log(key),
        "trajectory": layout.trajectory(key),
        "scores": layout.score_log(key),
    }


def _files(manifest: Execution | Generation) -> dict[str, _File]:
    """The files of a result, by their names in the outbox."""
    key = manifest.key
    if isinstance(manifest, Generation):
        records = {name: _File(target, optional=True) for name, target in agent_records(key).items()}
        artifacts = {
            each.digest: _File(layout.artifact(each.digest), each.size, output=each.digest)
            for each in manifest.artifacts
        }
        return records | artifacts | {"patch": _File(layout.patch(manifest.patch), digest=manifest.patch)}
    stored = (output for output in manifest.outputs if output.stored)
    return {
        "log": _File(layout.execution_log(key), **dict(manifest.log or ())),
        "stdout": _File(layout.execution_stdout(key), **dict(manifest.stdout or ())),
    } | {
        str(number): _File(layout.execution_output(key, each.path), each.size, each.digest, each.path)
        for number, each in enumerate(stored)
    }


def _link_or_copy(source: Path, target: Path) -> None:
    # A link to a file of a codebase or an asset would count as a change to it, in each run that reads it.
    if not any(home_folder(own).resolve() in source.resolve().parents for own in ("scratch", "outbox")):
        shutil.copyfile(source, target)
        return
    if not os.access(source, os.R_OK):
        source.chmod(stat.S_IRUSR)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copyfile(source, target)


@contextlib.contextmanager
def sole_writer(store: Store, claims: str) -> Iterator[Callable[[], None]]:
    """Claim a key. Yields a check to call before each write, which raises if the claim may have lapsed."""
    claim = _Claim(store, claims)
    try:
        claim.acquire()
        with in_background("claim", claim.renew_until):
            yield claim.check
    finally:
        with contextlib.suppress(InfrastructureError):
            claim.release()


class _Claim:
    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder
        self._name = uuid.uuid4().hex
        self._renewed_at = 0.0
        self._first_seen: dict[bytes, float] = {}

    def acquire(self) -> None:
        while True:
            self._write()
            if not self._has_rival():
                return
            self.release()
            time.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))

    def release(self) -> None:
        self._store.remove(f"{self._folder}/{self._name}")

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(RENEW_SECONDS):
            with contextlib.suppress(InfrastructureError):
                self.check()
                self._write()

    def check(self) -> None:
        if time.monotonic() - self._renewed_at > ABANDONED_SECONDS / 2:
            raise InfrastructureError(f"could not renew the claim in {self._store.locate(self._folder)}")

    def _write(self) -> None:
        began = time.monotonic()
        with self._store.writing(f"{self._folder}/{self._name}", durable=False) as file:
            file.write(uuid.uuid4().hex.encode())
        self._renewed_at = began

    def _has_rival(self) -> bool:
        return any(name != self._name and self._is_live(name) for name in self._store.names(self._folder))

    def _is_live(self, name: str) -> bool:
        """Whether a claim is still renewed. Its content tells, since machines' clocks differ."""
        try:
            content = self._store.read(f"{self._folder}/{name}")
        except FileNotFoundError:
            return False
        if time.monotonic() - self._first_seen.setdefault(content, time.monotonic()) < ABANDONED_SECONDS:
            return True
        self._store.remove(f"{self._folder}/{name}")
        return False
