"""The `hf-tsfm` command: argument parsing and printing only.

It is a separate package because importing `hf_tsfm` loads torch and transformers. Each command imports `hf_tsfm`
inside its function, so `--help` and usage errors do not wait for them.
"""
