"""The one way from states to results: for one state, under a trace, and for a map's chunks.

A quantity's plans are walked in one place for each: by conditionals under a trace, and on the host
by gathering the states that missed their tolerance. One concrete state is a batch of one.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jempower import checks
from jempower.base import Quantity
from jempower.numerics import envelope, float64
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import PyTree, replaced
from jempower.results import Result, Status, invalidate, join, widened
from jempower.runtime import batching, devices, kernels, lanes, pure, workers
from jempower.runtime.methods import OnHost, Planned
from jempower.runtime.pure import POLICY, Member, Shared

MAX_ROUNDS = 10
NO_GRADIENT = (
    "this value has no gradient here: it is sampled, and a failure, a jump or a discrete outcome "
    "lies within the noise's reach. Take finite differences with one key"
)
REMEDIES = (Status.PLAN_TOO_SMALL, "fallback"), (Status.PRECISION_LIMIT, "wide")
# A job's plans are chosen for this many of its states.
PILOT = 64
# Above so many numbers, in a small job and in a large one, a kernel spreads over all cores by
# itself. Threads take turns at it, so that its memory is needed once.
SMALL_ENTRIES, LARGE_ENTRIES = 2**19, 2**24
_large_kernel = threading.Lock()
_BLANK = Result(None, None, None)


def _flat(tree: PyTree) -> PyTree:
    """The shapes of one member of a batch."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tree)


class Executor:
    """A quantity of a model, at states like this one, to a tolerance.

    Attributes:
        method: The form of the quantity that serves the model.
        chunk: The most states in a batch.
    """

    _last: ClassVar[tuple[tuple, "Executor"] | None] = None

    def __init__(
        self, quantity: Quantity, model: Any, state: PyTree, tol: Any = None, key: Any = 0
    ) -> None:
        self._given = quantity, model, state
        ready: tuple[Any, Facts] = (None, Facts()) if model is None else model.ready(state)
        self.model, self.facts = ready
        method = quantity.method(self.model, state, self.facts)
        if isinstance(method, OnHost) and checks.is_traced(method, self.model, state, tol, key):
            method = method.traceable(self.model, state)
        self.method = method
        self.tol, self.key = checks.tolerance(tol, method.default_tol), checks.key_data(key)
        self._menu: tuple | None = None
        self._is_small = True
        self._others: dict[str, Executor | None] = {}
        self._lock = threading.Lock()
        # A TPU has no native float64.
        self._widens = not (jax.enable_x64.value or self.facts.one_precision or model is None)
        measured = method.measures_rounding and self._widens and devices.platform() != "tpu"
        measured &= not self.facts.one_at_a_time
        bits = float64.Bits.of(self.model) if measured else None
        looser = None
        if tol is None and method.fallback and method.fallback.default_tol > method.default_tol:
            looser = np.float64(method.fallback.default_tol)
        self._shared = Shared(method, self.model, bits, self.key, self.tol, looser)
        self.is_traced = checks.is_traced(self._shared)
        self._each, self._lanes = method.sizes()
        self.grain = getattr(method, "grain", min(batching.BLOCK, self._each))
        if devices.in_lockstep() and not isinstance(method, OnHost):
            self._each = min(self._each * (256 if self._each > 1 else 8), lanes.MOST_PLACES)
        self._places: int | None = None
        self.chunk = self._each * len(devices.devices())

    @classmethod
    def reused(
        cls, quantity: Quantity, model: Any, state: PyTree, tol: Any, key: Any
    ) -> "Executor":
        """The last one, if it was for the same call. Making one takes longer than a small state."""
        leaves, structure = jax.tree.flatten((quantity, state))
        if checks.under_trace() or checks.is_traced(leaves, tol, key) or not isinstance(key, int):
            return cls(quantity, model, state, tol, key)
        settings = [np.asarray(x).tobytes() for x in jax.tree.leaves((quantity, tol))]
        call: tuple = (
            structure,
            settings,
            [(np.shape(x), getattr(x, "dtype", None)) for x in leaves],
            key,
        )
        call += (
            jax.enable_x64.value,
            devices.devices(),
            [*map(id, [model, *jax.tree.leaves(model)])],
        )
        if (last := cls._last) is None or last[0] != call:
            last = call, cls(quantity, model, state, tol, key)
            cls._last = None if isinstance(last[1].method, OnHost) else last  # A table may be huge.
        return last[1]

    @property
    def threads(self) -> int:
        own = self.method.factorises(self.model, self._given[2])
        return devices.thread_count(self.facts.factorises or own)

    def size_for(self, total: int) -> None:
        """On an accelerator, cut a job of so many states into equal chunks."""
        if devices.in_lockstep() and not isinstance(self.method, OnHost):
            share = -(-total // (len(devices.devices()) * max(-(-total // self.chunk), 1)))
            self._places = self._each = lanes.places_for(share, self._each)
            self.chunk = self._each * len(devices.devices())

    def _batch(self, states: PyTree, swept: dict, numbers: np.ndarray) -> batching.Batch:
        each = self._each
        if devices.in_lockstep() and self._places is None:
            share = -(-len(numbers) // len(devices.devices()))
            each = min(n for n in (each, *lanes.WIDTHS) if n >= share)
        return batching.Batch.of(self._members(states, swept, numbers), each)

    def _members(self, states: PyTree, swept: dict, numbers: Any) -> Member:
        own = states, swept
        bits = None if self._shared.bits is None else float64.Bits.of(own, np.shape(numbers))
        states, swept = checks.in_working_precision(own)
        return Member(states, swept, bits, np.asarray(numbers, np.uint32))

    def prepare(self, state: PyTree) -> tuple[Member, PyTree]:
        """Inside a kernel, the first half of `traced`."""
        one = self._members(state, {}, 0)
        return one, pure.prepare(checks.in_working_precision(self._shared), one)

    def solve(self, prepared: tuple[Member, PyTree], tol: float, sparing: bool = False) -> Result:
        """The second half, to another tolerance and perhaps by only the first plan."""
        shared = checks.in_working_precision(self._shared._replace(tol=np.float64(tol)))
        return pure.walk(shared, *prepared, tol, sparing)

    def traced(self, state: PyTree) -> Result:
        """One state's result as JAX arrays. Pure and differentiable."""
        aim = self.method.default_tol if checks.is_traced(self.tol) else float(self.tol)
        one = self._members(state, {}, 0)
        result, lacks = kernels.Call(pure.answer, self._shared, one, aim=aim).run()
        if type(self.method).lacks_gradient is not Quantity.lacks_gradient:
            value = envelope.refused_if(lacks, result.value, NO_GRADIENT)
            result = replaced(result, value=value)
        if checks.is_traced(self.tol):
            result = invalidate(result, ~(self.tol > 0), Status.INVALID_INPUT)
        if (sequences := self.method.sequences) is not None and result.distribution is not None:
            result = replaced(result, sequences=jnp.asarray(sequences))
        return result

    def one(self, state: PyTree) -> Result:
        """One state, traced or not. A concrete one lists only the weights of distinct outcomes."""
        on_host = isinstance(self.method, OnHost)
        if self.is_traced or checks.is_traced(state) or (checks.under_trace() and not on_host):
            return self.traced(state)
        with jax.core.eval_context():  # Nothing depends on a trace that may be under way.
            if isinstance(self.method, OnHost) and (
                own := self.method.solve_one(self.model, state, self.key, self.tol)
            ):
                return own
            states = jax.tree.map(lambda x: x[None], state)
            results = self.batch(states, {}, np.arange(1), weights=True, condensed=True)
        result = jax.tree.map(lambda x: x[0], results)
        sequences = self.method.sequences if result.sequences is None else result.sequences
        if sequences is None or result.distribution is None:
            return result
        kept = result.distribution != 0
        return replaced(result, distribution=result.distribution[kept], sequences=sequences[kept])

    def plan_for(self, total: int, states_at: Callable[[np.ndarray], tuple[PyTree, dict]]) -> None:
        """Choose and compile the plans of a job. They depend on its states, and on no clock."""
        self._is_small = total <= min(self.grain, self.chunk)
        # On an accelerator a pilot would compile a kernel of its own, or repeat much of one chunk.
        piloted = not self._is_small and (total > self.chunk or not devices.in_lockstep())
        if isinstance(self.method, Planned) and piloted:
            count = min(PILOT, total, self.chunk)
            numbers = np.sort(np.random.default_rng(0).choice(total, count, replace=False))
            problems = self._prepared(self._batch(*states_at(numbers), numbers))
            self._menu = self.method.menu(problems, float(self.tol), total)
            if not devices.in_lockstep():  # There, a kernel also depends on how many it is for.
                calls = [self._call_prepared(problems, numbers[:0], x)[0] for x in self._menu]
                workers.side_by_side([x.compile for x in calls if not x.kernel.is_compiled])

    def batch(
        self,
        states: PyTree,
        swept: dict,
        numbers: np.ndarray,
        weights: bool,
        condensed: bool = False,
    ) -> Result:
        """Up to `chunk` concrete states, with their swept values and their numbers in the job."""
        method = self.method
        if isinstance(method, OnHost) and POLICY in swept:
            result = join(
                [
                    method.for_member(own).solve_batch(
                        self.model, state[None], self.key, self.tol, weights
                    )  # type: ignore[attr-defined]
                    for state, own in zip(states, swept[POLICY], strict=True)
                ]
            )
        elif isinstance(method, OnHost):
            result = method.solve_batch(self.model, states, self.key, self.tol, weights)
        else:
            batch = self._batch(states, swept, numbers)
            batch = self._prepared(batch) if isinstance(method, Planned) else batch
            result = self._walk(batch, weights)
            if condensed and isinstance(method, Planned) and result.distribution is not None:
                problem = jax.tree.map(lambda x: np.asarray(x)[0], batch.arrays)
                result.distribution[0] = method.condense(problem, result.distribution[0])
        for status, remedy in REMEDIES if result.status.any() else ():
            missed = np.flatnonzero(result.status == status)
            if len(missed) and (other := self._other(remedy)):
                with self._setting(remedy):
                    # A small job has one thread, and a fallback has no warm starts to keep whole.
                    spread = remedy == "fallback" and self._is_small and not devices.in_lockstep()
                    members = states, swept, numbers
                    for part, found in other._in_parts(members, missed, spread, weights, condensed):
                        result = put(result, part, found)
        return result

    def _in_parts(self, members: tuple, chosen: np.ndarray, spread: bool, *options: bool) -> list:
        """The chosen members in batches, each with its results; on all threads, if `spread`."""
        size = min(self.chunk, -(-len(chosen) // (self.threads if spread else 1)))
        parts, found = np.split(chosen, range(size, len(chosen), size)), {}

        def work(first: int, stop: int, _: Any) -> None:
            for k in range(first, stop):
                found[k] = self.batch(*batching.taken(members, parts[k]), *options)  # type: ignore[call-arg]

        workers.run_chunks(work, len(parts), 1 if spread else len(parts), threads=self.threads)
        return [(part, found[k]) for k, part in enumerate(parts)]

    @contextlib.contextmanager
    def _setting(self, remedy: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if remedy == "wide":
                stack.enter_context(jax.enable_x64())
                stack.enter_context(devices.suited_to(float64=True))
            yield

    def _other(self, remedy: str) -> "Executor | None":
        """The executor for states that need the method's fallback, or float64."""
        quantity, model, state = self._given
        # Below this, the result itself could not hold the digits.
        helps = self._widens and self.tol > 2e-6 and not isinstance(self.method, OnHost)
        asked = self.method.fallback if remedy == "fallback" else quantity if helps else None
        with self._lock, self._setting(remedy):
            if remedy not in self._others:
                tol = self._shared.fallback_tol if remedy == "fallback" else None
                found = Executor(asked, model, state, tol or self.tol, self.key) if asked else None
                self._others[remedy] = found
        return self._others[remedy]

    def _prepared(self, batch: batching.Batch) -> batching.Batch:
        everyone = np.arange(len(batch.places))
        # A learned model's large products are faster in libraries than inline.
        options: dict[str, Any] = {
            "lanes": self._lanes,
            "one_core": not getattr(self.model, "learned", False),
            "widest": self._places is not None,
        }
        options["quickly"] = self._is_small or not getattr(self.model, "noisy", False)
        call = batch.call(pure.prepare_member, self._shared, everyone, **options)[0]
        if (
            not call.kernel.is_compiled
            and batch.mesh is None
            and devices.cores() >= 4
            and not devices.in_lockstep()
        ):
            # The usual plan is compiled meanwhile.
            shapes = batch._replace(arrays=call.shapes())
            usual = self.method.usual(_flat(shapes.arrays), float(self.tol))  # type: ignore[attr-defined]
            others = [self._call_prepared(shapes, everyone, plan)[0] for plan in usual]
            calls = [x for x in (call, *others) if not x.kernel.is_compiled]
            workers.side_by_side([x.compile for x in calls])
        return batch._replace(arrays=call.run())

    def _call_prepared(self, problems: batching.Batch, members: np.ndarray, plan: Any) -> tuple:
        assert isinstance(self.method, Planned)
        entries = self.method.entries(problems.arrays, plan)
        return problems.call(
            pure.solve_prepared,
            self.tol,
            members,
            plan,
            self.method.solve,
            self.method.cold_start,
            most=devices.budget() // (32 * entries) if devices.in_lockstep() else None,
            start=pure.start_prepared,
            one_core=entries <= (SMALL_ENTRIES if self._is_small else LARGE_ENTRIES),
            quickly=self._is_small or self.method.suits_quick_compiling(problems.arrays, plan),
        )

    def _walk(self, batch: batching.Batch, weights: bool) -> Result:
        """Each state by one plan after another, until one is large enough."""
        method, tol, count = self.method, float(self.tol), len(batch.places)
        value, error = np.full((2, count), np.nan, checks.working_dtype())
        unsolved = np.full(count, Status.TOO_LARGE, np.int8)
        result = replaced(_BLANK, value=value, error=error, status=unsolved)
        pending = np.arange(count)
        tried: dict[Any, np.ndarray] = collections.defaultdict(lambda: np.zeros(count, bool))
        if not isinstance(method, Planned) and self._menu is None:
            problem = kernels.Call(pure.prepare, self._shared, _flat(batch.arrays)).shapes()
            self._menu = method.plans(problem, tol)
        menu: Any = self._menu
        if isinstance(method, Planned) and method.fallback is not None:
            deferred = np.asarray(method.defers(batch.arrays, tol))[batch.places]
            result.status[deferred], pending = Status.PLAN_TOO_SMALL, pending[~deferred]
            result = method.carried_over(batch, result)
        for round_ in range(MAX_ROUNDS if isinstance(method, Planned) else len(menu)):
            if not len(pending):
                break
            if isinstance(method, Planned):
                plans, chosen = method.choose(batch, pending, tol, menu, round_)
            else:
                plans, chosen = [menu[round_]], 0 * pending
            for number, plan in enumerate(plans):
                if len(members := pending[(chosen == number) & ~tried[plan][pending]]):
                    tried[plan][members] = True
                    found = self._solve(batch, members, plan, weights)
                    result = (
                        found
                        if len(members) == count and not round_
                        else put(result, members, found)
                    )
            pending = pending[result.status[pending] == Status.PLAN_TOO_SMALL]
        return result

    def _solve(
        self, batch: batching.Batch, members: np.ndarray, plan: Any, weights: bool
    ) -> Result:
        if isinstance(self.method, Planned):
            call, slots = self._call_prepared(batch, members, plan)
        else:
            options: dict[str, Any] = {"lanes": self._lanes, "start": pure.start_member}
            options["quickly"] = self._is_small
            call, slots = batch.call(pure.solve_member, self._shared, members, plan, **options)
        with contextlib.nullcontext() if call.one_core else _large_kernel:
            found = call.run()
            if not weights:
                found = replaced(found, distribution=None, sequences=None)
            found = batching.taken(found, slots)
        return pure.trimmed(found, self.method)


def put(whole: Result, members: np.ndarray, part: Result) -> Result:
    """`whole` with these members' results, where those are no worse."""
    worse = (part.status == Status.PLAN_TOO_SMALL) & (
        whole.error[members] < np.nan_to_num(part.error, nan=np.inf)
    )
    if worse.any():
        members, part = members[~worse], jax.tree.map(lambda x: x[~worse], part)
    fields = dict(vars(whole))
    for name, new in vars(part).items():
        if new is not None:
            if fields[name] is None:
                fields[name] = np.zeros((len(whole.value), *new.shape[1:]), new.dtype)
            if new.ndim > 1 and (width := max(new.shape[1], fields[name].shape[1])):
                fields[name], new = (widened(x, width, name) for x in (fields[name], new))
            fields[name][members] = new
    whole.error[members] += np.abs(whole.value[members] - part.value)  # if it was narrowed
    return replaced(whole, **fields)
