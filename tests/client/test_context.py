"""Routes and scopes apply to the work that starts inside them, and to no other work."""

import asyncio
import gc
import inspect
import subprocess
import sys
import threading
import weakref
from concurrent.futures import InterpreterPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import Context
from multiprocessing.pool import ThreadPool

import pytest

from reasoning_guard import BudgetExceededError, report, route, scope
from reasoning_guard.testing import Turn
from tests.rig import Rig

ONE_CENT = Turn(thinking=999, visible_tokens=1, input_tokens=0)


@pytest.fixture
def rig():
    return Rig(ONE_CENT, headroom="off")


@pytest.fixture(params=["route", "scope"])
def block_type(request):
    return request.param


@pytest.fixture
def create_block(block_type):
    return route if block_type == "route" else lambda name: scope(tenant=name)


@pytest.fixture
def get_name(block_type, rig):
    """Return a function that sends a call, and returns the route or tenant in its report."""

    def send_call(*_):
        call_report = report(rig.ask())
        name = call_report.route if block_type == "route" else call_report.tags.get("tenant")
        return None if name == "default" else name

    return send_call


def run_thread(function, **options):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), **options)
    thread.start()
    thread.join()
    return results[0]


def test_a_decorator_preserves_the_kind_and_signature_of_each_function(create_block, get_name):
    def function(index: int = 0):
        return get_name()

    async def coroutine(index: int = 0):
        await asyncio.sleep(0)
        return get_name()

    def generator(index: int = 0):
        yield get_name()

    async def async_generator(index: int = 0):
        await asyncio.sleep(0)
        yield get_name()

    originals = [function, coroutine, generator, async_generator]
    decorated = [create_block("a")(original) for original in originals]

    async def collect_names():
        names = [decorated[0](), await decorated[1]()]
        names += [(name, get_name()) for name in decorated[2]()]
        return names + [(name, get_name()) async for name in decorated[3]()]

    assert asyncio.run(collect_names()) == ["a", "a", ("a", None), ("a", None)]
    checks = (inspect.signature, inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    for check in checks:
        assert list(map(check, decorated)) == list(map(check, originals))


@pytest.mark.parametrize("target", [int, staticmethod(len), classmethod(len), "name"])
def test_decorating_anything_but_a_function_raises(create_block, target):
    with pytest.raises(TypeError, match="decorates a function"):
        create_block("a")(target)


def test_a_decorated_generator_receives_values_errors_and_close_inside_its_block(create_block, get_name):
    events = []

    @create_block("a")
    def generate():
        try:
            events.append((yield))
            yield
        except KeyError:
            yield get_name()
        finally:
            events.append(get_name())

    @create_block("a")
    async def generate_async():
        try:
            events.append((yield))
            yield
        except KeyError:
            yield get_name()
        finally:
            events.append(get_name())

    async def drive_generators():
        generator, async_generator = generate(), generate_async()
        next(generator), generator.send(1), events.append(generator.throw(KeyError())), generator.close()
        await anext(async_generator), await async_generator.asend(1)
        events.append(await async_generator.athrow(KeyError()))
        await async_generator.aclose()
        events.append(get_name())

    asyncio.run(drive_generators())
    assert events == [1, "a", "a", 1, "a", "a", None]


def test_a_decorated_async_generator_is_closed_once_at_the_loops_shutdown(create_block, get_name, caplog):
    names, generators = [], []

    @create_block("a")
    async def generate():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            names.append(get_name())

    async def start_generator():
        generators.append(generate())
        await anext(generators[0])

    asyncio.run(start_generator())
    assert (names, [record for record in caplog.records if record.name == "asyncio"]) == (["a"], [])


def test_a_decorator_covers_the_cleanup_of_a_delegated_generator(create_block, get_name):
    names = []

    def generate():
        try:
            yield
        finally:
            names.append(get_name())

    @create_block("a")
    def delegate():
        yield from generate()

    generator = delegate()
    next(generator)
    generator.close()
    assert names == ["a"]


def test_a_generator_or_coroutine_returned_by_a_decorated_function_keeps_its_block(create_block, get_name):
    async def get_name_async():
        return get_name()

    assert list(create_block("a")(lambda: (get_name() for _ in range(2)))()) == ["a", "a"]
    assert asyncio.run(create_block("a")(lambda: get_name_async())()) == "a"


def test_max_usd_of_a_decorator_applies_to_each_invocation(rig):
    decorator = scope(max_usd=0.035, tenant="acme")

    @decorator
    def send_calls(call_count):
        for _ in range(call_count):
            rig.ask(cap=1100)

    send_calls(3)
    send_calls(3)
    with pytest.raises(BudgetExceededError):
        send_calls(4)
    assert (decorator.calls, decorator.cost_usd, rig.last.tags) == (9, pytest.approx(0.09), {"tenant": "acme"})


@pytest.mark.parametrize("form", ["with", "contextmanager", "ExitStack", "yield from"])
def test_a_block_in_a_generator_applies_only_while_the_generator_runs(create_block, get_name, form):
    @contextmanager
    def enter_indirectly(name):
        with create_block(name):
            yield

    def generate(name):
        with ExitStack() as stack:
            if form == "ExitStack":
                stack.enter_context(create_block(name))
                yield from (get_name() for _ in range(2))
                return
            with enter_indirectly(name) if form == "contextmanager" else create_block(name):
                yield get_name()
                yield get_name()

    def delegate(name):
        yield from generate(name)

    first, second = ((delegate if form == "yield from" else generate)(name) for name in "ab")
    with create_block("outer"):
        assert [next(first), next(second), get_name()] == ["a", "b", "outer"]
    assert [Context().run(next, first), next(second), get_name()] == ["a", "b", None]
    assert [*first, *second, get_name()] == [None]


def test_a_block_in_an_async_generator_covers_its_awaits_and_tasks(create_block, get_name):
    async def get_name_later(name=None):
        with create_block(name) if name else ExitStack():
            await asyncio.sleep(0)
            return get_name()

    async def generate():
        with create_block("a"):
            yield await get_name_later()
            yield await get_name_later("inner")
            yield asyncio.create_task(get_name_later())

    async def collect_names():
        generator = generate()
        names = [await anext(generator), get_name(), await asyncio.ensure_future(anext(generator))]
        return [*names, await (await anext(generator)), get_name()]

    assert asyncio.run(collect_names()) == ["a", None, "inner", "a", None]


def test_a_dropped_generator_is_freed_and_leaves_other_entries_of_its_block(create_block, get_name):
    block, names = create_block("a"), []

    def generate(cycle):
        with block:
            try:
                yield
            finally:
                names.append(get_name())

    cycle = []
    cycle.append(generate(cycle))
    next(cycle[0])
    reference = weakref.ref(cycle[0])
    with block, create_block("b"):
        del cycle
        gc.collect()
        names.append(get_name())
    assert (names, reference(), get_name()) == (["a", "b"], None, None)


def test_a_context_manager_applies_its_block_to_the_callers_code(create_block, get_name):
    def enter_block():
        with create_block("a"):
            yield

    @contextmanager
    def delegate():
        yield from enter_block()

    @asynccontextmanager
    async def enter_block_async():
        with create_block("a"):
            yield

    async def collect_names():
        async with enter_block_async():
            names.append(get_name())
        names.append(get_name())

    names = []
    for manager in (contextmanager(enter_block), delegate, contextmanager(create_block("b")(enter_block))):
        with manager():
            names.append(get_name())
        names.append(get_name())
    asyncio.run(collect_names())
    assert names == ["a", None] * 4


@pytest.fixture
def _fixture_block(create_block):
    with create_block("a"):
        yield


@pytest.mark.usefixtures("_fixture_block")
def test_a_pytest_fixture_applies_its_block_to_the_test(get_name):
    assert get_name() == "a"


def test_a_thread_inherits_a_block_until_it_exits(create_block, get_name):
    barrier, names = threading.Barrier(2, timeout=30), []

    def collect_names():
        for _ in range(2):
            names.append((get_name(), run_thread(get_name)))
            barrier.wait()
            barrier.wait()

    with create_block("outer"):
        with create_block("a"):
            thread = threading.Thread(target=collect_names)
            thread.start()
            barrier.wait()
            assert run_thread(get_name, context=Context()) is None
        barrier.wait()
        barrier.wait()
    barrier.wait()
    thread.join()
    assert names == [("a", "a"), ("outer", "outer")]


def test_an_executor_task_takes_the_block_in_force_at_submit(create_block, get_name):
    has_exited, callback_names = threading.Event(), []
    with ThreadPoolExecutor(1) as executor:
        with create_block("a"):
            first = executor.submit(lambda: has_exited.wait(30) and (get_name(), run_thread(get_name)))
        first.add_done_callback(lambda _: callback_names.append(get_name()))
        with create_block("b"):
            second = executor.submit(get_name)
        third = executor.submit(get_name)
        has_exited.set()
    assert [first.result(), second.result(), third.result(), callback_names] == [("a", "a"), "b", None, [None]]


@pytest.mark.parametrize("pool_type", [ThreadPoolExecutor, ThreadPool])
def test_a_reused_worker_does_not_keep_the_block_that_started_it(create_block, get_name, pool_type):
    with create_block("a"), pool_type(1) as pool:
        assert list(pool.map(get_name, range(2))) == ["a", "a"]
        assert Context().run(lambda: list(pool.map(get_name, range(1)))) == [None]


def test_max_usd_limits_the_tasks_of_an_executor(rig):
    with scope(max_usd=0.1) as limited_scope, ThreadPoolExecutor(4) as executor:
        for _ in range(20):
            executor.submit(rig.ask, cap=1100)
    assert 0.08 < limited_scope.cost_usd <= 0.1
    assert rig.model.bill.calls == limited_scope.calls


def test_an_interpreter_pool_still_runs_its_tasks():
    with scope(tenant="a"), InterpreterPoolExecutor(1) as executor:
        assert executor.submit(pow, 2, 3).result() == 8


def test_a_shadow_and_its_hooks_are_outside_the_callers_scope():
    rig, hook_tags = Rig(ONE_CENT, routes={"a": {"shadow": {"candidates": [{"effort": "low"}], "share": 1}}}), []
    other_rig = Rig()
    client = rig.new_client(on_call=lambda _: hook_tags.append(report(other_rig.ask()).tags))
    with scope(tenant="acme"), route("a"):
        rig.ask(client=client)
        client.wait_for_shadows()
    assert hook_tags[0] == {"tenant": "acme"}
    assert hook_tags[-1] == {}


def test_nothing_is_patched_until_a_block_is_entered():
    code = (
        "import threading; start = threading.Thread.start\n"
        "from reasoning_guard import route\n"
        "function = route('a')(lambda: None); assert threading.Thread.start is start\n"
        "function(); assert threading.Thread.start is not start"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
