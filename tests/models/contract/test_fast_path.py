"""The optimized path agrees with the plain one after any change to the weights."""

import copy
import pickle

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.models.contract.variants import (
    DEFAULT_VARIANTS,
    build_batch,
    compute_outputs,
    parametrize_model,
)
from tests.tiny import ADAPTED, assert_close, wave


def take_fused_adam_step(model):
    model(*build_batch(model)).loss.backward()
    torch.optim.Adam(model.parameters(), lr=0.01, fused=True).step()
    return model


def scale_in_place(model):
    for parameter in model.parameters():
        parameter.data.mul_(1.1)
    return model


def write_one_row(model):
    for parameter in model.parameters():
        if parameter.ndim == 2 and len(parameter) > 3:
            parameter.data[3] *= -3
    return model


def load_other_weights(model):
    model.load_state_dict(scale_in_place(copy.deepcopy(model)).state_dict())
    return model


def add_lora(model):
    return get_peft_model(model, LoraConfig(target_modules=ADAPTED, init_lora_weights=False))


@parametrize_model([*DEFAULT_VARIANTS, "timesfm-like-google", pytest.param("nano", marks=pytest.mark.slow)])
class TestFastPath:
    def test_it_agrees_with_the_plain_path_after_each_change(self, model):
        past, horizon = build_batch(model)[0], model.config.prediction_length
        changes = [
            take_fused_adam_step,
            scale_in_place,
            write_one_row,
            load_other_weights,
            lambda model: add_lora(model).merge_and_unload(),
            lambda model: model.to(torch.bfloat16).to(torch.float32),
            lambda model: write_one_row(copy.deepcopy(model)),
            lambda model: write_one_row(pickle.loads(pickle.dumps(model))),
        ]
        original_weights = copy.deepcopy(model.state_dict())
        for change in changes:
            model.load_state_dict(original_weights)
            before = compute_outputs(model, past, horizon)
            model = change(model)
            after, plain = compute_outputs(model, past, horizon), copy.deepcopy(model)(past)
            assert np.abs(after - before).max() > 2e-4
            assert_close(
                after, torch.cat([plain.point[..., None], plain.mean[..., None], plain.quantiles], -1).detach()
            )

    def test_an_unmerged_adapter_is_not_bypassed(self, model):
        adapted = add_lora(model)
        assert_close(compute_outputs(adapted, [wave(50)]), compute_outputs(adapted.merge_and_unload(), [wave(50)]))
