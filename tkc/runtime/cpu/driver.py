"""The native code that runs a routine's blocks: on the calling thread, on tkc's threads, or on an OpenMP team.

Every thread computes in IEEE's default floating-point mode, and gets its own mode back afterwards.
"""

from __future__ import annotations

from .host import Processor

CPU_TABLE_HEADER = 3  # words before the arguments: the number of blocks, then `run_blocks` and the pool for the driver
CANCELLED_WORD = 2  # in a routine's table

# `default_mode` gives the mode that it replaced, and `relax` is the hint that a thread is spinning.
X86_PRIMITIVES = """
define internal i64 @default_mode() nounwind {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %old = load i32, ptr %slot
  %flags = and i32 %old, 63
  %new = or i32 %flags, 8064  ; nearest, nothing flushed, no traps; changing the sticky flags would be slow
  store i32 %new, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  %mode = zext i32 %old to i64
  ret i64 %mode
}
define internal void @restore_mode(i64 %mode) nounwind {
  %slot = alloca i32
  %old = trunc i64 %mode to i32
  store i32 %old, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
define internal void @relax() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
declare void @llvm.x86.sse2.pause()
"""

ARM_PRIMITIVES = """
define internal i64 @default_mode() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 0)
  ret i64 %mode
}
define internal void @restore_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
define internal void @relax() nounwind {
  call void @llvm.aarch64.isb(i32 15)  ; on most cores `yield` takes no time at all
  ret void
}
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
declare void @llvm.aarch64.isb(i32)
"""

PORTABLE_PRIMITIVES = """
define internal i64 @default_mode() nounwind {
  %old = call i32 @llvm.get.rounding()
  call void @llvm.set.rounding(i32 1)
  %mode = zext i32 %old to i64
  ret i64 %mode
}
define internal void @restore_mode(i64 %mode) nounwind {
  %old = trunc i64 %mode to i32
  call void @llvm.set.rounding(i32 %old)
  ret void
}
define internal void @relax() nounwind {
  ret void
}
declare i32 @llvm.get.rounding()
declare void @llvm.set.rounding(i32)
"""

# `%pool` and `%worker` are the structures of thread_pool.py. A routine's table starts at a launch's `blocks`.
DRIVER_TYPES = """
%launch = type { ptr, i64, i64, i64, ptr, i64 }  ; pool, threads, interruptible, blocks, run_blocks, cancelled
%pool = type { i64, ptr, i64, ptr, ptr, ptr, ptr, ptr }
%worker = type { i64, ptr, ptr, ptr, ptr, i64 }
%share = type { i64, i64, [14 x i64] }  ; the next block and the end, alone on their cache lines
%job = type { ptr, ptr, i64, i64 }  ; launch, shares, threads, blocks in a run
declare i64 @llvm.smin.i64(i64, i64)
"""

# Each thread owns an equal share of the blocks, so that it finds its data in its cache from call to call. It claims
# them in short runs through the share's counter, and then helps with the other shares. That evens out uneven work,
# and any one thread can finish the job alone.
DRIVER_SHARES = """
define internal void @work(ptr %data, i64 %me) nounwind noinline {
entry:
  %fields = load %job, ptr %data
  %request = extractvalue %job %fields, 0
  %shares = extractvalue %job %fields, 1
  %threads = extractvalue %job %fields, 2
  %run = extractvalue %job %fields, 3
  %table = getelementptr %launch, ptr %request, i64 0, i32 3
  %body.at = getelementptr %launch, ptr %request, i64 0, i32 4
  %cancelled.at = getelementptr %launch, ptr %request, i64 0, i32 5
  %body = load ptr, ptr %body.at
  %mode = call i64 @default_mode()
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%following, %leave]
  %turn = add i64 %me, %visited
  %owner = urem i64 %turn, %threads
  %counter = getelementptr %share, ptr %shares, i64 %owner
  %limit = getelementptr %share, ptr %counter, i64 0, i32 1
  %end = load i64, ptr %limit
  %seen = load atomic i64, ptr %counter monotonic, align 8
  %open = icmp slt i64 %seen, %end
  br i1 %open, label %check, label %leave
check:
  %cancelled = load atomic i64, ptr %cancelled.at monotonic, align 8
  %wanted = icmp eq i64 %cancelled, 0
  br i1 %wanted, label %claim, label %exit
claim:
  %first = atomicrmw add ptr %counter, i64 %run monotonic
  %got = icmp slt i64 %first, %end
  br i1 %got, label %compute, label %leave
compute:
  %full = add i64 %first, %run
  %last = call i64 @llvm.smin.i64(i64 %full, i64 %end)
  call void %body(ptr %table, i64 %first, i64 %last)
  br label %check
leave:
  %following = add i64 %visited, 1
  %more = icmp slt i64 %following, %threads
  br i1 %more, label %visit, label %exit
exit:
  call void @restore_mode(i64 %mode)
  ret void
}

define internal void @deal(ptr %shares, i64 %blocks, i64 %threads) nounwind {
entry:
  br label %next
next:
  %owner = phi i64 [0, %entry], [%following, %next]
  %start = phi i64 [0, %entry], [%end, %next]
  %following = add i64 %owner, 1
  %scaled = mul i64 %following, %blocks
  %end = udiv i64 %scaled, %threads
  %counter = getelementptr %share, ptr %shares, i64 %owner
  %limit = getelementptr %share, ptr %counter, i64 0, i32 1
  store i64 %start, ptr %counter
  store i64 %end, ptr %limit
  %more = icmp slt i64 %following, %threads
  br i1 %more, label %next, label %exit
exit:
  ret void
}
"""

# A worker's state is 0 while it spins, 1 while it sleeps on its lock, 2 when it is offered a job, 3 while it works,
# and 4 while it works and the caller sleeps on the pool's lock. The caller takes back an offer that is still open
# when the blocks have run out, so it never waits for a thread to wake.
DRIVER_WORKERS = """
define internal void @sleep_on(ptr %team, ptr %lock) nounwind {
  %acquire.at = getelementptr %pool, ptr %team, i64 0, i32 4
  %acquire = load ptr, ptr %acquire.at
  call i32 %acquire(ptr %lock, i32 1)
  ret void
}

define internal void @wake(ptr %team, ptr %lock) nounwind {
  %release.at = getelementptr %pool, ptr %team, i64 0, i32 5
  %release = load ptr, ptr %release.at
  call void %release(ptr %lock)
  ret void
}

define internal void @spin_while(ptr %team, ptr %state, i64 %value) nounwind {
entry:
  %spins.at = getelementptr %pool, ptr %team, i64 0, i32 2
  %spins = load atomic i64, ptr %spins.at monotonic, align 8
  br label %look
look:
  %spun = phi i64 [0, %entry], [%following, %pause]
  %seen = load atomic i64, ptr %state monotonic, align 8
  %same = icmp eq i64 %seen, %value
  %patient = icmp slt i64 %spun, %spins
  %again = and i1 %same, %patient
  br i1 %again, label %pause, label %exit
pause:
  call void @relax()
  %following = add i64 %spun, 1
  br label %look
exit:
  ret void
}

define internal i1 @change(ptr %state, i64 %from, i64 %to) nounwind {
  %outcome = cmpxchg ptr %state, i64 %from, i64 %to acq_rel acquire
  %changed = extractvalue { i64, i1 } %outcome, 1
  ret i1 %changed
}

define void @serve(ptr %self) nounwind {
entry:
  %job.at = getelementptr %worker, ptr %self, i64 0, i32 1
  %team.at = getelementptr %worker, ptr %self, i64 0, i32 3
  %lock.at = getelementptr %worker, ptr %self, i64 0, i32 4
  %number.at = getelementptr %worker, ptr %self, i64 0, i32 5
  %team = load ptr, ptr %team.at
  %lock = load ptr, ptr %lock.at
  %number = load i64, ptr %number.at
  %callers.at = getelementptr %pool, ptr %team, i64 0, i32 3
  %callers = load ptr, ptr %callers.at
  br label %idle
idle:
  call void @spin_while(ptr %team, ptr %self, i64 0)
  %taken = call i1 @change(ptr %self, i64 2, i64 3)
  br i1 %taken, label %help, label %tire
tire:
  %asleep = call i1 @change(ptr %self, i64 0, i64 1)
  br i1 %asleep, label %sleep, label %idle
sleep:
  call void @sleep_on(ptr %team, ptr %lock)
  br label %idle
help:
  %data = load ptr, ptr %job.at
  call void @work(ptr %data, i64 %number)
  %state = atomicrmw xchg ptr %self, i64 0 acq_rel
  %awaited = icmp eq i64 %state, 4
  br i1 %awaited, label %report, label %idle
report:
  call void @wake(ptr %team, ptr %callers)
  br label %idle
}

define internal void @offer(ptr %team, ptr %helper, ptr %data) nounwind {
entry:
  %job.at = getelementptr %worker, ptr %helper, i64 0, i32 1
  store ptr %data, ptr %job.at
  %state = atomicrmw xchg ptr %helper, i64 2 acq_rel
  %asleep = icmp eq i64 %state, 1
  br i1 %asleep, label %rouse, label %exit
rouse:
  %lock.at = getelementptr %worker, ptr %helper, i64 0, i32 4
  %lock = load ptr, ptr %lock.at
  call void @wake(ptr %team, ptr %lock)
  br label %exit
exit:
  ret void
}

define internal void @dismiss(ptr %team, ptr %helper, ptr %data) nounwind {
entry:
  %withdrawn = call i1 @change(ptr %helper, i64 2, i64 0)
  br i1 %withdrawn, label %exit, label %wait
wait:
  call void @spin_while(ptr %team, ptr %helper, i64 3)
  %working = call i1 @change(ptr %helper, i64 3, i64 4)
  br i1 %working, label %sleep, label %exit
sleep:
  %callers.at = getelementptr %pool, ptr %team, i64 0, i32 3
  %callers = load ptr, ptr %callers.at
  call void @sleep_on(ptr %team, ptr %callers)
  br label %exit
exit:
  ret void
}

; Calls `action` on the first workers, at most so many, and gives their number.
define internal i64 @each_worker(ptr %team, i64 %most, ptr %action, ptr %data) nounwind {
entry:
  %first.at = getelementptr %pool, ptr %team, i64 0, i32 1
  br label %look
look:
  %link = phi ptr [%first.at, %entry], [%next.at, %act]
  %count = phi i64 [0, %entry], [%following, %act]
  %helper = load atomic ptr, ptr %link acquire, align 8
  %exists = icmp ne ptr %helper, null
  %needed = icmp slt i64 %count, %most
  %both = and i1 %exists, %needed
  br i1 %both, label %act, label %exit
act:
  call void %action(ptr %team, ptr %helper, ptr %data)
  %next.at = getelementptr %worker, ptr %helper, i64 0, i32 2
  %following = add i64 %count, 1
  br label %look
exit:
  ret i64 %count
}
"""

# A caller that finds the pool busy works alone. An interruptible launch claims one block at a time. It comes from a
# new thread, for which OpenMP would start a new team, so it takes tkc's workers.
DRIVER_ENTRY = """
define internal void @work_in_openmp(ptr %data) nounwind {
  %request = load ptr, ptr %data
  %team = load ptr, ptr %request
  %ask.at = getelementptr %pool, ptr %team, i64 0, i32 7
  %ask = load ptr, ptr %ask.at
  %number = call i32 %ask()
  %me = zext i32 %number to i64
  call void @work(ptr %data, i64 %me)
  ret void
}

define i32 @run_launch(ptr %request) nounwind {
entry:
  %data = alloca %job
  %fields = load %launch, ptr %request
  %team = extractvalue %launch %fields, 0
  %threads = extractvalue %launch %fields, 1
  %flag = extractvalue %launch %fields, 2
  %blocks = extractvalue %launch %fields, 3
  %interruptible = icmp ne i64 %flag, 0
  %shares = alloca %share, i64 %threads, align 128
  call void @deal(ptr %shares, i64 %blocks, i64 %threads)
  %several = icmp sgt i64 %threads, 1
  %each = udiv i64 %blocks, %threads
  %sixteenth = lshr i64 %each, 4
  %part = select i1 %several, i64 %sixteenth, i64 %blocks
  %extra = select i1 %interruptible, i64 0, i64 %part
  %run = add i64 %extra, 1
  %job0 = insertvalue %job undef, ptr %request, 0
  %job1 = insertvalue %job %job0, ptr %shares, 1
  %job2 = insertvalue %job %job1, i64 %threads, 2
  %job3 = insertvalue %job %job2, i64 %run, 3
  store %job %job3, ptr %data
  br i1 %several, label %acquire, label %alone
acquire:
  %free = call i1 @change(ptr %team, i64 0, i64 1)
  br i1 %free, label %choose, label %alone
alone:
  call void @work(ptr %data, i64 0)
  ret i32 0
choose:
  %parallel.at = getelementptr %pool, ptr %team, i64 0, i32 6
  %parallel = load atomic ptr, ptr %parallel.at acquire, align 8
  %absent = icmp eq ptr %parallel, null
  %own = or i1 %absent, %interruptible
  br i1 %own, label %workers, label %openmp
openmp:
  %count = trunc i64 %threads to i32
  call void %parallel(ptr @work_in_openmp, ptr %data, i32 %count, i32 0)
  br label %release
workers:
  %most = sub i64 %threads, 1
  %offered = call i64 @each_worker(ptr %team, i64 %most, ptr @offer, ptr %data)
  call void @work(ptr %data, i64 0)
  call i64 @each_worker(ptr %team, i64 %offered, ptr @dismiss, ptr %data)
  br label %release
release:
  store atomic i64 0, ptr %team release, align 8
  ret i32 0
}
"""


def driver_module(target: Processor) -> str:
    """Defines `run_launch(launch)`, which gives 0, and `serve(worker)`, which is the life of a worker's thread."""
    primitives = X86_PRIMITIVES if target.x86 else ARM_PRIMITIVES if target.arm else PORTABLE_PRIMITIVES
    return DRIVER_TYPES + primitives + DRIVER_SHARES + DRIVER_WORKERS + DRIVER_ENTRY
