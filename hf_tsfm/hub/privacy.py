"""Remove what identifies user data from a model's provenance, before a public upload."""

import json
from collections import Counter
from pathlib import Path

from ..data.fingerprint import KEY as FINGERPRINTS_KEY
from ..models.configuration_base import HELD_OUT_KEYS, PRIVATE_LABEL_PREFIX, iter_provenances


def redact_config(path: Path) -> None:
    """Rewrite a config.json without row fingerprints and without the digests of private corpus subsets."""
    config = json.loads(path.read_bytes())
    for provenance in iter_provenances(config):
        provenance.pop(FINGERPRINTS_KEY, None)
        window_counts: Counter[str] = Counter()
        for label, count in provenance.get("windows", {}).items():
            window_counts[_redact_label(label)] += count
        redacted = {key: list(map(_redact_label, provenance.get(key, ()))) for key in HELD_OUT_KEYS}
        provenance |= {key: value for key, value in (redacted | {"windows": window_counts}).items() if value}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _redact_label(label: str) -> str:
    return f"{PRIVATE_LABEL_PREFIX}redacted" if label.startswith(PRIVATE_LABEL_PREFIX) else label
