"""Translates PTX into the instructions of machine.h, and refuses whatever it does not know."""

import itertools
import re
from typing import NamedTuple

SPECIAL_REGISTERS = ["%tid.x", "%ctaid.x", "%ntid.x", "%nctaid.x", "%laneid", "arguments", "_"]
"""The first registers of every kernel, as in machine.h."""

_FUNCTION = re.compile(
    r"^(?:\.\w+ )*?\.(entry|func)\s+(?:\(([^)]*)\))?\s*(\w+)\s*\(([^)]*)\)[^;{]*\{(.*?)^\}",
    re.DOTALL | re.MULTILINE,
)
_STATEMENT = re.compile(r"(?:([$\w]+):)|(?:@(!?)(%?\w+)\s+)?([.\w:]+)\s*([^;]*);")
_ARRAY = re.compile(r"\.align (\d+) \.b8 (\w+)\[(\d+)\]")
_HINTS = re.compile(r"\.(uni|nc)\b")  # they change no result


class UnknownPtx(Exception):
    pass


class Instruction(NamedTuple):
    name: str
    operands: list[int]
    """A register's number, or the complement of a constant's."""
    offset: int | str
    """Added to an address. For a branch, its target."""
    guard: int | None
    negated: bool


class Function(NamedTuple):
    results: list[str]
    parameters: list[str]
    body: str


def _names(declarations):
    return re.findall(r"(\w+)\s*(?:,|$)", declarations or "")


def _number(text):
    return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0) % 2**64


class Kernel:
    """With the functions that it calls inlined."""

    def __init__(self, name, parameters, body, functions):
        if "," in parameters or not (argument := _ARRAY.search(parameters)):
            raise UnknownPtx(f"{name} must take one struct")
        self.name, self.argument_bytes, self.shared_bytes = name, int(argument[3]), 0
        self.registers = {register: i for i, register in enumerate(SPECIAL_REGISTERS)}
        self.constants, self.code = {}, []
        self._symbols = {argument[2]: self.registers["arguments"]}
        self._functions, self._labels, self._calls = functions, {}, itertools.count(1)
        self._add_body(body, "")
        self.code = [
            each._replace(offset=self._labels[each.offset]) if each.name == "bra" else each
            for each in self.code
        ]

    def _add_body(self, body, scope):
        """`scope` keeps the registers and labels of one call apart from all others."""
        for label, negated, guard, name, text in _STATEMENT.findall(body):
            name = _HINTS.sub("", name)
            if label:
                self._labels[scope + label] = len(self.code)
            elif name == ".shared":
                self._reserve_shared(*_ARRAY.search(text).groups())
            elif name == "call" and not guard:
                self._inline(text, scope)
            elif name not in (".reg", ".param", ".pragma"):
                guard = self._operand(guard, scope) if guard else None
                self.code.append(
                    Instruction(*self._decode(name, text, scope), guard, bool(negated))
                )

    def _reserve_shared(self, alignment, name, size):
        start = self.shared_bytes + -self.shared_bytes % int(alignment)
        self._symbols[name], self.shared_bytes = self._constant(start), start + int(size)

    def _inline(self, text, scope):
        results, name, arguments = re.fullmatch(
            r"(\(.*?\))?,?\s*(\w+),\s*\((.*)\)\s*", text, re.S
        ).groups()
        if name not in self._functions:
            raise UnknownPtx(f"a call of {name}")
        function, inner = self._functions[name], f"{next(self._calls)}/"

        def move(targets, target_scope, sources, source_scope):
            for target, source in zip(targets, sources, strict=True):
                operands = [
                    self._operand(target, target_scope),
                    self._operand(source, source_scope),
                ]
                self.code.append(Instruction("mov.b64", operands, 0, None, False))

        move(function.parameters, inner, _names(arguments), scope)
        self._add_body(function.body, inner)
        self._labels[inner + "return"] = len(self.code)
        move(_names((results or "").strip("()")), scope, function.results, inner)

    def _decode(self, name, text, scope):
        if name == "bra":
            return name, [], scope + text
        if name == "ret" and scope:
            return "bra", [], scope + "return"
        offset = 0
        if address := re.search(r"\[([^\]+]+)(?:\+(-?\d+))?\]", text):
            base, offset = address[1], int(address[2] or 0)
            if ".param" in name and not base.startswith("%") and base not in self._symbols:
                # What a call passes lies in a register.
                name = "mov.b64" if offset == 0 and ".v" not in name else f"{name} in a call"
                text = text.replace(address[0], base)
            else:  # the address comes first, for loads too
                text = f"{base}, {text.replace(address[0], '')}"
        elif name.startswith("mov") and "{" in text:
            name = name.replace("mov", "split" if text.startswith("{") else "join")
            name += f".v{text.count(',')}"
        if name.startswith("shfl") and "|" not in text:
            text = text.replace(",", "|_,", 1)
        return name, [self._operand(x, scope) for x in re.findall(r"[^\s,{}|]+", text)], offset

    def _operand(self, text, scope):
        if text in self._symbols:
            return self._symbols[text]
        if text[0] in "-0123456789":
            return self._constant(_number(text))
        if text in SPECIAL_REGISTERS:
            return self.registers[text]
        # A thread's other coordinates, clocks, variables of the module and negated predicates
        if not re.fullmatch(r"%[a-z]{1,2}\d+|%temp|(?!_Z)\w+", text):
            raise UnknownPtx(f"the operand {text}")
        return self.registers.setdefault(scope + text, len(self.registers))

    def _constant(self, value):
        return ~self.constants.setdefault(value, len(self.constants))


def kernels_of(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    if variable := re.search(r"^(\.\w+ )*\.(global|const|shared)\b.*", ptx, re.MULTILINE):
        raise UnknownPtx(f"the variable {variable[0]}")
    found = _FUNCTION.findall(ptx)
    functions = {
        name: Function(_names(results), _names(parameters), body)
        for kind, results, name, parameters, body in found
        if kind == "func"
    }
    return [Kernel(*rest, functions) for kind, _, *rest in found if kind == "entry"]
