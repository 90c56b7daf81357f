"""What `device_threads.launch` is given. It is apart so that a process with one device need import no more."""

from hlow.llvm.structs import Field, Struct


class Launch(Struct):
    settings = Field()
    addresses = Field()  # for each device, those of its inputs and then of its outputs
    input_count = Field()
    output_count = Field()
    arenas = Field()  # one after another
    clique = Field()
