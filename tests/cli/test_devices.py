"""`inloco devices`, and `--device` on the other commands."""

from importlib import import_module

import numpy as np
import pytest

from inloco._devices.finding import Listing, device_named
from tests.helpers.commands import BIAS, LAYER, X, as_json, folder_contents, lines_of, save
from tests.helpers.onnx_models import parse


def test_devices_lists_what_is_there_and_explains_what_is_not(inloco, monkeypatch):
    listings = [Listing("cuda", "install \x1b[2Jthis", None), Listing("opencl:0", "[red]A\nGPU", 3 << 29)]
    monkeypatch.setattr(import_module("inloco._cli.devices"), "list_devices", lambda: listings)
    status, output, errors = inloco("devices")
    _, processor, *others = lines_of(output)
    assert (status, errors, processor.split()[0]) == (0, "", "cpu")
    assert others == [r"opencl:0 1.5 GiB [red]A\nGPU", "", r"No cuda device: install \x1b[2Jthis"]


def test_devices_accounts_for_every_kind(inloco):
    status, output, _ = inloco("devices")
    assert status == 0
    for kind in ("cuda", "opencl"):
        assert (f"\n{kind}:0 " in output) != (f"\nNo {kind} device: " in output)


@pytest.mark.parametrize("command", ["run --output out.npz", "bench", "profile"])
@pytest.mark.parametrize("name", ["tpu", "cuda:999", "opencl:-1"])
def test_a_device_that_is_not_there_is_refused_in_a_line(inloco, command, name):
    before = folder_contents()
    status, output, errors = inloco(f"{command} model.onnx --input both.npz --device {name}")
    assert (status, output, errors.count("\n"), folder_contents()) == (1, "", 1, before)
    assert name.partition(":")[0] in errors.lower()


def test_run_computes_on_the_device(inloco, device, monkeypatch):
    gpu, launched = device_named(device), []
    launch = gpu.launch
    monkeypatch.setattr(gpu, "launch", lambda commands: (launched.extend(commands), launch(commands)))
    assert inloco(f"run model.onnx --input both.npz --output out.npz --device {device}")[::2] == (0, "")
    assert len(launched) == 1
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["y"], X + BIAS + 1, strict=True)


def test_bench_and_profile_name_the_device(inloco, device):
    save(parse(LAYER))
    options = f"model.onnx --shape x=10x32 --device {device}"
    name = device_named(device).name
    found = as_json(inloco, f"bench {options} --against onnxruntime")
    assert found["device"] == name and len(found["differences"]) == 2
    assert all(each["largest"] < 1e-2 for each in found["differences"])
    found = as_json(inloco, f"profile {options}")
    product, *_ = found["kernels"]
    assert (found["device"], product["kind"], product["threads"]) == (name, "matmul", 0)
    assert product["seconds"] > 0 and product["operations"] == 2 * 10 * 32 * 16 + 10 * 16
    for command in ("bench", "profile"):
        assert f"n {name}." in inloco(f"{command} {options} --runs 1")[1]
