"""Makes a failing program smaller for as long as it still fails."""

import dataclasses

import tvm_ffi
from tvm import ir, s_tir, tirx

from tests.fuzz.typecheck import type_errors

NOTHING = tirx.Evaluate(0)


def shrink(program, fails, most_attempts=300):
    """`fails(program)` must be false for a program that has no meaning."""
    for arguments in program.inputs:
        if fails(smaller := dataclasses.replace(program, inputs=[arguments])):
            program = smaller
            break
    tried = set()
    while most_attempts > 0:
        for body in _smaller(program.func.body):
            if (key := tvm_ffi.structural_hash(body)) in tried or not _is_sound(program, body):
                continue
            tried.add(key)
            most_attempts -= 1
            if fails(smaller := dataclasses.replace(program, func=program.func.with_body(body))):
                program = smaller
                break
            if most_attempts <= 0:
                break
        else:
            break
    return program


def _is_sound(program, body):
    func = program.func.with_body(body)
    return not type_errors(body) and tirx.analysis.verify_well_formed(func, assert_mode=False)


def size(node):
    return len(_nodes(node))


def _nodes(root):
    """Statements and numbers, outermost first. Buffers' shapes and blocks' regions are left out."""
    found = []

    def visit(node):
        if isinstance(node, tirx.Stmt) or isinstance(node.ty, ir.PrimType):
            found.append(node)
            return tvm_ffi.WalkResult.ADVANCE
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(root, ((tirx.Stmt, ir.Expr), visit), order="pre")
    return found


def _replaced(root, old, new):
    def visit(node, mutator):
        return new if node.same_as(old) else mutator.default_mutate(node)

    return tvm_ffi.structural_mutate(root, (type(old), visit))


def _smaller(body):
    nodes = list({node.__chandle__(): node for node in _nodes(body)}.values())
    nodes.sort(key=lambda node: (not isinstance(node, tirx.Stmt), -size(node)))
    for node in nodes:
        for replacement in _simpler(node):
            yield _replaced(body, node, replacement)


def _simpler(node):
    match node:
        case tirx.SeqStmt():
            for k in range(len(node.seq)):
                rest = [s for n, s in enumerate(node.seq) if n != k]
                yield rest[0] if len(rest) == 1 else tirx.SeqStmt(rest)
        case tirx.IfThenElse():
            yield node.then_case
            if node.else_case is not None:
                yield node.else_case
                yield tirx.IfThenElse(node.condition, node.then_case, None)
        case tirx.For() if node.kind != tirx.ForKind.THREAD_BINDING:
            yield _replaced(node.body, node.loop_var, node.min)
        case s_tir.SBlockRealize():
            body = node.block.body
            for axis, value in zip(node.block.iter_vars, node.iter_values, strict=True):
                body = _replaced(body, axis.var, value)
            yield body
        case ir.Expr() if size(node) > 2:
            dtype = node.ty.dtype
            alike = [e for e in _nodes(node)[1:] if e.ty.dtype == dtype and size(e) > 1]
            if not isinstance(node, ir.TensorLoad):
                yield from sorted(alike, key=size, reverse=True)[:3]
            if dtype.lanes == 1:
                yield from (tirx.const(value, str(dtype)) for value in (0, 1))
