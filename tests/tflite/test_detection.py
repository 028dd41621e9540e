"""TFLite_Detection_PostProcess, against LiteRT."""

import pickle

import numpy as np
import pytest
from flatbuffers import flexbuffers

import inloco as il
from tests.helpers.tflite_models import Peer, new_graph, results_of

OPTIONS = {
    "max_detections": 10,
    "max_classes_per_detection": 1,
    "num_classes": 5,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.4,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def detector(count=60, columns=6, dtype="float32", depth=4, batch=1, options=None, **changes):
    graph, random = new_graph(), np.random.default_rng(0)
    anchors = random.uniform([0.2, 0.2, 0.2, 0.2], [0.8, 0.8, 0.5, 0.5], (count, 4)).astype(np.float32)
    scales = [{}] * 3
    if dtype == "uint8":
        scales = [{"scale": 0.02, "zero": 128}, {"scale": 1 / 16}, {"scale": 1 / 255}]
        anchors = np.uint8(anchors * 255)
    operands = [
        graph.input(dtype, (batch, count, depth), **scales[0]),
        graph.input(dtype, (batch, count, columns), **scales[1]),
        graph.constant(anchors, **scales[2]),
    ]
    graph.gives(*graph.add("TFLite_Detection_PostProcess", operands, ["float32"] * 4))
    options = flexbuffers.Dumps(OPTIONS | changes) if options is None else options
    graph.table.operators[0].customOptions = np.frombuffer(options, np.uint8)
    return graph.serialised()


def inputs_for(program, seed):
    """8-bit scores have few levels, so many are equal."""
    random, (boxes, scores) = np.random.default_rng(seed), program.inputs.values()
    if boxes.dtype == np.uint8:
        return random.integers(0, 256, boxes.shape, np.uint8), random.integers(0, 12, scores.shape, np.uint8)
    return random.standard_normal(boxes.shape, np.float32), random.random(scores.shape, np.float32)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "uint8", "nms_score_threshold": 11 / 16},
        {"columns": 5, "depth": 6, "max_classes_per_detection": 3, "nms_score_threshold": 0.98},
        {"count": 4, "max_classes_per_detection": 7, "nms_score_threshold": -np.inf},
        {"count": 1, "columns": 1, "num_classes": 1},
        {"nms_score_threshold": 2.0},
        {"use_regular_nms": True, "max_detections": 100},
        {"use_regular_nms": True, "dtype": "uint8", "detections_per_class": 3, "max_detections": 12},
        {"use_regular_nms": True, "count": 3, "max_detections": 20, "max_classes_per_detection": 2},
    ],
    ids=str,
)
@pytest.mark.sweep
def test_detections_are_those_of_litert(settings):
    data, options = detector(**settings), OPTIONS | settings
    program, peer = il.load(data), Peer(data)
    width = 1 if options.get("use_regular_nms") else options["max_classes_per_detection"]
    for seed in range(20):
        arrays = inputs_for(program, seed)
        (*ours, count), (*theirs, expected_count) = results_of(program, *arrays), peer(*arrays)
        np.testing.assert_array_equal(count, expected_count, strict=True)
        # LiteRT leaves the other places unwritten.
        box, slot = np.divmod(np.arange(theirs[1].size), width)
        is_used = (box < count) & (slot < options["num_classes"])
        for actual, expected in zip(ours, theirs, strict=True):
            expected[0, ~is_used] = 0
            np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True)


def test_a_detector_binds_pickles_and_passes_a_checked_run():
    data = detector(nms_score_threshold=0.98)
    program = pickle.loads(pickle.dumps(il.load(data, check_numerics=True)))
    out = {name: np.empty(each.shape, each.dtype) for name, each in program.outputs.items()}
    arrays = inputs_for(program, 0)
    program.bind(*arrays, out=out).dispatch()
    (*_, scores, count), (*_, expected_scores, expected_count) = out.values(), Peer(data)(*arrays)
    assert 0 < count == expected_count < 10
    np.testing.assert_array_equal(scores[0, : int(count[0])], expected_scores[0, : int(count[0])])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": b""}, "options are damaged"),
        ({"options": flexbuffers.Dumps([1, 2])}, "options are damaged"),
        ({"max_detections": -1}, "max_detections must be a count"),
        ({"max_detections": 2**31 - 1, "max_classes_per_detection": 2**20}, "not enough memory"),
        ({"h_scale": 0.0}, "h_scale cannot be 0"),
        ({"nms_iou_threshold": 1.5}, "nms_iou_threshold"),
        ({"columns": 7}, "7 scores for each box do not fit 5 classes"),
        ({"batch": 2}, "one image"),
        ({"depth": 3}, "one image"),
    ],
)
def test_invalid_detector(settings, message):
    with pytest.raises(il.ModelError, match=message):
        il.load(detector(**settings))
