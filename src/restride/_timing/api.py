"""`timeit` and `compare`."""

from collections.abc import Callable, Mapping
from typing import Unpack

from restride._timing.options import Keywords, check_callable, options_of
from restride._timing.results import Comparison, Timing
from restride._timing.rounds import measure


def timeit(fn: Callable[[], object], *, max_time: float = 2, **options: Unpack[Keywords]) -> Timing:
    """Times a function until its work has ended, on whichever device that work runs.

    The timer waits for every device that is in use, and for the arrays that `fn` returns. So
    return the results of JAX and MLX: an array that was dropped cannot be waited for.

    Parameters
    ----------
    fn
        The function to time. It takes no arguments.
    max_time
        The seconds to spend after the first call. One warm-up call and one sample always run.
    **options
        The keywords under "Other Parameters".

    Other Parameters
    ----------------
    precision : float
        Stop early once the 95% interval reaches no further than this share of the time to each
        side. The default is 0.01.
    setup : callable
        Called before each call of `fn`, and not timed. Its work is waited for first.
    sync : callable
        Called before the clock stops, to wait for work that the timer cannot find by itself.
    cold : bool
        Before each call, fill the CPU's caches, and the L2 cache of each CUDA GPU in use, with
        other data. The caches of other GPUs stay warm.
    nbytes : int
        The bytes that one call moves. The result then has a `bandwidth`.
    warmup : int
        The number of untimed calls after the first. By default the warm-up lasts until the calls
        stop getting faster.
    rounds : int
        Take exactly this many samples, whatever `max_time` and `precision` say.
    batch : int
        The number of calls in one sample. By default it is just large enough to hide the timer's
        own cost. With `setup` or `cold` it is always 1.

    Returns
    -------
    Timing
        The times of one call, in seconds. It prints as a table.

    Raises
    ------
    TypeError
        If `fn` is not callable or returns a coroutine, or an option is unknown or has a wrong
        type. An exception from `fn` itself comes through, with a note that names the function.
    ValueError
        If an option is out of range, or `batch` is over 1 together with `setup` or `cold`.

    Examples
    --------
    >>> x = np.ones((100, 100))
    >>> timing = rs.timeit(lambda: x @ x, warmup=1, rounds=10)
    >>> len(timing.samples)
    10
    >>> 0 < timing.best <= timing.wall
    True
    """
    check_callable("timeit", "fn", fn)
    name = str(getattr(fn, "__name__", type(fn).__name__))
    return measure({name: fn}, options_of("timeit", [name], {"max_time": max_time, **options}))[
        name
    ]


def compare(
    fns: Mapping[str, Callable[[], object]], *, max_time: float = 5, **options: Unpack[Keywords]
) -> Comparison:
    """Times several functions in turns, and says which are faster than the first.

    Each function runs once a round, in shuffled and balanced orders, so that a slow spell of the
    machine falls on all of them alike. The timer waits for their work as `timeit` does.

    Parameters
    ----------
    fns
        Two or more functions without arguments, by name. The first is the baseline.
    max_time
        The seconds to spend on all of them together, after their first calls.
    **options
        The keywords under "Other Parameters".

    Other Parameters
    ----------------
    precision : float
        Stop early once the 95% interval of each ratio to the baseline reaches no further than this
        share of the ratio to each side. The default is 0.01.
    setup : callable
        Called before each call of any function, and not timed.
    sync : callable
        Called before the clock stops, to wait for work that the timer cannot find by itself.
    cold : bool
        Fill the caches with other data before each call, as in `timeit`.
    nbytes : int or dict
        The bytes that one call moves: one number for all the functions, or a dict by name.
    warmup : int
        The number of untimed calls of each function after its first. By default the warm-up lasts
        until the calls stop getting faster.
    rounds : int
        Run exactly this many rounds, whatever `max_time` and `precision` say.
    batch : int
        The number of calls in one sample. With `setup` or `cold` it is always 1.

    Returns
    -------
    Comparison
        Each function's `Timing` by name, with their ratios and verdicts. It prints as a table.

    Raises
    ------
    TypeError
        If `fns` is not a mapping of text to functions, or an option is unknown or has a wrong type.
    ValueError
        If there are fewer than two functions, or an option is out of range.

    Examples
    --------
    >>> x = np.ones(100_000)
    >>> result = rs.compare({"all": x.sum, "a part": x[:10].sum}, warmup=1, rounds=20)
    >>> list(result)
    ['all', 'a part']
    >>> result["all"].best > result["a part"].best
    True
    """
    if not isinstance(fns, Mapping):
        raise TypeError(
            f"compare: fns must map names to functions, not be a {type(fns).__name__}; "
            "pass {'a': f, 'b': g}"
        )
    if len(fns) < 2:
        raise ValueError(f"compare: expected two or more functions, found {len(fns)}; use timeit")
    for name, fn in fns.items():
        if not isinstance(name, str):
            raise TypeError(f"compare: the name {name!r} is not a string; pass str(name)")
        check_callable("compare", repr(name), fn)
    given = {"max_time": max_time, **options}
    return Comparison(measure(fns, options_of("compare", fns, given)))
