"""The parts of XLA's C interface that the handler uses, a word for each field. XLA only ever appends to them."""

from heedful._cpu.simd.memory import Longs
from heedful._cpu.simd.records import Record, record

# 0.3, the newest that jaxlib 0.10 accepts. XLA may drop a version after a year, so raise it with the oldest JAX.
VERSION = 0 | 3 << 32
METADATA = 1  # the kind of extension with which XLA asks for that version
RESOURCE_EXHAUSTED = 8


@record
class Frame(Record):
    size: int
    extension: int
    api: int
    context: int
    stage: int
    inputs_size: int
    inputs_extension: int
    input_count: int
    input_kinds: int
    inputs: Longs
    results_size: int
    results_extension: int
    result_count: int
    result_kinds: int
    results: Longs
    attributes_size: int
    attributes_extension: int
    attribute_count: int
    attribute_kinds: int
    attribute_names: int
    attributes: Longs
    future: int


@record
class Extension(Record):
    size: int
    kind: int  # in the low half
    next: int
    metadata: int


@record
class Metadata(Record):
    size: int
    version_size: int
    version_extension: int
    version: int


@record
class Buffer(Record):
    size: int
    extension: int
    dtype: int
    address: int


@record
class ArrayAttribute(Record):
    dtype: int
    count: int
    address: int


@record
class Api(Record):
    """Each function takes a pointer to its arguments, which follow their size and an extension. It returns an error."""

    size: int
    extension: int
    version_size: int
    version_extension: int
    version: int
    internal: int
    create_error: int  # message, code; returns the error
    error_message: int
    destroy_error: int  # error
    register_handler: int
    stream: int
    register_type: int
    user_data: int
    set_state: int
    get_state: int
    allocate: int
    free: int
    schedule: int  # context, function, argument
    thread_count: int
    create_future: int  # room for the future
    finish_future: int  # future
    fail_future: int  # future, error
