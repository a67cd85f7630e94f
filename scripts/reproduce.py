"""`hf-tsfm reproduce`, as a script for `python` or `accelerate launch`."""

import sys

from hf_tsfm_cli.app import main

if __name__ == "__main__":
    main(["reproduce", *sys.argv[1:]])
