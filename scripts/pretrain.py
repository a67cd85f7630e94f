"""`hf-tsfm pretrain`, as a script for `accelerate launch`."""

import sys

from hf_tsfm_cli.app import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
