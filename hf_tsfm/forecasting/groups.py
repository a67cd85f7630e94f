"""The grouping of a panel's series: each alone, or the targets of each id together."""

from functools import cached_property

import numpy as np

from ..data.tables import Panel
from ..utils.arrays import compute_offsets, concatenate_ranges
from ..utils.messages import format_list


class SeriesGroups:
    """Group g holds series `offsets[g]` to `offsets[g + 1]` of `panel`, which are padded to one time span.

    With `count` above 1, each id must have that many targets. With `multivariate`, it may have any number.
    """

    def __init__(self, panel: Panel, count: int, multivariate: bool = False) -> None:
        self.count, self.panel, self.sizes = count, panel, np.ones(len(panel), dtype=np.int64)
        if count > 1 or multivariate:
            targets = panel.keys.groupby("id", sort=False)["target"]
            sizes = targets.size()
            if count > 1 and len(invalid_ids := sizes.index[sizes != count]):
                owner = f"id {invalid_ids[0]!r}" if invalid_ids[0] else "the table"
                raise ValueError(
                    f"This model forecasts {count} columns together, but {owner} has {sizes[invalid_ids[0]]} "
                    f"({format_list(targets.get_group(invalid_ids[0]))}). Name {count} columns as target."
                )
            self.panel, self.sizes = panel.align_targets(), sizes.to_numpy()
        self.offsets = compute_offsets(self.sizes)
        self.group_indices = np.arange(len(self.sizes)).repeat(self.sizes)
        self._padding = (panel.timeline.starts - self.panel.timeline.starts) // panel.timeline.frequency.stride

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The values as (total,) or (total, count), and each group's offset into them."""
        panel = self.panel
        if self.count == 1:
            return panel.values, panel.offsets
        channel_indices = np.repeat(np.arange(len(panel)) % self.count, panel.lengths)
        values = np.stack([panel.values[channel_indices == channel] for channel in range(self.count)], axis=-1)
        return values, panel.offsets[:: self.count] // self.count

    def locate_pairs(self, series: np.ndarray, cutoffs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each series' group, and its cutoff counted from the group's first step."""
        return self.group_indices[series], cutoffs + self._padding[series]

    def merge_pairs(
        self, series: np.ndarray, cutoffs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | slice]:
        """Return the distinct groups and cutoffs, and each pair's row in a result with a row for each member."""
        if len(self.sizes) == len(self.panel):
            return series, cutoffs, slice(None)
        (groups, cutoffs), inverse = np.unique(self.locate_pairs(series, cutoffs), axis=1, return_inverse=True)
        return groups, cutoffs, compute_offsets(self.sizes[groups])[inverse] + series - self.offsets[groups[inverse]]

    def get_members(self, groups: np.ndarray) -> np.ndarray:
        """Return the series indices of these groups, concatenated."""
        return concatenate_ranges(self.offsets[groups], self.sizes[groups])
