"""The layers of the Temporal Fusion Transformer: embeddings, gated residual networks, selection and attention."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_tft import TsfmTFTConfig
from .layers import FastDropout, get_constant
from .scaling import can_read_values

NORM_EPSILON = 1e-3


class VariableEmbedding(nn.Module):
    """Maps (..., variables) to (..., variables, hidden_size).

    Each variable has a table row for a missing value, then one for each category, or one as a numeric variable's bias.
    """

    def __init__(self, category_counts: Sequence[int], hidden_size: int) -> None:
        super().__init__()
        self.category_counts = tuple(category_counts)
        *row_offsets, row_count = accumulate((1 + max(count, 1) for count in category_counts), initial=0)
        self.row_offsets = tuple(row_offsets)
        self.table = nn.Parameter(torch.empty(row_count, hidden_size))
        self.directions = nn.Parameter(torch.empty(len(category_counts), hidden_size))

    def reset_parameters(self) -> None:
        for weight in (self.table, self.directions):
            nn.init.normal_(weight, std=0.5)

    def forward(self, values: Tensor) -> Tensor:
        counts, offsets = (get_constant(part, values.device) for part in (self.category_counts, self.row_offsets))
        is_observed, values = ~values.isnan(), values.nan_to_num()
        codes = values.detach() * (counts > 0)
        is_valid = codes == codes.round().clamp(min=0).minimum((counts - 1).clamp(min=0))
        if any(self.category_counts) and can_read_values(values) and not is_valid.all():
            raise ValueError(
                "A covariate with n categories in num_categories must hold whole numbers from 0 to n − 1, or NaN, "
                f"not {codes[~is_valid][0]:g}."
            )
        # Where values cannot be validated, an invalid code gives NaN, and never another category's embedding.
        rows = functional.embedding(offsets + is_observed + codes.where(is_valid, 0).long(), self.table)
        numbers = (values * (counts == 0)).where(is_valid, torch.nan)
        return torch.addcmul(rows, numbers.to(rows.dtype)[..., None], self.directions)


class GatedSkipConnection(nn.Module):
    """A gated linear unit, added to a skip connection and normalized."""

    def __init__(self, hidden_size: int, output_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = FastDropout(dropout)
        self.up_proj = nn.Linear(hidden_size, 2 * output_size)
        self.norm = nn.LayerNorm(output_size, NORM_EPSILON)

    def forward(self, hidden: Tensor, skip: Tensor) -> Tensor:
        """Map (..., hidden_size) and `skip` (..., output_size) to (..., output_size)."""
        return self.norm(skip + functional.glu(self.up_proj(self.dropout(hidden))))


class GatedResidualNetwork(nn.Module):
    """The paper's GRN. `sizes` gives its input and output sizes, if they differ from `hidden_size`."""

    def __init__(
        self, hidden_size: int, dropout: float, has_context: bool = False, sizes: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        input_size, output_size = sizes or (hidden_size, hidden_size)
        self.input_proj = nn.Linear(input_size, hidden_size)
        self.context_proj = nn.Linear(hidden_size, hidden_size, bias=False) if has_context else None
        self.hidden_proj = nn.Linear(hidden_size, hidden_size)
        self.skip_proj = nn.Linear(input_size, output_size) if sizes else None
        self.gate = GatedSkipConnection(hidden_size, output_size, dropout)

    def forward(self, inputs: Tensor, context: Tensor | None = None) -> Tensor:
        """Map (batch, time, input_size) and a static `context` (batch, hidden_size) to (batch, time, output_size)."""
        hidden = self.input_proj(inputs)
        if self.context_proj is not None:
            hidden = hidden + self.context_proj(context)[:, None]
        skip = inputs if self.skip_proj is None else self.skip_proj(inputs)
        return self.gate(self.hidden_proj(functional.elu(hidden)), skip)


class VariableSelection(GradientCheckpointingLayer):
    def __init__(self, config: TsfmTFTConfig, variable_count: int, has_context: bool) -> None:
        super().__init__()
        hidden_size, sizes = config.hidden_size, (variable_count * config.hidden_size, variable_count)
        self.chooser = GatedResidualNetwork(hidden_size, 0.0, has_context, sizes) if variable_count > 1 else None
        self.variables = nn.ModuleList(
            GatedResidualNetwork(hidden_size, config.dropout) for _ in range(variable_count)
        )

    def forward(self, embedded: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        """Map (..., variables, hidden_size) to a weighted sum (..., hidden_size) and weights (..., variables)."""
        outputs = [layer(part) for layer, part in zip(self.variables, embedded.unbind(-2), strict=True)]
        if self.chooser is None:
            return outputs[0], torch.ones_like(embedded[..., 0])
        weights = self.chooser(embedded.flatten(-2), context).softmax(-1)
        return (torch.stack(outputs, dim=-2) * weights[..., None]).sum(-2), weights


class StaticEncoder(nn.Module):
    def __init__(self, config: TsfmTFTConfig, category_counts: Sequence[int]) -> None:
        super().__init__()
        count, hidden_size = len(category_counts), config.hidden_size
        # A static covariate has no history to scale it by, so `fit` stores its mean and standard deviation here.
        self.centre, self.deviation = nn.Buffer(torch.zeros(count)), nn.Buffer(torch.ones(count))
        self.embedding = VariableEmbedding(category_counts, hidden_size)
        self.selection = VariableSelection(config, count, has_context=False)
        self.contexts = nn.ModuleList(GatedResidualNetwork(hidden_size, config.dropout) for _ in range(4))

    def forward(self, scaled: Tensor) -> tuple[list[Tensor], Tensor]:
        """Map (batch, variables) to four (batch, hidden_size) vectors and the variables' weights.

        The vectors are the contexts for selection and for enrichment, and the LSTM's initial hidden and cell states.
        """
        selected, weights = self.selection(self.embedding(scaled), None)
        return [layer(selected) for layer in self.contexts], weights


class TraceableLSTM(nn.RNNBase):
    """The parameters and the operator of `nn.LSTM`, whose class `torch.compile` refuses to trace."""

    def __init__(self, hidden_size: int, layer_count: int) -> None:
        super().__init__("LSTM", hidden_size, hidden_size, layer_count, batch_first=True)

    def forward(self, inputs: Tensor, state: Sequence[Tensor] | None) -> tuple[Tensor, Sequence[Tensor]]:
        """Map (batch, time, hidden_size) to that shape. Both states are (layers, batch, hidden_size)."""
        initial = list(state or [inputs.new_zeros(self.num_layers, len(inputs), self.hidden_size) for _ in range(2)])
        weights = [getattr(self, name) for name in self._flat_weights_names]
        outputs, *final = torch.lstm(inputs, initial, weights, True, self.num_layers, 0.0, self.training, False, True)
        return outputs, final


class FusionLayer(GradientCheckpointingLayer):
    """The layers after the LSTMs. The attention heads share their values, and their outputs are averaged."""

    def __init__(self, config: TsfmTFTConfig) -> None:
        super().__init__()
        hidden_size, self.head_count = config.hidden_size, config.num_attention_heads
        self.step_count = config.prediction_length
        self.recurrent_gate = GatedSkipConnection(hidden_size, hidden_size)
        self.enrichment = GatedResidualNetwork(hidden_size, config.dropout, config.num_static_features > 0)
        self.q_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.k_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.v_proj = nn.Linear(hidden_size, hidden_size // self.head_count, bias=False)
        self.o_proj = nn.Linear(hidden_size // self.head_count, hidden_size, bias=False)
        self.attention_gate = GatedSkipConnection(hidden_size, hidden_size, config.dropout)
        self.feed_forward = GatedResidualNetwork(hidden_size, config.dropout)
        self.output_gate = GatedSkipConnection(hidden_size, hidden_size)

    def forward(self, recurrent: Tensor, selected: Tensor, context: Tensor | None) -> Tensor:
        """Map the LSTMs' outputs and inputs (batch, context + steps, hidden_size) to (batch, steps, hidden_size)."""
        temporal = self.recurrent_gate(recurrent, selected)
        enriched = self.enrichment(temporal, context)
        length, future = enriched.shape[1], enriched[:, -self.step_count :]
        query, key = (
            part.unflatten(-1, (self.head_count, -1)).transpose(1, 2)
            for part in (self.q_proj(future), self.k_proj(enriched))
        )
        mask = torch.ones(self.step_count, length, dtype=torch.bool, device=key.device).tril(length - self.step_count)
        value = self.v_proj(enriched)[:, None].expand_as(key)
        attended = functional.scaled_dot_product_attention(query, key, value, mask).mean(1)
        hidden = self.feed_forward(self.attention_gate(self.o_proj(attended), future))
        return self.output_gate(hidden, temporal[:, -self.step_count :])
