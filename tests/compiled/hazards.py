"""Finding where machine code overwrites an operand that Hopper's tensor cores may still be reading.

An `HGMMA` runs in the background, and may take its first operand from four registers. `gsb0` closes a group of them,
and `WARPGROUP.DEPBAR.LE` waits until at most so many groups are left.
"""

import re

BRANCH = re.compile(r"BRA\b.*\b0x([0-9a-f]+)")
_INSTRUCTION_BYTES = 16
_FROM_REGISTERS = re.compile(r"HGMMA\S+ R\d+, R(\d+)")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d+)")
_WRITE = re.compile(r"(?!\w*SETP|R2P|FCHK|HGMMA)(\S+) (?:U?P[T\d], )?R(\d+)")
_WIDTHS = {r"\.128|^LDSM.*\.4$": 4, r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$": 2}
_MOST_GROUPS = 32  # This ends the search in a loop that never waits.


def overwritten_operands(code):
    """`code` maps addresses to instructions. Every branch is followed both ways."""
    found, seen, ahead = set(), set(), [(0, (frozenset(),))]
    while ahead:
        at, groups = state = ahead.pop()
        if state in seen or at not in code:
            continue
        seen.add(state)
        if any(group & _written(code[at]) for group in groups):
            found.add(at)
        groups = _after(code[at], groups)
        ahead.append((at + _INSTRUCTION_BYTES, groups))
        if branch := BRANCH.match(code[at]):
            ahead.append((int(branch[1], 16), groups))
    return [code[at] for at in sorted(found)]


def _after(instruction, groups):
    """A group is the registers that it reads. The last one is still open."""
    *closed, latest = groups
    if wait := _WAIT.match(instruction):
        closed = closed[max(0, len(closed) - int(wait[1])) :]
    elif instruction.startswith("HGMMA"):
        if operand := _FROM_REGISTERS.match(instruction):
            latest |= {int(operand[1]) + offset for offset in range(4)}
        if "gsb0" in instruction:
            closed, latest = [*closed, latest][-_MOST_GROUPS:], frozenset()
    return *closed, latest


def _written(instruction):
    if not (write := _WRITE.match(instruction)):
        return set()
    width = next((count for pattern, count in _WIDTHS.items() if re.search(pattern, write[1])), 1)
    return set(range(int(write[2]), int(write[2]) + width))
