import errno
import os
import stat

import pytest

from restride._files.atomic import atomic_output


@pytest.fixture(params=["unnamed files", "hard links", "neither"], autouse=True)
def file_system(request, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    if request.param != "unnamed files":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    if request.param == "neither":
        monkeypatch.setattr(os, "link", refuse)
        monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out"


def write(path, *, overwrite=False, meanwhile=lambda: None):
    with atomic_output(str(path), 3, overwrite=overwrite) as fd:
        os.write(fd, b"new")
        meanwhile()


def contents(folder):
    return {entry.name: entry.read_bytes() for entry in folder.iterdir()}


def test_the_file_appears_at_the_end(path):
    existed = []
    write(path, meanwhile=lambda: existed.append(path.exists()))
    assert existed == [False]
    assert contents(path.parent) == {"out": b"new"}


def test_an_interrupt_leaves_the_old_file_and_nothing_else(path):
    def interrupt():
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write(path, overwrite=True, meanwhile=interrupt)
    assert contents(path.parent) == {"out": b"old"}


def test_an_existing_file_is_refused_before_any_work(path):
    path.write_bytes(b"old")
    with pytest.raises(FileExistsError):
        write(path, meanwhile=lambda: pytest.fail("the block ran"))
    assert contents(path.parent) == {"out": b"old"}


def test_a_file_that_appears_meanwhile_is_kept(path):
    with pytest.raises(FileExistsError):
        write(path, meanwhile=lambda: path.write_bytes(b"theirs"))
    assert contents(path.parent) == {"out": b"theirs"}


@pytest.mark.posix
def test_a_new_file_follows_the_umask(path):
    previous = os.umask(0o027)
    try:
        write(path)
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replacement_keeps_the_permissions(path, mode):
    path.write_bytes(b"old")
    path.chmod(mode)
    write(path, overwrite=True)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert contents(path.parent) == {"out": b"new"}


@pytest.mark.posix
@pytest.mark.parametrize("is_dangling", [False, True])
def test_a_link_is_followed_and_only_when_overwriting(path, is_dangling):
    real = path.with_name("real")
    if not is_dangling:
        real.write_bytes(b"old")
    path.symlink_to("real")
    with pytest.raises(FileExistsError):
        write(path)
    write(path, overwrite=True)
    assert path.is_symlink()
    assert real.read_bytes() == b"new"


@pytest.mark.posix
def test_a_pipe_is_never_replaced(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="pipe or a device"):
        write(path, overwrite=True)
    assert path.is_fifo()


@pytest.mark.posix
def test_the_longest_name_works(tmp_path):
    name = "n" * os.pathconf(tmp_path, "PC_NAME_MAX")
    write(tmp_path / name)
    assert contents(tmp_path) == {name: b"new"}
