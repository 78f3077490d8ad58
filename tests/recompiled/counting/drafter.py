from ngramd.daemon.drafters.interface import Drafter, options_layout
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import address_of, struct_at, words
from ngramd.shm.native.structs import Struct, struct

OPTIONS = options_layout("counting")


@struct
class State(Struct):
    stride: int


@kernel
def open_request(request, options):
    struct_at(State, address_of(request.own)).stride = struct_at(OPTIONS, options).stride
    return True


@kernel
def draft(request, turn, reply):
    history, stride = request.history, struct_at(State, address_of(request.own)).stride
    length = turn.k if history.length else 0
    for index in range(length):
        reply.tokens[index] = words(history.span)[history.length - 1] + (index + 1) * stride
    return length


DRAFTER = Drafter(State, open_request, draft)
