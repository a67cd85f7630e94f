"""Run the `hf-tsfm` command as `python -m hf_tsfm`."""

from hf_tsfm_cli.app import main

if __name__ == "__main__":
    main()
