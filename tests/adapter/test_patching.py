import contextlib
import functools
import gc
import itertools
import multiprocessing
import threading
import weakref

import pytest

from smhook.adapter import Patch, Patches


@pytest.fixture
def kind():
    class Base:
        def greet(self):
            return "hello"

    return type("Derived", (Base,), {})


def adding(word):
    return lambda original, *arguments: f"{original(*arguments)} {word}"


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
@pytest.mark.parametrize("on_an_object", [False, True])
def test_any_order_leaves_the_rest_working_and_then_no_trace(kind, order, on_an_object):
    greeter = kind()
    owner, patches = greeter if on_an_object else kind, {word: Patches() for word in "abc"}
    for word, each in patches.items():
        each.wrap(owner, "greet", adding(word))
    for word in order:
        patches.pop(word).undo()
        assert greeter.greet().split() == ["hello", *patches]
    assert "greet" not in vars(owner)


def test_a_foreign_wrapper_that_copied_our_attributes_is_not_taken_for_ours(kind):
    with Patches() as patches:
        patches.wrap(kind, "greet", adding("ours"))
        inner = kind.greet
        kind.greet = functools.wraps(inner)(lambda self: f"{inner(self)} theirs")
    assert kind().greet() == "hello theirs"


def test_a_patch_comes_back_as_the_same_function_and_never_twice(kind):
    def wrap(original, patch):
        return lambda self: original(self) + "!" * patch.is_on

    patch = Patch(kind, "greet", wrap)
    patch.apply()
    wrapper = kind.greet
    patch.undo()
    patch.apply()
    assert kind.greet is wrapper
    kind.greet = lambda self: wrapper(self)
    patch.undo()
    patch.apply()
    assert kind().greet() == "hello!"


def test_only_those_that_ask_end_at_a_fork(kind):
    fork = multiprocessing.get_context("fork")
    answers = fork.SimpleQueue()
    with Patches() as kept, Patches(end_at_fork=True) as ending:
        ending.wrap(kind, "greet", adding("parent"))
        kept.wrap(kind, "greet", adding("all"))
        child = fork.Process(target=lambda: answers.put(kind().greet()))
        child.start()
        child.join(60)
        assert (kind().greet(), answers.get()) == ("hello parent all", "hello all")


def test_patches_that_have_ended_leave_no_garbage(kind):
    lower, upper, wrappers = Patches(), Patches(), weakref.WeakSet()
    gc.disable()
    try:
        for patches in (lower, upper):
            patches.wrap(kind, "greet", adding("ours"))
            wrappers.add(kind.greet)
        lower.undo()
        upper.undo()
        assert not wrappers
    finally:
        gc.enable()


@contextlib.contextmanager
def halfway_through_a_patch(kind):
    """Another thread has read the original, and waits a moment before it puts its wrapper there."""
    has_read, may_go_on = threading.Event(), threading.Event()

    def wait(wrapper):
        has_read.set()
        may_go_on.wait(0.3)

    thread = threading.Thread(target=Patches(wait).wrap, args=(kind, "greet", adding("first")))
    thread.start()
    assert has_read.wait(60)
    yield
    may_go_on.set()
    thread.join(60)


def test_two_threads_that_patch_at_once_lose_no_patch(kind):
    with halfway_through_a_patch(kind):
        Patches().wrap(kind, "greet", adding("second"))
    assert kind().greet() == "hello first second"


def test_a_child_forked_while_another_thread_patches_can_patch(kind):
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=Patches().wrap, args=(kind, "greet", adding("child")), daemon=True)
    with halfway_through_a_patch(kind):
        child.start()
    child.join(60)
    assert child.exitcode == 0
