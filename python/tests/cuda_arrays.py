"""Arrays in a GPU's memory, made with the driver alone: the stand-in under ./dev, and otherwise the real one."""

import ctypes
import functools
import os
import threading
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p

import numpy as np

ON_STAND_IN = "COFAB_TEST_BUILD" in os.environ


@functools.cache
def driver():
    folder = f"{os.environ['COFAB_TEST_BUILD']}/tests/gpu/" if ON_STAND_IN else ""
    loaded, context = ctypes.CDLL(f"{folder}libcuda.so.1"), c_void_p()
    assert loaded.cuInit(0) == loaded.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert loaded.cuCtxPushCurrent_v2(context) == 0
    return loaded


def call(name, *arguments):
    assert getattr(driver(), name)(*arguments) == 0


def make_stream():
    made = c_void_p()
    call("cuStreamCreateWithPriority", byref(made), 1, 0)
    return made.value


def copy(to, source, size):
    stream = c_void_p(make_stream())
    call("cuMemcpyAsync", c_void_p(to), c_void_p(source), c_size_t(size), stream)
    call("cuStreamSynchronize", stream)
    call("cuStreamDestroy_v2", stream)


def address_of(array):
    return array.__cuda_array_interface__["data"][0]


def values_of(array):
    found = np.empty(array.__cuda_array_interface__["shape"], np.uint8)
    copy(found.ctypes.data, address_of(array), found.size)
    return found


def fill(array, value, stream):
    """Queues it, as a kernel would be."""
    size = c_size_t(array.__cuda_array_interface__["shape"][0])
    call("cuMemsetD8Async", c_void_p(address_of(array)), value, size, c_void_p(stream))


@contextmanager
def long_kernel(stream):
    """Holds the stream up until the block ends, or the event that it gives is set."""
    finished = threading.Event()
    kernel = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: finished.wait())
    call("cuLaunchHostFunc", c_void_p(stream), kernel, None)
    try:
        yield finished
    finally:
        finished.set()
        call("cuStreamSynchronize", c_void_p(stream))


class Array:
    """Has only the CUDA array interface, as Numba's do."""

    def __init__(self, values, **interface):
        self.address = c_void_p()
        call("cuMemAlloc_v2", byref(self.address), c_size_t(values.nbytes))
        copy(self.address.value, values.ctypes.data, values.nbytes)
        given = {"shape": values.shape, "typestr": "|u1", "data": (self.address.value, False), "version": 3}
        self.__cuda_array_interface__ = given | interface


class DLPackArray(Array):
    """Has DLPack too, as CuPy's and JAX's do. Its capsule is NumPy's, with the address and the device changed."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **_):
        capsule = np.empty(self.__cuda_array_interface__["shape"], np.uint8).__dlpack__()
        find = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        tensor = find(capsule, b"dltensor")
        c_void_p.from_address(tensor).value = self.address.value
        ctypes.c_int.from_address(tensor + ctypes.sizeof(c_void_p)).value = 2
        return capsule
