"""Output that appears whole or not at all: one file, several, or a new folder of them."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from restride import _platform
from restride._files.background import Background
from restride._files.file import File, names_folder
from restride._files.links import leads_into_cache

_UNSUPPORTED = (errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_FEW_FILES = 4


@contextmanager
def atomic_output(path: str, size: int, *, overwrite: bool) -> Iterator[int]:
    """Yields the descriptor of a new file of `size` bytes, named `path` if the block succeeds."""
    with Drafts(overwrite=overwrite) as drafts:
        with drafts.add(path, size).opened() as fd:
            yield fd
        drafts.commit()


class Draft(File):
    """A file that is to become `target`. It has no name, or else the name `hidden`."""

    def __init__(self, name: str, target: str, hidden: str, old: os.stat_result | None) -> None:
        super().__init__(name, None)
        self.target, self.hidden, self.old = target, hidden, old
        self.is_unnamed = self.overwrite = False
        self.stage = 0  # drafts are published in this order
        self.spare: str | None = None  # a second name, which it has while they are

    def write(self, data: bytes) -> None:
        """Writes a header, or all of a small file."""
        with self.opened() as fd, open(fd, "wb", closefd=False) as file:
            file.seek(0)
            file.write(data)

    def flush(self, *, waits_for_disk: bool) -> None:
        with self.opened() as fd:
            if self.old:
                _platform.inherit_permissions(fd, self.hidden, self.old, self.target)
            if waits_for_disk:
                flush_to_disk(fd)
            else:
                os.close(os.dup(fd))  # a network file system reports failed writes at a close

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)

    def _reopen(self) -> int:
        return _platform.open_descriptor(self.hidden, os.O_WRONLY)


class Drafts(ExitStack):
    """Files that get their names together, at `commit`. Otherwise they leave nothing behind.

    Without `overwrite`, a name that is taken at any time is a FileExistsError. With it, a file
    that is replaced passes on its permissions. The data is on disk before it has a name, unless a
    power cut could lose nothing: it `is_derived` from files that stay, and replaces none.

    If the files are to be in `new_folder`, that appears at once with all of them. Unless it
    `follows_links`, each file replaces a symbolic link of its name.
    """

    def __init__(
        self,
        *,
        overwrite: bool,
        is_derived: bool = False,
        new_folder: str | None = None,
        follows_links: bool = True,
    ) -> None:
        super().__init__()
        self.overwrite, self.is_derived, self.new_folder = overwrite, is_derived, new_folder
        _platform.check_name(new_folder or "")
        self.obsolete: list[str] = []  # to delete once the new files stand, unless they are new
        self._follows_links = follows_links
        self._folders: list[str] = []  # to make, parents first
        self._drafts: list[Draft] = []
        self._most_open = _FEW_FILES

    def make_folder(self, path: str) -> None:
        """For files that are yet to be added. It appears with them."""
        if (
            path
            and path != self.new_folder
            and path not in self._folders
            and not os.path.isdir(path)
        ):
            _platform.check_name(path)
            self.make_folder(os.path.dirname(path))
            self._folders.append(path)

    def add(
        self,
        path: str,
        size: int,
        *,
        follows: bool = True,
        overwrite: bool = False,
        is_named: bool = False,
    ) -> Draft:
        """A new file of `size` bytes. Unless it `follows` a symbolic link, it replaces the link.

        One that `is_named` stays closed, so that a library can open it by its `hidden` name.
        """
        overwrite = overwrite or self.overwrite
        old = _file_to_replace(path, overwrite)
        follows = follows and self._follows_links and os.path.islink(path)
        target = os.path.realpath(path) if follows and not leads_into_cache(path) else path
        folder = os.path.dirname(target)
        while folder in self._folders or folder == self.new_folder:  # which do not exist yet
            folder = os.path.dirname(folder)
        draft = Draft(path, target, hidden_name(folder), old)
        draft.overwrite = overwrite
        draft.awaits_disk = old is not None or not self.is_derived
        if len(self._drafts) == _FEW_FILES:
            self._most_open += _platform.spare_descriptors() * 3 // 4
        stays_open = not is_named and len(self._drafts) < self._most_open
        self._drafts.append(draft)
        # Registered first, so that an interrupt can never fall between creation and this.
        self.callback(_remove, draft.hidden)
        self.callback(draft.close)
        # Private until it has the old file's permissions, which may be narrower than the umask's.
        mode = 0o600 if old else 0o666
        try:
            draft.fd = _platform.open_unnamed(folder or os.curdir, mode) if stays_open else None
            draft.is_unnamed = draft.fd is not None
            if draft.fd is None:
                draft.fd = _create(draft.hidden, mode)
            _reserve(draft.fd, size)
        except OSError as error:
            error.filename = path
            raise
        if not stays_open:
            draft.close()
        return draft

    def commit(self) -> None:
        """Close any input that is to be replaced first, or Windows refuses."""
        replaced = [draft.target for draft in self._drafts if draft.overwrite]
        _platform.check_replaceable([*replaced, *self.obsolete])
        replaces = any(map(os.path.lexists, replaced))
        for draft in self._drafts:
            draft.flush(waits_for_disk=replaces or bool(self.obsolete) or not self.is_derived)
        if len(self._drafts) == 1 and self.new_folder is None:
            self._publish()
            return
        publishing = Background(self._publish)  # out of the reach of Ctrl-C
        self.callback(publishing.abandon)
        publishing.start()
        publishing.wait()

    def _publish(self) -> None:
        for draft in self._drafts:
            if draft.is_unnamed and draft.fd is not None:
                _platform.give_name(draft.fd, draft.hidden)
            draft.close()  # Windows renames no open file
        if self.new_folder is None:
            self._publish_files()
        else:
            self._publish_folder(self.new_folder)
        new = {_identity(draft.target) for draft in self._drafts if self.obsolete}
        obsolete = [path for path in self.obsolete if _identity(path) not in new]
        for path in (*obsolete, *(draft.spare for draft in self._drafts if draft.spare)):
            with suppress(OSError):
                os.unlink(path)

    def _publish_files(self) -> None:
        with ExitStack() as undo:
            for folder in self._folders:
                os.mkdir(folder)
                undo.callback(os.rmdir, folder)
            for draft in self._drafts:
                if draft.spare is not None:
                    with suppress(OSError):  # there may be no hard links
                        os.link(draft.hidden, draft.spare)
                        undo.callback(os.unlink, draft.spare)
            can_undo = True
            for draft in sorted(self._drafts, key=lambda draft: draft.stage):
                replaces = os.path.lexists(draft.target)
                (_rename if draft.overwrite else _move_to_free_name)(draft.hidden, draft.target)
                if can_undo := can_undo and not replaces:
                    undo.callback(os.unlink, draft.target)
                else:
                    undo.pop_all()
            undo.pop_all()

    def _publish_folder(self, path: str) -> None:
        hidden = hidden_name(os.path.dirname(path))
        self.callback(shutil.rmtree, hidden, ignore_errors=True)
        for folder in (path, *self._folders):
            os.mkdir(hidden + folder.removeprefix(path))
        for draft in self._drafts:
            _rename(draft.hidden, hidden + draft.target.removeprefix(path))
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        _rename(hidden, path)


def flush_to_disk(fd: int, *, is_last: bool = True) -> None:
    """Or a power cut could keep a new name and lose the data.

    Of many files only the last empties the drive's own cache, which on macOS is a slow extra step.
    """
    with _if_supported():
        (_platform.wait_for_disk if is_last else os.fsync)(fd)


def hidden_name(folder: str) -> str:
    return os.path.join(folder, f".restride-{os.urandom(8).hex()}.part")


def _identity(path: str) -> object:
    """The same for two spellings of one name, where the file system ignores case or accents."""
    with suppress(OSError):
        if (status := os.lstat(path)).st_ino:
            return status.st_dev, status.st_ino
    return os.path.normpath(path).casefold()


def _file_to_replace(path: str, overwrite: bool) -> os.stat_result | None:
    _platform.check_name(path)
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if names_folder(path) or (old and stat.S_ISDIR(old.st_mode)):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if old and not stat.S_ISREG(old.st_mode):
        raise ValueError(f"{path} is a pipe or a device; name a regular file as the output")
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    return old


def _create(path: str, mode: int) -> int:
    return _platform.open_descriptor(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def _reserve(fd: int, size: int) -> None:
    """Finds a full disk before any work, and keeps scattered writes from fragmenting the file."""
    if size:
        with _if_supported():
            _platform.reserve(fd, size)
    with _if_supported():  # otherwise the writes make it grow
        _platform.resize(fd, size)


@contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _rename(old: str, new: str) -> None:
    try:
        _platform.replace(old, new)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        try:
            os.link(old, new)
        except OSError:
            reason = (
                f"its file system refuses to rename the finished file ({error.strerror}); "
                "write to a local disk, and copy the result there"
            )
            raise OSError(error.errno, reason, new) from None


def _move_to_free_name(draft: str, target: str) -> None:
    try:
        _platform.take_free_name(draft, target)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        os.close(_create(target, 0o600))
        try:
            _rename(draft, target)
        except OSError:
            _remove(target)
            raise


def _remove(path: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)
