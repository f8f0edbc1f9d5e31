import sys
import threading

from meshwright.guards.stacks import calls_in


def test_calls_come_innermost_first_and_an_ended_thread_has_none():
    def inner():
        return calls_in(threading.get_ident(), 3)

    calls = inner()
    assert [call.code.co_name[:8] for call in calls] == ["calls_in", "inner", "test_cal"]
    assert calls[1].line == inner.__code__.co_firstlineno + 1
    assert calls_in(-1, 3) == []


def test_a_watched_thread_frees_its_own_locals():
    watched, freed_by, looks = threading.get_ident(), set(), []

    class Local:
        def __del__(self):
            freed_by.add(threading.get_ident())

    def work():
        local = Local()
        for _ in range(20):
            id(local)

    watcher = threading.Thread(target=lambda: looks.extend(len(calls_in(watched, 3)) for _ in range(3000)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        watcher.start()
        work()
        while watcher.is_alive():
            work()
    finally:
        sys.setswitchinterval(interval)
    assert (freed_by, set(looks)) == ({watched}, {3})
