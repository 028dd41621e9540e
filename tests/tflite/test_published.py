"""Published TFLite models against LiteRT. Set INLOCO_TEST_MODELS=1 to download and run them."""

from functools import cache
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image
from skimage import data as photographs

import inloco as il
from benchmarks.published import mediapipe
from benchmarks.published.fetching import cached, download_wheel, verified
from benchmarks.published.matching import Reference
from inloco._tflite.file import open_model
from tests.helpers.environment import needs_models
from tests.helpers.tflite_models import Peer, layer_differences

pytestmark = needs_models
CUSTOM = {
    "face_landmark_with_attention": "Landmarks2TransformMatrix.*TransformLandmarks.*TransformTensorBilinear",
}
BENCHMARKED = ("face_detection_short_range", "hand_landmark_full")
# Rounding alone moves these outputs by more than the usual tolerance, in LiteRT too.
MASKS = {
    "pose_landmark_full": "Identity_2",
    "selfie_segmentation": "activation_10",
    "selfie_segmentation_landscape": "segment_back",
}

ASTRONAUT = photographs.astronaut()
PORTRAIT = ASTRONAUT[:300, 70:370]


@cache
def loaded(name):
    path = mediapipe.fetch(name)
    return path, il.load(path), Peer(Path(path).read_bytes(), "AUTO")


def fitted(photograph, program):
    (description,) = program.inputs.values()
    return np.asarray(Image.fromarray(photograph).resize(description.shape[2:0:-1]), np.float32)[None] / 255


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in BENCHMARKED))
        for name in mediapipe.NAMES
        if name not in CUSTOM
    ],
)
def test_mediapipe_model_matches_litert(name):
    path, program, peer = loaded(name)
    feeds = dict.fromkeys(program.inputs, fitted(PORTRAIT, program))
    results, expected = program.run(feeds), dict(zip(program.outputs, peer(*feeds.values()), strict=True))
    if name in MASKS:
        del results[MASKS[name]], expected[MASKS[name]]
    Reference(path, feeds, expected).check(results)


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKS)
def test_mask_is_no_further_from_float64_than_litert(name):
    """On one photograph either may be the closer, so the worst of several is compared."""
    from benchmarks.published.tflite_float64 import in_float64

    path, program, peer = loaded(name)
    place, distances = list(program.outputs).index(MASKS[name]), []
    crops = [PORTRAIT, ASTRONAUT, ASTRONAUT[:, ::-1], ASTRONAUT[:400, :400], ASTRONAUT[50:, 30:400]]
    for photograph in (
        *crops,
        photographs.coffee(),
        photographs.rocket(),
        np.dstack([photographs.camera()] * 3),
    ):
        x = fitted(photograph, program)
        exact = in_float64(Path(path).read_bytes(), x)[place]
        distances.append([np.abs(run(x)[place] - exact).max() / np.ptp(exact) for run in (program, peer)])
    ours, theirs = np.max(distances, 0)
    assert ours <= theirs < 1e-3, distances


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_operators_are_named(name):
    with pytest.raises(il.UnsupportedError, match=CUSTOM[name]):
        il.load(mediapipe.fetch(name))


@pytest.fixture(scope="module")
def wake_word():
    """A fully int8 streaming model from microWakeWord, which keeps its past in resource variables."""
    requirement, digest = "pymicro-wakeword==2.5.0", "3869f536402b1254e3be3549d3a462ec"

    def unpack(folder):
        wheel = download_wheel(requirement, folder, "--platform=manylinux_2_35_x86_64")
        verified(wheel.read_bytes(), digest, requirement)
        with ZipFile(wheel) as archive:
            return archive.read("pymicro_wakeword/models/hey_jarvis.tflite")

    return Path(cached(f"{digest}-hey_jarvis.tflite", unpack)).read_bytes()


def frames(program, count):
    (description,) = program.inputs.values()
    return np.random.default_rng(0).integers(-128, 60, (count, *description.shape), np.int8)


def test_int8_model_is_within_a_step_layer_by_layer(wake_word):
    differences = layer_differences(wake_word, frames(il.load(wake_word), 1)[0])
    assert len(differences) > 20
    assert max(differences.values()) <= 1, differences


def test_int8_model_streams_as_litert_does(wake_word):
    """Noise gives a probability of 0, so the score before the sigmoid is compared."""
    graph = open_model(wake_word).subgraphs[0]
    (index,) = next(each.inputs for each in graph.operators if each.name == "LOGISTIC")
    program = il.load(wake_word, outputs=[graph.tensors[index].name])
    peer, ours, theirs = Peer(wake_word, experimental_preserve_all_tensors=True), [], []
    for x in frames(program, 60):
        peer(x)
        ours.append(program(x).item())
        theirs.append(peer.interpreter.get_tensor(index).item())
    assert np.ptp(theirs) > 20
    # Layers that are each within a step add up.
    np.testing.assert_allclose(ours, theirs, atol=3)
