"""The one FFI handler: it finds a call's kernel, and shares its units among XLA's threads.

The structs are those of xla/ffi/api/c_api.h. There is one handler, so that a program holds only its
kernel's hash, which is the same in every process, and no address.
"""

from tessella.numerics.native._code import Code

FFI_VERSIONS = ((0, 3), (0, 4), (0, 5), (0, 6))
"""Those whose headers agree with the structs below: of jaxlib 0.10.2 to 0.12.2."""
SLOTS = 8192
"""In the table of kernels, which is searched from `hash % SLOTS` on."""
KERNEL = "@kernel(ptr %operands, ptr %results, i64 %rows, i64 %phase, i64 %first, i64 %end)"

_MISSING = (
    "this program calls one of Tessella's native kernels, which exists only in a process that has "
    "lowered it; lower it again, or build it under tessella.cpu_backend('xla')"
)
_FLUSHING = {
    "x86_64": (
        """declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)""",
        """%saved = alloca i32
  %changed = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %saved)
  store i32 u0x9FC0, ptr %changed
  call void @llvm.x86.sse.ldmxcsr(ptr %changed)""",
        "call void @llvm.x86.sse.ldmxcsr(ptr %saved)",
    ),
    "aarch64": (
        """declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)""",
        """%saved = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 u0x1000000)""",
        "call void @llvm.aarch64.set.fpcr(i64 %saved)",
    ),
}
"""Declarations; setting a thread to flush denormals and round to nearest; and setting it back."""
ARCHITECTURES = tuple(_FLUSHING)

_TYPES = """
%Version = type {i64, ptr, i32, i32}
%Api = type {i64, ptr, %Version, ptr, [13 x ptr]}
%List = type {i64, ptr, i64, ptr, ptr}
%Attributes = type {i64, ptr, i64, ptr, ptr, ptr}
%Frame = type {i64, ptr, ptr, ptr, i32, %List, %List, %Attributes}
%Buffer = type {i64, ptr, i32, ptr}
%Array = type {i32, i64, ptr}
%Extension = type {i64, i32, ptr, ptr}
%Metadata = type {i64, %Version, i32}
%Request = type {i64, ptr, ptr, ptr, ptr}
; A phase's units, and the most threads that are worth waking.
%Phase = type {i64, i64}
; The one attribute: the kernel's hash, a group's rows, the phases, and the results' sizes in bytes.
%Call = type {i64, i64, [2 x %Phase], i64, [0 x i64]}
; The kernel, its operands, results, rows and phase.
%Work = type {ptr, ptr, ptr, i64, i64}
; The units that have been taken from one thread's share, on a cache line of their own.
%Share = type {i64, [7 x i64]}
; Then the units and the threads, the threads that have begun, the units that are done, the threads
; that have yet to leave, and each thread's share.
%Job = type {%Work, %Phase, i64, i64, i64, [0 x %Share]}
"""
_CREATE_ERROR, _DESTROY_ERROR, _SCHEDULE, _COUNT_THREADS = 0, 2, 11, 12
_TAKES_PER_SHARE = 8
_PAGE, _HUGE_PAGE, _MADV_HUGEPAGE = 2**16, 2**21, 14


def data_of(code: Code, buffers: str, place: int) -> str:
    buffer = code.value(f"load ptr, ptr {code.address('ptr', buffers, place)}")
    return code.value(f"load ptr, ptr {code.address('ptr', buffer, 3)}")  # as in %Buffer


def _field(name: str, kind: str, struct: str, base: str, *path: int | str) -> str:
    """Loads `%name`, and leaves its address in `%name.at`."""
    indices = "".join(f", i32 {i}" if isinstance(i, int) else f", i64 {i}" for i in path)
    address = f"%{name}.at = getelementptr {struct}, ptr {base}, i32 0{indices}"
    return f"{address}\n  %{name} = load {kind}, ptr %{name}.at"


def runtime_source(architecture: str, version: tuple[int, ...], *, is_linux: bool) -> str:
    declarations, start_flushing, stop_flushing = _FLUSHING[architecture]
    return f"""{_TYPES}
@tessella_kernels = global [{SLOTS} x {{i64, ptr}}] zeroinitializer
@missing = private constant [{len(_MISSING) + 1} x i8] c"{_MISSING}\\00"
{declarations}
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @madvise(i64, i64, i32)
declare i64 @llvm.umin.i64(i64, i64)

define private void @run(ptr %work, i64 %first, i64 %end) nounwind {{
  {_field("kernel", "ptr", "%Work", "%work", 0)}
  {_field("operands", "ptr", "%Work", "%work", 1)}
  {_field("results", "ptr", "%Work", "%work", 2)}
  {_field("rows", "i64", "%Work", "%work", 3)}
  {_field("phase", "i64", "%Work", "%work", 4)}
  {start_flushing}
  call void {KERNEL.replace("@", "%")}
  {stop_flushing}
  ret void
}}

; A thread goes through its own share in order, which suits the caches, and then helps the others.
define private void @take_units(ptr %job, i64 %own) nounwind {{
entry:
  {_field("units", "i64", "%Job", "%job", 1, 0)}
  {_field("threads", "i64", "%Job", "%job", 1, 1)}
  %last = sub i64 %units, 1
  %under_a_share = udiv i64 %last, %threads
  %in_share = add i64 %under_a_share, 1
  %under_a_take = udiv i64 %under_a_share, {_TAKES_PER_SHARE}
  %at_once = add i64 %under_a_take, 1
  %done = getelementptr %Job, ptr %job, i32 0, i32 3
  br label %share
share:
  %visited = phi i64 [0, %entry], [%more, %move_on]
  %turn = add i64 %own, %visited
  %whose = urem i64 %turn, %threads
  %start = mul i64 %whose, %in_share
  %past_share = add i64 %start, %in_share
  %stop = call i64 @llvm.umin.i64(i64 %past_share, i64 %units)
  %taken.at = getelementptr %Job, ptr %job, i32 0, i32 5, i64 %whose
  br label %take
take:
  %taken = atomicrmw add ptr %taken.at, i64 %at_once monotonic
  %first = add i64 %start, %taken
  %any = icmp ult i64 %first, %stop
  br i1 %any, label %run, label %move_on
run:
  %past = add i64 %first, %at_once
  %end = call i64 @llvm.umin.i64(i64 %past, i64 %stop)
  call void @run(ptr %job, i64 %first, i64 %end)
  %count = sub i64 %end, %first
  atomicrmw add ptr %done, i64 %count release
  br label %take
move_on:
  %more = add i64 %visited, 1
  %were_all = icmp eq i64 %more, %threads
  br i1 %were_all, label %out, label %share
out:
  ret void
}}

; A helper may start long after the call has returned, so the last to leave frees the job.
define private void @leave(ptr %job) nounwind {{
  %staying = getelementptr %Job, ptr %job, i32 0, i32 4
  %before = atomicrmw sub ptr %staying, i64 1 acq_rel
  %is_last = icmp eq i64 %before, 1
  %garbage = select i1 %is_last, ptr %job, ptr null
  call void @free(ptr %garbage)
  ret void
}}

define private void @help(ptr %job) nounwind {{
  %begun = getelementptr %Job, ptr %job, i32 0, i32 2
  %own = atomicrmw add ptr %begun, i64 1 monotonic
  call void @take_units(ptr %job, i64 %own)
  call void @leave(ptr %job)
  ret void
}}

; Calls a function of the thread pool, and says whether there is one.
define private i1 @ask_pool(ptr %frame, i64 %which, ptr %first, ptr %second) nounwind {{
  %request = alloca %Request
  {_field("api", "ptr", "%Frame", "%frame", 2)}
  {_field("context", "ptr", "%Frame", "%frame", 3)}
  {_field("function", "ptr", "%Api", "%api", 4, "%which")}
  {_field("destroy", "ptr", "%Api", "%api", 4, _DESTROY_ERROR)}
  %has_second = icmp ne ptr %second, null
  %size = select i1 %has_second, i64 40, i64 32
  %a = insertvalue %Request zeroinitializer, i64 %size, 0
  %b = insertvalue %Request %a, ptr %context, 2
  %c = insertvalue %Request %b, ptr %first, 3
  %d = insertvalue %Request %c, ptr %second, 4
  store %Request %d, ptr %request
  %error = call ptr %function(ptr %request)
  %worked = icmp eq ptr %error, null
  br i1 %worked, label %out, label %failed
failed:
  %e = insertvalue {{i64, ptr, ptr}} {{i64 24, ptr null, ptr null}}, ptr %error, 2
  store {{i64, ptr, ptr}} %e, ptr %request
  call void %destroy(ptr %request)
  br label %out
out:
  ret i1 %worked
}}

; This thread works too, and waits only for units that another has begun, so it cannot deadlock.
define private void @run_phase(ptr %frame, ptr %work, ptr %phase) nounwind {{
entry:
  %pool = alloca i64
  store i64 1, ptr %pool
  {_field("units", "i64", "%Phase", "%phase", 0)}
  {_field("worth", "i64", "%Phase", "%phase", 1)}
  switch i64 %worth, label %count [i64 0, label %out i64 1, label %alone]
count:
  call i1 @ask_pool(ptr %frame, i64 {_COUNT_THREADS}, ptr %pool, ptr null)
  %available = load i64, ptr %pool
  %threads = call i64 @llvm.umin.i64(i64 %worth, i64 %available)
  %are_several = icmp ugt i64 %threads, 1
  br i1 %are_several, label %allocate, label %alone
allocate:
  %past_job = getelementptr %Job, ptr null, i32 0, i32 5, i64 %threads
  %size = ptrtoint ptr %past_job to i64
  %job = call ptr @calloc(i64 1, i64 %size)
  %has_room = icmp ne ptr %job, null
  br i1 %has_room, label %share, label %alone
alone:
  call void @run(ptr %work, i64 0, i64 %units)
  ret void
share:
  %what = load %Work, ptr %work
  %a = insertvalue %Job zeroinitializer, %Work %what, 0
  %b = insertvalue %Job %a, i64 %units, 1, 0
  %c = insertvalue %Job %b, i64 %threads, 1, 1
  %d = insertvalue %Job %c, i64 1, 2
  %e = insertvalue %Job %d, i64 %threads, 4
  store %Job %e, ptr %job
  %done.at = getelementptr %Job, ptr %job, i32 0, i32 3
  br label %wake
wake:
  %woken = phi i64 [1, %share], [%more, %next]
  %is_scheduled = call i1 @ask_pool(ptr %frame, i64 {_SCHEDULE}, ptr @help, ptr %job)
  br i1 %is_scheduled, label %next, label %refused
refused:
  call void @leave(ptr %job)
  br label %next
next:
  %more = add i64 %woken, 1
  %are_awake = icmp eq i64 %more, %threads
  br i1 %are_awake, label %own, label %wake
own:
  call void @take_units(ptr %job, i64 0)
  br label %wait
wait:
  %done = load atomic i64, ptr %done.at acquire, align 8
  %is_finished = icmp eq i64 %done, %units
  br i1 %is_finished, label %finished, label %yield
yield:
  call i32 @sched_yield()
  br label %wait
finished:
  call void @leave(ptr %job)
  br label %out
out:
  ret void
}}

; A large result is fresh memory, whose faults on small pages take longer than the kernel.
define private void @ask_for_huge_pages(ptr %results, ptr %call) nounwind {{
entry:
  {_field("count", "i64", "%Call", "%call", 3)}
  br label %next
next:
  %place = phi i64 [0, %entry], [%following, %check], [%following, %advise]
  %following = add i64 %place, 1
  %is_past = icmp eq i64 %place, %count
  br i1 %is_past, label %out, label %check
check:
  {_field("bytes", "i64", "%Call", "%call", 4, "%place")}
  {_field("buffer", "ptr", "[0 x ptr]", "%results", "%place")}
  {_field("start", "i64", "%Buffer", "%buffer", 3)}
  %past_start = add i64 %start, {_PAGE - 1}
  %first = and i64 %past_start, -{_PAGE}
  %end = add i64 %start, %bytes
  %last = and i64 %end, -{_PAGE}
  %is_large = icmp ugt i64 %bytes, {_HUGE_PAGE}
  br i1 %is_large, label %advise, label %next
advise:
  %length = sub i64 %last, %first
  {f"call i32 @madvise(i64 %first, i64 %length, i32 {_MADV_HUGEPAGE})" * is_linux}
  br label %next
out:
  ret void
}}

define ptr @tessella_handler(ptr %frame) nounwind {{
entry:
  %work = alloca %Work
  %complaint = alloca {{i64, ptr, ptr, i32}}
  {_field("extension", "ptr", "%Frame", "%frame", 1)}
  br label %extensions
extensions:
  %this = phi ptr [%extension, %entry], [%following, %is_it_metadata]
  %is_a_call = icmp eq ptr %this, null
  br i1 %is_a_call, label %look_up, label %is_it_metadata
is_it_metadata:
  {_field("kind", "i32", "%Extension", "%this", 1)}
  {_field("following", "ptr", "%Extension", "%this", 2)}
  %is_metadata = icmp eq i32 %kind, 1
  br i1 %is_metadata, label %describe, label %extensions
describe:
  {_field("metadata", "ptr", "%Extension", "%this", 3)}
  %version = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  store %Version {{i64 24, ptr null, i32 {version[0]}, i32 {version[1]}}}, ptr %version
  %traits = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store i32 0, ptr %traits
  ret ptr null
look_up:
  {_field("attributes", "ptr", "%Frame", "%frame", 7, 5)}
  %attribute = load ptr, ptr %attributes
  {_field("call", "ptr", "%Array", "%attribute", 2)}
  {_field("hash", "i64", "%Call", "%call", 0)}
  br label %probe
probe:
  %place = phi i64 [%hash, %look_up], [%further, %probe_on]
  %slot = urem i64 %place, {SLOTS}
  {_field("key", "i64", f"[{SLOTS} x {{i64, ptr}}]", "@tessella_kernels", "%slot", 0)}
  %is_found = icmp eq i64 %key, %hash
  br i1 %is_found, label %found, label %probe_on
probe_on:
  %further = add i64 %place, 1
  %is_free = icmp eq i64 %key, 0
  br i1 %is_free, label %complain, label %probe
complain:
  {_field("api", "ptr", "%Frame", "%frame", 2)}
  {_field("create", "ptr", "%Api", "%api", 4, _CREATE_ERROR)}
  store {{i64, ptr, ptr, i32}} {{i64 28, ptr null, ptr @missing, i32 5}}, ptr %complaint
  %error = call ptr %create(ptr %complaint)
  ret ptr %error
found:
  {_field("kernel", "ptr", "{i64, ptr}", "%key.at", 1)}
  {_field("operands", "ptr", "%Frame", "%frame", 5, 4)}
  {_field("results", "ptr", "%Frame", "%frame", 6, 4)}
  {_field("rows", "i64", "%Call", "%call", 1)}
  call void @ask_for_huge_pages(ptr %results, ptr %call)
  %a = insertvalue %Work zeroinitializer, ptr %kernel, 0
  %b = insertvalue %Work %a, ptr %operands, 1
  %c = insertvalue %Work %b, ptr %results, 2
  %d = insertvalue %Work %c, i64 %rows, 3
  br label %phases
phases:
  %number = phi i64 [0, %found], [1, %phases]
  %e = insertvalue %Work %d, i64 %number, 4
  store %Work %e, ptr %work
  %phase = getelementptr %Call, ptr %call, i32 0, i32 2, i64 %number
  call void @run_phase(ptr %frame, ptr %work, ptr %phase)
  %was_first = icmp eq i64 %number, 0
  br i1 %was_first, label %phases, label %out
out:
  ret ptr null
}}
"""
