import io
import json

import pandas as pd
import pytest
import torch
import yaml
from huggingface_hub import ModelCard, SpaceCard
from safetensors.torch import load as load_weights

import hf_tsfm
from hf_tsfm.hub.repository import Repository
from hf_tsfm.utils.messages import TsfmWarning
from tests.hub.fake_repositories import TOKEN, Repo
from tests.tiny import tiny_model, wave
from tests.training.runs import TINY, read_weights

pytestmark = pytest.mark.usefixtures("blank_images")

NAME = "ada/tiny"
MODEL, SPACE = ("model", NAME), ("space", NAME)


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def get_card(hub):
    return hub.repos[MODEL].files["README.md"].decode()


def test_every_publishing_method_makes_the_same_single_commit(hub, run_directory, corpus, run_command, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(TINY | {"held_out": ["hog"], "data_root": str(corpus)}))
    publishers = [
        lambda: run_command("publish", run_directory, NAME),
        lambda: hf_tsfm.load(run_directory).push_to_hub("tiny"),
        lambda: hf_tsfm.load(run_directory).save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id=NAME),
        lambda: run_command("pretrain", recipe, "--output_dir", tmp_path / "again", "--push_to_hub", NAME),
        lambda: run_command(
            "pretrain", recipe, "--output_dir", run_directory, "--push_to_hub", "--hub_model_id", NAME
        ),
    ]
    uploaded = []
    for publisher in publishers:
        publisher()
        uploaded.append(hub.repos.pop(MODEL))
    assert all(repo == uploaded[0] for repo in uploaded) and len(uploaded[0].commits) == 1
    torch.testing.assert_close(
        load_weights(uploaded[0].files["model.safetensors"]), read_weights(run_directory), atol=0, rtol=0
    )


def test_other_files_of_the_run_directory_are_not_uploaded(hub, run_directory, corpus):
    for name in ("rows.csv", "notes.py", "model-old.safetensors", "example-hourly.png", "losses.py", "handler.py"):
        (run_directory / name).write_text("secret content")
    hf_tsfm.publish(run_directory, NAME)
    files = hub.repos[MODEL].files
    assert {name for name in files if not name.endswith(".py")} == {
        *("README.md", "card.json", "config.json", "model.safetensors", "requirements.txt", "hf_tsfm.zip"),
        *("example-hourly.png", "example-monthly.png"),
    }
    for secret in ("secret content", TOKEN, "secret_run", "secret_corpus", "acme_payroll", str(corpus.parent)):
        assert not [name for name, content in files.items() if secret.encode() in content]


def test_dry_run_lists_the_upload_without_token_or_request(hub, run_directory, run_command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("HF_TOKEN")
        code, out, err = run_command("publish", run_directory, NAME, "--dry-run", "--space")
    assert (code, hub.requests) == (0, []) and "Nothing was" in err
    run_command("publish", run_directory, NAME, "--space")
    uploaded = {(kind, path, len(file)) for (kind, _), repo in hub.repos.items() for path, file in repo.files.items()}
    assert set(pd.read_csv(io.StringIO(out)).itertuples(index=False, name=None)) == uploaded


def test_private_applies_to_the_model_and_its_space(hub, run_directory, run_command):
    assert run_command("publish", run_directory, NAME, "--private")[0] == 0
    with pytest.warns(TsfmWarning, match="HF_TOKEN"):
        hf_tsfm.publish(run_directory, NAME, space=True)
    assert hub.repos[MODEL].private and hub.repos[SPACE].private


@pytest.mark.parametrize("public", [MODEL, SPACE])
def test_private_rejects_an_existing_public_repository(hub, run_directory, run_command, public):
    hub.repos[public] = Repo(private=False)
    code, _, err = run_command("publish", run_directory, NAME, "--private", "--space")
    assert code == 2 and "exists and is public" in err and hub.repos == {public: Repo(private=False)}


@pytest.mark.parametrize(
    ("token", "name", "faults", "message"),
    [
        (None, NAME, {}, "hf auth login"),
        ("hf_expired", NAME, {}, "401: Invalid credentials). The token is invalid"),
        (TOKEN, "other/tiny", {}, "403: You don't have the rights"),
        (TOKEN, "a/b/c", {}, "repo_id='a/b/c' is invalid"),
        (TOKEN, NAME, {"/commit/": ["hang up"] * 9}, "safe to publish again"),
        (TOKEN, NAME, {"/commit/": [503] * 9}, "safe to publish again"),
        (TOKEN, NAME, {"/lfs/": [None, *["hang up"] * 30]}, "safe to publish again"),
        (TOKEN, NAME, {"/lfs/": [None, 403, 403]}, "403"),
    ],
)
def test_failed_upload_gives_one_message_and_leaves_the_model_unchanged(
    hub, run_directory, run_command, monkeypatch, token, name, faults, message
):
    before, hub.faults = read_files(run_directory), faults
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", token or "")
        patch.setattr("time.sleep", lambda _: None)
        code, _, err = run_command("publish", run_directory, name)
    assert code == 2 and message in err.splitlines()[-1] and "Traceback" not in err
    assert read_files(run_directory) == before and not any(repo.commits for repo in hub.repos.values())
    hub.faults = {}
    assert run_command("publish", run_directory, NAME)[0] == 0 and len(hub.repos[MODEL].commits) == 1


@pytest.mark.parametrize(("directory", "message"), [("absent", "There is no"), (".", "unfinished")])
def test_directory_without_a_model_is_rejected_before_any_request(hub, run_command, tmp_path, directory, message):
    code, _, err = run_command("publish", tmp_path / directory, NAME)
    assert code == 2 and message in err and not hub.requests


@pytest.mark.parametrize(
    ("token", "public", "message"),
    [("", False, "needs a Hugging Face token"), ("hf_expired", False, "token is invalid"), (TOKEN, True, "is public")],
)
def test_push_is_validated_before_training(hub, tmp_path, monkeypatch, token, public, message):
    hub.repos[MODEL] = Repo(private=not public)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=message):
        patch.setenv("HF_TOKEN", token)
        hf_tsfm.pretrain(TINY, output_dir=tmp_path / "run", push_to_hub=NAME, hub_private_repo=True)
    assert not list(tmp_path.glob("run/*"))


def build_fine_grained_token(permission):
    scope = {"entity": {"type": "user", "name": "ada"}, "permissions": [permission]}
    return {"role": "fineGrained", "fineGrained": {"scoped": [scope]}}


@pytest.mark.parametrize(
    ("access_token", "repo_id", "exists"),
    [
        ({"role": "read"}, NAME, False),
        ({"role": "read"}, NAME, True),
        ({"role": "write"}, "other/tiny", False),
        ({"role": "write"}, "readers/tiny", False),
        (build_fine_grained_token("repo.content.read"), NAME, False),
    ],
)
def test_token_without_write_access_is_rejected_before_training(hub, tmp_path, access_token, repo_id, exists):
    hub.account |= {"auth": {"accessToken": access_token}, "orgs": [{"name": "readers", "roleInOrg": "read"}]}
    hub.repos = {MODEL: Repo(private=True)} if exists else {}
    with pytest.raises(ValueError, match="no write access"):
        hf_tsfm.fit(pd.DataFrame({"y": wave(200)}), 8, "dlinear", tmp_path / "run", push_to_hub=repo_id)
    assert not list(tmp_path.glob("run/*")) and len(hub.repos) == exists


@pytest.mark.parametrize(
    ("access_token", "repo_id"), [({"role": "write"}, "Lab/tiny"), (build_fine_grained_token("repo.write"), NAME)]
)
def test_organization_and_fine_grained_tokens_have_write_access(hub, access_token, repo_id):
    hub.account |= {"auth": {"accessToken": access_token}, "orgs": [{"name": "lab", "roleInOrg": "contributor"}]}
    Repository(repo_id, TOKEN).validate_write_access()
    assert not hub.repos


def test_fit_without_output_dir_is_saved_when_the_upload_fails(hub, run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    hub.faults = {"/commit/": [403]}
    with pytest.raises(ValueError, match="403") as error_info:
        hf_tsfm.fit(pd.DataFrame({"y": wave(200)}), 8, run_directory, max_steps=2, push_to_hub=NAME)
    hf_tsfm.publish(str(error_info.value).partition("is saved in ")[2], NAME)
    assert "Before the fit" in get_card(hub)


def test_unmerged_adapters_are_rejected(hub):
    model = tiny_model("cats")
    model.stray = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="merge them first"):
        model.push_to_hub(NAME)
    assert not hub.repos


def test_locally_edited_card_is_uploaded_with_the_repo_id_in_its_snippet(hub, run_directory):
    for edit in ("\nMy first note.\n", "My second.\n"):
        (run_directory / "README.md").write_text(text := (run_directory / "README.md").read_text() + edit)
        hf_tsfm.load(run_directory).push_to_hub(NAME)
        assert get_card(hub) == (uploaded := text.replace("path/to/this/folder", NAME))
    tiny_model("cats").push_to_hub(NAME)
    assert get_card(hub) == uploaded and f'from_pretrained("{NAME}"' in uploaded


@pytest.mark.parametrize("is_edited_locally", [False, True])
def test_card_edited_on_the_hub_is_kept(hub, run_directory, is_edited_locally):
    if is_edited_locally:
        (run_directory / "README.md").write_text("# Mine")
    hf_tsfm.publish(run_directory, NAME)
    hub.repos[MODEL].files["README.md"] = edited = b"Better. " + get_card(hub).encode()
    for _ in range(2):
        with pytest.warns(TsfmWarning, match="Kept the edited README.md"):
            hf_tsfm.publish(run_directory, NAME)
    assert get_card(hub) == edited.decode()
    with pytest.raises(ValueError, match="license and tags cannot be applied"):
        hf_tsfm.publish(run_directory, NAME, license="mit")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"login(token='hf_" + b"x" * 34 + b"')", "an access token"), (b"Caf\xe9", "not in UTF-8")],
)
def test_card_with_a_token_or_invalid_encoding_is_rejected(hub, run_directory, content, message):
    (run_directory / "README.md").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        hf_tsfm.publish(run_directory, NAME)
    assert not hub.repos


def test_unedited_card_is_replaced_and_keeps_the_hub_license(hub, run_directory):
    hub.repos[MODEL] = Repo(private=True, branches={"main": {"README.md": b"---\r\nlicense: mit\r\n---\r\n"}})
    hf_tsfm.publish(run_directory, NAME)
    assert "TimesFM" in get_card(hub)
    tiny_model("cats").push_to_hub(NAME, tags="retail")
    renewed = ModelCard(get_card(hub))
    assert "CATS" in renewed.text and renewed.data.license == "mit" and "retail" in renewed.data.tags


def test_fine_tuned_model_inherits_the_base_license(hub):
    license_fields = {
        "license": "other",
        "license_name": "research-only",
        "license_link": "https://example.com/license_fields",
    }
    base = f"---\n{yaml.safe_dump(license_fields)}---\n# Base".encode()
    hub.repos["model", "lab/base"] = Repo(branches={"main": {"README.md": base}})
    model = tiny_model("cats", provenance={"fits": [{"base_model": "lab/base"}]})
    for _ in range(2):
        model.push_to_hub(NAME)
        assert license_fields.items() <= ModelCard(get_card(hub)).data.to_dict().items()
    model.push_to_hub(NAME, license="mit")
    assert "license: mit" in get_card(hub) and "research-only" not in get_card(hub)


def test_concurrent_edit_is_not_overwritten(hub, run_directory):
    hf_tsfm.publish(run_directory, NAME)
    remote = Repository(NAME, TOKEN)
    hub.repos[MODEL].files["README.md"] = b"Edited just now."
    with pytest.raises(ValueError, match="changed during the upload"):
        remote.commit({"README.md": b"Stale."}, "Upload")
    assert get_card(hub) == "Edited just now."


def test_changed_weights_lose_the_scores_and_card_of_their_directory(hub, run_directory):
    (run_directory / "README.md").write_text("# About the old weights")
    model = hf_tsfm.load(run_directory)
    with torch.no_grad():
        next(model.parameters()).add_(0.01)
    model.push_to_hub(NAME)
    assert "No score was measured" in get_card(hub) and ModelCard(get_card(hub)).data.eval_results is None


def test_hub_id_is_recorded_as_base_model_but_a_relative_path_is_not(hub, run_directory, monkeypatch):
    hf_tsfm.publish(run_directory, NAME)
    first, model = get_card(hub), hf_tsfm.load(NAME)
    model.push_to_hub(NAME)
    model.push_to_hub("ada/copy")
    assert get_card(hub) == first
    assert ModelCard(hub.repos["model", "ada/copy"].files["README.md"].decode()).data.base_model == NAME
    monkeypatch.chdir(run_directory)
    tiny_model("cats").save_pretrained("clients/acme")
    hf_tsfm.publish("clients/acme", NAME)
    assert not [name for name, content in hub.repos[MODEL].files.items() if b"clients/acme" in content]


def test_stale_weights_and_code_are_deleted_and_other_files_kept(hub):
    old = dict.fromkeys(["model.safetensors", "hf_tsfm/gone.py", "timesfm_passes.py", "paper.pdf", "mine.py"], b"old")
    hub.repos[MODEL] = Repo(branches={"main": old | {"card.json": b'{"weights": "5eed"}'}})
    tiny_model("dlinear").push_to_hub(NAME)
    assert "modeling_dlinear.py" in hub.repos[MODEL].files
    del old["model.safetensors"]
    tiny_model("cats").push_to_hub(NAME, max_shard_size="200KB")
    files = hub.repos[MODEL].files
    assert old.keys() & files.keys() == {"paper.pdf", "mine.py"}
    assert not {"modeling_dlinear.py", "model.safetensors"} & files.keys()
    assert set(json.loads(files["model.safetensors.index.json"])["weight_map"].values()) <= set(files)


def test_revision_leaves_the_main_branch_unchanged(hub, run_directory):
    commit = hf_tsfm.load(run_directory).push_to_hub(NAME, revision="trial", commit_message="Try it")
    repo = hub.repos[MODEL]
    assert (commit.oid, commit.commit_message) == (repo.get_head("trial"), "Try it")
    assert "config.json" in repo.branches["trial"] and not repo.files


def test_space_update_keeps_the_owners_app_and_card_text(hub, run_directory):
    hf_tsfm.publish(run_directory, NAME, space=True)
    files = hub.repos[SPACE].files
    settings = SpaceCard(files["README.md"].decode()).data
    assert (settings.sdk, settings.python_version, settings.models) == ("gradio", "3.12", [NAME])
    files["README.md"] = files["README.md"].replace(b"3.12", b"3.14") + b"My own text."
    files[settings.app_file] = edited = files[settings.app_file].replace(b"seasonal-naive", b"naive")
    hf_tsfm.publish(run_directory, NAME, space=True)
    card = SpaceCard(files["README.md"].decode())
    assert files["app.py"] == edited and card.data.python_version == "3.12" and "My own text." in card.text


@pytest.mark.parametrize(("is_pro", "hardware"), [(False, "zero-a10g"), (True, None)])
def test_free_account_gets_a_zerogpu_space(hub, is_pro, hardware):
    hub.account["isPro"] = is_pro
    hf_tsfm.publish(tiny_model("dlinear"), NAME, space=True)
    assert hub.repos[SPACE].hardware == hardware


@pytest.mark.parametrize("app", ["app.py", "Dockerfile", "index.html"])
def test_space_with_another_app_is_rejected(hub, run_directory, app):
    hub.repos[SPACE] = Repo(private=True, branches={"main": {"README.md": b"A chat bot", app: b"chat"}})
    with pytest.raises(ValueError, match="contains another app"):
        hf_tsfm.publish(run_directory, NAME, space=True)
    assert not any(repo.commits for repo in hub.repos.values())
