; The parallel loop. Its tasks are units of one launch, and each interprets the body for some of the steps.
;
; Their arguments: 0 host, 1 table, 2 variables, 3 the loop's operands, 4 its instruction, 5 its body, and a line
; further on the next step that nobody has claimed.

define internal void @parallel_loop(
    ptr %host, ptr %table, ptr %variables, ptr %operands, ptr %instruction, ptr %body) #0 {
  %job = alloca [48 x i64]
  %tasks = call i64 @read(ptr %operands, i64 0)
  %work = call i64 @read(ptr %operands, i64 1)
  store ptr @run_steps, ptr %job
  call void @write(ptr %job, i64 1, i64 %tasks)
  call void @write(ptr %job, i64 2, i64 %work)
  %arguments = getelementptr i64, ptr %job, i64 3
  call void @set_pointer(ptr %arguments, i64 0, ptr %host)
  call void @set_pointer(ptr %arguments, i64 1, ptr %table)
  call void @set_pointer(ptr %arguments, i64 2, ptr %variables)
  call void @set_pointer(ptr %arguments, i64 3, ptr %operands)
  call void @set_pointer(ptr %arguments, i64 4, ptr %instruction)
  call void @set_pointer(ptr %arguments, i64 5, ptr %body)
  call void @write(ptr %arguments, i64 24, i64 %tasks)
  %threads = call i64 @launch(ptr %host, ptr %job, i64 %tasks, ptr null)
  %times = call i64 @read(ptr %table, i64 $Header_TIMES)
  %piece = call i64 @read(ptr %operands, i64 4)
  call void @record_time(ptr %host, i64 %times, i64 %piece, i64 %threads)
  ret void
}

define internal void @set_pointer(ptr %pointers, i64 %index, ptr %value) alwaysinline {
  %pointer = getelementptr ptr, ptr %pointers, i64 %index
  store ptr %value, ptr %pointer
  ret void
}

; Runs the steps from %begin to %stop, then any that are unclaimed. No other call has the same %begin, so that
; serves as the task's number.
define internal void @run_steps(ptr %arguments, i64 %begin, i64 %stop) #0 {
entry:
  %host = call ptr @pointer_at(ptr %arguments, i64 0)
  %table = call ptr @pointer_at(ptr %arguments, i64 1)
  %shared = call ptr @pointer_at(ptr %arguments, i64 2)
  %operands = call ptr @pointer_at(ptr %arguments, i64 3)
  %instruction = call ptr @pointer_at(ptr %arguments, i64 4)
  %body = call ptr @pointer_at(ptr %arguments, i64 5)
  %unclaimed = getelementptr i64, ptr %arguments, i64 24
  %status = call ptr @pointer_at(ptr %shared, i64 $Base_STATUS)
  %tasks = call i64 @read(ptr %operands, i64 0)
  %steps = call i64 @read(ptr %operands, i64 2)
  %count = call i64 @read(ptr %operands, i64 3)
  %target = call i64 @field(ptr %instruction, i64 1)
  %length = call i64 @field(ptr %instruction, i64 2)
  %end = getelementptr i32, ptr %body, i64 %length
  ; The kernels of a lone task may use the pool themselves, which a profile should show.
  %is_alone = icmp eq i64 %tasks, 1
  %all_times = call i64 @read(ptr %table, i64 $Header_TIMES)
  %times = select i1 %is_alone, i64 %all_times, i64 0
  %head = call i64 @frame_head(ptr %table)
  %words = add i64 %head, %count
  %frame = alloca i64, i64 %words
  %arrays = getelementptr i64, ptr %frame, i64 %head
  %variables = getelementptr i64, ptr %arrays, i64 -$Base_ARENA
  ; The target is negative, and all that the run has set so far lies above it.
  %from = getelementptr i64, ptr %shared, i64 %target
  %to = getelementptr i64, ptr %variables, i64 %target
  %inherited = sub i64 %count, %target
  call void @copy(ptr %to, ptr %from, i64 %inherited)
  %below = sub i64 %target, 1
  call void @write(ptr %variables, i64 %below, i64 %begin)
  br label %run
run:
  %step = phi i64 [%begin, %entry], [%following, %run], [%claimed, %claim]
  call void @write(ptr %variables, i64 %target, i64 %step)
  ; A failure stops no other step, since one of those may hold an earlier fault.
  call i64 @interpret(
      ptr %host, ptr %table, ptr %variables, ptr %frame, ptr %status, ptr null, i64 %times, ptr %body, ptr %end)
  %following = add i64 %step, 1
  %is_own = icmp ult i64 %following, %stop
  br i1 %is_own, label %run, label %claim
claim:
  %claimed = atomicrmw add ptr %unclaimed, i64 1 monotonic
  %has_more = icmp ult i64 %claimed, %steps
  br i1 %has_more, label %run, label %done
done:
  ret void
}
