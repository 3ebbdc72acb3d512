"""`kernelgen.lock`: a project's files as kernelgen wrote them, before the owner's edits.

It is the base of the next three-way merge, so no later release needs this one's templates. The
contents are compressed, which also keeps a search and replace over the project from changing them.
"""

import base64
import tomllib
import zlib
from dataclasses import asdict, dataclass, field, replace

from .card import quoted
from .commands import command
from .errors import UsageError
from .files import Files, decoded, write_files
from .project import Project

LOCK = "kernelgen.lock"
_HEADER = """\
# The files as kernelgen wrote them, which `kernelgen update` compares with yours.
# Commit this file, and don't edit it.
"""


@dataclass(frozen=True)
class Lock:
    base: Files = field(default_factory=dict)
    # What `--template` rendered, so that an update needs neither that template nor the network.
    template: Files = field(default_factory=dict)
    # What `kernelgen derive` wrote from the owner's reference. An update leaves these alone.
    derived: Files = field(default_factory=dict)
    # The files that defined the package's interface before an update that conflicted or changed
    # it, so that a later `update` can still say whether the version can stay. Each name starts
    # with the package's version at that time, as in `v1/layers.py`.
    previous: Files = field(default_factory=dict)

    def dump(self) -> bytes:
        """One line a file, so that git can merge two branches' locks."""
        lines = [_HEADER]
        for section, files in asdict(self).items():
            lines += [f"\n[{section}]\n"] if files else []
            for name in sorted(files):
                packed = base64.b64encode(zlib.compress(files[name], 9)).decode()
                lines.append(f'{quoted(name)} = "{packed}"\n')
        return "".join(lines).encode()


def parse_lock(content: bytes) -> Lock:
    try:
        sections = {
            section: {name: zlib.decompress(base64.b64decode(text)) for name, text in files.items()}
            for section, files in tomllib.loads(decoded(content, LOCK)).items()
        }
        return Lock(base=sections.pop("base"), **sections)
    except (ValueError, TypeError, KeyError, AttributeError, zlib.error):
        raise UsageError(
            f"{LOCK} is damaged.", "Restore it, or remove it and run: kernelgen update"
        ) from None


def edited_by_hand(project: Project, name: str) -> bool:
    """Whether the file at `name` exists, and isn't known to be what kernelgen last wrote there."""
    path, lock_path = project.root / name, project.root / LOCK
    if not path.is_file():
        return False
    lock = parse_lock(lock_path.read_bytes()) if lock_path.is_file() else Lock()
    return decoded(path.read_bytes(), path).encode() != lock.derived.get(name, lock.base.get(name))


def write_derived(project: Project, files: Files, read: Files) -> None:
    """`write_files`, and record in the lock that kernelgen wrote these."""
    if not (project.root / LOCK).is_file():
        fix = f"Write it: {command('update', project.root, *project.model_options)}"
        raise UsageError(f"{project.name} has no {LOCK}.", fix)
    before = (project.root / LOCK).read_bytes()
    lock = parse_lock(before)
    written = {**lock.derived, **{name: decoded(data).encode() for name, data in files.items()}}
    derived = {name: data for name, data in written.items() if data != lock.base.get(name)}
    after = replace(lock, derived=derived).dump()
    write_files(project.root, {**files, LOCK: after}, {**read, LOCK: before})
