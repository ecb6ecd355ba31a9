"""Run a sharder command, and write as JSON the CPU time of each thread of its main process. For Linux and macOS.

python thread_times.py REPORT ARGUMENT...

Start-up is the main thread's time until the first shard is begun.
"""

import atexit
import json
import os
import sys
import time
from pathlib import Path

import sharder.cli
from sharder.concurrency import threads

report = Path(sys.argv.pop(1))
finished = []
start_up = None
start_thread = threads.start


def start_timed_thread(function, *arguments, **keywords):
    """Every thread of a build starts here, and a thread's time can be read only while it lives."""
    global start_up
    job = getattr(function, "func", function).__qualname__.replace(".<locals>", "")
    if job == "write_shard" and start_up is None:
        start_up = time.thread_time()

    def timed():
        try:
            return function(*arguments, **keywords)
        finally:
            finished.append({"job": job, "seconds": time.thread_time()})

    return start_thread(timed)


def write_report():
    time.sleep(0.5)  # for the last threads to end
    main = {"job": "the main thread", "seconds": time.thread_time() - start_up}
    report.write_text(json.dumps({"total": sum(os.times()[:4]), "start_up": start_up, "threads": [main, *finished]}))


threads.start = start_timed_thread
atexit.register(write_report)
sharder.cli.main()
