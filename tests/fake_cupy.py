"""A stand-in for the parts of CuPy that generated modules and the tests use, on host memory.

Put it in sys.modules as `cupy`, and let `tests.simulator.install` replace the launches. As in CuPy, an array is no
NumPy array and never turns into one by itself. There are two devices. `driver` stands in for `cuda.bindings.driver`.
"""

import ctypes
import itertools
import operator
import threading
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

DEVICE_COUNT = 2
transfers = []  # (direction, bytes) of every copy between the host and a device


class _State(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = []
        self.allocator = None


_state = _State()


class Device:
    def __init__(self, device=None):
        self.id = _state.device if device is None else int(device)
        if not 0 <= self.id < DEVICE_COUNT:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")

    def __enter__(self):
        self._outer, _state.device = _state.device, self.id
        return self

    def __exit__(self, *_):
        _state.device = self._outer

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def synchronize(self):
        pass


class Graph:
    """The work has run during the capture, so a graph has nothing left to do."""

    numbers = itertools.count(1)
    capturing = {}  # by stream

    def __init__(self):
        self.number = next(self.numbers)

    def launch(self, stream=None):
        pass


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)

    def __enter__(self):
        _state.streams.append(self)
        return self

    def __exit__(self, *_):
        _state.streams.pop()

    def begin_capture(self):
        Graph.capturing[self.ptr] = Graph()

    def end_capture(self):
        return Graph.capturing.pop(self.ptr)

    def is_capturing(self):
        return self.ptr in Graph.capturing

    def synchronize(self):
        pass


Stream.null = Stream(null=True)


class MemoryPointer:
    def __init__(self, ptr, device_id, owner):
        self.ptr, self.device_id, self.mem = ptr, device_id, owner

    def __add__(self, offset):
        return MemoryPointer(self.ptr + offset, self.device_id, self.mem)


def _unowned_memory(ptr, size, owner, device_id):
    """Arrays on it keep its owner alive."""
    span = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (ptr, False)}
    return np.asarray(SimpleNamespace(__array_interface__=span, owner=owner))


def _allocate(size):
    memory = np.full(size, 0xFF, np.uint8)
    return MemoryPointer(memory.ctypes.data, _state.device, memory)


def get_allocator():
    return _state.allocator or _allocate


@contextmanager
def using_allocator(allocator):
    outer, _state.allocator = _state.allocator, allocator
    try:
        yield
    finally:
        _state.allocator = outer


class _Allocations:
    """The address and bytes of each live allocation: all that a simulated kernel may touch."""

    def __init__(self):
        self.live = {}

    def add(self, host):
        owner = host if host.base is None else host.base
        if isinstance(owner, np.ndarray) and id(owner) not in self.live:
            start, stop = np.lib.array_utils.byte_bounds(host)
            self.live[id(owner)] = start, stop - start
            weakref.finalize(owner, self.live.pop, id(owner))

    def __iter__(self):
        return iter(self.live.copy().values())


allocations = _Allocations()


def _wrap(host, device):
    array = object.__new__(ndarray)
    array._host = np.asarray(host)
    allocations.add(array._host)
    array.data = MemoryPointer(array._host.ctypes.data, device, array._host)
    return array


def _unwrap(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value._host if isinstance(value, ndarray) else value


def _lifted(function):
    def call(*args, **kwargs):
        device = next((arg.data.device_id for arg in args if isinstance(arg, ndarray)), _state.device)
        result = function(*_unwrap(args), **kwargs)
        return _wrap(result, device) if isinstance(result, np.ndarray | np.generic) else result

    return call


class ndarray:
    __array_ufunc__ = None

    def __new__(cls, shape, dtype=float, memptr=None, strides=None):
        if memptr is None:
            return empty(shape, dtype)
        first = np.frombuffer((ctypes.c_char * np.dtype(dtype).itemsize).from_address(memptr.ptr), dtype)
        strides = strides or np.empty(shape, dtype).strides
        array = _wrap(np.lib.stride_tricks.as_strided(first, shape, strides), memptr.device_id)
        array.data = memptr
        return array

    device = property(lambda self: Device(self.data.device_id))

    def get(self):
        transfers.append(("to host", self._host.nbytes))
        return self._host.copy()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_function__(self, function, types, args, kwargs):
        return _lifted(function)(*args, **kwargs)

    def __setitem__(self, index, value):
        self._host[_unwrap(index)] = _unwrap(value)

    def __repr__(self):
        return f"cupy.{self._host!r}"


for _name in ["shape", "dtype", "strides", "ndim", "size", "nbytes", "itemsize", "flags", "T", "real", "imag"]:
    setattr(ndarray, _name, property(_lifted(operator.attrgetter(_name))))
for _name in ["astype", "conj", "copy", "fill", "item", "reshape", "sum", "tolist", "transpose", "view"]:
    setattr(ndarray, _name, _lifted(getattr(np.ndarray, _name)))
for _name in ["getitem", "len", "float", "complex", "index", "neg", "add", "radd", "sub", "mul", "rmul"]:
    setattr(ndarray, f"__{_name}__", _lifted(getattr(np.ndarray, f"__{_name}__")))


def empty(shape, dtype=float):
    """Aligned as CuPy's pool aligns, and full of NaN or -1."""
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    memory = get_allocator()(int(np.prod(shape)) * np.dtype(dtype).itemsize + 256).mem
    return _wrap(np.ndarray(shape, dtype, memory, -memory.ctypes.data % 256), _state.device)


def full(shape, value, dtype=None):
    array = empty(shape, dtype or np.result_type(value))
    array[...] = value
    return array


def zeros(shape, dtype=float):
    return full(shape, 0, dtype)


def ones(shape, dtype=float):
    return full(shape, 1, dtype)


def asarray(source, dtype=None):
    if isinstance(source, ndarray):
        if source.data.device_id == _state.device and dtype in (None, source.dtype):
            return source
        host = source._host
    else:
        host = np.asarray(source)
        transfers.append(("to device", host.nbytes))
    array = empty(host.shape, np.dtype(dtype or host.dtype).newbyteorder("="))
    array._host[...] = host
    return array


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)


def _host_alloc(size, flags):
    """Mapped host memory, which kernels may touch."""
    _pinned.append(empty(size, np.uint8))
    return _pinned[-1].data.ptr


_pinned = []
array = asarray
broadcast_to = _lifted(np.broadcast_to)
lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_lifted(np.lib.stride_tricks.as_strided)))
cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    nvtx=SimpleNamespace(RangePush=lambda name: None, RangePop=lambda: None),
    UnownedMemory=_unowned_memory,
    MemoryPointer=lambda memory, offset: MemoryPointer(memory.ctypes.data + offset, _state.device, memory),
    get_allocator=get_allocator,
    using_allocator=using_allocator,
    get_current_stream=lambda device_id=-1: _state.streams[-1] if _state.streams else Stream.null,
    runtime=SimpleNamespace(
        getDevice=lambda: _state.device, getDeviceCount=lambda: DEVICE_COUNT, hostAlloc=_host_alloc
    ),
)


def _capture_info(stream):
    graph = Graph.capturing[stream]
    return 0, 1, graph.number, graph, [], 0


def _retain_user_object(graph, token, count, flags):
    weakref.finalize(graph, *token)
    return (0,)


driver = SimpleNamespace(
    cuStreamGetCaptureInfo=_capture_info,
    cuUserObjectCreate=lambda pointer, destroy, *_: (0, (ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy), pointer)),
    cuGraphRetainUserObject=_retain_user_object,
    CUuserObject_flags=SimpleNamespace(CU_USER_OBJECT_NO_DESTRUCTOR_SYNC=1),
    CUuserObjectRetain_flags=SimpleNamespace(CU_GRAPH_USER_OBJECT_MOVE=1),
)
