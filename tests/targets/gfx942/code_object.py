"""An hsaco: the ELF file that HIP loads, with one kernel in it."""

import io
import re
import shutil
import struct
import subprocess
from functools import cache, cached_property

import msgpack
from elftools.elf.elffile import ELFFile

_MACHINES = {0x4C: "gfx942", 0x44: "gfx1103"}  # the low byte of the ELF flags
_LINE = re.compile(r"^\t(.+?) *// ([0-9A-F]+):", re.MULTILINE)


@cache
def objdump():
    for name in [*(f"llvm-objdump-{version}" for version in range(19, 30)), "llvm-objdump"]:
        if shutil.which(name):
            said = subprocess.check_output([name, "--version"], text=True)
            if int(re.search(r"version (\d+)", said)[1]) >= 19:
                return name
    raise FileNotFoundError("the emulator needs llvm-objdump 19 or newer: apt install llvm-19")


class CodeObject:
    def __init__(self, image):
        self.image = image
        elf = ELFFile(io.BytesIO(image))
        self.architecture = _MACHINES.get(elf["e_flags"] & 0xFF)
        (note,) = elf.get_section_by_name(".note").iter_notes()
        (kernel,) = msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]
        self.metadata = {key.lstrip("."): value for key, value in kernel.items()}
        self.name = self.metadata["name"]

        # The kernel descriptor, which tells the hardware how to start a wave.
        (symbol,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(self.metadata["symbol"])
        (offset,) = elf.address_offsets(symbol["st_value"])
        fields = struct.unpack_from("<II8xq20xIIIH", image, offset)
        self.lds_bytes, self.scratch_bytes, entry, rsrc3, rsrc1, rsrc2, self.user_sgprs = fields
        self.entry = symbol["st_value"] + entry
        self.registers = 8 * (1 + (rsrc1 & 63))
        self.first_accumulator = 4 * (1 + (rsrc3 & 63))
        self.float_mode = rsrc1 >> 12 & 0xFF
        self.first_system_sgpr = rsrc2 >> 1 & 31
        self.group_ids = rsrc2 >> 7 & 7

    @cached_property
    def listing(self):
        """The text of each instruction, by its address."""
        command = [objdump(), f"--disassemble-symbols={self.name}", "-"]
        text = subprocess.check_output(command, input=self.image).decode()
        return {int(address, 16): line for line, address in _LINE.findall(text)}
