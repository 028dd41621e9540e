; Runs the kernel of a loop nest, which `_llvm/nest.py` writes: `i64 kernel(given, begin, end, run)` gives an
; outcome. A "run" has these words, of which the kernel uses the first five:
;   0 launches a large step       3 steps since the last look    6 table      9 times
;   1 launches an inner nest      4 the variables                7 context   10 piece
;   2 looks for Ctrl-C            5 host                         8 since     11 the address of the outcome

define internal i64 @run_nest(
    ptr %host, ptr %table, ptr %operands, ptr %context, ptr %since, i64 %times, i64 %piece,
    ptr %variables) #0 {
  %run = alloca [12 x i64]
  %outcome = alloca i64
  store i64 $Outcome_DONE, ptr %outcome
  call void @set_pointer(ptr %run, i64 0, ptr @launch_step)
  call void @set_pointer(ptr %run, i64 1, ptr @launch_nest)
  call void @set_pointer(ptr %run, i64 2, ptr @is_nest_stopped)
  call void @write(ptr %run, i64 3, i64 0)
  call void @set_pointer(ptr %run, i64 4, ptr %variables)
  call void @set_pointer(ptr %run, i64 5, ptr %host)
  call void @set_pointer(ptr %run, i64 6, ptr %table)
  call void @set_pointer(ptr %run, i64 7, ptr %context)
  call void @set_pointer(ptr %run, i64 8, ptr %since)
  call void @write(ptr %run, i64 9, i64 %times)
  call void @write(ptr %run, i64 10, i64 %piece)
  call void @set_pointer(ptr %run, i64 11, ptr %outcome)
  %result = call i64 @launch_nest(ptr %run, ptr %operands)
  ret i64 %result
}

define internal i64 @launch_for(ptr %run, ptr %operands, ptr %watched) #0 {
  %host = call ptr @pointer_at(ptr %run, i64 5)
  %table = call ptr @pointer_at(ptr %run, i64 6)
  %most_threads = call i64 @read(ptr %table, i64 $Header_THREADS)
  %threads = call i64 @launch(ptr %host, ptr %operands, i64 %most_threads, ptr %watched)
  %times = call i64 @read(ptr %run, i64 9)
  %piece = call i64 @read(ptr %run, i64 10)
  call void @record_time(ptr %host, i64 %times, i64 %piece, i64 %threads)
  ret i64 %threads
}

define internal void @launch_step(ptr %run, ptr %operands) #0 {
  call i64 @launch_for(ptr %run, ptr %operands, ptr null)
  ret void
}

; %operands are those of a launch. If the steps are not independent, they are a single unit. Steps that may
; fail are shared only if they can be taken twice: after a failure all run again in order, to find the first.
define internal i64 @launch_nest(ptr %run, ptr %operands) #0 {
entry:
  %job = alloca [5 x i64]
  call void @copy(ptr %job, ptr %operands, i64 3)
  store ptr @run_units, ptr %job
  call void @set_pointer(ptr %job, i64 3, ptr %run)
  call void @set_pointer(ptr %job, i64 4, ptr %operands)
  %status = call ptr @pointer_at(ptr %operands, i64 3)
  %was_sound = call i1 @is_sound(ptr %status)
  %work = call i64 @read(ptr %operands, i64 2)
  %shared_work = select i1 %was_sound, i64 %work, i64 0
  call void @write(ptr %job, i64 2, i64 %shared_work)
  %threads = call i64 @launch_for(ptr %run, ptr %job, ptr %run)
  %was_shared = icmp ugt i64 %threads, 1
  %first_outcome = call i64 @outcome_of(ptr %run)
  %has_failed = icmp eq i64 %first_outcome, $Outcome_FAILED_CHECK
  %repeats = and i1 %was_shared, %has_failed
  br i1 %repeats, label %repeat, label %done
repeat:
  store [$status_words x i64] zeroinitializer, ptr %status
  call void @end_with(ptr %run, i64 $Outcome_DONE)
  call void @write(ptr %job, i64 2, i64 0)
  call i64 @launch_for(ptr %run, ptr %job, ptr null)
  br label %done
done:
  %outcome = call i64 @outcome_of(ptr %run)
  ret i64 %outcome
}

define internal i1 @is_sound(ptr %status) alwaysinline {
  %site = load atomic i64, ptr %status monotonic, align 8
  %is_sound = icmp eq i64 %site, 0
  ret i1 %is_sound
}

define internal i64 @outcome_of(ptr %run) alwaysinline {
  %pointer = call ptr @pointer_at(ptr %run, i64 11)
  %outcome = load atomic i64, ptr %pointer monotonic, align 8
  ret i64 %outcome
}

define internal void @end_with(ptr %run, i64 %outcome) alwaysinline {
  %pointer = call ptr @pointer_at(ptr %run, i64 11)
  store atomic i64 %outcome, ptr %pointer monotonic, align 8
  ret void
}

; A task has a run of its own. Only the caller's thread may ask the host about Ctrl-C, or record times.
define internal void @run_units(ptr %arguments, i64 %begin, i64 %end, i64 %thread) #0 {
entry:
  %run = alloca [12 x i64]
  %shared = call ptr @pointer_at(ptr %arguments, i64 0)
  call void @copy(ptr %run, ptr %shared, i64 12)
  %is_owner = icmp eq i64 %thread, 0
  br i1 %is_owner, label %decide, label %restrict
restrict:
  call void @write(ptr %run, i64 7, i64 0)
  call void @write(ptr %run, i64 9, i64 0)
  br label %decide
decide:
  %so_far = call i64 @outcome_of(ptr %run)
  %goes_on = icmp eq i64 %so_far, $Outcome_DONE
  br i1 %goes_on, label %work, label %done
work:
  %operands = call ptr @pointer_at(ptr %arguments, i64 1)
  %function = load ptr, ptr %operands
  %given = getelementptr i64, ptr %operands, i64 3
  %outcome = call i64 %function(ptr %given, i64 %begin, i64 %end, ptr %run)
  ; A failure in one task stops the others.
  %units = call i64 @read(ptr %operands, i64 1)
  %own_units = sub i64 %end, %begin
  %is_alone = icmp eq i64 %own_units, %units
  %status = load ptr, ptr %given
  %is_sound = call i1 @is_sound(ptr %status)
  %stands = or i1 %is_alone, %is_sound
  %verdict = select i1 %stands, i64 %outcome, i64 $Outcome_FAILED_CHECK
  %pointer = call ptr @pointer_at(ptr %run, i64 11)
  cmpxchg ptr %pointer, i64 $Outcome_DONE, i64 %verdict monotonic monotonic
  br label %done
done:
  ret void
}

define internal i1 @is_nest_stopped(ptr %run) #0 {
entry:
  %outcome = call i64 @outcome_of(ptr %run)
  %is_stopped = icmp ne i64 %outcome, $Outcome_DONE
  %context = call ptr @pointer_at(ptr %run, i64 7)
  %is_unwatched = icmp eq ptr %context, null
  %is_settled = or i1 %is_stopped, %is_unwatched
  br i1 %is_settled, label %answer, label %watch
watch:
  %host = call ptr @pointer_at(ptr %run, i64 5)
  %since = call ptr @pointer_at(ptr %run, i64 8)
  %is_interrupted = call i1 @is_interrupted(ptr %host, ptr %context, ptr %since)
  br i1 %is_interrupted, label %stop, label %answer
stop:
  call void @end_with(ptr %run, i64 $Outcome_INTERRUPTED)
  ret i1 true
answer:
  ret i1 %is_stopped
}

; Another thread's step may be endless, so the caller keeps looking for Ctrl-C until all have ended.
define internal void @watch_while_waiting(ptr %host, ptr %run) #0 {
entry:
  %is_watched = icmp ne ptr %run, null
  br i1 %is_watched, label %test, label %done
test:
  %is_ready = call i1 @is_ready(ptr %host, i64 0)
  br i1 %is_ready, label %done, label %look
look:
  $pause
  %is_stopped = call i1 @is_nest_stopped(ptr %run)
  br i1 %is_stopped, label %done, label %test
done:
  ret void
}
