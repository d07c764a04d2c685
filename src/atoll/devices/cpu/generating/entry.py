"""The generated CPython function that is a program's runner.

The smallest models take less time than Python takes to check an array. So this checks the arguments, makes
the outputs and releases the GIL itself, through functions whose addresses the pool holds.
"""

from __future__ import annotations

import functools

from atoll.devices.cpu.generating.driver import Driver, foreign, truth
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.cpu.running.interface import ADDRESSES, Array, Base, Frame
from atoll.devices.fusion.language import I32, I64, U8, Value, ir

# Words of a PyArrayObject, which are the same in NumPy 1 and 2, and bits of its flags.
_TYPE, _DATA, _RANK, _SHAPE, _DESCRIPTOR, _FLAGS = 1, 2, 3, 4, 7, 8
_READABLE = 0x0001 | 0x0100  # Contiguous and aligned.
_WRITABLE = _READABLE | 0x0400
_BUFFER_WORDS = 10  # Of a Py_buffer, which starts with the address.


@functools.cache
def driver_text(target: type[Vectors]) -> str:
    """The IR that all programs share."""
    module = ir.Module()
    fits = target(module, "fits", 4)
    _fits(fits)
    _enter(target(module, "enter", 3), fits, Driver(module, target))
    return str(module)


def _fits(v: Vectors) -> None:
    """fits(pool, object, wanted, flags): whether an object is an array of this type, shape and kind."""
    pool, array, wanted = (parameter.pointer() for parameter in v.parameters[:3])
    flags, ndarray = v.parameters[3], pool[ADDRESSES.index("ndarray")]
    with (
        v.when(array[_TYPE] != ndarray),
        v.when(~truth(foreign(v, pool, "PyType_IsSubtype", array[_TYPE], ndarray))),
    ):
        v.finish(0)
    rank, has = (array.view(I32)[2 * word].to(I64) for word in (_RANK, _FLAGS))
    with v.when((rank != wanted[Array.RANK]) | (has & flags != flags)):
        v.finish(0)
    with v.each(0, rank) as axis:
        size, needed = array[_SHAPE].pointer()[axis], wanted[Array.SHAPE].pointer()[axis]
        with v.when((size != needed) & ((needed >= 0) | (size < -needed))):
            v.finish(0)
    with v.when(array[_DESCRIPTOR] != wanted[Array.DESCRIPTOR]):
        same = foreign(v, pool, "PyArray_EquivTypes", array[_DESCRIPTOR], wanted[Array.DESCRIPTOR])
        v.finish(same.to(U8).to(I64))
    v.finish(1)


def _enter(v: Vectors, fits: Vectors, driver: Driver) -> None:
    """enter(frame, arguments, count), by the METH_FASTCALL convention. The frame is a NumPy array."""
    frame, arguments = v.parameters[0].pointer()[_DATA].pointer(), v.parameters[1].pointer()
    pool, arrays = frame[Frame.POOL].pointer(), frame[Frame.ARRAYS].pointer()
    none, bases = pool[ADDRESSES.index("None")], frame + Frame.BASES + Base.ARRAYS
    call = functools.partial(foreign, v, pool)
    inputs, given, outputs = held = [v.local(0) for _ in range(3)]

    def leave(result: Value | int) -> None:
        with v.when(v.value(result) != 0):
            call("Py_IncRef", result)
        for reference in held:
            call("Py_DecRef", reference[0])
        v.finish(result)

    def leave_if(condition: Value, result: Value | int) -> None:
        with v.when(condition):
            leave(result)

    leave_if(v.parameters[2] != 3, none)
    input_count, output_count = frame[Frame.INPUT_COUNT], frame[Frame.OUTPUT_COUNT]
    # Tuples of our own, so that no other thread can free an array in the middle of the run.
    inputs[0] = call("PySequence_Tuple", arguments[0])
    leave_if(inputs[0] == 0, 0)
    leave_if(call("PyTuple_Size", inputs[0]) != input_count, none)
    with v.each(0, input_count) as position:
        array = call("PyTuple_GetItem", inputs[0], position)
        leave_if(v.call(fits, pool, array, arrays + position * Array.WORDS, _READABLE) == 0, none)
        bases[position] = array.pointer()[_DATA]
        with v.when((position < Frame.MOST_OPEN) & (array.pointer(I32)[2 * _RANK] == 1)):
            frame[position + Frame.LENGTHS] = array.pointer()[_SHAPE].pointer()[0]
    with v.when(arguments[1] != none):
        given[0] = call("PySequence_Tuple", arguments[1])
        leave_if(given[0] == 0, 0)
        leave_if(call("PyTuple_Size", given[0]) != output_count, none)

    outputs[0] = call("PyList_New", output_count)
    leave_if(outputs[0] == 0, 0)
    with v.each(0, output_count) as position:
        wanted, output = arrays + (input_count + position) * Array.WORDS, v.local(none)
        with v.when(given[0] != 0):
            output[0] = call("PyTuple_GetItem", given[0], position)
        missing = output[0] == none
        with v.when(~missing):
            leave_if(v.call(fits, pool, output[0], wanted, _WRITABLE) == 0, none)
            call("Py_IncRef", output[0])
        with v.when(missing):
            kind = pool[ADDRESSES.index("ndarray")], wanted[Array.DESCRIPTOR]
            call("Py_IncRef", kind[1])
            output[0] = call(
                "PyArray_NewFromDescr", *kind, wanted[Array.RANK], wanted[Array.SHAPE], 0, 0, 0, 0
            )
            leave_if(output[0] == 0, 0)
        bases[input_count + position] = output[0].pointer()[_DATA]
        call("PyList_SetItem", outputs[0], position, output[0])

    frame[Frame.CONTROL], frame[Frame.CONTROL_OBJECT], frame[Frame.FAULT] = 0, arguments[2], 0
    with v.when(arguments[2] != none):
        view = v.local(*[0] * _BUFFER_WORDS)
        leave_if(truth(call("PyObject_GetBuffer", arguments[2], view, 0)), 0)
        frame[Frame.CONTROL] = view[0]
        call("PyBuffer_Release", view)
    releases = frame[Frame.KEEPS_GIL] == 0
    with v.when(releases):
        frame[Frame.THREAD_STATE] = call("PyEval_SaveThread")
    stopped = v.call(driver.run, frame)
    with v.when(releases):
        call("PyEval_RestoreThread", frame[Frame.THREAD_STATE])
    leave_if(stopped != 0, 0)
    with v.when(frame[Frame.FAULT] != 0):
        leave(call("PyObject_CallFunctionObjArgs", frame[Frame.REPORT], v.parameters[0], 0))
    leave(outputs[0])
