""".npz files: a zip archive of .npy files, compressed or not."""

import io
from contextlib import ExitStack

from restride._files.file import InputFile
from restride._files.formats import npy
from restride._files.formats.archive import first_name, members_of
from restride._files.formats.foreign import refuse_foreign
from restride._files.formats.interface import Contents, Format, Shard, shown

_USUAL_HEADER_BYTES = 512


def read(file: InputFile, files: ExitStack) -> Contents:
    if not file.start.startswith(b"PK"):
        refuse_foreign(file.start, file.name, "a .npz file")
        raise ValueError(f"{file.name} is not a .npz file; write the arrays with np.savez")
    arrays = {}
    for name, member in members_of(file).items():
        subject = f"{file.name}'s member {shown(name)}"
        if not name.endswith(".npy"):
            raise ValueError(f"{subject} is not a .npy file; write the arrays with np.savez")
        start = member.start(_USUAL_HEADER_BYTES)
        if int.from_bytes(start[8:10], "little") > len(start) - 12 or start[6:7] != b"\1":
            start = member.start(npy.MAX_HEADER_BYTES + 12)
        header = npy.read_header(stream := io.BytesIO(start), subject, member.size)
        offset = member.offset + stream.tell()
        arrays[name.removesuffix(".npy")] = npy.store_in(member.file, offset, header, header.dtype)
    return Contents(arrays, [file], [Shard(arrays.keys(), None)])


FORMAT = Format("npz", r"\.npz", lambda start: first_name(start).endswith(b".npy"), read)
