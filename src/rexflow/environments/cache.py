"""Caches builds on each machine, and pins the choice of versions in each store."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from rexflow.core.errors import InfrastructureError
from rexflow.environments.contents import first_lost, list_contents
from rexflow.environments.resolved import Versions
from rexflow.store import layout
from rexflow.store.store import Store
from rexflow.utils.files import home, home_folder, remove_tree, replacing

ENVIRONMENTS = "environments"
CONDA_DOWNLOADS = "conda/pkgs"
_READY = "ready"
_IMAGE = "docker-image"
_CONTENTS = ".contents"


def exclusively(digest: str) -> FileLock:
    """Hold a lock across threads and processes. The system releases it when its holder dies."""
    return FileLock(home_folder("locks") / f"environment-{digest}")


def built_once(digest: str, build: Callable[[Path], None]) -> Path:
    """Return the folder of this build, calling `build` to make it if this machine lacks it.

    An environment holds its own path, so it cannot be built aside and moved. Each try gets a new path
    instead, where the orphans of a killed build cannot write, and a marker names the one that finished.
    """
    folder = home_folder(ENVIRONMENTS) / digest
    with contextlib.suppress(FileNotFoundError):
        os.utime(folder)  # tells `gc` that it is about to be used
    if not (built := finished(folder)):
        with exclusively(digest):
            built = finished(folder) or _build_anew(folder, build)
    return built


def raise_if_damaged(folders: Iterable[Path]) -> None:
    """Raise if one of these is a build that has lost files, and have it built again when it is next needed.

    Clusters purge old files from scratch disks, and a patch must not be blamed for the crash that follows.
    """
    environments = (home() / ENVIRONMENTS).resolve()
    for built in folders:
        if built.parent.parent.resolve() == environments and (
            lost := first_lost(built.with_suffix(_CONTENTS))
        ):
            with exclusively(built.parent.name):
                if finished(built.parent) == built:
                    (built.parent / _READY).unlink()
            raise InfrastructureError(
                f"the environment has lost {lost}, as happens when a disk is purged. It will be built again."
            )


def note_image(digest: str, tag: str) -> None:
    """Tell `gc` that rexflow built this Docker image, and has just had a use for it."""
    with replacing(home_folder(ENVIRONMENTS) / digest / _IMAGE) as marker:
        marker.write(tag.encode())


def image_in(folder: Path) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return (folder / _IMAGE).read_text()
    return None


def pinned(store: Store, recipe: str, resolve: Callable[[], Versions]) -> Versions:
    """Return the versions first chosen for this recipe, so that a new release repeats no execution."""
    with exclusively(recipe):
        if versions := read_pin(store, recipe):
            return versions
        versions = resolve()
        if chosen_elsewhere := read_pin(store, recipe):
            return chosen_elsewhere
        store.write(
            layout.environment_pin(recipe), versions.model_dump_json(indent=1, exclude_defaults=True).encode()
        )
        return versions


def read_pin(store: Store, recipe: str) -> Versions | None:
    with contextlib.suppress(FileNotFoundError, ValidationError):
        return Versions.model_validate_json(store.read(layout.environment_pin(recipe)))
    return None


def finished(folder: Path) -> Path | None:
    try:
        name = (folder / _READY).read_text()
    except FileNotFoundError:
        return None
    built = folder / name
    # Scripts name their interpreter by its whole path, so a folder is of no use once the home has moved.
    is_in_place = built.is_dir() and name.startswith("/") and built.parent.samefile(folder)
    return built if built.is_file() or is_in_place else None


def _build_anew(folder: Path, build: Callable[[Path], None]) -> Path:
    remove_tree(folder)
    target = folder / uuid.uuid4().hex[:8]
    try:
        folder.mkdir(exist_ok=True)
        build(target)
        target.with_suffix(_CONTENTS).write_bytes(list_contents(target))
        with replacing(folder / _READY, durable=True) as marker:
            marker.write(os.fsencode(target if target.is_dir() else target.name))
    except OSError as error:
        raise InfrastructureError(f"cannot build an environment in {folder}: {error}") from error
    finally:
        if not finished(folder):
            remove_tree(folder)
    return target
