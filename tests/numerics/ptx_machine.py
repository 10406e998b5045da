"""Runs the PTX of the rounding kernel in NumPy, with all threads in step. It cannot show a race or a fault of ptxas.

It knows only instructions whose results PTX defines exactly, and refuses any other.
"""

import ctypes
import operator
import re

import numpy as np

_WARP = 32
_INTEGER = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b, "min": np.minimum, "max": np.maximum, "neg": operator.neg,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert, "mov": lambda a: a,
}  # fmt: skip
_FLOAT = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rcp": lambda a: np.float32(1) / a}


def instructions(ptx):
    """Each as (guard, opcode, operands), and the place of each label."""
    body = ptx[ptx.index(".entry") : ptx.index("$L__func_end")].split("{", 1)[1]
    body = re.sub(r"//.*|\.(loc|reg|pragma)\s.*", "", body)
    found, labels = [], {}
    for label, guard, opcode, rest in re.findall(r"(\$\w+):|(?:@(!?%\w+)\s+)?([a-z][\w.:]*)([^;]*);", body):
        if label:
            labels[label] = len(found)
        else:
            found.append((guard, opcode, [each.strip() for each in re.findall(r"\s*(\{.*?\}|[^,]+)", rest)]))
    return found, labels


def _dtype(name):
    return np.dtype(bool if name == "pred" else f"{dict(b='u', u='u', s='i', f='f')[name[0]]}{int(name[1:]) // 8}")


def _parts(operand):
    return operand.strip("{} ").replace(" ", "").split(",")


class Machine:
    def __init__(self, compiled, programs, arguments):
        """`arguments` are the tensors and integers that the kernel takes at run time."""
        self.code, self.labels = instructions(compiled.asm["ptx"])
        self.threads = programs * compiled.metadata.num_warps * _WARP
        program, thread = np.divmod(np.arange(self.threads, dtype=np.uint64), self.threads // programs)
        self.registers = {"%ctaid.x": program, "%tid.x": thread, "global_smem": np.zeros_like(thread)}
        self.shared = np.full((programs, compiled.metadata.shared), 0xAB, np.uint8)
        self.parameters = [each if isinstance(each, int) else each.data_ptr() for each in arguments]
        storages = [each.untyped_storage() for each in arguments if not isinstance(each, int)]
        self.memory = {each.data_ptr(): each.nbytes() for each in storages}

    def run(self):
        places = np.zeros(self.threads, int)
        while (place := places.min()) < len(self.code):
            guard, opcode, operands = self.code[place]
            self.active = places == place
            places[self.active] += 1
            if guard:
                self.active &= self.read(guard.lstrip("!"), "pred") != guard.startswith("!")
            if opcode in ("bra", "bra.uni", "ret"):
                places[self.active] = self.labels[operands[0]] if operands else len(self.code)
            else:
                with np.errstate(all="ignore"):
                    self.step(opcode, *operands)

    def read(self, operand, kind):
        bits = self.registers.get(operand)
        if bits is None:
            bits = np.full(self.threads, int(operand.replace("0f", "0x"), 0) % 2**64, np.uint64)
        return bits.astype(bool) if kind == "pred" else bits.astype(f"u{_dtype(kind).itemsize}").view(_dtype(kind))

    def write(self, register, values):
        bits = (values.view(np.uint32) if values.dtype == np.float32 else values).astype(np.uint64)
        self.registers[register] = np.where(self.active, bits, self.registers.get(register, np.uint64(0xBAD)))

    def step(self, opcode, target, *sources):
        name, *modes = opcode.split(".")
        kind = modes[-1]
        if name in ("bar", "shfl", "redux"):
            assert self.active.all(), f"Only some threads reach {opcode}."
        if name in ("ld", "st", "atom"):
            self.access(name, modes, target, *sources)
        elif name == "mov" and "{" in target:
            width = int(kind[1:]) // len(_parts(target))
            for number, part in enumerate(_parts(target)):
                self.write(part, self.read(sources[0], kind) >> (number * width))
        elif opcode != "bar.sync":
            self.write(target, self.compute(opcode, name, modes, kind, sources))

    def compute(self, opcode, name, modes, kind, sources):
        if opcode == "cvt.rzi.s32.f32":
            value = self.read(sources[0], kind)
            assert (np.abs(value) < 2**31).all(), "LLVM leaves this conversion undefined."
            return value.astype(np.int32)
        if name == "selp":
            return np.where(self.read(sources[2], "pred"), self.read(sources[0], kind), self.read(sources[1], kind))
        if opcode == "shfl.sync.bfly.b32" and sources[2:] == ("31", "-1"):
            return self.read(sources[0], kind)[np.arange(self.threads) ^ int(sources[1])]
        values = [self.read(each, kind) for each in sources]
        if name in _FLOAT and modes == ["rn", "f32"]:
            result = _FLOAT[name](*values)
            assert not np.isnan(result).any(), "A GPU's NaN is not the CPU's."
            return result
        if not re.search(r"\.(b?f\d+|sat|hi|cc)", opcode):
            if name == "redux" and (self.read(sources[1], "s32") == -1).all():
                reduce = {"add": np.add, "max": np.maximum}[modes[1]].reduce
                return reduce(values[0].reshape(-1, _WARP), axis=1, dtype=_dtype(kind)).repeat(_WARP)
            if name == "cvt" and len(modes) == 2:
                return values[0].astype(_dtype(modes[0]))
            if name == "setp" and len(modes) == 2:
                return getattr(operator, modes[0])(*values)
            if name in ("shl", "shr"):  # In NumPy as in PTX, a shift by the width or more leaves only the sign.
                amount = np.minimum(self.read(sources[1], "u32"), 64).astype(_dtype(kind))
                return values[0] << amount if name == "shl" else values[0] >> amount
            if name == "bfe" and kind[0] == "u":
                return (values[0] >> values[1]) & (2 ** int(sources[2]) - 1)
            if name == "popc":
                return np.unpackbits(values[0].view(np.uint8)).reshape(self.threads, -1).sum(1)
            if modes[0] == "wide":
                wide = f"{kind[0]}{2 * int(kind[1:])}"
                values = [each.astype(_dtype(wide)) for each in values[:2]] + [self.read(s, wide) for s in sources[2:]]
            if name in _INTEGER:
                return _INTEGER[name](*values)
        raise NotImplementedError(f"{opcode} may not give the same bits on a GPU.")

    def access(self, name, modes, first, second, third=None):
        place, data = (first, second) if name == "st" else (second, first)
        base, _, offset = place.strip("[] ").replace(" ", "").partition("+")
        space, kind = modes[0].split(":")[0], modes[-1]
        dtype = _dtype(kind)
        if space == "param":
            return self.write(data, self.read(str(self.parameters[int(base.rsplit("_", 1)[1])]), kind))
        for number, register in enumerate(_parts(data)):
            addresses = self.read(base, "s32" if space == "shared" else "s64").astype(np.int64)
            memory, cells = self.cells(space, (addresses + int(offset or 0) + number * dtype.itemsize), dtype)
            if name == "st":
                memory[cells] = self.read(register, kind)[self.active]
            elif name == "ld":
                values = np.zeros(self.threads, dtype)
                values[self.active] = memory[cells]
                self.write(register, values)
            else:
                {"add": np.add, "max": np.maximum}[modes[-2]].at(memory, cells, self.read(third, kind)[self.active])

    def cells(self, space, addresses, dtype):
        """An array, and where the active threads point in it."""
        addresses, size = addresses[self.active], dtype.itemsize
        assert not (addresses % size).any(), "An access is misaligned."
        if not len(addresses):
            return np.zeros(0, dtype), addresses
        if space == "shared":
            assert addresses.min() >= 0
            return self.shared.view(dtype), (self.registers["%ctaid.x"][self.active], addresses // size)
        for start, length in self.memory.items():
            if start <= addresses.min() and addresses.max() + size <= start + length:
                return np.frombuffer((ctypes.c_char * length).from_address(start), dtype), (addresses - start) // size
        raise AssertionError("An access is outside every tensor.")
