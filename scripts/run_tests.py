"""Set up a virtual environment and run the tests. Arguments go to pytest, such as --slow."""

import os
import sys

import environment

if __name__ == "__main__":
    environment.install_project(".[dev]", prefer_uv=True)
    # Without cached bytecode, every subprocess of a test would compile torch and transformers again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # The tests' models are tiny, so a process for each core is quicker than threads.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    environment.run_python("-m", "pytest", "-n", "auto", "--maxprocesses", "4", "--dist", "worksteal", *sys.argv[1:])
