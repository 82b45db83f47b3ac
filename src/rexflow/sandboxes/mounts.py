"""The one list of mounts that every isolating sandbox is built from, and what it shows of the host."""

import functools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from rexflow.sandboxes.layers import Layer

_TOP_FOLDERS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
_SETTINGS = (
    "alternatives",
    "fonts",
    "ld.so.cache",
    "ld.so.conf",
    "ld.so.conf.d",
    "matplotlibrc",
    "mime.types",
    "os-release",
    "protocols",
    "services",
    "java*",
    "python3*",
    "R",
    "crypto-policies",
    "pki/ca-trust",
    "pki/tls/certs",
    "pki/tls/cert.pem",
    "pki/tls/openssl.cnf",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
)
_PROCESSORS = ("/sys/devices/system/cpu", "/sys/devices/system/node")
_HARDWARE = ("/sys/bus", "/sys/class", "/sys/devices", "/sys/module")
_KERNEL_SETTINGS = ("acpi", "bus", "fs", "irq", "scsi", "sys", "sysrq-trigger")


@dataclass(frozen=True)
class Bind:
    source: Path
    """With its links resolved."""
    target: str
    writable: bool = False
    layer: Layer | None = None
    """Set when the source is a folder of the sandbox's own, in which mount points may be made."""
    content: bytes | None = None
    """What the source is to hold, until it is `written`."""

    def written(self) -> "Bind":
        if self.content is None:
            return self
        self.source.write_bytes(self.content)
        return replace(self, content=None)

    @property
    def overlay(self) -> Layer | None:
        return self.layer if self.layer and self.layer.lower else None


def arrange(binds: Iterable[Bind], hidden: Iterable[Path], scratch: Path) -> list[Bind]:
    """The binds with a cover over each hidden folder, outermost first, and with their mount points made."""
    by_target = {_parts(bind.target): bind for bind in binds}
    private = _existing(hidden)
    for bind in list(by_target.values()):
        for target, is_folder in _exposed(bind, private):
            if _parts(str(target)) not in by_target:
                by_target[_parts(str(target))] = _cover(target, scratch, is_folder=is_folder)
    ordered = sorted(by_target)
    for parts in ordered:
        depth = next((depth for depth in reversed(range(len(parts))) if parts[:depth] in by_target), None)
        if depth is not None and (layer := by_target[parts[:depth]].layer):
            layer.make_mount_point("/".join(parts[depth:]), folder=by_target[parts].source.is_dir())
    return [by_target[parts] for parts in ordered]


def _parts(target: str) -> tuple[str, ...]:
    """The names in a path. Sorting and searching these is several times quicker than with `Path`."""
    return tuple(name for name in target.split("/") if name not in ("", "."))


def _existing(paths: Iterable[Path]) -> list[Path]:
    resolved = {path.resolve() for path in set(paths)}
    return [path for path in resolved if path.exists()]


def _exposed(bind: Bind, private: Sequence[Path]) -> Iterator[tuple[PurePosixPath, bool]]:
    """Where the bind would show something private. Of nested folders, covering the outermost is enough."""
    source = (bind.layer and bind.layer.lower) or bind.source
    folder = f"{source}/".replace("//", "/")  # comparing text is far quicker than `Path.parents`
    inside = [path for path in private if str(path).startswith(folder)]
    for path in inside:
        if not any(other in path.parents for other in inside):
            yield PurePosixPath(bind.target, path.relative_to(source)), path.is_dir()


def _cover(target: PurePosixPath, scratch: Path, *, is_folder: bool) -> Bind:
    folder = Path(tempfile.mkdtemp(prefix="cover-", dir=scratch))
    if is_folder:
        return Bind(folder, str(target), layer=Layer(folder))
    (folder / "empty").touch()
    return Bind(folder / "empty", str(target))


@functools.cache
def kernel_binds(*, gpus: bool) -> tuple[Bind, ...]:
    """Read-only views of the kernel. CUDA reads much of /sys, numerical libraries only the processors."""
    names = list(_HARDWARE if gpus else _PROCESSORS)
    if os.getuid() == 0:  # root needs no capability to write to these
        names += [f"/proc/{name}" for name in _KERNEL_SETTINGS]
    return tuple(Bind(Path(name), name) for name in names if Path(name).exists())


@functools.cache
def system_binds() -> tuple[Bind, ...]:
    folders = [Path("/", name) for name in _TOP_FOLDERS if name not in system_links()]
    settings = [path for pattern in _SETTINGS for path in Path("/etc").glob(pattern)]
    return tuple(Bind(path.resolve(), str(path)) for path in folders + settings if path.exists())


@functools.cache
def system_links() -> dict[str, str]:
    """The top folders that are links, such as `bin` to `usr/bin`."""
    return {name: str(Path("/", name).readlink()) for name in _TOP_FOLDERS if Path("/", name).is_symlink()}


def is_system_folder(folder: Path) -> bool:
    """Whether mounting this folder would show the whole host, or replace an image's own system."""
    return str(folder) in ("/", *(f"/{name}" for name in _TOP_FOLDERS))
