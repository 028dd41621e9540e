"""The prologue's arithmetic, and artifacts as plain data."""

import random
from dataclasses import replace

import numpy as np
import pytest

import inloco as il
from inloco._artifact.artifact import Artifact
from inloco._artifact.encoding import dumps, loads
from inloco._artifact.instructions import WORD_LIMIT, Header, Opcode
from inloco._base.symbolic import Symbol, evaluate, step
from inloco._base.target import current_target
from inloco._compiler.assembler import Assembler
from inloco._compiler.runner import runner_image
from inloco._runtime.executable import Executable, new_arena
from inloco._runtime.failures import error_of

pytestmark = pytest.mark.cpu_only

SIZE, INDEX = Symbol("size"), Symbol("index", None)


def executable_of(assembler):
    instructions, table = assembler.finish()
    runner = runner_image(current_target())
    return Executable(
        Artifact(instructions, table, [0], assembler.parameters, [], [], [], [], runner, False, 0, "")
    )


def expression(generator, depth):
    if not depth:
        return generator.choice([SIZE, INDEX, SIZE, INDEX, 3, -7, 2**31, -(2**63), 2**70])
    one, other = (expression(generator, generator.randrange(depth)) for _ in range(2))
    divisor = generator.choice([5, SIZE, SIZE + 3])
    return generator.choice([one + other, one - other, one * other, one // divisor, one * step(other)])


@pytest.mark.parametrize("seed", range(20))
def test_sizes_and_guards_agree_with_pythons_integers(seed):
    generator, assembler = random.Random(seed), Assembler(0)
    sizes = [expression(generator, 3) for _ in range(1 + seed % 3)]
    words, margin = list(map(assembler.word, sizes)), INDEX + 4 * SIZE
    assembler.guard(assembler.apply(Opcode.AT_LEAST, assembler.word(margin), Header.ZERO), True)
    executable = executable_of(assembler)
    for size in (1, 6, 1000, 2**33):
        for index in (0, -1, -4, -5, 17, -999, 2**40, 2**63 - 1, -(2**63), 2**80):
            bindings = {SIZE: size, INDEX: index}
            table = executable.table(bindings, 1, ())
            assert (table is not None) == (evaluate(margin, bindings) >= 0)
            for each, word in zip(sizes, words, strict=True) if table else ():
                value, expected = table.words[word], evaluate(each, bindings)
                assert min(value, WORD_LIMIT) == max(-(2**63), min(expected, WORD_LIMIT))


@pytest.mark.parametrize("size", [2**31, 2**32, 2**40])
def test_an_arena_past_62_bits_is_refused(size):
    assembler = Assembler(0)
    assembler.publish(Header.SCRATCH_BYTES, assembler.word(SIZE * SIZE))
    with pytest.raises(il.ShapeError, match=f"the {size * size} bytes"):
        executable_of(assembler).table({SIZE: size}, 1, ())


def test_a_stored_artifact_runs_on_other_constants_and_names_its_failures():
    weights = np.random.default_rng(0).random((8, 8), np.float32)
    program = il.jit(lambda x: il.log(x @ weights), check_numerics=True).compile(
        il.TensorDesc(("n", 8), "float32")
    )
    x, y = np.ones((3, 8), np.float32), np.empty((3, 8), np.float32)
    expected = program(x)
    artifact = loads(dumps(program._executables()[0].artifact))
    (rows,) = artifact.parameters

    def run(artifact):
        executable = Executable(artifact)
        table = executable.table({rows: len(x)}, 1, ())
        return executable.run(table.words, new_arena(table.scratch_bytes), x, y)

    assert run(artifact) is None
    np.testing.assert_array_equal(y, expected)
    status = run(replace(artifact, constants=[-each for each in artifact.constants]))
    error = error_of(status, artifact, {rows: len(x)}, None)
    assert (error.operator, error.index, error.kind) == ("log", (0, 0), "nan")
