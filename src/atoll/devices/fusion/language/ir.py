"""LLVM IR, written straight as text. A model has some 100,000 instructions, so each must cost very little.

Nothing is checked here: LLVM's parser and verifier do that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

VOID, ADDRESS = "void", "ptr"
_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 99}'


class Term:
    """An instruction's result, an argument or a constant. It prints as an operand, with its type."""

    __slots__ = ("name", "type")

    def __init__(self, kind: str, name: str) -> None:
        self.type, self.name = kind, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Block:
    __slots__ = ("ended", "lines", "name")

    def __init__(self, name: str) -> None:
        self.name, self.lines, self.ended = name, list[str](), False


class Module:
    def __init__(self) -> None:
        self.globals: dict[str, Function | str] = {}  # By name: functions, and the text of anything else.

    def __str__(self) -> str:
        return "\n".join(map(str, self.globals.values()))


class Function:
    """Instructions are added at the end of `block`."""

    def __init__(self, module: Module, name: str, result: str, parameters: Sequence[str]) -> None:
        assert name not in module.globals, name
        module.globals[name] = self
        self.module, self.result, self.address = module, result, Term(ADDRESS, f'@"{name}"')
        self.arguments = [Term(kind, f"%a{number}") for number, kind in enumerate(parameters)]
        self.linkage, self.attributes = "", ""  # What stands before its result, and after its parameters.
        self.length = 0  # In instructions.
        self._blocks: list[Block] = []
        self._phis: dict[Term, tuple[Block, int]] = {}
        self.block = self.new_block()

    def __str__(self) -> str:
        head = f"define {self.linkage} {self.result} {self.address.name}({listed(self.arguments)})"
        blocks = ("\n  ".join([f"{block.name}:", *block.lines]) for block in self._blocks)
        return "\n".join([f"{head} {self.attributes} {{", *blocks, "}"])

    def new_block(self) -> Block:
        self._blocks.append(block := Block(f"b{len(self._blocks)}"))
        return block

    def compute(self, kind: str, instruction: str) -> Term:
        """An instruction with a result of this type."""
        self.length += 1
        if kind is VOID:
            self.block.lines.append(instruction)
            return _NOTHING
        name = f"%v{self.length}"
        self.block.lines.append(f"{name} = {instruction}")
        return Term(kind, name)

    def convert(self, operation: str, term: Term, kind: str) -> Term:
        if term.type == kind:
            return term
        return self.compute(kind, f"{operation} {term.type} {term.name} to {kind}")

    def call(self, result: str, callee: str, arguments: Iterable[Term]) -> Term:
        return self.compute(result, f"call {result} {callee}({listed(arguments)})")

    def call_named(self, result: str, name: str, arguments: Sequence[Term]) -> Term:
        """Call a function that the module has, or else declare one of LLVM's own."""
        if name not in self.module.globals:
            self.module.globals[name] = f'declare {result} @"{name}"({", ".join(a.type for a in arguments)})'
        return self.call(result, f'@"{name}"', arguments)

    def assembly(self, text: str, constraints: str, arguments: Sequence[Term], result: str = VOID) -> Term:
        """One with no result is volatile."""
        effects = "sideeffect " if result is VOID else ""
        return self.call(result, f'asm {effects}"{text}", "{constraints}"', arguments)

    def allocate(self, kind: str, count: int) -> Term:
        """Room on the stack, which is taken once however often this place is reached."""
        slot = self.compute(ADDRESS, f"alloca {kind}, i32 {count}")
        self._blocks[0].lines.insert(0, self.block.lines.pop())
        return slot

    def phi(self, first: Term, source: Block) -> Term:
        """A value that is `first` if this block is entered from `source`. `also` adds another way in."""
        result = self.compute(first.type, f"phi {first.type} [{first.name}, %{source.name}]")
        self._phis[result] = self.block, len(self.block.lines) - 1
        return result

    def also(self, phi: Term, value: Term, source: Block) -> None:
        block, line = self._phis[phi]
        block.lines[line] += f", [{value.name}, %{source.name}]"

    def end(self, instruction: str) -> None:
        assert not self.block.ended
        self.compute(VOID, instruction)
        self.block.ended = True

    def jump(self, target: Block) -> None:
        self.end(f"br label %{target.name}")

    def branch(self, condition: Term, then: Block, otherwise: Block, rarely: bool = False) -> None:
        self.end(f"br {condition}, label %{then.name}, label %{otherwise.name}{_UNLIKELY * rarely}")

    @contextmanager
    def when(self, condition: Term, rarely: bool = False) -> Iterator[None]:
        inside, after = self.new_block(), self.new_block()
        self.branch(condition, inside, after, rarely)
        self.block = inside
        yield
        if not self.block.ended:
            self.jump(after)
        self.block = after


_NOTHING = Term(VOID, "")


def listed(terms: Iterable[Term]) -> str:
    return ", ".join([f"{term.type} {term.name}" for term in terms])
