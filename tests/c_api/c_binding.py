"""The C interface through ctypes, with its prototypes read from the header."""

import ctypes as c
import re

import torch
from installed import BUILD, ROOT

HEADER = re.sub(r"/\*.*?\*/", "", (ROOT / "torchrig" / "c_api.h").read_text(), flags=re.S)
CONSTANTS = {name: int(value) for name, value in re.findall(r"TORCHRIG_(\w+) = (\d+)", HEADER)}
RECORD = CONSTANTS["RECORD"]
DTYPES = {
    getattr(torch, name.lower()): code
    for name, code in CONSTANTS.items()
    if isinstance(getattr(torch, name.lower(), None), torch.dtype)
}
NUMBERS = {
    "int32_t": c.c_int32,
    "torchrig_dtype": c.c_int32,
    "uint32_t": c.c_uint32,
    "int64_t": c.c_int64,
    "uint64_t": c.c_uint64,
    "size_t": c.c_size_t,
    "double": c.c_double,
}
# By the name of a function without its prefix, the type of each parameter by its name.
PROTOTYPES = {
    name: {p.split()[-1]: " ".join(p.split()[:-1]) for p in parameters.split(",")}
    for name, parameters in re.findall(r"torchrig_status torchrig_(\w+)\((.*?)\);", HEADER, re.S)
}
library = c.CDLL(str(BUILD / "torchrig" / "libtorchrig.so"))
library.torchrig_last_error.restype = c.c_char_p


def struct(**members):
    return type("Struct", (c.Structure,), {"_fields_": list(members.items())})


Sizes, Names = c.POINTER(c.c_int64), c.POINTER(c.c_char_p)
TensorInfo = struct(data=c.c_void_p, dtype=c.c_int32, ndim=c.c_int32, sizes=Sizes, strides=Sizes)
Values = c.POINTER(c.POINTER(struct(name=c.c_char_p, dtype=c.c_int32, ndim=c.c_int32, sizes=Sizes)))
Signature = struct(
    input_count=c.c_size_t, inputs=Values, output_count=c.c_size_t, outputs=Values, text=c.c_char_p
)
ModelInfo = struct(
    method_count=c.c_size_t,
    methods=Names,
    parameter_count=c.c_size_t,
    parameters=Names,
    buffer_count=c.c_size_t,
    buffers=Names,
)


class Failure(Exception):
    def __init__(self, status):
        super().__init__(library.torchrig_last_error().decode())
        self.status = next(n for n, v in CONSTANTS.items() if n.startswith("ERROR") and v == status)


class Handle:
    """Frees itself, and keeps the memory that it is on."""

    def __init__(self, kind, address, memory=None):
        self.kind, self._as_parameter_, self.memory = kind, c.c_void_p(address), memory

    def free(self):
        address, self._as_parameter_ = self._as_parameter_, c.c_void_p()
        call(f"{self.kind}_free", address)

    __del__ = free


def call(name, *arguments):
    def converted(kind, value):
        if kind in NUMBERS:
            return NUMBERS[kind](value)
        if kind == "const char*" and value is not None:
            return str(value).encode()
        if isinstance(value, list | tuple) and "int64_t" in kind:
            return (c.c_int64 * len(value))(*value)
        if isinstance(value, list):
            return (c.c_void_p * len(value))(*(item and item._as_parameter_ for item in value))
        return value

    pairs = zip(PROTOTYPES[name].values(), arguments, strict=True)
    if status := getattr(library, f"torchrig_{name}")(*(converted(*pair) for pair in pairs)):
        raise Failure(status)


def get(kind, name, *arguments):
    """What a function puts in its last argument."""
    result = kind()
    call(name, *arguments, c.byref(result))
    return result


def make(name, *arguments):
    kind = re.search(r"torchrig_(\w+)", list(PROTOTYPES[name].values())[-1])[1]
    address = get(c.c_void_p, name, *arguments).value
    return address and Handle(kind, address)


def view(tensor):
    data, dtype = c.c_void_p(tensor.data_ptr()), DTYPES[tensor.dtype]
    handle = make("tensor_from_memory", data, dtype, tensor.dim(), tensor.shape, tensor.stride())
    handle.memory = tensor
    return handle


def describe(handle):
    return get(c.POINTER(TensorInfo), "tensor_describe", handle).contents


def read(handle):
    info = describe(handle)
    dtype = next(dtype for dtype, code in DTYPES.items() if code == info.dtype)
    values = torch.empty(info.sizes[: info.ndim], dtype=dtype)
    call("tensor_copy", view(values), handle)
    return values


def load(path, options=None):
    return make("model_load", path, options)


def signature(model, method=None):
    return get(c.POINTER(Signature), "model_signature", model, method).contents


def as_handles(values):
    return [view(value) if torch.is_tensor(value) else value for value in values]


def infer(model, *inputs, method=None, flags=0):
    count, inputs = signature(model, method).output_count, as_handles(inputs)
    outputs = (c.c_void_p * count)()
    call("model_call", model, method, inputs, len(inputs), outputs, count, flags)
    return [address and Handle("tensor", address) for address in outputs]


def gradients(output, inputs, output_gradient=None, flags=0):
    found = (c.c_void_p * len(inputs))()
    call("gradients", output, *as_handles([output_gradient]), inputs, found, len(inputs), flags)
    return [Handle("tensor", address) for address in found]


def weights(model):
    info = get(c.POINTER(ModelInfo), "model_describe", model).contents
    names = info.parameters[: info.parameter_count] + info.buffers[: info.buffer_count]
    return {name.decode(): read(make("model_weight", model, name.decode())) for name in names}


def train_step(model, optimizer, x, y, loss="mse"):
    (output,) = infer(model, x, flags=RECORD)
    value = make("loss", loss, output, view(y))
    call("optimizer_zero_grad", optimizer)
    call("backward", [value], None, 1)
    call("optimizer_step", optimizer)
    return get(c.c_double, "tensor_item", value).value
