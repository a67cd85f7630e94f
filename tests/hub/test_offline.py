import pytest
from huggingface_hub import HfApi, constants
from peft import LoraConfig, get_peft_model

import hf_tsfm


def test_unreachable_hub_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="the connection, or use the model nano"):
        hf_tsfm.load()


def test_cached_adapter_loads_offline(hub, tmp_path, monkeypatch):
    adapted = get_peft_model(hf_tsfm.load("nano"), LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    api = HfApi(endpoint=hub.url)
    repository = api.create_repo("ada/lora").repo_id
    api.upload_folder(repo_id=repository, folder_path=tmp_path / "lora", ignore_patterns="README.md")
    expected = hf_tsfm.load(repository).forecast([[1, 2, 3]], 2).point
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (hf_tsfm.load(repository).forecast([[1, 2, 3]], 2).point == expected).all()
