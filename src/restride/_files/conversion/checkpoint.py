"""Casts, dequantises, quantises, filters and renames one set of weights."""

import fnmatch
import json
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from restride._core.dtypes import DType
from restride._core.errors import warn_caller
from restride._core.layout import Shape
from restride._core.patterns import read_patterns
from restride._files.atomic import Drafts
from restride._files.conversion.config import updated
from restride._files.conversion.options import Options, Report
from restride._files.conversion.quantizing import Quantizer
from restride._files.formats import safetensors
from restride._files.formats.interface import FLOATS, Format, Outline, Shard, shown
from restride._files.formats.json_text import encode_json
from restride._files.loop import Copy
from restride._files.losses import Losses
from restride._files.models import CONFIG, Weights
from restride._files.quantization_config import read_quantization
from restride._files.saving import copies_into
from restride._files.scaled import holds_codes
from restride._files.selection import (
    MODEL_DTYPES,
    Wishes,
    check_float,
    describe_unscaled,
    select,
    stated_dtype,
)
from restride._files.stores.store import Store

# A checkpoint's own names for dtypes count bits.
_NUMPY_COUNTS_BYTES = {"f8": "float64, or a float8 type such as float8_e4m3fn", "f16": "float16"}


class Conversion:
    """Every refusal that the headers allow comes when this is made, before anything is written."""

    def __init__(self, weights: Weights, options: Options) -> None:
        self.weights, self.options = weights, options
        keep, only = (
            read_patterns(getattr(options, n), n, "convert_file") for n in ("keep", "only")
        )
        self._wishes = Wishes(options.dtype, options.saturate, keep, only, options.dequantize)
        selection = select(weights, self._wishes)
        self.arrays, self._dtypes = selection.arrays, selection.dtypes
        self._check_quantized(selection.unscaled)
        self._quantizer = None
        if options.quantize:
            self._quantizer = Quantizer(
                options.quantize,
                self.arrays,
                weights.config or {},
                lambda name: bool(keep and keep(name)),
                weights.path,
            )
        self.names = dict(zip(self.arrays, self.arrays, strict=True))  # what each is to be called
        self._losses = Losses()
        self._parts: dict[str, dict[str, Store]] = {}

    def outline(self) -> Outline:
        contents, dtypes = self.weights.contents, self._dtypes
        arrays: dict[str, tuple[Shape, DType]] = {}
        several: dict[str, Collection[str]] = {}  # the tensors that a quantised weight becomes
        for name, store in self.arrays.items():
            new = self.names[name]
            if self._quantizer and name in self._quantizer.sources:
                parts = {new + end: part for end, part in self._quantizer.parts_of(name).items()}
                arrays |= parts
                several[new] = parts
            else:
                arrays[new] = store.shape, dtypes.get(name, store.dtype)
        if len(arrays) < len(self.arrays) + sum(len(parts) - 1 for parts in several.values()):
            raise ValueError(
                f"{self.weights.path} already has a tensor with a scale's name; "
                "leave it out with --only"
            )
        names = dict(self.names)
        if self.options.dequantize:  # a weight stays in the shard of its codes
            found = self.weights.scaled.weights.items()
            names |= {w.parts[0]: names.pop(name) for name, w in found if name in names}
        shards = []
        for shard in contents.shards:
            members = [names[name] for name in shard.names if name in names]
            if several:
                members = [part for name in members for part in several.get(name, [name])]
            shards.append(Shard(members, _as_text(shard.metadata)))
        return Outline(arrays, shards, self.options.shard_size, contents.fields)

    def create(self, written: Format, path: str, outline: Outline, drafts: Drafts) -> list[Copy]:
        assert written.create is not None
        places = written.create(path, outline, drafts)
        copies = []
        if (quantizer := self._quantizer) is not None:
            for name in quantizer.sources:
                ends = quantizer.parts_of(name)
                self._parts[name] = {end: places.pop(self.names[name] + end) for end in ends}
            copies += quantizer.copies(self._parts)
        old_names = {new: old for old, new in self.names.items()}
        cast: dict[str, Store] = {}
        plain: dict[str, Store] = {}
        for new, place in places.items():
            (cast if old_names[new] in self._dtypes else plain)[old_names[new]] = place
        copies += copies_into(cast, self.arrays, self._wishes.cast, self._losses)
        return copies + copies_into(plain, self.arrays)

    def add_config(self, config: dict[str, Any], folder: str, drafts: Drafts) -> bool:
        """Adds `config`, brought up to date, to a folder. False if nothing in it would change."""
        options = self.options
        quantization = self._quantizer.config(self.names) if self._quantizer else None
        dtype = options.dtype if self._dtypes else None
        needed = self._quantizer.needed_dtype if self._quantizer else None
        if self._quantizer and needed is not None:
            given = stated_dtype(config) if dtype is None else dtype
            if given is None or given != needed:
                note = f"config.json says {needed}, the one dtype that transformers runs"
                self._quantizer.notes.append(f"{note} {options.quantize} in")
            dtype = needed
        # The config may be that of the weights that these replace.
        is_plain = options.dequantize or (
            bool(read_quantization(config).schemes)
            and not any(map(holds_codes, self.weights.contents.arrays.values()))
        )
        new = updated(config, dtype, is_plain, quantization)
        if new == config:
            return False
        path = os.path.join(folder, CONFIG)
        text = encode_json(new, path)
        drafts.add(path, len(text), follows=False, overwrite=True).write(text)
        return True

    def finish(self, report: Report) -> None:
        """Once its copies are done."""
        self.weights.contents.check_unchanged()
        prefix, losses = self.weights.prefix, self._losses
        for counts, found in (
            (report.overflows, losses.overflows),
            (report.underflows, losses.underflows),
        ):
            if found:
                counts |= {prefix + name: found[name] for name in self.arrays if name in found}
        if self._quantizer is not None:
            report.errors |= self._quantizer.finish(self._parts)
            report.notes += self._quantizer.notes
        if self.options.dequantize and (extras := self.weights.scaled.extras):
            report.notes.append(
                f"{len(extras):,} scales of activations, such as {shown(extras[0])}, were left out"
            )
        if (
            self.options.rename
            and not self.options.dequantize
            and self.weights.scaled.weights
            and self.weights.quantization.method
        ):
            report.notes.append(
                "config.json's quantization_config still has the old names of layers; "
                "rename those too"
            )
        if self.options.dtype is not None:
            report.notes += _note_uncast(self.arrays)

    def _check_quantized(self, unscaled: list[str]) -> None:
        weights, options = self.weights, self.options
        if weights.contents.format == "gguf":
            for name, store in self.arrays.items():
                if store.scheme and name not in self._dtypes:
                    raise ValueError(
                        f"{shown(name)} of {weights.path} is {store.scheme}, which safetensors "
                        "lacks; pass --dequantize"
                    )
        if options.dequantize or not (options.dtype is not None or options.quantize or unscaled):
            return
        keep = self._wishes.keep
        codes = [weight.parts[0] for weight in weights.scaled.weights.values()]
        codes += weights.scaled.orphans
        if weights.quantization.refusal:  # whose layout may be unknown
            known = {*codes, *weights.scaled.scales}
            codes += (
                n for n, store in self.arrays.items() if n not in known and holds_codes(store)
            )
        codes = [n for n in codes if n in self.arrays and not (keep and keep(weights.prefix + n))]
        is_quantized = codes or weights.quantization.refusal
        if is_quantized and options.quantize:
            raise ValueError(f"{weights.path} is quantised already; pass --dequantize too")
        if codes and weights.is_in_model:
            raise ValueError(describe_unscaled(codes, weights.path, "--dequantize"))
        if unscaled or (codes and options.dtype in MODEL_DTYPES.values()):
            warn_caller(
                describe_unscaled(unscaled or codes, weights.path, "--dequantize"), UserWarning
            )


def prepare(opened: Sequence[Weights], src: str, options: Options) -> list[Conversion]:
    if flag := options.first_given("axes", "order", "rounding", "input_dtype"):
        raise ValueError(f"{src} is a checkpoint, and {flag} is for .npy; leave it out")
    if flag := options.first_given("crop", "scale", "shift", "chunks", "shards", "zarr_format"):
        raise ValueError(
            f"{src} is a checkpoint, and {flag} is for one array; "
            f"leave it out, or pick a tensor with {src}:NAME"
        )
    if meant := _NUMPY_COUNTS_BYTES.get(options.spelling or ""):
        raise ValueError(f"--dtype {options.spelling} could count bits or bytes; write {meant}")
    if options.dtype is not None:
        check_float(options.dtype, "--dtype")
    if options.quantize and opened[0].prefix:
        raise ValueError(
            f"{src} is a pipeline, and diffusers cannot load what --quantize writes; "
            "name the folder of a text encoder in it"
        )
    conversions = [Conversion(weights, options) for weights in opened]
    if options.keep or options.only:
        names = [
            w.prefix + name for w in opened for name in (*w.contents.arrays, *w.scaled.weights)
        ]
        _check_patterns(options, names)
    _rename(conversions, options.rename)
    return conversions


def _check_patterns(options: Options, names: Collection[str]) -> None:
    for flag in ("only", "keep"):
        for pattern in getattr(options, flag):
            if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
                message = (
                    f"--{flag} {shown(pattern)} matches no tensor; a pattern must match the whole "
                    "name, as '*norm*' does, and `restride inspect` lists the names"
                )
                if flag == "only":
                    raise ValueError(message)
                warn_caller(message, UserWarning)


def _rename(conversions: Sequence[Conversion], rules: Sequence[tuple[str, str]]) -> None:
    """A rule replaces text, which `^` ties to the start of the name."""
    for old, new in rules:
        is_used = False
        for each in conversions:
            names = each.names.items()
            if old.startswith("^"):
                found = {k: new + v[len(old) - 1 :] for k, v in names if v.startswith(old[1:])}
            else:
                found = {k: v.replace(old, new) for k, v in names if old in v}
            each.names |= found
            is_used |= bool(found)
        if not is_used:
            raise ValueError(
                f"--rename finds {shown(old)} in no name; `restride inspect` lists them"
            )
    for each in conversions if rules else ():
        owners: dict[str, str] = {}
        for name, new in each.names.items():
            if owners.setdefault(new, name) != name:
                raise ValueError(
                    f"--rename gives both {shown(owners[new])} and {shown(name)} the name "
                    f"{shown(new)}; make OLD longer, or start it with ^"
                )


def _as_text(metadata: Mapping[str, Any] | None) -> dict[str, str] | None:
    if metadata is None:
        return None
    return {
        k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
        for k, v in metadata.items()
    }


def _note_uncast(arrays: Mapping[str, Store]) -> list[str]:
    dtypes = Counter(store.dtype for store in arrays.values())
    kept = [
        f"{count:,} {safetensors.code_of(dtype)}"
        for dtype, count in dtypes.items()
        if "float" in dtype.name and dtype.newbyteorder("=") not in FLOATS
    ]
    return [f"block-scaled tensors were copied as they are ({', '.join(kept)})"] if kept else []
