"""Folders named by their content. A file is hashed again only when its size, times or inode change."""

import contextlib
import functools
import hashlib
import json
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from rexflow.core.records import Record
from rexflow.utils.digests import digest_bytes, digest_of
from rexflow.utils.files import home_folder, replacing

SINGLE_FILE = "file"
# History can hold gold on another branch, and bytecode differs from one installation to the next.
_NEVER_CONTENT = {".git", "__pycache__"}
# A file changed this recently could change again within one tick of the clock, unnoticed.
_SETTLED_NS = 50_000_000


class Entry(NamedTuple):
    kind: Literal["file", "executable", "link", "folder"]
    content: str
    """A file's digest or a link's target. Only empty folders are listed."""


Listing = Mapping[str, Entry]
Skip = Callable[[str], bool]


class Tree(Record):
    digest: str
    origin: str
    """Where it was found, on the machine that read the task."""
    single_file: bool = False
    left_out: tuple[str, ...] = ()
    """Paths under the origin that are no part of it."""
    followed: tuple[str, ...] = ()
    """Links under the origin that count as the file or folder that they lead to."""


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def listing_digest(listing: Listing) -> str:
    return digest_of(entries=dict(listing))


def scan(
    origin: Path,
    *,
    without: Iterable[Path] = (),
    skip: Skip = lambda name: False,
    follow: Iterable[str] = (),
    remember: bool = True,
    hasher: Callable[[Path], str] = hash_file,
) -> Tree:
    """Name a folder or a file by its content. Only the links in `follow` are followed. Touches no store."""
    origin, followed = origin.resolve(), set(follow)
    left_out = {path.relative_to(origin).as_posix() for path in without if origin in path.parents}

    def is_left_out(name: str) -> bool:
        if skip(name):
            left_out.add(name)
        return name in left_out

    listing = _read_listing(origin, is_left_out, followed, remember, hasher)
    tree = Tree(
        digest=listing_digest(listing),
        origin=str(origin),
        single_file=origin.is_file(),
        left_out=tuple(sorted(left_out)),
        followed=tuple(sorted(followed)),
    )
    if cached_listing(tree) is None:
        cache_listing(tree, listing)
    return tree


def listing_at_origin(tree: Tree, *, remember: bool = True) -> Listing | None:
    """The tree's listing, if this machine has the tree unchanged at its origin."""
    origin, left_out = Path(tree.origin), set(tree.left_out)
    try:
        listing = _read_listing(origin, left_out.__contains__, set(tree.followed), remember, hash_file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return listing if listing_digest(listing) == tree.digest else None


def is_unchanged(tree: Tree, *, remember: bool = True) -> bool:
    """Whether this machine has the tree, as it was, at its origin."""
    return listing_at_origin(tree, remember=remember) is not None


@functools.lru_cache(maxsize=8)  # each unit asks for its codebase's, and several times for its changes'
def parse_listing(tree: Tree, text: bytes) -> Listing | None:
    """The listing in the text, or None unless it is that of this very tree."""
    try:
        listing = {name: Entry(*entry) for name, entry in json.loads(text).items()}
    except (AttributeError, RecursionError, TypeError, ValueError):
        return None
    return listing if listing_digest(listing) == tree.digest else None


def cached_listing(tree: Tree) -> Listing | None:
    """This machine's copy of the tree's listing, or None if that is missing or damaged."""
    try:
        return parse_listing(tree, listing_file(tree).read_bytes())
    except OSError:
        return None


def cache_listing(tree: Tree, listing: Listing) -> None:
    with replacing(listing_file(tree)) as file:
        file.write(json.dumps(listing).encode())


def listing_file(tree: Tree) -> Path:
    return home_folder("listings") / f"{tree.digest}.json"


def hashes_file(origin: Path) -> Path:
    return home_folder("hashes") / f"{digest_bytes(os.fsencode(origin))}.json"


def walk_tree(
    origin: Path, skip: Skip, followed: Collection[str] = ()
) -> Iterator[tuple[str, str, os.stat_result]]:
    """The name, path and status of everything in a tree, with each folder before its content."""
    if origin.is_file():
        yield SINGLE_FILE, str(origin), origin.stat()
    else:
        yield from _walk(str(origin), "", skip, followed)


def _walk(
    folder: str, prefix: str, skip: Skip, followed: Collection[str]
) -> Iterator[tuple[str, str, os.stat_result]]:
    with os.scandir(folder) as entries:
        children = sorted(entries, key=lambda child: child.name)
    for child in children:
        name = prefix + child.name
        if child.name in _NEVER_CONTENT or skip(name):
            continue
        facts = child.stat(follow_symlinks=name in followed)
        yield name, child.path, facts
        if stat.S_ISDIR(facts.st_mode):
            yield from _walk(child.path, f"{name}/", skip, followed)


def _read_listing(
    origin: Path, skip: Skip, followed: Collection[str], remember: bool, hasher: Callable[[Path], str]
) -> Listing:
    memory = hashes_file(origin)
    known = _recall(memory)
    settled_before = time.time_ns() - _SETTLED_NS
    listing: dict[str, Entry] = {}
    hashes: dict[str, str] = {}
    for name, path, facts in walk_tree(origin, skip, followed):
        listing.pop(name.rpartition("/")[0], None)  # that folder is not empty
        if stat.S_ISDIR(facts.st_mode):
            listing[name] = Entry("folder", "")
        elif stat.S_ISLNK(facts.st_mode):
            listing[name] = Entry("link", os.readlink(path))  # noqa: PTH115 - Path would tidy the target
        elif stat.S_ISREG(facts.st_mode):
            identity = f"{facts.st_ino}:{facts.st_size}:{facts.st_mtime_ns}:{facts.st_ctime_ns}"
            content = known.get(identity) or hasher(Path(path))
            listing[name] = Entry("executable" if facts.st_mode & stat.S_IXUSR else "file", content)
            if facts.st_ctime_ns < settled_before:
                hashes[identity] = content
    if remember and hashes != known:
        text = json.dumps(hashes).encode()
        with contextlib.suppress(OSError), replacing(memory) as file:  # it only saves time
            file.write(digest_bytes(text).encode() + b"\n" + text)
    return listing


def _recall(memory: Path) -> Mapping[str, str]:
    """The remembered hashes. They follow a line with their own digest, since a wrong one misnames a tree."""
    try:
        digest, _, text = memory.read_bytes().partition(b"\n")
    except OSError:
        return {}
    return dict(json.loads(text)) if digest == digest_bytes(text).encode() else {}
