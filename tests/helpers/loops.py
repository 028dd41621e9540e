"""The trace of a function, for tests of its graph."""

import inloco as il


def traced_by(function, *arrays):
    return il.jit(function).compile(*arrays).bind(*arrays, out=function(*arrays))._call.traced
