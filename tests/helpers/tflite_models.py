"""Building TFLite models in memory, and running them on LiteRT."""

import flatbuffers
import numpy as np
import pytest

import inloco as il

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")


def _options(kind, fields):
    options = getattr(schema, f"{kind}OptionsT")()
    for name, value in fields.items():
        assert hasattr(options, name), name
        setattr(options, name, value)
    return options


class Graph:
    """A subgraph. Tensors are their indices; an array stands for a constant, and None for a missing input."""

    def __init__(self, model):
        self.model, self.number, self.table = model, len(model.subgraphs), schema.SubGraphT()
        self.table.tensors, self.table.operators, self.table.inputs, self.table.outputs = [], [], [], []
        model.subgraphs.append(self.table)

    def another(self):
        return Graph(self.model)

    def tensor(
        self, dtype="float32", shape=(), *, name=None, scale=None, zero=0, axis=0, data=None, **fields
    ):
        tensor = schema.TensorT()
        tensor.name = f"t{len(self.table.tensors)}" if name is None else name
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        tensor.shape, tensor.shapeSignature = [1 if size < 0 else size for size in shape], list(shape)
        if scale is not None:
            tensor.quantization = parameters = schema.QuantizationParametersT()
            parameters.scale, parameters.quantizedDimension = np.ravel(scale).tolist(), axis
            parameters.zeroPoint = np.broadcast_to(zero, np.size(scale)).tolist()
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        vars(tensor).update(fields)
        self.table.tensors.append(tensor)
        return len(self.table.tensors) - 1

    def input(self, *arguments, **keywords):
        self.table.inputs.append(self.tensor(*arguments, **keywords))
        return self.table.inputs[-1]

    def constant(self, values, **keywords):
        return self.tensor(values.dtype, values.shape, data=values, **keywords)

    def add(self, operator, inputs, outputs="float32", kind=None, **fields):
        """`outputs` are tensors or types. `kind` names the table of options, and `fields` are its own."""
        code, entry = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, operator, schema.BuiltinOperator.CUSTOM)
        code.version = 2 if operator == "BROADCAST_TO" else 1
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = operator if code.builtinCode == schema.BuiltinOperator.CUSTOM else None
        entry.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        entry.inputs = [-1 if x is None else x if type(x) is int else self.constant(x) for x in inputs]
        listed = outputs if isinstance(outputs, list) else [outputs]
        entry.outputs = [each if type(each) is int else self.tensor(each) for each in listed]
        if kind and hasattr(schema.BuiltinOptions, f"{kind}Options"):
            entry.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            entry.builtinOptions = _options(kind, fields)
        elif kind:
            entry.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{kind}Options")
            entry.builtinOptions2 = _options(kind, fields)
        self.table.operators.append(entry)
        return entry.outputs if isinstance(outputs, list) else entry.outputs[0]

    def gives(self, *outputs):
        self.table.outputs = list(outputs)
        return self

    def sign(self, key, inputs, outputs):
        def entries(names):
            found = [schema.TensorMapT() for _ in names]
            for entry, pair in zip(found, names.items(), strict=True):
                entry.name, entry.tensorIndex = pair
            return found

        signature = schema.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = key, self.number
        signature.inputs, signature.outputs = entries(inputs), entries(outputs)
        self.model.signatureDefs.append(signature)

    def serialised(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def new_graph():
    model = schema.ModelT()
    model.version, model.buffers = 3, [schema.BufferT()]
    model.subgraphs, model.operatorCodes, model.signatureDefs = [], [], []
    return Graph(model)


class Peer:
    """LiteRT's reference kernels, with state that lasts from call to call."""

    def __init__(self, data, resolver="BUILTIN_REF", **options):
        kernels = getattr(litert.OpResolverType, resolver)
        self.interpreter = litert.Interpreter(
            model_content=data, experimental_op_resolver_type=kernels, **options
        )
        self._is_ready = False

    def __call__(self, *arrays):
        interpreter = self.interpreter
        inputs = list(zip(interpreter.get_input_details(), arrays, strict=True))
        for detail, array in inputs:
            if tuple(detail["shape"]) != array.shape:
                interpreter.resize_tensor_input(detail["index"], array.shape)
                self._is_ready = False
        if not self._is_ready:
            interpreter.allocate_tensors()
            self._is_ready = True
        for detail, array in inputs:
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def results_of(program, *arrays):
    return list(program.run(dict(zip(program.inputs, arrays, strict=True))).values())


def assert_matches(graph, *calls, steps=0, resolver="BUILTIN_REF"):
    """Each call is a list of inputs. Integers may differ by `steps`."""
    data = graph.serialised()
    program, peer = il.load(data), Peer(data, resolver)
    for arrays in calls:
        for ours, theirs in zip(results_of(program, *arrays), peer(*arrays), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if ours.dtype.kind == "f":
                np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
            else:
                assert np.abs(ours.astype(np.int64) - theirs).max(initial=0) <= steps
    return program


def layer_differences(data, *arrays):
    """For each operator with a result: how far it is from LiteRT's, if both have LiteRT's operands."""
    peer = Peer(data, experimental_preserve_all_tensors=True)
    peer(*arrays)
    model = schema.ModelT.InitFromPackedBuf(data)
    graph, whole = model.subgraphs[0], Graph(model)
    model.subgraphs, model.signatureDefs, differences = [graph], [], {}
    for operator in list(graph.operators):
        tensors = [graph.tensors[each] for each in (*operator.inputs, *operator.outputs) if each >= 0]
        if not tensors or any(each.type == schema.TensorType.RESOURCE for each in tensors):
            continue
        fed = [
            each
            for each in operator.inputs
            if each >= 0 and model.buffers[graph.tensors[each].buffer].data is None
        ]
        graph.operators, graph.inputs, graph.outputs = [operator], list(dict.fromkeys(fed)), operator.outputs
        operands = list(map(peer.interpreter.get_tensor, graph.inputs))
        for index, values in zip(graph.inputs, operands, strict=True):
            graph.tensors[index].shape, graph.tensors[index].shapeSignature = values.shape, None
        for index, ours in zip(
            graph.outputs, results_of(il.load(whole.serialised()), *operands), strict=True
        ):
            theirs = peer.interpreter.get_tensor(index)
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            differences[graph.tensors[index].name] = np.abs(ours.astype(float) - theirs).max()
    return differences


def handle(graph, name="total"):
    return graph.add("VAR_HANDLE", [], "resource", "VarHandle", container="", sharedName=name)


def initialise(graph, values):
    first = graph.another()
    first.add("ASSIGN_VARIABLE", [handle(first), values], [])
    graph.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=first.number)


def accumulate(graph, variable, x):
    old = graph.add("READ_VARIABLE", [variable], graph.tensor(shape=(3,)))
    graph.add("ASSIGN_VARIABLE", [variable, graph.add("ADD", [old, x], graph.tensor(shape=(3,)), "Add")], [])
    return old
