"""Contenders in processes of their own. All compile side by side, and then each has the card to itself in turn."""

import collections
import contextlib
import json
import multiprocessing
import os
import time


def _work(prepare, entry, lock, parent):
    began = time.perf_counter()
    measure = prepare(*entry, lock)
    parent.send(f"compiled in {time.perf_counter() - began:.0f} s")
    parent.recv()
    parent.send(measure())
    os._exit(0)  # an orderly end takes seconds


def start_workers(prepare, entries):
    """Calls `prepare(*entry, lock)`, which returns the function that measures. It holds the lock to use much memory."""
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="0.97")
    spawn, workers = multiprocessing.get_context("spawn"), {}
    lock = spawn.Lock()
    for entry in entries:
        ours, theirs = spawn.Pipe()
        process = spawn.Process(target=_work, args=(prepare, entry, lock, theirs))
        process.start()
        theirs.close()
        workers[entry] = process, ours
    for entry, (_, pipe) in workers.items():
        with contextlib.suppress(EOFError):
            print(*entry, pipe.recv(), flush=True)
    return workers, lock


def take_turns(started):
    """Yields each entry with its result. A contender that fails prints why, and is left out."""
    for entry, (process, pipe) in started[0].items():
        try:
            pipe.send("go")
            yield entry, pipe.recv()
        except (EOFError, ConnectionError):
            print(*entry, "FAILED", flush=True)
        process.join()


def report_turns(prepare, entries, as_line, json_file):
    """The results of `(job, contender)` entries, by job and contender. Each is printed and saved as it comes."""
    report = collections.defaultdict(dict)
    for (job, name), result in take_turns(start_workers(prepare, entries)):
        report[job][name] = result
        print(as_line(job, name, result), flush=True)
        if json_file:
            json_file.write_text(json.dumps(report, indent=1) + "\n")
    return report
