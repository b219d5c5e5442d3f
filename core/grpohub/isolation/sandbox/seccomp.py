"""The sandbox's seccomp filter, as the BPF program that bubblewrap loads."""

import errno
import struct

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
"""The kernel's AUDIT_ARCH value for each `platform.machine()`."""

DENIED = {
    # These reach into another process of the jail.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "perf_event_open": (298, 241),
    # These hold memory that the limit on address space does not count.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    # With a low priority, code could wait for a core for ever, which the time limit leaves out.
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    # The kernel's keyrings outlast the jail.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}
"""Each system call's number, in the order of `ARCHITECTURES`."""
PRLIMIT = (302, 261)
"""Denied for process 1, which a lower limit would crash."""

_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_FIRST_ARGUMENT_OFFSET = 16
_FIRST_X32_CALL = 0x40000000
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000 | errno.EPERM


def seccomp_filter(machine: str) -> bytes:
    """A filter that fails the calls in `DENIED`, and all calls of another ABI, with EPERM."""
    column = list(ARCHITECTURES).index(machine)
    fail = _instruction(_RETURN, _FAIL)
    program = [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_JUMP_IF_EQUAL, ARCHITECTURES[machine], skip_if_true=1),
        fail,
        _instruction(_LOAD, _NUMBER_OFFSET),
        _instruction(_JUMP_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_false=1),
        fail,
    ]
    for numbers in DENIED.values():
        program += [_instruction(_JUMP_IF_EQUAL, numbers[column], skip_if_false=1), fail]
    program += [
        _instruction(_JUMP_IF_EQUAL, PRLIMIT[column], skip_if_false=3),
        _instruction(_LOAD, _FIRST_ARGUMENT_OFFSET),
        _instruction(_JUMP_IF_EQUAL, 1, skip_if_false=1),
        fail,
    ]
    return b"".join([*program, _instruction(_RETURN, _ALLOW)])


def _instruction(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)
