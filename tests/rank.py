"""One rank of a launch: runs a script, or a module after `-m`, and leaves without finalising Python.

A DDP wrapper keeps gloo's threads alive after `destroy_process_group`. One that lets go of its last tensors late
needs the interpreter, and aborts the process if that is shutting down. On a busy machine that fails finished runs.
"""

import gc
import os
import runpy
import sys

if __name__ == "__main__":
    gc.set_threshold(100_000)  # At the default, the collector keeps rereading all that the imports make.
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
