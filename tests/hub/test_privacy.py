"""A model trained on user data is private by default, and a public upload identifies none of that data."""

import copy
import json
import re

import pandas as pd
import pytest
import torch
from transformers import Trainer, TrainingArguments, pipeline

import hf_tsfm
from hf_tsfm.utils.messages import TsfmWarning
from tests.hub.fake_repositories import Repo
from tests.tiny import tiny_model, wave
from tests.training.runs import TINY

pytestmark = pytest.mark.usefixtures("blank_images")

NAME = "ada/tiny"
MODEL = ("model", NAME)
TABLE = pd.DataFrame({"y": wave(200)})
COVARIATE_TABLE = pd.DataFrame({"y": wave(60), "secret_heat": wave(60, 1), "secret_kind": "secret_kiosk"})
COVARIATE_ROLES = {"past_covariates": "secret_heat", "static_covariates": "secret_kind"}


@pytest.fixture(scope="module")
def fitted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fitted")
    hf_tsfm.fit(TABLE, 8, "dlinear", directory, max_steps=2)
    return directory


@pytest.fixture(scope="module")
def covariate_model():
    return hf_tsfm.fit(COVARIATE_TABLE, 2, "tft", max_steps=4, batch_size=8, context_length=8, **COVARIATE_ROLES)


def create_stock_trainer(model, output_directory, **options):
    example = {"past_values": torch.rand(8, 1), "future_values": torch.rand(2, 1)}
    known_count, past_count, static_count = model.config.feature_counts
    if past_count:
        example["past_features"] = torch.zeros(8, known_count + past_count)
        example["static_features"] = torch.zeros(static_count)
    arguments = TrainingArguments(output_directory, hub_model_id=NAME, max_steps=1, use_cpu=True, **options)
    return Trainer(copy.deepcopy(model), arguments, train_dataset=[example] * 2)


def get_provenance(hub):
    return json.loads(hub.repos[MODEL].files["config.json"])["provenance"]


def find_files(hub, text):
    return [name for name, content in hub.repos[MODEL].files.items() if text.encode() in content]


@pytest.mark.parametrize("method", ["function", "command", "model", "save_pretrained", "pipeline", "fit"])
def test_every_publishing_method_defaults_to_private(hub, fitted_directory, run_command, tmp_path, method):
    model = hf_tsfm.load(fitted_directory)
    publish = {
        "function": lambda: hf_tsfm.publish(fitted_directory, NAME, space=True),
        "command": lambda: run_command("publish", fitted_directory, NAME),
        "model": lambda: model.push_to_hub(NAME),
        "save_pretrained": lambda: model.save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id=NAME),
        "pipeline": lambda: pipeline("time-series-forecasting", model=model).push_to_hub(NAME),
        "fit": lambda: hf_tsfm.fit(TABLE, 8, "dlinear", max_steps=2, push_to_hub=NAME),
    }[method]
    publish()
    assert all(repo.private for repo in hub.repos.values()) and get_provenance(hub)["fingerprints"]


def test_config_cannot_be_pushed_alone(hub, fitted_directory):
    with pytest.raises(ValueError, match=r"hf_tsfm\.publish"):
        hf_tsfm.load(fitted_directory).config.push_to_hub(NAME)
    assert not hub.repos


def test_existing_public_repository_is_rejected_by_default(hub, fitted_directory, corpus, tmp_path):
    hub.repos[MODEL] = Repo(private=False)
    for publish in (
        lambda: hf_tsfm.publish(fitted_directory, NAME),
        lambda: hf_tsfm.publish(fitted_directory, NAME, create_pr=True),
        lambda: hf_tsfm.fit(TABLE, 8, "dlinear", tmp_path / "run", max_steps=2, push_to_hub=NAME),
        lambda: hf_tsfm.pretrain(TINY, output_dir=tmp_path / "run", data_root=corpus, push_to_hub=NAME),
    ):
        with pytest.raises(ValueError, match=r"is public, but the model is trained on your data.*--public"):
            publish()
        assert hub.repos == {MODEL: Repo(private=False)} and not list(tmp_path.glob("run/*"))


def test_public_upload_has_no_fingerprints_and_the_local_model_keeps_them(hub, fitted_directory, run_command):
    assert run_command("publish", fitted_directory, NAME, "--public")[0] == 0
    model = hf_tsfm.load(fitted_directory)
    model.push_to_hub(NAME, private=False)
    (fingerprint,) = model.config.provenance["fingerprints"]
    assert not hub.repos[MODEL].private and "fingerprints" not in get_provenance(hub)
    assert not [text for text in fingerprint.values() if len(str(text)) > 8 and find_files(hub, str(text))]
    pd.testing.assert_frame_equal(hf_tsfm.forecast(TABLE, 8, NAME), hf_tsfm.forecast(TABLE, 8, model))


def test_private_corpus_counts_as_user_data_and_its_digests_are_redacted(hub, run_directory):
    hf_tsfm.publish(run_directory, NAME)
    digests = re.findall(r"sha256:(\w+)", (run_directory / "config.json").read_text())
    assert hub.repos.pop(MODEL).private and digests
    hf_tsfm.publish(run_directory, NAME, private=False)
    assert not [digest for digest in digests if find_files(hub, digest)]


def test_model_without_user_data_gets_the_hubs_default_visibility(hub):
    hf_tsfm.publish(tiny_model("dlinear", provenance={"windows": {"m5": 9}, "fingerprints": []}), NAME)
    assert not hub.repos[MODEL].private


def test_private_repository_stays_private_and_gets_no_fingerprints_if_public_is_requested(hub, fitted_directory):
    hub.repos[MODEL] = Repo(private=True)
    with pytest.warns(TsfmWarning, match="stays private"):
        hf_tsfm.publish(fitted_directory, NAME, private=False)
    assert "fingerprints" not in get_provenance(hub)


def test_vocabulary_is_uploaded_only_on_request(hub, covariate_model):
    table, roles, model = COVARIATE_TABLE, COVARIATE_ROLES, covariate_model
    hf_tsfm.publish(model, NAME, include_vocabulary=True)
    pd.testing.assert_frame_equal(*(hf_tsfm.forecast(table, 2, source, **roles) for source in (NAME, model)))
    files_with_vocabulary = set(hub.repos[MODEL].files)
    with pytest.warns(TsfmWarning, match="include_vocabulary=True"):
        hf_tsfm.publish(model, NAME)
    assert len(files_with_vocabulary - set(hub.repos[MODEL].files)) == 1 and not find_files(hub, "secret_")


@pytest.mark.parametrize("strategy", [None, "every_save", "all_checkpoints"])
def test_stock_trainer_uploads_privately_and_without_the_vocabulary(hub, covariate_model, tmp_path, strategy):
    options = {"push_to_hub": True, "hub_strategy": strategy} if strategy else {}
    trainer = create_stock_trainer(covariate_model, tmp_path / "run", **options)
    with pytest.warns(TsfmWarning, match="private"):
        trainer.train()
        trainer.save_model()
        trainer.push_to_hub()
    repo = hub.repos[MODEL]
    assert repo.private and "model.safetensors" in repo.files and not find_files(hub, "secret_")
    assert not [path for paths in repo.commits for path in paths if "vocabulary" in path]
    sources = (tmp_path / "run", trainer.model)
    pd.testing.assert_frame_equal(*(hf_tsfm.forecast(COVARIATE_TABLE, 2, s, **COVARIATE_ROLES) for s in sources))


@pytest.mark.parametrize("case", ["existing", "argument", "setting"])
def test_stock_trainer_cannot_upload_user_data_publicly(hub, covariate_model, tmp_path, case):
    if case == "existing":
        hub.repos[MODEL] = Repo(branches={"main": {"README.md": b"text"}})
    trainer = create_stock_trainer(covariate_model, tmp_path, hub_private_repo=False if case == "setting" else None)
    with pytest.raises(ValueError, match=r"is public.*model\.push_to_hub"):
        trainer.push_to_hub(private=False if case == "argument" else None)
    assert not hub.repos[MODEL].commits and not hub.repos[MODEL].private and (tmp_path / "model.safetensors").exists()


def test_stock_trainer_cannot_upload_the_vocabulary_of_a_nested_model(hub, covariate_model, tmp_path):
    trainer = create_stock_trainer(covariate_model, tmp_path, hub_private_repo=True)
    trainer.save_model(tmp_path / "best")
    with pytest.raises(ValueError, match=r"best.vocabulary\.json"):
        trainer.push_to_hub()
    assert not hub.repos[MODEL].commits


def test_stock_trainer_uploads_a_model_without_user_data_publicly(hub, tmp_path):
    create_stock_trainer(tiny_model("dlinear"), tmp_path / "run").push_to_hub()
    assert not hub.repos[MODEL].private and "model.safetensors" in hub.repos[MODEL].files
