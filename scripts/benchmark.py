"""Run a module of benchmarks/: python scripts/benchmark.py [NAME] [its arguments]. The default is timesfm."""

import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    name = sys.argv.pop(1) if len(sys.argv) > 1 and not sys.argv[1].startswith("-") else "timesfm"
    import_module(f"benchmarks.{name}").run()
