"""Published models, which are downloaded on first use, against ONNX Runtime on real input."""

import json
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import inloco as il
from benchmarks.published import inputs
from benchmarks.published.catalogue import (
    DETECTOR,
    MINILM,
    MINILM_INT8,
    MODELS,
    RECOGNISER,
    RESNET,
    SILERO,
    ocr_file,
)
from benchmarks.published.fetching import from_hub, from_wheel
from benchmarks.published.matching import Reference, reference
from tests.helpers.environment import needs_models
from tests.helpers.onnx_models import compiled
from tests.helpers.onnx_models import reference as onnx_runtime

pytestmark = needs_models

OTHER_SIZES = {
    MINILM.name: [(1, 1), (2, 1), (3, 37)],
    MINILM_INT8.name: [(3, 37), (2, 9)],
    DETECTOR.name: [(1, 3, 192, 384), (2, 3, 96, 224), (1, 3, 64, 160)],
    RECOGNISER.name: [(3, 3, 48, 173), (1, 3, 48, 641), (2, 3, 48, 40)],
    SILERO.name: [(3, 576), (17, 576)],
    RESNET.name: [(3, 3, 97, 131), (1, 3, 33, 260), (2, 3, 64, 64)],
}


@cache
def loaded(path):
    return il.load(path)


def run_and_match(path, feeds, original=None, program=None):
    results = (program or loaded(path)).run(feeds)
    reference(onnx_runtime, path, feeds, original and original.fetch()).check(results)
    return results


def only(results):
    (result,) = results.values()
    return result


def each_model(*slow):
    cases = [pytest.param(each, marks=[pytest.mark.slow] * (each in slow), id=each.name) for each in MODELS]
    return pytest.mark.parametrize("model", cases)


@each_model()
def test_it_matches_at_several_shapes_and_new_ones_compile_nothing(model):
    path = model.fetch()
    program = il.load(path)
    run_and_match(path, model.feeds(*model.timed[0]), model.original, program)
    before = compiled()
    for sizes in [*model.timed[1:], *OTHER_SIZES[model.name]]:
        run_and_match(path, model.feeds(*sizes), model.original, program)
    assert compiled() == before


@each_model(DETECTOR, RECOGNISER)
def test_a_clean_checked_run_gives_the_same_bits(model):
    path, feeds = model.fetch(), model.feeds(*OTHER_SIZES[model.name][0])
    checked, plain = il.load(path, check_numerics=True).run(feeds), loaded(path).run(feeds)
    for name, array in plain.items():
        assert checked[name].tobytes() == array.tobytes()


def test_the_recogniser_reads():
    path = RECOGNISER.fetch()
    (characters,) = onnx.load(path).metadata_props
    alphabet = ["", *characters.value.splitlines(), " "]
    best = only(loaded(path).run(RECOGNISER.feeds(1, 3, 48, 320)))[0].argmax(-1)
    assert "".join(alphabet[each] for each in best[np.diff(best, prepend=0) != 0]) == inputs.SENTENCES[0]


def test_resnet_sees_a_cat():
    # ImageNet's five kinds of house cat.
    assert 281 <= only(loaded(RESNET.fetch()).run(RESNET.feeds(1, 3, 224, 224))).argmax() <= 285


@pytest.mark.parametrize(("rate", "chunk", "context"), [(16000, 512, 64), (8000, 256, 32)])
def test_silero_follows_a_stream_with_its_own_state(rate, chunk, context):
    path, quiet = SILERO.fetch(), np.zeros(context + 4 * chunk, np.float32)
    sound = np.concatenate([quiet, inputs.speech(0.4, rate)])

    def follow(run):
        state, steps = np.zeros((2, 1, 128), np.float32), []
        for start in range(0, len(sound) - context - chunk, chunk):
            window = sound[None, start : start + context + chunk]
            steps.append(run({"input": window, "state": state, "sr": np.array(rate)}))
            state = steps[-1]["stateN"]
        return {name: np.stack([step[name] for step in steps]) for name in steps[0]}

    results = follow(loaded(path).run)
    Reference(path, {}, follow(partial(onnx_runtime, path))).check(results)
    assert results["output"][:4].max() < 0.1 and results["output"][6:].max() > 0.9


@pytest.mark.slow
def test_the_direction_classifier_sees_text_upside_down():
    path = ocr_file("ch_ppocr_mobile_v2.0_cls_infer.onnx", "e47acedf663230f8863ff1ab0e64dd2d")()
    for batch, width in [(1, 192), (3, 230)]:
        lines = inputs.text_lines(batch, 48, width)
        scores = only(run_and_match(path, {"x": np.concatenate([lines, lines[..., ::-1, ::-1]])}))
        assert scores.argmax(-1).tolist() == [0] * batch + [1] * batch


def test_magika_tells_file_types_apart():
    path = from_wheel(
        "magika==1.0.3", "magika/models/standard_v3_3/model.onnx", "fe2d2eb49c5f88a9e0a6c048e15d6ffd"
    )
    root = Path(__file__).parents[2]
    contents = [
        (root / name).read_bytes()
        for name in ("README.md", "tests/dispatch/test_jit.py", "tests/cli/test_command.py")
    ]
    ends = np.int32([list(each[:1024] + each[-1024:]) for each in contents])
    run_and_match(path, {"bytes": ends[:1]})
    markdown, python, more_python = only(run_and_match(path, {"bytes": ends})).argmax(-1)
    assert markdown != python == more_python


@pytest.mark.slow
def test_basic_pitch_hears_a_chord():
    member = "basic_pitch/saved_models/icassp_2022/nmp.onnx"
    path = from_wheel("basic-pitch==0.4.0", member, "2c3c1d144bfa61ad236e92e169c13535")
    for batch in (2, 1):
        results = run_and_match(
            path, {"serving_default_input_2:0": inputs.chords(batch, 43844, 22050)[..., None]}
        )
    keys = results["StatefulPartitionedCall:1"][0].mean(0).argsort()[-3:]
    # The piano's lowest key is MIDI note 21.
    assert sorted(keys + 21) == [60, 64, 67]


@pytest.mark.slow
def test_a_piper_voice_speaks_for_as_long_as_it_chooses():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (from_hub("rhasspy/piper-voices", name) for name in (voice, f"{voice}.json"))
    numbers = json.loads(Path(settings).read_bytes())["phoneme_id_map"]
    for phonemes in ("həlˈoʊ wˈɜːld.", "ɡˈʊd."):  # noqa: RUF001
        ids = np.int64([[number for each in f"^{'_'.join(phonemes)}_$" for number in numbers[each]]])
        # With no noise, the two runtimes' random numbers do not matter.
        feeds = {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0, 1, 0])}
        assert np.ptp(only(run_and_match(path, feeds))) > 0.1
