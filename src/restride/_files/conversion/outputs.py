"""Writes converted weights: to one file, to shards and their index, or to a model's folder."""

import dataclasses
import errno
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from restride._files.atomic import Drafts
from restride._files.conversion.checkpoint import Conversion
from restride._files.conversion.config import check_config
from restride._files.conversion.options import Options, Report
from restride._files.file import InputFile
from restride._files.formats import index, safetensors
from restride._files.formats.interface import Format, Shard
from restride._files.links import places_of_parts
from restride._files.loop import Copy, Progress, copy_all
from restride._files.models import CONFIG, USUAL_NAME, is_weights_file, read_config, weights_files
from restride._files.selection import MODEL_DTYPES
from restride._files.stores.dense import DenseFile
from restride._quantize.schemes import BYTE

MAX_MEMORY = 2**26

# These describe the old files, or are drafts.
_NOT_OF_THE_MODEL = re.compile(r"\.git|\.cache|\.restride-\w+\.part")
_SHARD_BESIDE = re.compile(r"[^/\\:\0]+\.safetensors")
_NEEDS_CONFIG = (
    "transformers needs a config.json that describes these weights; "
    "to get one, convert a model's folder into a folder"
)
_LOADED_BY_DEFAULT = re.compile(r"(model|diffusion_pytorch_model)\.safetensors(\.index\.json)?")


def write_file(
    conversion: Conversion, dst: str, written: Format, options: Options, progress: Progress | None
) -> Report:
    if options.shard_size is not None and written is not index.FORMAT:
        raise ValueError(
            f"{dst} is one file, which --shard-size cannot cut; end it in .safetensors.index.json"
        )
    report, folder = Report(), os.path.dirname(dst)
    is_default = _LOADED_BY_DEFAULT.fullmatch(os.path.basename(dst))
    config = read_config(folder, must_be_sound=False) if is_default else None
    with Drafts(overwrite=options.force, is_derived=True) as drafts:
        copies = conversion.create(written, dst, conversion.outline(), drafts)
        if config is not None and conversion.add_config(config, folder, drafts):
            report.notes.append(f"{os.path.join(folder, CONFIG)} was brought up to date")
        elif options.quantize:
            report.notes.append(_NEEDS_CONFIG)
        _run([conversion], copies, drafts, report, progress)
    return report


def write_folder(
    conversions: Sequence[Conversion],
    root: str,
    dst: str,
    options: Options,
    progress: Progress | None,
) -> Report:
    """`root` is the source's folder, whose other files are copied. It is "" for a lone file."""
    dst = os.path.realpath(dst) if os.path.islink(dst.rstrip(os.sep)) else os.path.normpath(dst)
    exists = os.path.lexists(dst)
    if exists and not os.path.isdir(dst):
        raise NotADirectoryError(
            errno.ENOTDIR, "it is a file; name a folder, or end it in .safetensors", dst
        )
    if exists and not options.force and os.listdir(dst):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), dst)
    is_in_place = bool(root and exists and os.path.samefile(root, dst))
    report, copies = Report(), []
    # A link in the old folder may lead to the input, or to another model.
    with Drafts(
        overwrite=options.force,
        is_derived=True,
        new_folder=None if exists else dst,
        follows_links=False,
    ) as drafts:
        done: set[str] = set()
        for each in conversions:
            weights = each.weights
            check_config(weights)
            folder = os.path.normpath(os.path.join(dst, weights.prefix.removesuffix(".")))
            drafts.make_folder(folder)
            copies += _add_weights(each, folder, drafts, report)
            if (config := weights.config) is None:
                config = read_config(folder, must_be_sound=False)
            if config is not None and each.add_config(config, folder, drafts):
                done.add(os.path.join(weights.folder, CONFIG))
            elif options.quantize:
                report.notes.append(_NEEDS_CONFIG)
            if config is not None and weights.contents.format == "gguf":
                report.notes.append(
                    "the tensors keep ggml's names, so transformers cannot load them"
                )
            own = os.path.basename(weights.path)
            for name, members in weights_files(weights.folder).items() if root else ():
                done.update(os.path.join(weights.folder, member) for member in members)
                if name != own and not is_in_place:
                    report.notes.append(f"{name} is another set of weights, and was left out")
            done.update([weights.path, *(file.name for file in weights.contents.files)])
        if root and not is_in_place:
            done = set(map(os.path.normpath, done))
            places = places_of_parts(conversions[0].weights.path)
            for path in _other_files(root, done, dst, places, report):
                target = os.path.normpath(os.path.join(dst, os.path.relpath(path, root)))
                copies.append(_add_copy(path, target, drafts))
                if is_weights_file(path):
                    report.notes.append(f"{path} was copied, and not converted")
        if options.dtype is not None and options.dtype not in MODEL_DTYPES.values():
            report.notes.append(
                f"transformers widens plain {options.dtype} when it loads, and config.json keeps "
                "its dtype; --quantize fp8 writes scaled weights, which lose less"
            )
        _run(conversions, copies, drafts, report, progress)
    return report


def _run(
    conversions: Sequence[Conversion],
    copies: list[Copy],
    drafts: Drafts,
    report: Report,
    progress: Progress | None,
) -> None:
    copy_all(copies, min(conversions[0].options.max_memory or MAX_MEMORY, MAX_MEMORY), progress)
    for each in conversions:
        each.finish(report)
        each.weights.contents.close()
    drafts.commit()


def _add_weights(conversion: Conversion, folder: str, drafts: Drafts, report: Report) -> list[Copy]:
    """Under the name that `from_pretrained` looks for, in place of any that had that name."""
    usual = USUAL_NAME.fullmatch(os.path.basename(conversion.weights.path))
    stem = usual[1] if usual and usual[1] != "pytorch_model" else "model"
    single = os.path.join(folder, f"{stem}.safetensors")
    sharded = f"{single}.index.json"
    outline = conversion.outline()
    # Older versions of transformers refuse a file that does not say whose it is.
    shards = [
        Shard(shard.names, {"format": "pt", **(shard.metadata or {})}) for shard in outline.shards
    ]
    outline = dataclasses.replace(outline, shards=shards)
    if os.path.isdir(folder):
        homes = {
            *filter(_SHARD_BESIDE.fullmatch, index.homes_in(sharded)),
            *index.shards_named_by(sharded),
        }
        old = [sharded, single, *(os.path.join(folder, home) for home in homes)]
        drafts.obsolete += filter(os.path.lexists, old)
        report.notes += [
            f"{path} is another set of weights, and stays as it was"
            for name in weights_files(folder)
            if (path := os.path.join(folder, name)) not in old
        ]
    if len(index.shards_of(outline)) > 1:
        return conversion.create(index.FORMAT, sharded, outline, drafts)
    outline = dataclasses.replace(outline, shards=index.shards_of(outline))
    return conversion.create(safetensors.FORMAT, single, outline, drafts)


def _other_files(
    folder: str, done: Collection[str], dst: str, places: list[Path], report: Report
) -> Iterator[str]:
    """A model comes from a stranger, and its links must not bring in files from elsewhere."""
    places = [*places, Path(os.path.realpath(folder))]
    for name in sorted(os.listdir(folder)):
        path = os.path.normpath(os.path.join(folder, name))
        real = Path(os.path.realpath(path))
        if path in done or _NOT_OF_THE_MODEL.fullmatch(name) or real == Path(os.path.realpath(dst)):
            continue
        if real.is_dir() and not os.path.islink(path):
            yield from _other_files(path, done, dst, places, report)
        elif real.is_file() and any(map(real.is_relative_to, places)):
            yield path
        else:
            report.notes.append(
                f"{path} was left out: it is not a file, or a link that leaves the model"
            )


def _add_copy(source: str, target: str, drafts: Drafts) -> Copy:
    with InputFile(source) as file:  # which is opened again when its turn comes
        pass
    drafts.make_folder(os.path.dirname(target))
    draft = drafts.add(target, file.size, follows=False)
    return Copy(DenseFile(draft, 0, (file.size,), BYTE), DenseFile(file, 0, (file.size,), BYTE))
