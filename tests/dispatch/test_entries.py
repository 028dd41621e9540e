"""Whole programs in the cache."""

import gc
import os
import pickle
import shutil
import stat
import sys
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import inloco as il
from inloco._artifact import cache, digests
from inloco._dispatch import entries
from tests.helpers.onnx_models import assert_matches_reference, building_nothing, parse, reference
from tests.helpers.processes import run_fresh
from tests.helpers.tflite_models import accumulate, handle, initialise, new_graph

X = np.random.default_rng(1).integers(-3, 4, (5, 160)).astype("f4")
posix = pytest.mark.skipif(sys.platform == "win32", reason="has other permissions, and keeps mapped files")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("INLOCO_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def weights(seed):
    """Whole numbers, so that every sum is exact."""
    return np.random.default_rng(seed).integers(-3, 4, (160, 160)).astype("f4")


def save_layer(path, seed=0, is_external=False, rows="N", ending="y = Relu(p)"):
    model = parse(f"(float[{rows},160] x) => (float[?,160] y) {{ p = MatMul(x, w) {ending} }}")
    model.graph.initializer.append(numpy_helper.from_array(weights(seed), "w"))
    onnx.helper.set_model_props(model, {"labels": "a\nb"})
    path.with_suffix(".data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=is_external, location=path.with_suffix(".data").name)
    return path


def assert_is_layer(program, seed=0, x=X):
    np.testing.assert_array_equal(program(x), np.maximum(x @ weights(seed), 0), strict=True)


def assert_compiles_more(program, seed=0):
    out = np.zeros((160, 5), "f4").T
    program(X, out=out)
    np.testing.assert_array_equal(out, np.maximum(X @ weights(seed), 0))


def save_accumulator(path):
    graph = new_graph()
    initialise(graph, np.float32([1, 2, 3]))
    path.write_bytes(graph.gives(accumulate(graph, handle(graph), graph.input(shape=(3,)))).serialised())
    return path


@pytest.mark.parametrize("is_external", [False, True])
def test_a_second_load_is_the_same_program_and_builds_nothing(tmp_path, is_external):
    path = save_layer(tmp_path / "model.onnx", is_external=is_external)
    cold = il.load(path)
    assert_is_layer(cold)
    with building_nothing():
        program = il.load(str(path), threads=1, device="cpu")
        assert program.explain() == cold.explain()
        assert_is_layer(program, x=X[:3])
        assert (repr(program), dict(program.metadata)) == (repr(cold), {"labels": "a\nb"})
    assert il.load(path).__dask_tokenize__() == cold.__dask_tokenize__()
    np.testing.assert_array_equal(il.jit(lambda x: program(x) + 1)(X), cold(X) + 1)


def test_a_warm_process_imports_no_parser_and_no_compiler(tmp_path):
    onnx_path, lite_path = save_layer(tmp_path / "a.onnx", is_external=True), save_accumulator(tmp_path / "b")
    assert_is_layer(il.load(onnx_path))
    il.load(lite_path)
    script = f"""
        import sys
        print(il.load({str(onnx_path)!r})(np.ones((2, 160), "f4")).sum())
        print(il.load({str(lite_path)!r})(np.ones(3, "f4")).sum(), sum(il.stats().values()))
        heavy = ["onnx", "tflite", "llvmlite", "inloco._compiler", "inloco._schedule", "inloco._llvm"]
        print(*filter(sys.modules.get, heavy))
    """
    assert list(map(float, run_fresh(script))) == [2 * np.maximum(weights(0).sum(0), 0).sum(), 6, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_warm_programs_map_one_file_of_packed_weights(tmp_path, folder):
    path = save_layer(tmp_path / "model.onnx")
    assert_is_layer(il.load(path))
    files = set(folder.glob("*.constants"))
    assert_compiles_more(il.load(path))
    assert set(folder.glob("*.constants")) == files
    program = il.load(path)
    (panels,) = program._executables()[0].artifact.constants
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    (row,) = [row for row in rows if panels.ctypes.data in range(*(int(a, 16) for a in row[0].split("-")))]
    assert (row[1], Path(row[-1]) in files) == ("r--s", True)


def test_a_model_with_fixed_shapes_is_ready_when_it_is_loaded(tmp_path):
    path = save_layer(tmp_path / "model.onnx", rows="5")
    for source in (path, path.read_bytes()):
        program = il.load(source)
        with building_nothing():
            assert_is_layer(program)


@pytest.mark.parametrize("is_external", [False, True])
def test_other_weights_under_the_same_name_size_and_time_are_another_entry(tmp_path, is_external):
    path = tmp_path / "model.onnx"
    for turn, seed in enumerate([0, 1, 0, 1]):
        save_layer(path, seed, is_external)
        for each in tmp_path.glob("model.*"):
            os.utime(each, (1000, 1000))
        before = il.stats()["plans"]
        assert_is_layer(il.load(path), seed)
        assert il.stats()["plans"] - before == (turn < 2)


def test_options_and_the_installation_choose_the_entry(tmp_path, monkeypatch):
    path, bad = save_layer(tmp_path / "model.onnx", ending="y = Sqrt(p)"), -abs(X)
    for _ in range(2):
        assert np.isnan(il.load(path)(bad)).any()
        assert np.isnan(il.load(path, check_numerics=True, unchecked=["Sqrt"])(bad)).any()
        np.testing.assert_array_equal(il.load(path, outputs=["p"])(bad), bad @ weights(0))
        with pytest.raises(il.NumericsError, match=r"Sqrt.*made NaN at index \(0, \d+\) from -"):
            il.load(path, check_numerics=True)(bad)
    monkeypatch.setattr(cache, "_INSTALLATION", b"another")
    before = il.stats()["traces"]
    il.load(path)
    assert il.stats()["traces"] > before


@posix
@pytest.mark.parametrize("is_external", [False, True])
def test_a_warm_program_outlives_its_file_and_its_entry(tmp_path, folder, is_external):
    path = save_layer(tmp_path / "model.onnx", 0, is_external)
    assert_is_layer(il.load(path))
    program = il.load(path)
    save_layer(path, 1, is_external)
    shutil.rmtree(folder)
    assert_compiles_more(program)
    assert_is_layer(pickle.loads(pickle.dumps(program)))
    assert_is_layer(il.load(path), 1)
    save_layer(path, 0, is_external)
    with building_nothing():
        assert_compiles_more(il.load(path))


def _flipped(data, at):
    return data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]


DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "last byte cut": lambda data: data[:-1],
    "first bit": lambda data: _flipped(data, 0),
    "middle bit": lambda data: _flipped(data, len(data) // 2),
    "last bit": lambda data: _flipped(data, len(data) - 1),
    "zeros": lambda data: bytes(len(data)),
    "gone": None,
}


@posix
@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_damage_to_any_file_only_costs_time(tmp_path, folder, damage):
    path = save_layer(tmp_path / "model.onnx", is_external=True)
    assert_is_layer(il.load(path))
    files = [each for each in folder.iterdir() if each.suffix != ".kernel"]
    assert sorted(each.suffix for each in files) == [".constants"] * 2 + [".program"] * 2
    for file in files:
        data = file.read_bytes()
        file.unlink()
        if damage:
            file.write_bytes(damage(data))
        before = il.stats()["plans"]
        assert_is_layer(il.load(path))
        assert il.stats()["plans"] > before
        with building_nothing():
            assert_is_layer(il.load(path))


@posix
def test_sound_files_under_each_others_names_are_a_miss(tmp_path, folder):
    paths = [save_layer(tmp_path / f"{seed}.onnx", seed) for seed in range(2)]
    for kind in ("program", "constants"):
        for seed, path in enumerate(paths):
            assert_is_layer(il.load(path), seed)
        files = sorted(folder.glob(f"*.{kind}"))
        contents = [each.read_bytes() for each in files]
        for file, data in zip(files, contents[1:] + contents[:1], strict=True):
            file.unlink()
            file.write_bytes(data)
    for seed, path in enumerate(paths):
        assert_is_layer(il.load(path), seed)


@posix
def test_racing_loaders_writers_and_cleaners_all_get_right_results(tmp_path, folder):
    sources = [save_layer(tmp_path / f"{seed}.onnx", seed) for seed in range(2)]
    path, done, faults = shutil.copy(sources[0], tmp_path / "model.onnx"), threading.Event(), []
    expected = [np.maximum(X @ weights(seed), 0) for seed in range(2)]

    def disturb():
        random = np.random.default_rng(0)
        while not done.wait(0.002):
            os.replace(shutil.copy(sources[random.integers(2)], tmp_path / "next"), path)
            for each in folder.glob("*"):
                if random.random() < 0.02:
                    each.unlink(missing_ok=True)

    def load():
        try:
            for _ in range(8):
                program = il.load(path)
                (seed,) = [seed for seed in range(2) if np.array_equal(program(X), expected[seed])]
                assert_compiles_more(program, seed)
        except BaseException as error:
            faults.append(error)

    disturber, loaders = threading.Thread(target=disturb), [threading.Thread(target=load) for _ in range(3)]
    for each in (disturber, *loaders):
        each.start()
    for each in loaders:
        each.join()
    done.set()
    disturber.join()
    assert not faults
    for seed, source in enumerate(sources):
        assert_is_layer(il.load(shutil.copy(source, path)), seed)


def test_a_file_that_changes_between_hashing_and_parsing_is_not_kept(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    first, second = (save_layer(path, seed).read_bytes() for seed in range(2))
    path.write_bytes(first)
    with monkeypatch.context() as patch:
        patch.setattr(entries.Entry, "find", lambda *_: path.write_bytes(second) and None)
        assert_is_layer(il.load(path), 1)
    path.write_bytes(first)
    assert_is_layer(il.load(path), 0)


def test_digests_of_a_file_are_those_of_its_bytes(tmp_path):
    data = np.random.default_rng(0).bytes(20 * digests.CHUNK_BYTES + 7)
    spans = [(3, len(data) - 3), (0, 0), (9, 1)]
    (path := tmp_path / "file").write_bytes(data)
    with path.open("rb") as file:
        assert digests.digest_of_spans(file, spans, digests.sha256) == b"".join(
            digests.digest_of(memoryview(data)[at : at + size], digests.sha256) for at, size in spans
        )
        with pytest.raises(OSError, match="cut short"):
            digests.digest_of_spans(file, [(1, len(data))], digests.crc32)


@pytest.mark.parametrize("trouble", ["no folder", "full disk", "small limit"])
def test_a_cache_that_takes_nothing_only_costs_time(tmp_path, folder, monkeypatch, trouble):
    if trouble == "no folder":
        folder.write_text("a file")
    elif trouble == "small limit":
        monkeypatch.setenv("INLOCO_CACHE_BYTES", "50000")
    else:
        monkeypatch.setattr(Path, "replace", lambda *_: open(tmp_path / "none" / "file"))  # noqa: SIM115
    program = il.load(save_layer(tmp_path / "model.onnx"))
    assert_is_layer(program)
    assert_compiles_more(program)
    assert folder.is_file() or {each.suffix for each in folder.glob("*")} <= {".kernel"}


def test_the_cache_stays_within_its_limit(tmp_path, folder, monkeypatch):
    monkeypatch.setenv("INLOCO_CACHE_BYTES", "600000")
    for seed in range(5):
        assert_is_layer(il.load(path := save_layer(tmp_path / "model.onnx", seed)), seed)
        assert sum(each.stat().st_size for each in folder.iterdir()) <= 600000
    with building_nothing():
        assert_is_layer(il.load(path), 4)
    monkeypatch.setenv("INLOCO_CACHE_BYTES", "1 GB")
    with pytest.raises(il.ArgumentError, match="INLOCO_CACHE_BYTES must be a whole number"):
        il.load(save_layer(path, 5))


@posix
def test_a_warm_load_still_refuses_external_data_outside_the_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    path = save_layer(tmp_path / "inner" / "model.onnx", is_external=True)
    assert_is_layer(il.load(path))
    data = path.with_suffix(".data")
    data.symlink_to(data.rename(tmp_path / "secret"))
    with pytest.raises(il.ModelError, match="outside the model's folder"):
        il.load(path)


@posix
@pytest.mark.parametrize("hidden", [None, "model.onnx", "model.data", "."])
@pytest.mark.parametrize("is_hidden_later", [False, True])
def test_weights_are_no_more_readable_than_their_files(folder, hidden, is_hidden_later):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        path = save_layer(Path(name, "model.onnx"), is_external=True)
        for each in (Path(name), *Path(name).iterdir()):
            each.chmod(0o755)
        if is_hidden_later:
            assert_is_layer(il.load(path))
        if hidden:
            Path(name, hidden).chmod(0o750)
        assert_is_layer(il.load(path))
    entry = max(folder.glob("*.program"), key=lambda each: each.stat().st_size)
    files = [entry, *folder.glob("*.constants")]
    assert {bool(each.stat().st_mode & stat.S_IROTH) for each in files} == {hidden is None}


def test_bytes_and_functions_leave_no_weights_in_the_cache(tmp_path, folder):
    w = weights(7)
    assert_is_layer(il.load(save_layer(tmp_path / "model.onnx", 7).read_bytes()), 7)
    assert_is_layer(il.jit(lambda x: il.relu(x @ w)).compile(X), 7)
    assert {each.suffix for each in folder.glob("*")} <= {".kernel"}
    assert not any(w[3, :8].tobytes() in each.read_bytes() for each in folder.glob("*"))


def test_a_warm_model_starts_from_its_first_state_and_keeps_one_state(tmp_path):
    path, ones = save_accumulator(tmp_path / "model.tflite"), np.ones(3, "f4")
    cold = il.load(path)
    assert [cold(ones).tolist() for _ in range(2)] == [[1, 2, 3], [2, 3, 4]]
    with building_nothing():
        program = il.load(path)
        assert [program(ones).tolist() for _ in range(2)] == [[1, 2, 3], [2, 3, 4]]
    assert program(ones, out=np.zeros(6, "f4")[::2]).tolist() == [3, 4, 5]
    assert il.jit(lambda x: program(x) * 2)(ones).tolist() == [8, 10, 12]
    assert pickle.loads(pickle.dumps(program))(ones).tolist() == [5, 6, 7]
    assert il.load(path)(ones).tolist() == [1, 2, 3]


@pytest.mark.parametrize("seed", ["", "<seed=3.0>"])
def test_draws_are_the_same_with_a_warm_cache(tmp_path, seed):
    model = parse(f"(float[4] x) => (float[4] y) {{ y = RandomUniformLike{seed}(x) }}")
    onnx.save(model, path := tmp_path / "model.onnx")
    programs = [il.load(path)]
    with nullcontext() if seed else building_nothing():
        programs.append(il.load(path))
    draws = [each(X[0, :4]).tobytes() for each in programs for _ in range(2)]
    assert len(set(draws)) == (2 if seed else 4)


def test_segments_are_kept_and_added_to(tmp_path):
    model = parse(
        """(float[N] x) => (float[M] y) {
            found = NonZero(x) zero = Constant<value_int=0>() at = Gather(found, zero) a = Gather(x, at)
            s = ReduceSum(a) t = Add(a, s) r = Relu(t) again = NonZero(r) where = Gather(again, zero)
            b = Gather(a, where) u = ReduceSum(b) y = Mul(b, u)
        }"""
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    cases = [{"x": np.float32(each)} for each in ([1, 0, -2, 3], [0, -1, -2], [0, 0], [], [2, 0, 0])]
    for count in range(1, len(cases) + 1):
        program = il.load(path)
        with building_nothing():
            for feeds in cases[: count - 1]:
                assert_matches_reference(model, program, feeds)
        assert_matches_reference(model, program, cases[count - 1])
        plans = il.stats()["plans"]
        for feeds in cases[:count]:
            assert_matches_reference(model, program, feeds)
        assert il.stats()["plans"] == plans


def test_a_warm_program_takes_optional_inputs(tmp_path):
    model = parse("(float[2] x, float[2] b) => (float[2] y) <float[2] b = {1, 2}> { y = Add(x, b) }")
    onnx.save(model, path := tmp_path / "model.onnx")
    il.load(path)
    for feeds in ({"x": X[0, :2]}, {"x": X[0, :2], "b": X[1, :2]}):
        np.testing.assert_array_equal(il.load(path).run(feeds)["y"], reference(model, feeds)["y"])


def test_the_cache_learns_neither_the_callers_values_nor_its_script(tmp_path, folder):
    scales, ids = np.float32([1, 1, 1.2345678, 2.7182817]), np.int64([1, 987654321, 2])
    cases = {
        "(float[1,1,4,4] x, float[4] s) => (float[?,?,?,?] y) { y = Resize(x, , s) }": {
            "x": X[:4, :4].reshape(1, 1, 4, 4),
            "s": scales,
        },
        """(int64[3] ids, float[N] x) => (float[?] y) {
            start = Constant<value_ints=[0]>() end = ReduceMax(ids) y = Slice(x, start, end)
        }""": {"ids": ids, "x": X[0]},
    }
    for graph, feeds in cases.items():
        onnx.save(model := parse(graph), path := tmp_path / "model.onnx")
        for _ in range(2):
            assert_matches_reference(model, il.load(path), feeds)
    kept = b"".join(each.read_bytes() for each in folder.iterdir())
    secrets = [scales.tobytes(), b"987654321", ids[1].tobytes(), b"onnx_models.py", b"test_entries.py"]
    assert [each for each in secrets if each in kept] == []


def test_an_entry_drops_the_constants_of_variants_that_are_gone(tmp_path, monkeypatch):
    monkeypatch.setattr("inloco._dispatch.variants.VARIANT_LIMIT", 1)
    monkeypatch.setattr("inloco._artifact.store._LARGE_BYTES", 64)
    onnx.save(model := parse("(float[1,N,1] x) => (float[1,N,2] y) { y = DFT(x) }", 17), tmp_path / "m")
    counts = []
    for size in range(9, 19, 2):
        feeds, program = {"x": X[:1, :size, None] / 8}, il.load(tmp_path / "m")
        assert_matches_reference(model, program, feeds)
        with building_nothing():
            assert_matches_reference(model, il.load(tmp_path / "m"), feeds)
        counts.append(len(program._dispatcher.variants.entry._store.segments))
    assert counts[-1] == counts[1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_programs_hold_no_open_files_and_take_their_mappings_with_them(tmp_path, folder):
    path = save_layer(tmp_path / "model.onnx")
    assert_is_layer(il.load(path))
    before = len(os.listdir("/proc/self/fd"))
    programs = [il.load(path) for _ in range(20)]
    assert len(os.listdir("/proc/self/fd")) <= before
    del programs
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text()


def test_the_log_says_why_a_model_is_not_kept(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("INLOCO_CACHE_BYTES", "50000")
    with caplog.at_level("INFO", "inloco"):
        il.load(save_layer(tmp_path / "model.onnx"))
    assert "the cache cannot keep model.onnx: it takes" in caplog.text
