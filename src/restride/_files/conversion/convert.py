"""Opens the input, and gives each system error its file and its cure."""

import dataclasses
import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from restride._files.conversion.array import convert_array
from restride._files.conversion.checkpoint import prepare
from restride._files.conversion.options import Options, Report
from restride._files.conversion.outputs import write_file, write_folder
from restride._files.file import names_folder
from restride._files.formats import (
    FORMATS,
    format_named,
    is_one_file,
    npy,
    open_file,
    output_format,
    raw,
    safetensors,
)
from restride._files.formats.interface import Contents, Format
from restride._files.formats.names import choose, split_input, split_output
from restride._files.loop import Progress
from restride._files.models import Weights, is_model_file, open_weights
from restride._files.selection import Wishes, select
from restride._files.staging import NoTemporarySpaceError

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
    (src, name), (dst, new_name) = split_input(src), split_output(dst)
    named = format_named(dst)
    is_volume = named is not None and named.is_volume
    is_folder = not is_volume and (names_folder(dst) or os.path.isdir(dst))
    is_folder |= not is_one_file(src) and named is None
    written = None if is_folder and not is_volume else output_format(dst)
    with ExitStack() as files:
        try:
            opened = _open(src, name, options, files)
            first = opened[0]
            first.is_in_model |= is_folder and is_model_file(src)
            chosen = _one_array(opened, src, name, written, options)
            conversions = prepare(opened, src, options) if chosen is None else []
        except OSError as error:
            raise _unreadable(error, src) from error
        with _writing(dst, src, [weights.contents for weights in opened]):
            if chosen is not None:
                contents, name = chosen
                written = _check_one_array(written or npy.FORMAT, src, dst, options)
                output = dst, new_name
                return convert_array(
                    contents, src, name, output, written, options, progress, files.close
                )
            if is_folder:
                root = (
                    src if os.path.isdir(src) else (first.folder or os.curdir) * first.is_in_model
                )
                return write_folder(conversions, root, dst, options, progress)
            written = written or safetensors.FORMAT
            if written.write or first.prefix:
                cure = (
                    "name a folder"
                    if first.prefix
                    else "end it in .safetensors or .safetensors.index.json, "
                    f"or pick one tensor, as in {src}:{next(iter(first.contents.arrays), 'NAME')}"
                )
                raise ValueError(f"{src} is a checkpoint, which {dst} cannot hold; {cure}")
            return write_file(conversions[0], dst, written, options, progress)


def _open(src: str, name: str | None, options: Options, files: ExitStack) -> list[Weights]:
    if options.input_shape is not None:
        if (found := format_named(src)) and (found.write or found.is_volume):
            raise ValueError(f"{src} says what shape it has; leave out --input-shape")
        return [Weights(src, raw.read(src, options.input_shape, options.input_dtype, files))]
    if name is not None and is_one_file(src):
        return [Weights(src, open_file(src, files, name))]
    return open_weights(src, files)


def _one_array(
    opened: list[Weights], src: str, name: str | None, written: Format | None, options: Options
) -> tuple[Contents, str] | None:
    """The array to convert, unless the input is to be converted as a checkpoint."""
    weights = next((each for each in opened if (name or "").startswith(each.prefix)), opened[0])
    contents = weights.contents
    holds_arrays = contents.format == "npz" or any(
        each.is_volume and each.name == contents.format for each in FORMATS
    )
    if name is None and not contents.is_one_array:
        wants_array = written.write is not None if written else contents.format != "npz"
        if not (wants_array and holds_arrays):
            return None
    if name is not None and not (holds_arrays or contents.is_one_array):
        wishes = Wishes(dequantize=options.dequantize)
        contents = dataclasses.replace(contents, arrays=select(weights, wishes).arrays)
        name = name.removeprefix(weights.prefix)
        is_coded = any(name == weight.parts[0] for weight in weights.scaled.weights.values())
        if not options.dequantize and (
            is_coded or getattr(contents.arrays.get(name), "scheme", False)
        ):
            raise ValueError(f"{src}:{name} is quantised; pass --dequantize")
    elif options.dequantize:
        raise ValueError(
            f"{src} holds one array, and --dequantize is for checkpoints; leave it out"
        )
    return contents, choose(contents, src, name)


def _check_one_array(written: Format, src: str, dst: str, options: Options) -> Format:
    if written.write is None:
        raise ValueError(
            f"{src} holds one array, but {dst} names a checkpoint; "
            "end it in .npy, .zarr, .h5 or .tif"
        )
    if flag := options.first_given("keep", "only", "rename", "shard_size", "quantize"):
        raise ValueError(f"{src} holds one array, and {flag} is for checkpoints; leave it out")
    return written


@contextmanager
def _writing(dst: str, src: str, inputs: list[Contents]) -> Iterator[None]:
    """Blames the output for every system error that is not about an input."""
    try:
        yield
    except NoTemporarySpaceError:
        raise
    except FileExistsError as error:
        taken = error.filename2 or error.filename
        taken = dst if os.path.realpath(taken) == os.path.realpath(dst) else taken
        raise FileExistsError(
            errno.EEXIST, f"{taken} exists; pass --force to replace it"
        ) from error
    except OSError as error:
        names = (src, *(file.name for contents in inputs for file in contents.files))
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
