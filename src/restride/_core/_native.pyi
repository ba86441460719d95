from collections.abc import Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from restride._runtime.pending import Pending
from restride._runtime.storage import Storage

# Settings

def isa() -> str: ...
def supported_isas() -> list[str]: ...
def set_isa(name: str, /) -> None: ...
def threads() -> int: ...
def set_threads(threads: int, follows_affinity: bool, /) -> None: ...
def make_immortal(shared: object, /) -> None:
    """Without the GIL, stops counting its references, which all threads would fight over."""

def tuning() -> dict[str, int]: ...
def set_tuning(values: dict[str, int], /) -> None: ...

# Copies

def register_scalar(dtype: np.dtype[Any], scalar: int, /) -> None: ...
def allow_casts(casting: str, is_allowed: Sequence[bool], /) -> None: ...
def set_dtype_names(table: dict[object, np.dtype[Any] | None], /) -> None: ...
def convert_if_plain(
    x: object,
    dtype: object,
    axes: object,
    order: object,
    scale: object,
    shift: object,
    saturate: object,
    rounding: object,
    /,
) -> Any:
    """The whole of `convert`, if a glance shows that the call is valid. Otherwise None."""

def set_turns(turns: dict[Any, Any], /) -> None: ...
def set_queue_records(
    done: object, pending: type, locking: object, busy: set[Any], error: type, most_readers: int, /
) -> None: ...
def submit_if_plain(
    queue: object,
    poll: object,
    command: object,
    arguments: tuple[Any, ...],
    dst: StorageBase | None,
    src: StorageBase | None,
    kept: object,
    /,
) -> Any:
    """`CommandQueue.submit`, or None if the command would have to follow another queue."""

# The CUDA back end's methods of like names. A status is the driver's.
def set_cuda_functions(addresses: tuple[int, ...], /) -> bool: ...
def cuda_launch(launches: Any, buffers: tuple[int, ...], offsets: bytes, stream: int, /) -> int: ...
def cuda_on_stream(
    context: int, queue: object, work: Any, arguments: tuple[Any, ...], /
) -> Any: ...
def cuda_run(queue: object, command: object, dst: int, src: int, /) -> bool: ...
def cuda_issue(backend: object, queue: object, command: object, dst: int, src: int, /) -> Any: ...
def cuda_poll(backend: object, fence: object, /) -> bool: ...

warm_calls: dict[bytes, Any]  # by key: a prepared call, or None for one that cannot be prepared

def key_of_call(dst: object, src: object, options: tuple[Any, ...], /) -> bytes | None: ...
def call_if_warm(dst: object, src: object, options: tuple[Any, ...], stream: object, /) -> Any:
    """What the prepared call gives, in a turn of its own. None if there is none, or it declines."""

def copy_tensor_if_plain(
    dst: object,
    src: object,
    casting: object,
    saturate: object,
    rounding: object,
    scale: object,
    shift: object,
    /,
) -> bool:
    """`copy_if_plain` for a blocking call with a host Tensor that no other work uses."""

def copy_if_plain(
    dst: object,
    src: object,
    casting: object,
    saturate: object,
    rounding: object,
    scale: object,
    shift: object,
    /,
) -> bool:
    """Copies if a glance shows that the call is valid and safe. Otherwise it touches nothing."""

def copy_tree_if_plain(
    dst: object,
    src: object,
    casting: object,
    saturate: object,
    rounding: object,
    scale: object,
    shift: object,
    /,
) -> bool: ...
def to_if_plain(
    tree: object, dtype: object, saturate: object, kind: object, keep: object, /
) -> Any: ...
def stack_if_plain(
    arrays: object,
    dtype: object,
    axes: object,
    scale: object,
    shift: object,
    saturate: object,
    rounding: object,
    kind: object,
    pad: object,
    /,
) -> Any: ...
def collate_if_plain(samples: object, kind: object, pad: object, allocate: object, /) -> Any:
    """`allocate`, if any, takes shapes and dtypes, and gives NumPy arrays and their results."""

class Columns: ...

def read_columns(
    rows: int, count: int, parts: list[tuple[Any, Any]], /
) -> tuple[Columns, tuple[np.dtype[Any], ...], int] | None:
    """Also their distinct dtypes, and the first with a null or -1. None unless all hold numbers.

    A part is a NumPy array with a row for each column, and an array of their positions. Or it is
    an Arrow stream, and its column's position, or None if it is the whole table's.
    """

def fill_from_columns(
    columns: Columns,
    dst: object,
    is_transposed: bool,
    common: np.dtype[Any],
    scale: object,
    shift: object,
    saturate: object,
    rounding: object,
    /,
) -> bool:
    """Declines as `copy_if_plain` does. Factors apply to `common`, and nulls become NaN."""

def copy(dst: NDArray[Any], src: NDArray[Any], saturate: bool, round_to_nearest: bool, /) -> bool:
    """The caller has ruled out a read-only destination and every overlap. False if empty."""

def copy_together(
    parts: tuple[tuple[NDArray[Any], ...], ...], saturate: bool, round_to_nearest: bool, /
) -> bool: ...
def copy_scaled(
    dst: NDArray[Any],
    src: NDArray[Any],
    saturate: bool,
    round_to_nearest: bool,
    scale: NDArray[Any],
    shift: NDArray[Any],
    /,
) -> bool:
    """Like `copy`. The factors have the working dtype, and do not overlap `dst`."""

def describe_copy(dst: NDArray[Any], src: NDArray[Any], /) -> str: ...

# The host pool

def empty(shape: Sequence[int], dtype: np.dtype[Any], order: Sequence[int], /) -> NDArray[Any]:
    """`order` lists the axes, slowest first; an empty one means C order."""

def count_extremes(values: NDArray[Any], mask: int, limit: int, /) -> tuple[int, int]:
    """Of a dense array's bits under `mask`: how many are zero, and how many reach `limit`."""

def largest_magnitude(values: NDArray[Any], /) -> float:
    """As a float32; NaN if there is one. None of these three takes an empty array."""

def encode_blocks(
    values: NDArray[Any],
    codes: int,
    block: tuple[int, ...],
    data: NDArray[Any],
    scales: NDArray[Any] | None,
    global_scale: float,
    rule: int,
    largest: float | None,
    /,
) -> int:
    """Fills `data` and `scales`, which are dense. Returns findings."""

def decode_blocks(
    values: NDArray[Any],
    codes: int,
    block: tuple[int, ...],
    data: NDArray[Any],
    scales: NDArray[Any] | None,
    global_scale: float,
    zeros: NDArray[Any] | None,
    /,
) -> None:
    """Fills `values`. The caller has ruled out every overlap."""

def dequantize_if_plain(
    shape: tuple[int, ...],
    codes: int,
    block: tuple[int, ...],
    dtype: Any,
    axes: Any,
    /,
    *parts: Any,
) -> Any:
    """`dequantize` without `out`, or None unless the call is plainly valid."""

def set_pool_limit(idle_bytes: int, /) -> None: ...
def trim_pool() -> None: ...
def pool_stats() -> tuple[int, int]:
    """Bytes in use, and bytes in use or idle."""

class BlockCache:
    """The host pool's policy, for other memory. A block is the tuple (memory, bytes, used)."""

    def __init__(self, period_seconds: float = ..., /) -> None: ...
    def take(self, nbytes: int, capacity: int, loan: Loan, /) -> bool:
        """Makes an idle block the loan's value, if one fits: tightly, beyond half the capacity."""
    def add(self, memory: object, nbytes: int, loan: Loan, /) -> None:
        """Makes new memory the loan's value."""
    def put_back(self, blocks: list[Any], /) -> None:
        """Empties the list."""
    def take_outgrown(self, nbytes: int, /) -> Any:
        """Memory to free before `nbytes` are allocated, or None."""
    def take_surplus(self, limit: int, /) -> Any:
        """Memory to free because too much is idle, or None."""
    def stats(self) -> tuple[int, int]: ...

def borrow(shelves: dict[Any, list[Any]], key: object, /) -> Loan | None:
    """A loan of the last value in that list, to which it then returns. None if there is none."""

class Loan:
    """Appends `value` to the list `home` when it is destroyed, unless either is None.

    It stands in for `__del__`, which would swallow Ctrl-C.
    """

    value: Any
    home: list[Any] | None
    def __init__(self, value: Any, home: list[Any] | None, /) -> None: ...

# Record and replay

class Arena:
    size: int
    is_occupied: bool
    def __init__(self, size: int, /) -> None: ...

class Schedule:
    def __init__(self, rows: NDArray[np.int64], /) -> None:
        """A row for each request: source, bytes, and offset, which is -1 for a result."""

class Session:
    """One run of a step: on the heap, or in an arena by the first schedule that agrees."""

    request_count: int
    followed: int  # an index into the schedules
    def __init__(
        self, log_limit: int, schedules: Sequence[Schedule] = ..., arena: Arena = ..., /
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...
    def log(self) -> bytes:
        """Rows of int64: source, bytes, and the requests made by the time of the free, or -1."""
    def counts(self) -> tuple[int, ...]:
        """A count and its bytes, for hits, results, misses and other threads' requests."""

def thread_has_session() -> bool: ...
def core_for_torch() -> int: ...

# Tensors

class StorageBase:
    def __new__(
        cls, address: int, owner: object, device_type: int = 1, device_id: int = 0, /
    ) -> Self: ...
    @property
    def address(self) -> int: ...
    @property
    def owner(self) -> Any: ...
    @property
    def device_type(self) -> int: ...
    @property
    def is_host(self) -> bool: ...
    @property
    def exports(self) -> int: ...
    device_id: int
    origin: Any
    pending: Pending | None
    def settle(self, writes: bool, /) -> None: ...

class TensorBase:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def _storage(self) -> Storage: ...
    @property
    def _offset(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

_Class = TypeVar("_Class", bound=type)

def register_class(subclass: _Class, /) -> _Class:
    """From now on, native code makes this subclass of `StorageBase` or `TensorBase`."""

def make_tensor(
    storage: Storage,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    offset: int,
    readonly: bool,
    /,
) -> TensorBase:
    """ValueError names a field that is negative or overflows. No strides mean C order."""

def from_ndarray(array: object, /) -> TensorBase | None:
    """None for anything but an exact ndarray whose elements are plain bytes."""

def to_ndarray(tensor: TensorBase, writable: bool, /) -> NDArray[Any]:
    """Passes the storage's gate, and counts as an export while the array lives."""

def unguarded_ndarray(tensor: TensorBase, /) -> NDArray[Any]:
    """Neither waits nor counts: for queued work, which the storage's `pending` orders."""

def set_dlpack_dtypes(by_code_and_bits: dict[int, np.dtype[Any]], /) -> None: ...
def from_capsule(
    capsule: object, subject: object, may_be_copy: bool, is_legacy_writable: bool = False, /
) -> TensorBase:
    """Uses the capsule up, even if it is refused. Errors begin with `str(subject)`."""

def from_exchange_api(
    table: object, x: object, subject: object, may_be_copy: bool, /
) -> TensorBase | None:
    """`table` comes from x's type. None unless it has a version that we know."""

def from_torch(x: object, subject: object, /) -> TensorBase | None:
    """Sets the storage's `origin` too. None if x has a lazy sign, or PyTorch has no such table."""

def current_stream(table: object, ordinal: int, /) -> int | None:
    """The CUDA stream that the table's library works on now, if it says."""

def to_capsule(tensor: TensorBase, code: int, is_versioned: bool, is_copy: bool, /) -> object:
    """Counts as an export until the consumer releases it. Host memory passes the gate."""
