"""The `inloco` command on TFLite files."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import tflite_mutants as networks
from tests.helpers.photo import PHOTO, PIXELS


def save(build):
    Path("model.tflite").write_bytes(networks.serialised(networks.network(build)))


def lines_of(ending):
    status, output, errors = ending
    assert (status, errors) == (0, "")
    return [" ".join(line.split()) for line in output.splitlines()]


def test_info_shows_quantisation(inloco):
    save(networks.quantised)
    assert {
        "model.tflite: TFLite; 1 subgraph; 4 nodes",
        "t0 uint8 (1, 4, 4, 2) scale 0.5, zero point 125",
        "t6 int8 (1, 2, 2, 2) scale 0.5, zero point -3",
        "CONV_2D 1",
        "int8, quantised per channel 1 36 36 bytes",
        "Every operator and type is supported.",
    } <= set(lines_of(inloco("info model.tflite")))


def test_info_names_a_custom_operator(inloco):
    def build(n):
        n.node("CUSTOM", [n.input((2,))], (2,))
        n.model["OperatorCodes"][0]["CustomCode"] = "Mystery"

    save(build)
    assert "custom operator Mystery tensor 't1'" in lines_of(inloco("info model.tflite"))


def test_a_signature_names_the_inputs_and_outputs(inloco):
    save(networks.text)
    np.save("ids.npy", np.int32([[0, 4, 2, 1]]))
    described = lines_of(inloco("info model.tflite --signature serve"))
    assert {"serve ids best", "ids int32 (1, ids[1])"} <= set(described)
    assert lines_of(inloco("run model.tflite --signature serve -i ids=ids.npy"))[1].startswith(
        "best int32 (1, 4)"
    )
    for command in ("bench", "profile"):
        lines = lines_of(inloco(f"{command} model.tflite --signature serve --shape ids=1x5 --runs 1"))
        assert "ids int32 (1, 5) made up: all 1" in lines


@pytest.mark.parametrize("flags", ["--shape t0=1x5", "--signature serve --shape ids=1x5"])
def test_bench_against_litert(inloco, flags):
    pytest.importorskip("ai_edge_litert")
    save(networks.text)
    found = json.loads(inloco(f"bench model.tflite {flags} --runs 2 --against litert --json")[1])
    assert list(found["runtimes"]) == ["inloco", "litert"]
    assert [(each["peer_shape"], each["largest"]) for each in found["differences"]] == [([1, 5], 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (f"{each} model.tflite --signature other", "has 'serve'")
            for each in ("run", "info", "bench", "profile")
        ),
        *((f"{each} model.onnx --signature serve", "is for TFLite models") for each in ("run", "info")),
        *((f"{each} cut.tflite", "damaged") for each in ("run", "info")),
        ("info absent.tflite", "cannot read absent.tflite"),
        ("bench model.tflite --against onnxruntime", "--against litert"),
        ("bench model.onnx --against litert", "--against onnxruntime"),
    ],
)
def test_a_fault_gives_one_line(inloco, arguments, message):
    save(networks.text)
    Path("cut.tflite").write_bytes(Path("model.tflite").read_bytes()[:200])
    status, _, errors = inloco(arguments)
    assert (status, errors.count("\n")) == (1, 1) and message in errors


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point", "flags", "real", "said"),
    [
        ("uint8", 1 / 128, 128, "", PIXELS / 128 - 1, "the model reads as -1 and 0.992"),
        ("int8", 1 / 255, -128, "", PIXELS / 255, "black as -128 and white as 127"),
        (
            "int8",
            0.02,
            -14,
            "--mean 0.45 --std 0.25",
            (PIXELS / 255 - 0.45) / 0.25,
            "scale 0.02 and zero point -14",
        ),
        ("uint8", 1 / 255, 0, "--mean 0.5", (PIXELS / 255 - 0.5).clip(0), "of the values clipped"),
        ("int16", 1 / 32767, 0, "", PIXELS / 255, "quantised"),
    ],
)
def test_an_image_for_a_quantised_input(inloco, dtype, scale, zero_point, flags, real, said):
    save(lambda n: n.node("DEQUANTIZE", [n.input((1, 6, 8, 3), dtype, scale, zero_point)], (1, 6, 8, 3)))
    PHOTO.save("photo.png")
    assert said in lines_of(inloco(f"run model.tflite --input photo.png {flags} --output out.npz"))[0]
    with np.load("out.npz") as saved:
        np.testing.assert_allclose(saved["t1"][0], real, 0, 0.51 * scale)


def test_shape_changes_the_fixed_sizes_of_an_image(inloco):
    save(lambda n: n.node("NEG", [n.input((1, 4, 4, 3))], (1, 4, 4, 3)))
    PHOTO.save("photo.png")
    lines_of(inloco("run model.tflite --input photo.png --shape 2x6x8x3 --output out.npz"))
    with np.load("out.npz") as saved:
        np.testing.assert_allclose(saved["t1"], [PIXELS / -255] * 2, 1e-6)
    for command in ("check", "bench --runs 1", "profile --runs 1"):
        assert (
            "(2, 6, 8, 3)" in lines_of(inloco(f"{command} model.tflite --input photo.png --shape 2x6x8x3"))[0]
        )
    assert "cannot make it" in inloco("run model.tflite --input photo.png --shape 6x8x3")[2]
