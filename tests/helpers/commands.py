"""Files for the `inloco` command, and ways to read what it prints."""

import json
from pathlib import Path

import numpy as np

X = np.arange(6, dtype=np.float32).reshape(2, 3)
BIAS = np.float32([10, 20, 30])
LAYER = """(float[N,32] x, float[32,16] w) => (float[N,16] y, float[1,1] total) {
    product = MatMul(x, w)
    y = Relu(product)
    total = ReduceSum(y)
}"""


def save(model, name="model.onnx"):
    Path(name).write_bytes(model.SerializeToString())


def folder_contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def as_json(inloco, command):
    status, output, errors = inloco(f"{command} --runs 3 --json")
    assert (status, errors) == (0, "")
    return json.loads(output)


def lines_of(output):
    return [" ".join(line.split()) for line in output.splitlines()]
