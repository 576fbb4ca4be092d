"""Finds counters and best-so-far values that a loop keeps in plain variables and that decide its result.

A timer or a running mean for the log changes in the same way, so the value proves nothing. This follows
the data flow through the source of the `for` statement, and reports only variables that reach a known use.
"""

import ast
import dis
import linecache
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_CLOCK = "<clock>"
_CLOCK_FUNCTIONS = {"time", "monotonic", "perf_counter", "process_time", "now", "elapsed_time"}
_ARITHMETIC_FUNCTIONS = {"min", "max", "abs", "float", "int", "round", "pow", "exp", "sqrt", "cos"}
_SAVE_FUNCTIONS = {"save", "save_file", "save_model", "save_pretrained", "once"}
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


@dataclass(frozen=True)
class _Origin:
    """The value that a variable had at the end of the previous step."""

    name: str
    is_through_call: bool = False  # a function that may only log it


type _Origins = frozenset[_Origin]


def find_current_loop(frame: FrameType) -> ast.For | None:
    """Return the `for` statement whose iterator `frame` is advancing, if its source is available."""
    opcode_name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    if opcode_name not in ("FOR_ITER", "CACHE"):  # in Python 3.12, `f_lasti` points past the instruction
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    nodes: list[ast.AST] = [tree]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.For) and node.lineno <= frame.f_lineno <= (node.iter.end_lineno or 0):
            return node
        if getattr(node, "lineno", 0) <= frame.f_lineno <= getattr(node, "end_lineno", frame.f_lineno):
            nodes += ast.iter_child_nodes(node)
    return None


def find_carried_variables(loop: ast.For, variables: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables that carry a value between steps, each with a description of its use."""
    return _DataFlow(variables).analyze_loop(loop)


def find_names_outside_leader_branches(node: ast.AST) -> set[str]:
    """Return the variables and attributes in `node` that are not under a test of `is_leader`."""
    if isinstance(node, ast.If) and "is_leader" in ast.unparse(node.test):
        return set()
    names = {ast.unparse(node)} if isinstance(node, ast.Name | ast.Attribute) else set()
    return names.union(*map(find_names_outside_leader_branches, ast.iter_child_nodes(node)))


def _get_function_name(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", getattr(function, "id", "")))


def _is_optimizer_setting(target: ast.Subscript) -> bool:
    source = ast.unparse(target)
    return "param_groups" in source or source.endswith("['lr']")


def _get_names(origins: _Origins) -> set[str]:
    return {origin.name for origin in origins}


class _DataFlow:
    """Tracks which variables from the previous step each value in a loop body depends on."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._origins: dict[str, _Origins] = {}  # of the variables that this step has assigned
        self._guards: list[tuple[ast.expr, _Origins]] = []
        self._counters: set[str] = set()
        self._extremes: set[str] = set()  # best-so-far values
        self._uses: list[tuple[set[str], tuple[set[str], ...], str]] = []

    def analyze_loop(self, loop: ast.For) -> dict[str, str]:
        self._assign(loop.target, frozenset())
        match loop.target:
            case ast.Tuple(elts=[ast.Name(id=name), _]) if _get_function_name(loop.iter) == "enumerate":
                self._counters.add(name)
                del self._origins[name]
        self._visit_block(loop.body)
        carried: dict[str, str] = {}
        for names, relevant_kinds, use in self._uses:
            for name in sorted(names & set().union(*relevant_kinds)):
                final_names = _get_names(self._get_variable_origins(name))
                if name in final_names and _CLOCK not in final_names:
                    carried.setdefault(name, use)
        return carried

    def _get_variable_origins(self, name: str) -> _Origins:
        return self._origins.get(name, frozenset([_Origin(name)]))

    def _get_origins(self, node: ast.AST) -> _Origins:
        if isinstance(node, ast.Name):
            return self._get_variable_origins(node.id)
        origins = frozenset[_Origin]().union(*map(self._get_origins, ast.iter_child_nodes(node)))
        if not isinstance(node, ast.Call) or _get_function_name(node) in _ARITHMETIC_FUNCTIONS:
            return origins
        if _get_function_name(node) in _CLOCK_FUNCTIONS:
            return origins | {_Origin(_CLOCK)}
        return self._get_origins(node.func) | {_Origin(origin.name, True) for origin in origins}

    def _get_guard_origins(self) -> _Origins:
        return frozenset[_Origin]().union(*(origins for _, origins in self._guards))

    def _visit_block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._visit_statement(statement)

    def _visit_branches(self, *branches: list[ast.stmt]) -> None:
        before = self._origins
        results = []
        for branch in branches:
            self._origins = dict(before)
            self._visit_block(branch)
            results.append(self._origins)
        self._origins = {
            name: frozenset[_Origin]().union(*(result.get(name, {_Origin(name)}) for result in results))
            for name in set[str]().union(*results)
        }

    def _visit_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.If() | ast.While():
                self._guards.append((statement.test, self._get_origins(statement.test)))
                self._visit_branches(statement.body, statement.orelse)
                self._guards.pop()
            case ast.For():
                self._assign(statement.target, self._get_origins(statement.iter))
                self._visit_block(statement.body + statement.orelse)
            case ast.With():
                self._visit_block(statement.body)
            case ast.Try():
                self._visit_block(statement.body + statement.orelse + statement.finalbody)
            case ast.Match():
                self._visit_branches(*(case.body for case in statement.cases))
            case ast.Expr():
                self._record_calls(statement.value)
            case (
                ast.Assign(value=value)
                | ast.AnnAssign(value=ast.expr() as value)
                | ast.AugAssign(value=value)
            ):
                self._record_calls(value)
                origins = self._get_origins(statement if isinstance(statement, ast.AugAssign) else value)
                targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
                for target in targets:
                    is_step_number = getattr(value, "attr", "") == "number"
                    if isinstance(statement, ast.Assign) and isinstance(target, ast.Name) and is_step_number:
                        self._origins[target.id] = origins  # a step number is not a best-so-far value
                    else:
                        self._assign(target, origins, is_extreme=_get_function_name(value) in ("min", "max"))

    def _assign(self, target: ast.expr, origins: _Origins, *, is_extreme: bool = False) -> None:
        guarded_origins = origins | self._get_guard_origins()
        match target:
            case ast.Tuple() | ast.List():
                for element in target.elts:
                    self._assign(element, origins)
            case ast.Name(id=name):
                if name in _get_names(origins):
                    (self._extremes if is_extreme else self._counters).add(name)
                elif self._is_compared_in_guard(name):
                    self._extremes.add(name)
                self._origins[name] = guarded_origins
            case ast.Subscript() if _is_optimizer_setting(target):
                self._record_use(guarded_origins, "the optimizer's settings", self._counters, self._extremes)

    def _is_compared_in_guard(self, name: str) -> bool:
        return any(
            isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERINGS)
            for test, origins in self._guards
            if name in _get_names(origins)
            for node in ast.walk(test)
        )

    def _record_calls(self, expression: ast.expr) -> None:
        for call in (node for node in ast.walk(expression) if isinstance(node, ast.Call)):
            name = _get_function_name(call)
            guard_origins = self._get_guard_origins()
            receiver_type = type(self._variables.get(getattr(getattr(call.func, "value", None), "id", "")))
            arguments = [*call.args, *call.keywords]
            origins = guard_origins.union(*map(self._get_origins, arguments))
            if name == "backward":
                direct_origins = frozenset(origin for origin in origins if not origin.is_through_call)
                self._record_use(direct_origins, "the loss", self._counters)
            elif name == "step" and issubclass(receiver_type, Optimizer | LRScheduler):
                self._record_use(origins, f"{ast.unparse(call.func)}()", self._counters, self._extremes)
            elif name == "stop" and hasattr(receiver_type, "once"):
                self._record_use(origins, "job.stop()", self._counters, self._extremes)
            elif name == "requires_grad_":
                self._record_use(origins, "requires_grad_()", self._counters, self._extremes)
            elif name in _SAVE_FUNCTIONS:
                self._record_use(guard_origins, f"{ast.unparse(call.func)}()", self._extremes)

    def _record_use(self, origins: _Origins, use: str, *relevant_kinds: set[str]) -> None:
        """The sets in `relevant_kinds` are read after the whole loop has been visited."""
        self._uses.append((_get_names(origins), relevant_kinds, use))
