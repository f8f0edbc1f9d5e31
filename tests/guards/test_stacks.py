import gc
import subprocess
import sys
import threading

from meshwright.guards.stacks import calls_in


def test_calls_come_innermost_first_and_an_ended_thread_has_none():
    def inner():
        return calls_in(threading.get_ident(), 3)

    calls = inner()
    assert [call.function[:8] for call in calls] == ["calls_in", "inner", "test_cal"]
    assert (calls[1].file, calls[1].line) == (__file__, inner.__code__.co_firstlineno + 1)
    assert calls_in(-1, 3) == []


def test_a_files_name_comes_back_as_it_is():
    name = 'it\'s "é"\\, line 3, code x>\n.py'
    (_, call) = eval(compile("calls_in(threading.get_ident(), 2)", name, "eval"))
    assert call[:3] == (name, 1, "<module>")


def test_a_watched_thread_frees_its_own_locals():
    """This runs in a process of its own, because an audit hook cannot be removed."""
    subprocess.run([sys.executable, __file__], check=True, timeout=60)


def watch_a_busy_thread():
    def python_code(*_):
        sum(number for number in range(30))

    sys.addaudithook(python_code)
    gc.callbacks.append(python_code)
    gc.set_threshold(2)
    sys.setswitchinterval(1e-6)
    watched, freed_by, looks = threading.get_ident(), set(), []

    class Local:
        def __del__(self):
            freed_by.add(threading.get_ident())

    def work():
        local = Local()
        for _ in range(20):
            id(local)

    watcher = threading.Thread(target=lambda: looks.extend(len(calls_in(watched, 2)) for _ in range(5000)))
    watcher.start()
    work()
    while watcher.is_alive():
        work()
    assert (freed_by, set(looks), gc.get_threshold()[0]) == ({watched}, {2}, 2)


if __name__ == "__main__":
    watch_a_busy_thread()
