"""Opens the input, and gives each system error its file and its cure."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from restride._files.conversion.array import convert_array
from restride._files.conversion.checkpoint import prepare
from restride._files.conversion.options import Options, Report
from restride._files.conversion.outputs import write_file, write_folder
from restride._files.formats import format_named, output_format, safetensors
from restride._files.formats.interface import Contents
from restride._files.loop import Progress
from restride._files.models import is_model_file, open_weights

_READ_CURES = {
    errno.ENOENT: "check the path",
    errno.ENOTDIR: "check the path",
    errno.EISDIR: "name a .npy, .safetensors or .index.json file in it",
    errno.EMFILE: "raise `ulimit -n`",
    errno.EACCES: "check its permissions",
}
_WRITE_CURES = {
    errno.ENOENT: "create its folder first",
    errno.EISDIR: "name a file in it",
    errno.EACCES: "choose a folder that you may write to",
    errno.ENOSPC: "free some space, or write to another disk",
    errno.EDQUOT: "free some space, or write to another disk",
    errno.EFBIG: "raise `ulimit -f`, or write to a file system that allows larger files",
    errno.ENAMETOOLONG: "choose a shorter name",
    errno.EMFILE: "raise `ulimit -n`",
}


def convert(src: str, dst: str, options: Options, progress: Progress | None = None) -> Report:
    """The output appears whole or not at all."""
    is_folder = dst.endswith(os.sep) or os.path.isdir(dst)
    is_folder |= os.path.isdir(src) and format_named(dst) is None
    written = None if is_folder else output_format(dst)
    with ExitStack() as files:
        try:
            opened = open_weights(src, files)
            first = opened[0]
            first.is_in_model |= is_folder and is_model_file(src)
            conversions = [] if first.contents.is_one_array else prepare(opened, src, options)
        except OSError as error:
            raise _unreadable(error, src) from error
        with _writing(dst, [weights.contents for weights in opened]):
            if first.contents.is_one_array:
                return convert_array(first.contents, src, dst, written, options, progress)
            if is_folder:
                root = (
                    src if os.path.isdir(src) else (first.folder or os.curdir) * first.is_in_model
                )
                return write_folder(conversions, root, dst, options, progress)
            written = written or safetensors.FORMAT
            if written.holds_one_array or first.prefix:
                cure = (
                    "name a folder"
                    if first.prefix
                    else "end it in .safetensors or .safetensors.index.json"
                )
                raise ValueError(f"{src} is a checkpoint, which {dst} cannot hold; {cure}")
            return write_file(conversions[0], dst, written, options, progress)


@contextmanager
def _writing(dst: str, inputs: list[Contents]) -> Iterator[None]:
    """Blames the output for every system error that is not about an input."""
    try:
        yield
    except FileExistsError as error:
        taken = error.filename2 or error.filename
        taken = dst if os.path.realpath(taken) == os.path.realpath(dst) else taken
        raise FileExistsError(
            errno.EEXIST, f"{taken} exists; pass --force to replace it"
        ) from error
    except OSError as error:
        names = (file.name for contents in inputs for file in contents.files)
        if error.filename != dst and error.filename in names:
            raise _unreadable(error, error.filename) from error
        cure = _WRITE_CURES.get(error.errno or 0, "choose another place for it")
        raise _explained(error, f"cannot write {dst}", cure) from error


def _unreadable(error: OSError, src: str) -> OSError:
    cure = _READ_CURES.get(error.errno or 0, "check the file and its disk")
    return _explained(error, f"cannot read {error.filename or src}", cure)


def _explained(error: OSError, failure: str, cure: str) -> OSError:
    reason = error.strerror if "; " in str(error.strerror) else f"{error.strerror or error}; {cure}"
    return type(error)(error.errno, f"{failure}: {reason}", error.filename)
