"""Finding a model, and refusing what is none."""

import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest

import inloco as il
from inloco import generation
from inloco._generation.folders import find_folder
from tests.helpers.language_models import grouped, write_folder
from tests.helpers.onnx_models import parse


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def change(folder, **entries):
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"] |= entries
    (folder / "genai_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "names",
    [
        ("onnx/model.onnx", "onnx/model_q4.onnx", "onnx/decoder_model_merged.onnx"),
        ("decoder_model_merged.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"),
        ("cpu/int4/any.onnx",),
    ],
)
def test_the_usual_file_is_chosen(tmp_path, names):
    touch(tmp_path, *names)
    assert find_folder(tmp_path, None).model == tmp_path / names[0]
    assert find_folder(tmp_path, names[-1]).model == tmp_path / names[-1]


def test_a_choice_is_not_guessed(tmp_path):
    with pytest.raises(il.ModelError, match="has no ONNX file"):
        generation.load(tmp_path)
    touch(tmp_path, "onnx/model_q4.onnx", "onnx/model_fp16.onnx")
    with pytest.raises(
        il.ModelError, match=r"several models; choose a file among onnx/model_fp16.onnx, onnx/"
    ):
        generation.load(tmp_path)
    with pytest.raises(il.ModelError, match="there is no folder"):
        generation.load(str(tmp_path / "absent"))
    with pytest.raises(il.ArgumentError, match="is a file"):
        generation.load(tmp_path / "onnx/model_q4.onnx", file="onnx/model_fp16.onnx")


def test_a_file_stands_for_the_nearest_folder_with_a_config(tmp_path):
    touch(tmp_path, "onnx/model_q4.onnx", "onnx/model.onnx", "config.json")
    assert find_folder(tmp_path / "onnx/model_q4.onnx", None) == find_folder(tmp_path, "onnx/model_q4.onnx")


def test_a_config_cannot_name_a_path_outside(folder, tmp_path):
    write_folder(tmp_path, grouped())
    (tmp_path / "link.onnx").symlink_to(folder / "model.onnx")
    for name in (str(folder / "model.onnx"), f"../{folder.name}/model.onnx", "link.onnx", 5):
        change(tmp_path, decoder={"filename": name})
        with pytest.raises(il.ModelError, match="the model's folder"):
            generation.load(tmp_path)
    with pytest.raises(il.ArgumentError, match="within the model's folder"):
        generation.load(tmp_path, file=f"../{folder.name}/model.onnx")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"context_length": None}, "pass context_length="),
        ({"context_length": "long"}, "context_length in the model's config must be a positive integer"),
        ({"eos_token_id": [None]}, "must be an id or a list of ids"),
        ({"encoder": {"filename": "encoder.onnx"}}, "it has an encoder"),
        ({"decoder": {}}, "otherwise known sizes"),
        ({"decoder": {"head_size": 8}}, "past_key"),
        (
            {"decoder": {"head_size": 16, "outputs": {"logits": "scores"}}},
            "needs an input 'input_ids' and an",
        ),
        ({"decoder": {"inputs": {"attention_mask": "mask"}}}, "no values for input 'attention_mask'"),
    ],
)
def test_a_config_that_does_not_fit_is_an_error(tmp_path, entries, message):
    change(write_folder(tmp_path, grouped()), **entries)
    with pytest.raises(il.InlocoError, match=message):
        generation.load(tmp_path)


def test_damaged_and_missing_files_are_named(tmp_path):
    write_folder(tmp_path, grouped(), template=None)
    with pytest.raises(il.UnsupportedError, match="no chat template"):
        generation.load(tmp_path).conversation().reply("Hi")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(il.ModelError, match=r"tokenizer\.json is invalid"):
        generation.load(tmp_path).encode("Hi")
    (tmp_path / "genai_config.json").write_text("[" * 100_000)
    with pytest.raises(il.ModelError, match=r"genai_config\.json is not valid JSON"):
        generation.load(tmp_path)


def test_a_model_must_keep_its_whole_past(tmp_path):
    signature = "(int64[b,n] input_ids{}) => (float[b,n,1] logits{}) <int64[1] last = {{-1}}>"
    body = "x = Cast<to=1>(input_ids) logits = Unsqueeze(x, last)"
    write_folder(tmp_path, parse(f"{signature.format('', '')} {{ {body} }}"))
    with pytest.raises(il.UnsupportedError, match="text-generation-with-past"):
        generation.load(tmp_path)
    signature = signature.format(", float[b,p,1] past", ", float[b,t,1] present")
    write_folder(tmp_path, parse(f"{signature} {{ {body} present = Neg(logits) }}"))
    with pytest.raises(il.UnsupportedError, match="output 'present' must be its past with the new tokens"):
        generation.load(tmp_path)


def test_the_context_length_can_only_be_lowered(folder, oracle):
    model = generation.load(folder, context_length=4)
    assert model.context_length == 4 and list(model.generate([1, 2], stop=())) == oracle.greedy([1, 2], 3)
    with pytest.raises(il.ArgumentError, match="the model's own is 320"):
        generation.load(folder, context_length=321)


def test_a_hub_name_downloads_one_model_and_then_works_offline(tmp_path, monkeypatch, oracle):
    remote, local = write_folder(tmp_path / "remote", grouped(), "onnx/model.onnx"), tmp_path / "local"
    touch(remote, "onnx/model.onnx_data", "onnx/model_q4.onnx", "model.safetensors", "code.py")
    names = {each.relative_to(remote).as_posix() for each in remote.rglob("*.*")}

    def snapshot(name, allow_patterns, local_files_only=False):
        if local_files_only and not local.exists():
            raise FileNotFoundError
        for each in (each for each in names if any(fnmatch(each, it) for it in allow_patterns)):
            touch(local, each)
            shutil.copy(remote / each, local / each)
        return str(local)

    def offline(name):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file: remote / file)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    with pytest.raises(il.ModelError, match="owner/name is no folder, and cannot be downloaded: no route"):
        generation.load("owner/name")
    for listing in (lambda name: list(names), offline):
        monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
        assert list(generation.load("owner/name").generate([1], 3)) == oracle.greedy([1], 3)
    unwanted = {"onnx/model_q4.onnx", "model.safetensors", "code.py"}
    assert {each.relative_to(local).as_posix() for each in local.rglob("*.*")} == names - unwanted
