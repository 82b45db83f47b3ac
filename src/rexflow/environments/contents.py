"""Lists what was installed in a folder, and notices when a file of it is gone, as after a disk's purge."""

import json
import os
from pathlib import Path


def list_contents(installed: Path) -> bytes:
    """Each folder with its time and the names in it. Bytecode is left out, since Python does without it."""
    contents = {}
    for folder, folders, files in os.walk(installed):
        folders[:] = (name for name in folders if name != "__pycache__")
        contents[folder] = (os.lstat(folder).st_mtime_ns, "/".join(folders + files))
    return json.dumps(contents).encode()


def first_lost(contents: Path) -> str | None:
    """The path of something that is gone, of those in a file that `list_contents` gave the text for."""
    try:
        for folder, (modified_ns, names) in json.loads(contents.read_bytes()).items():
            # Removing a file changes its folder's time, which spares a look at each file.
            if os.lstat(folder).st_mtime_ns != modified_ns:
                for name in names.split("/"):
                    os.lstat(f"{folder}/{name}")
    except OSError as error:
        return str(error.filename)
    except ValueError:
        return str(contents)
    return None
