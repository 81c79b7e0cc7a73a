"""A small native interpreter that runs a plan's loops, so that a step's launches cost no Python.

It works on a *frame* of int64 words, and an instruction is an operation and four operands, which mostly number words.
It never calls Python. Where it needs that, and every few milliseconds so that signal handlers run, it returns, and the
caller resumes it with the same frame.

    add, min, lt, ... (to, a, b)      select (to, condition, a, b)       load (to, address)
    jump_unless (condition, target)   ask (request)                      stop ()
    launch (request, record, work)    `record` numbers a word with a function, which gets the address of the next word.
                                      It is a request if the word is 0, or the function gives an error.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from ..cpu.compiler import lasting_library

POSITION, LAUNCHES, WORK, FIRST_FREE_WORD = range(4)  # the next instruction; and the launches so far, and their work
STOPPED, PAUSED = -1, -2  # what the machine returns, unless it is a request
INSTRUCTION_WORDS = 5
JUMP_WORK = 16

COMPARISONS = {"lt": "slt", "le": "sle", "gt": "sgt", "ge": "sge", "eq": "eq", "ne": "ne"}
ARITHMETIC = {
    **{name: f"{name} i64 %x, %y" for name in ("add", "sub", "mul", "and", "or")},
    **{name: f"call i64 @llvm.s{name}.i64(i64 %x, i64 %y)" for name in ("min", "max")},
    "floordiv": "call i64 @floordiv(i64 %x, i64 %y)",  # by a positive number
    "select": "call i64 @choose(i64 %x, i64 %y, i64 %z)",
    "load": "call i64 @fetch(i64 %x)",
}
OPERATIONS = ("stop", "ask", "launch", "jump_unless", *ARITHMETIC, *COMPARISONS)

HELPERS = """
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

define internal i64 @word(ptr %words, i64 %number) nounwind alwaysinline {
  %at = getelementptr i64, ptr %words, i64 %number
  %value = load i64, ptr %at
  ret i64 %value
}
define internal void @set(ptr %words, i64 %number, i64 %value) nounwind alwaysinline {
  %at = getelementptr i64, ptr %words, i64 %number
  store i64 %value, ptr %at
  ret void
}
define internal i64 @fetch(i64 %address) nounwind alwaysinline {
  %at = inttoptr i64 %address to ptr
  %value = load i64, ptr %at
  ret i64 %value
}
define internal i64 @choose(i64 %condition, i64 %then, i64 %otherwise) nounwind alwaysinline {
  %holds = icmp ne i64 %condition, 0
  %value = select i1 %holds, i64 %then, i64 %otherwise
  ret i64 %value
}
define internal i64 @floordiv(i64 %a, i64 %b) nounwind alwaysinline {
  %quotient = sdiv i64 %a, %b
  %rest = srem i64 %a, %b
  %borrow = ashr i64 %rest, 63
  %value = add i64 %quotient, %borrow
  ret i64 %value
}
"""

MACHINE = """
define i64 @resume(ptr %code, ptr %frame, i64 %allowance) nounwind {{
entry:
  br label %next
next:
  %left = phi i64 [%allowance, %entry], [%left, %done], [%remaining, %charge]
  %position = call i64 @word(ptr %frame, i64 {position})
  %instruction = getelementptr [{width} x i64], ptr %code, i64 %position
  %following = add i64 %position, 1
  call void @set(ptr %frame, i64 {position}, i64 %following)
  %operation = call i64 @word(ptr %instruction, i64 0)
  %a = call i64 @word(ptr %instruction, i64 1)
  %b = call i64 @word(ptr %instruction, i64 2)
  %c = call i64 @word(ptr %instruction, i64 3)
  %d = call i64 @word(ptr %instruction, i64 4)
  switch i64 %operation, label %compute [
    i64 0, label %stop  i64 1, label %ask  i64 2, label %launch  i64 3, label %test]
stop:
  ret i64 {stopped}
ask:
  ret i64 %a
launch:
  %record = getelementptr i64, ptr %frame, i64 %b
  %function = load ptr, ptr %record
  %is_unprepared = icmp eq ptr %function, null
  br i1 %is_unprepared, label %ask, label %call
call:
  %words = getelementptr i64, ptr %record, i64 1
  %status = call i32 %function(ptr %words)
  %has_failed = icmp ne i32 %status, 0
  br i1 %has_failed, label %ask, label %count
count:
  %before = call i64 @word(ptr %frame, i64 {launches})
  %after = add i64 %before, 1
  call void @set(ptr %frame, i64 {launches}, i64 %after)
  %earlier = call i64 @word(ptr %frame, i64 {work})
  %total = add i64 %earlier, %c
  call void @set(ptr %frame, i64 {work}, i64 %total)
  br label %charge
test:
  %condition = call i64 @word(ptr %frame, i64 %a)
  %target = call i64 @choose(i64 %condition, i64 %following, i64 %b)
  call void @set(ptr %frame, i64 {position}, i64 %target)
  br label %charge
charge:
  %work = phi i64 [%c, %count], [{jump_work}, %test]
  %remaining = sub i64 %left, %work
  %goes_on = icmp sgt i64 %remaining, 0
  br i1 %goes_on, label %next, label %pause
pause:
  ret i64 {paused}
compute:
  %x = call i64 @word(ptr %frame, i64 %b)
  %y = call i64 @word(ptr %frame, i64 %c)
  %z = call i64 @word(ptr %frame, i64 %d)
  switch i64 %operation, label %stop [{cases}]
{blocks}
done:
  %result = phi i64 {results}
  call void @set(ptr %frame, i64 %a, i64 %result)
  br label %next
}}
"""


def machine_module() -> str:
    lines = {name: f"%{name}.value = {text}" for name, text in ARITHMETIC.items()}
    for name, predicate in COMPARISONS.items():
        lines[name] = f"%{name}.bit = icmp {predicate} i64 %x, %y\n  %{name}.value = zext i1 %{name}.bit to i64"
    return HELPERS + MACHINE.format(
        position=POSITION,
        launches=LAUNCHES,
        work=WORK,
        width=INSTRUCTION_WORDS,
        stopped=STOPPED,
        paused=PAUSED,
        jump_work=JUMP_WORK,
        cases=" ".join(f"i64 {OPERATIONS.index(name)}, label %{name}" for name in lines),
        blocks="\n".join(f"{name}:\n  {line}\n  br label %done" for name, line in lines.items()),
        results=", ".join(f"[%{name}.value, %{name}]" for name in lines),
    )


@functools.cache
def loop_machine() -> Callable[[int, int, int], int]:
    """Takes the addresses of the code and the frame, and the work after which it pauses. It releases the GIL."""
    entry = lasting_library(machine_module()).address("resume")
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(entry)
