"""Compiles rules on system calls to a seccomp filter.

libseccomp would do this, but it is a system library that a plain install cannot count on.
"""

from __future__ import annotations

import ctypes
import errno
import struct
from collections.abc import Iterable
from typing import NamedTuple

from kernelexec_kernel.platforms.linux import syscalls

ALLOW = 0x7FFF0000
SUPERVISE = 0x7FC00000
_KILL = 0x80000000
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _AND, _JUMP_IF_EQUAL, _JUMP_IF_ABOVE, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_SET_FILTER = 1
_WITH_LISTENER = 8 | 32  # Once the listener has taken a call, only a fatal signal interrupts it.


def fail(code: int) -> int:
    return 0x50000 | code


class Argument(NamedTuple):
    """Holds when the low 32 bits of an argument, masked, equal `value`. The kernel reads no more of an int."""

    position: int
    value: int
    mask: int = 0xFFFFFFFF
    is_upper_half: bool = False
    """This tests the other 32 bits instead, which a pointer has too."""


class CallRule(NamedTuple):
    call: str
    action: int
    conditions: tuple[Argument, ...] = ()


def install(rules: list[CallRule]) -> int | None:
    """Installs a filter, whose first matching rule decides.

    Returns the descriptor on which any supervised calls wait.
    """
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in _compile(rules))
    instructions = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(instructions))
    supervised = any(rule.action == SUPERVISE for rule in rules)
    listener = syscalls.call("seccomp", _SET_FILTER, _WITH_LISTENER * supervised, program)
    return listener if supervised else None


def _compile(rules: list[CallRule]) -> Iterable[tuple[int, int, int, int]]:
    # Another architecture's calls, such as 32-bit ones, have other numbers and would slip past.
    yield _LOAD, 0, 0, _ARCHITECTURE_AT
    yield _JUMP_IF_EQUAL, 1, 0, _ARCHITECTURES[syscalls.MACHINE]
    yield _RETURN, 0, 0, _KILL
    yield _LOAD, 0, 0, _NUMBER_AT
    yield _JUMP_IF_ABOVE, 0, 1, syscalls.HIGHEST_REVIEWED
    yield _RETURN, 0, 0, fail(errno.ENOSYS)
    for rule in rules:
        number = syscalls.number(rule.call)
        if number is None:
            continue
        remaining = len(rule.conditions)
        yield _JUMP_IF_EQUAL, 0, 3 * remaining + 1 + bool(remaining), number
        for condition in rule.conditions:
            remaining -= 1
            yield _LOAD, 0, 0, _ARGUMENTS_AT + 8 * condition.position + (4 if condition.is_upper_half else 0)
            yield _AND, 0, 0, condition.mask
            yield _JUMP_IF_EQUAL, 0, 3 * remaining + 1, condition.value
        yield _RETURN, 0, 0, rule.action
        if rule.conditions:
            yield _LOAD, 0, 0, _NUMBER_AT
    yield _RETURN, 0, 0, ALLOW
