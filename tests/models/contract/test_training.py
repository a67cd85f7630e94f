"""Every model trains, and its forward pass traces as one graph."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

from tests.models.contract.variants import (
    DEFAULT_VARIANTS,
    DEVICE,
    GROUP_VARIANTS,
    KNOWN,
    PAST,
    TARGET,
    VARIANTS,
    build_batch,
    parametrize_model,
)
from tests.tiny import assert_close


class TestTraining:
    @parametrize_model([*DEFAULT_VARIANTS, "timesfm-like-google", "patchtst-masked", "patchtst-joint", "nhits-point"])
    def test_it_overfits_one_batch(self, model):
        past, future = build_batch(model)
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        initial_error = (model(past).mean - future).square().mean()
        for _ in range(200):
            optimizer.zero_grad()
            output = model(past, future)
            if (output.mean - future).square().mean() < 0.09 * initial_error:
                break
            output.loss.backward()
            optimizer.step()
        assert (model(past).mean - future).square().mean() < 0.1 * initial_error

    @parametrize_model([*DEFAULT_VARIANTS, "patchtst-masked"])
    def test_the_stock_trainer_reports_an_evaluation_loss(self, model, tmp_path):
        rows = [{"past_values": x, "future_values": y} for x, y in zip(*build_batch(model, 8), strict=True)]
        arguments = TrainingArguments(
            tmp_path,
            max_steps=6,
            learning_rate=3e-3,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=3,
            load_best_model_at_end=True,
            disable_tqdm=True,
            use_cpu=DEVICE == "cpu",
            dataloader_pin_memory=False,
        )
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        initial_loss = trainer.evaluate()["eval_loss"]
        trainer.train()
        assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)
        assert trainer.state.best_metric < initial_loss

    @parametrize_model(VARIANTS)
    def test_activation_checkpointing_keeps_the_gradients(self, model):
        past, future = (values.reshape(2, 2, values.shape[1], -1)[..., 0].mT for values in build_batch(model))

        def compute_gradients():
            torch.manual_seed(0)
            return torch.autograd.grad(model.train()(past, future).loss, list(model.parameters()))

        expected = compute_gradients()
        model.activation_checkpointing_enable()
        torch.testing.assert_close(compute_gradients(), expected)


def build_forward_arguments(model, seed=0):
    """Return the keywords of a training step on two channels with a gap, and with covariates if the model has any."""
    generator = torch.Generator().manual_seed(seed)
    past, future = torch.randn(2, 60 + model.config.prediction_length, 2, generator=generator).split(60, dim=1)[:2]
    past[0, 10 + seed : 20] = torch.nan
    arguments = {"past_values": past, "future_values": future}
    if model.capabilities.covariates == "in_context":
        arguments["variate_roles"] = torch.tensor([[TARGET, KNOWN], [TARGET, PAST]]).roll(seed, 0)
    elif model.capabilities.covariates == "fitted":
        arguments |= {"past_features": past[..., :1].cos(), "future_features": future[..., :1].cos()}
    return {name: tensor.to(DEVICE) for name, tensor in arguments.items()}


class TestTracing:
    @parametrize_model([*DEFAULT_VARIANTS, *GROUP_VARIANTS, "timesfm-like-google"])
    def test_forward_runs_on_the_meta_device(self, model):
        arguments = {name: tensor.to("meta") for name, tensor in build_forward_arguments(model).items()}
        assert model.to("meta")(**arguments).point.shape == arguments["future_values"].shape

    @pytest.mark.slow
    @parametrize_model([*DEFAULT_VARIANTS, "tft-covariates"])
    # Dynamo traces TFT's LSTMs only on request.
    @torch._dynamo.config.patch(allow_rnn=True)
    def test_forward_compiles_and_exports_as_one_graph(self, model):
        example, arguments = build_forward_arguments(model), build_forward_arguments(model, seed=1)
        torch.compiler.reset()
        expected = model(**arguments)
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        for graph in (compiled, torch.export.export(model, (), example).module()):
            output = graph(**arguments)
            assert_close(output.quantiles.detach(), expected.quantiles.detach())
            assert_close(output.loss.item(), expected.loss.item())
