"""Checking that a tree on this machine is what its digest says, and that it stays so while it is in use.

Content is hashed once. After that a check compares each entry's mode, size and times, and reads no file.
The kernel sets a file's change time when it is written, renamed or replaced, so this also shows a file
that was away for a while and has come back.
"""

import stat
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rexflow.store.trees import Tree, is_unchanged, walk_tree

# A larger tree is too slow to go through before each use, so a check of it holds for a few seconds.
LARGE_ENTRIES = 2000
_TRUSTED_SECONDS = 10.0
_REMEMBERED_TREES = 64
# A tree this small, as most patches' changes are, is hashed as quickly as a file of its hashes is written.
_SMALL_ENTRIES, _SMALL_BYTES = 20, 256 * 1024


class Stamp(NamedTuple):
    """What `stat` says of an entry, less its inode number, which some network file systems change."""

    mode: int
    size: int
    modified_ns: int
    changed_ns: int


Stamps = Mapping[str, Stamp]

_checked: dict[Tree, tuple[Stamps, float]] = {}
_lock = threading.Lock()


def stamps_if_whole(tree: Tree) -> Stamps | None:
    """The state of each entry at the tree's origin. None unless the tree is there, whole and unchanged."""
    known, checked_at = _checked.get(tree, ({}, 0.0))
    try:
        is_recent = len(known) > LARGE_ENTRIES and time.monotonic() - checked_at < _TRUSTED_SECONDS
        if is_recent and Path(tree.origin).exists():
            return known
        stamps = _stamps(tree)
        if (known and _difference(known, stamps) is None) or is_unchanged(
            tree, remember=not _is_small(stamps)
        ):
            _remember(tree, stamps)
            return stamps
    except OSError:
        pass
    _remember(tree, None)
    return None


def changed_since(tree: Tree, before: Stamps, *, may_grow: bool = False) -> Path | None:
    """An entry that has been changed, moved, added or removed since the tree had those stamps."""
    try:
        stamps = _stamps(tree)
        name = _difference(before, stamps)
    except OSError:
        stamps, name = {}, ""
    _remember(tree, stamps if name is None else None)
    if may_grow and name:
        name = _difference(before, {each: stamp for each, stamp in stamps.items() if each in before})
    return None if name is None else Path(tree.origin, "" if tree.single_file else name)


def forget(tree: Tree) -> None:
    """Drop what is known of a tree whose folder is being replaced."""
    _remember(tree, None)


def _stamps(tree: Tree) -> Stamps:
    origin, left_out = Path(tree.origin), set(tree.left_out)
    found = [("", "", origin.stat()), *walk_tree(origin, left_out.__contains__, set(tree.followed))]
    return {
        name: Stamp(facts.st_mode, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
        for name, _, facts in found
    }


def _is_small(stamps: Stamps) -> bool:
    return len(stamps) <= _SMALL_ENTRIES and sum(stamp.size for stamp in stamps.values()) <= _SMALL_BYTES


def _difference(before: Stamps, after: Stamps) -> str | None:
    if added_or_removed := before.keys() ^ after.keys():
        return min(added_or_removed)
    for name, old in before.items():
        if (new := after[name]) == old:
            continue
        # A folder is modified by entries that are no part of the tree too, such as `__pycache__`.
        only_modified = new.mode == old.mode and new.modified_ns != old.modified_ns
        if not (stat.S_ISDIR(new.mode) and only_modified):
            return name
    return None


def _remember(tree: Tree, stamps: Stamps | None) -> None:
    with _lock:
        _checked.pop(tree, None)
        if stamps:
            _checked[tree] = stamps, time.monotonic()
        if len(_checked) > _REMEMBERED_TREES:
            del _checked[next(iter(_checked))]
