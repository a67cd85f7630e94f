"""Choose the training and validation subsets of a corpus, and each training subset's sampling probability."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...utils.messages import format_list, suggest_name, warn_user
from .catalog import Subset, open_corpus
from .names import LONG_HORIZON, TEST_SETS, get_source, matches_pattern, may_be_jena_weather
from .settings import DataSettings
from .shards import read_frequency

logger = logging.getLogger(__name__)

FAMILIES_PER_HELD_OUT = 10


@dataclass(frozen=True)
class Mixture:
    """`probabilities` sum to 1, or are empty without a corpus. `holds_out_tails` validates on series' ends."""

    settings: DataSettings
    probabilities: dict[Subset, float] = field(default_factory=dict)
    held_out: tuple[Subset, ...] = ()
    holds_out_tails: bool = False
    origin: str | None = None

    @property
    def excluded_benchmarks(self) -> list[str]:
        return [name for name in _get_exclusions(self.settings) if name in TEST_SETS]


def plan_mixture(settings: DataSettings) -> Mixture:
    if settings.data_root is None:
        for name in ("include", "weights", "held_out"):
            if getattr(settings, name) != DataSettings.model_fields[name].default:
                raise ValueError(f"{name} selects subsets of a corpus, but data_root is not set.")
        if not settings.synthetic_share:
            raise ValueError("There is no training data: synthetic_share is 0 and data_root is not set.")
        return Mixture(settings)
    corpus = open_corpus(settings.data_root, settings.cache_gb)
    eligible = _select_eligible(corpus.subsets, settings)
    held_out = _select_held_out(corpus.subsets, eligible, settings)
    training = [subset for subset in eligible if subset not in held_out]
    if not training:
        raise ValueError("Every subset is held out. Name fewer in held_out, or set it to tails.")
    probabilities = _compute_probabilities(training, settings)
    return Mixture(
        settings, probabilities, tuple(held_out or training), holds_out_tails=not held_out, origin=corpus.origin
    )


def cap_probabilities(sizes: np.ndarray, cap: float) -> np.ndarray:
    """Return probabilities proportional to `sizes`, but at most `cap`; equal ones if `cap` is too low for that."""
    cap = max(cap, 1 / len(sizes))
    descending = np.sort(sizes)[::-1]
    # With the k largest at the cap, the others divide the remainder. The correct k maximizes their mass per byte.
    probability_per_byte = (1 - cap * np.arange(len(sizes))) / np.cumsum(descending[::-1])[::-1]
    return np.minimum(sizes * probability_per_byte.max(), cap)


def _select_eligible(subsets: Sequence[Subset], settings: DataSettings) -> list[Subset]:
    _validate_patterns(subsets, "weights", settings.weights)
    _validate_patterns(subsets, "exclude", settings.exclude)
    included = _select_by_name(subsets, "include", settings.include) if settings.include else subsets
    excluded = [subset for subset in included if _is_excluded(subset, settings)]
    if excluded:
        # A user's own traffic.csv is also named like a test set.
        report = logger.info if all(subset.is_public for subset in excluded) else warn_user
        report(f"Excluded by name: {format_list(subset.name for subset in excluded)}.")
    eligible = [subset for subset in included if subset not in excluded and _get_weight(subset, settings) > 0]
    if not eligible:
        raise ValueError(
            f"No subset of {settings.data_root} is left to train on. Check include, exclude and weights. Subsets "
            "named like a long-horizon test set are left out unless allow_test_sets is true."
        )
    return eligible


def _get_exclusions(settings: DataSettings) -> list[str]:
    return list(dict.fromkeys(([] if settings.allow_test_sets else [LONG_HORIZON]) + settings.exclude))


def _is_excluded(subset: Subset, settings: DataSettings) -> bool:
    patterns = _get_exclusions(settings)
    if any(matches_pattern(subset.name, pattern) for pattern in patterns):
        return True
    if TEST_SETS.keys() & patterns and may_be_jena_weather(subset.name):
        frequency = read_frequency(subset.shards[0])
        return frequency is None or frequency.alias != "D"
    return False


def _select_held_out(subsets: Sequence[Subset], eligible: list[Subset], settings: DataSettings) -> list[Subset]:
    if isinstance(settings.held_out, list):
        named = _select_by_name(subsets, "held_out", settings.held_out)
        for subset in named:
            if _is_excluded(subset, settings):
                raise ValueError(
                    f"{subset.name} is excluded, so it cannot be used for validation. Remove it from held_out."
                )
        return named
    sizes = _sum_family_sizes(eligible)
    if settings.held_out == "tails" or len(sizes) == 1:
        return []
    weighted = {subset.family for subset in eligible if _get_weight(subset, settings) != 1}
    # A family that shares its source with a training family would leak.
    sources = Counter(map(get_source, sizes))
    single = {family for family in sizes if sources[get_source(family)] == 1}
    candidates = sorted(single - weighted, key=lambda family: (sizes[family], family))
    # Spread over the sizes, so as to cover short and long series, but never among the largest.
    count = -(-len(candidates) // FAMILIES_PER_HELD_OUT)
    chosen = {candidates[int(0.8 * (len(candidates) - 1) * (k + 0.7) / count)] for k in range(count)}
    return [subset for subset in eligible if subset.family in chosen]


def _compute_probabilities(subsets: list[Subset], settings: DataSettings) -> dict[Subset, float]:
    sizes = _sum_family_sizes(subsets)
    cap = settings.max_share or max(0.04, 1.5 / len(sizes))
    families = dict(zip(sizes, cap_probabilities(np.array(list(sizes.values()), float), cap), strict=True))
    probabilities = {s: families[s.family] * s.size / sizes[s.family] * _get_weight(s, settings) for s in subsets}
    total = sum(probabilities.values())
    return {subset: float(probability / total) for subset, probability in probabilities.items()}


def _sum_family_sizes(subsets: Iterable[Subset]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for subset in subsets:
        sizes[subset.family] += subset.size
    return sizes


def _get_weight(subset: Subset, settings: DataSettings) -> float:
    return float(
        np.prod([weight for pattern, weight in settings.weights.items() if matches_pattern(subset.name, pattern)])
    )


def _select_by_name(subsets: Sequence[Subset], setting: str, patterns: Sequence[str]) -> list[Subset]:
    _validate_patterns(subsets, setting, patterns)
    return [subset for subset in subsets if any(matches_pattern(subset.name, pattern) for pattern in patterns)]


def _validate_patterns(subsets: Sequence[Subset], setting: str, patterns: Iterable[str]) -> None:
    """Reject a pattern that matches nothing: a misspelled exclusion would admit a test set."""
    names = [subset.name for subset in subsets]
    for pattern in patterns:
        if pattern not in TEST_SETS and not any(matches_pattern(name, pattern) for name in names):
            hint = suggest_name(pattern, [*names, *TEST_SETS], "names")
            raise ValueError(f"{setting} names {pattern!r}, which matches no subset of the corpus. {hint}")
