; Runs a table of launches on a pool of threads. `native.py` fills in the $$names, and
; `executable.py` describes the table. Calls to and from Python have the $$system's own convention.
;
; The pool is an array of 128-byte lines, so that no two threads spin on one cache line.
;   line 0      busy, threads started, whether a caller is starting more
;   line 1      tasks remaining
;   line 2      the job: function, arguments, units, tasks, threads
;   line 3 + i  thread i: ticket, sleeping, lock. Thread 0 is whichever caller owns the pool.
; A ticket is a range of tasks, next in its low half and end in its high half. Its thread takes from
; the front, so it meets the same data in each launch, and others steal from the back. A thread reads
; the job only after it has claimed a task, and the owner waits for claimed tasks alone: a worker that
; is asleep or descheduled holds up nobody.

@pool = external global i64
@None = external global i64

declare $system ptr @PyEval_SaveThread()
declare $system void @PyEval_RestoreThread(ptr)
declare $system ptr @PyThread_allocate_lock()
declare $system i32 @PyThread_acquire_lock(ptr, i32)
declare $system void @PyThread_release_lock(ptr)
declare $system $thread_id @PyThread_start_new_thread(ptr, ptr)
declare $system void @Py_IncRef(ptr)
declare $system ptr @PyBytes_FromStringAndSize(ptr, i64)
declare $system i32 @PyErr_CheckSignals()
declare $system i32 @timespec_get(ptr, i32)
$pause_declaration

define internal ptr @word(i64 %line, i64 %index) alwaysinline {
  %pointer = getelementptr [16 x i64], ptr @pool, i64 %line, i64 %index
  ret ptr %pointer
}

define internal ptr @thread_word(i64 %thread, i64 %index) alwaysinline {
  %line = add i64 %thread, 3
  %pointer = call ptr @word(i64 %line, i64 %index)
  ret ptr %pointer
}

define internal i64 @read(ptr %words, i64 %index) alwaysinline {
  %pointer = getelementptr i64, ptr %words, i64 %index
  %value = load i64, ptr %pointer
  ret i64 %value
}

define internal void @write(ptr %words, i64 %index, i64 %value) alwaysinline {
  %pointer = getelementptr i64, ptr %words, i64 %index
  store i64 %value, ptr %pointer
  ret void
}

define internal i64 @nanoseconds() #0 {
  %time = alloca [2 x i64]
  call $system i32 @timespec_get(ptr %time, i32 1)
  %seconds = call i64 @read(ptr %time, i64 0)
  %rest_word = call i64 @read(ptr %time, i64 1)
  %rest = and i64 %rest_word, 4294967295
  %scaled = mul i64 %seconds, 1000000000
  %now = add i64 %scaled, %rest
  ret i64 %now
}

; A worker waits for tasks, and the owner for the last task to end.
define internal i1 @is_ready(i64 %thread) #0 {
  %is_owner = icmp eq i64 %thread, 0
  br i1 %is_owner, label %owner, label %worker
owner:
  %remaining_pointer = call ptr @word(i64 1, i64 0)
  %remaining = load atomic i64, ptr %remaining_pointer seq_cst, align 8
  %is_done = icmp eq i64 %remaining, 0
  ret i1 %is_done
worker:
  %ticket_pointer = call ptr @thread_word(i64 %thread, i64 0)
  %ticket = load atomic i64, ptr %ticket_pointer seq_cst, align 8
  %next = and i64 %ticket, 4294967295
  %end = lshr i64 %ticket, 32
  %has_task = icmp ult i64 %next, %end
  ret i1 %has_task
}

define internal void @wait(i64 %thread) #0 {
entry:
  %sleeping = call ptr @thread_word(i64 %thread, i64 1)
  %lock_pointer = call ptr @thread_word(i64 %thread, i64 2)
  br label %spin
spin:
  %turn = phi i64 [1, %entry], [%next_turn, %pause], [%next_turn, %clock], [1, %sleep], [1, %withdraw]
  %since = phi i64 [0, %entry], [%since, %pause], [%start, %clock], [0, %sleep], [0, %withdraw]
  %is_ready = call i1 @is_ready(i64 %thread)
  br i1 %is_ready, label %done, label %pause
pause:
  $pause
  %next_turn = add i64 %turn, 1
  %phase = and i64 %turn, 63
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %clock, label %spin
clock:
  %now = call i64 @nanoseconds()
  %is_first = icmp eq i64 %since, 0
  %start = select i1 %is_first, i64 %now, i64 %since
  ; Unsigned, so a clock that is set back ends the spinning too.
  %elapsed = sub i64 %now, %start
  %is_early = icmp ult i64 %elapsed, $spin_nanoseconds
  br i1 %is_early, label %spin, label %announce
announce:
  store atomic i64 1, ptr %sleeping seq_cst, align 8
  %became_ready = call i1 @is_ready(i64 %thread)
  br i1 %became_ready, label %withdraw, label %sleep
withdraw:
  ; Whoever clears the flag first decides: if a waker did, its release of the lock must be consumed.
  %flag = atomicrmw xchg ptr %sleeping, i64 0 seq_cst
  %was_woken = icmp eq i64 %flag, 0
  br i1 %was_woken, label %sleep, label %spin
sleep:
  %lock = load ptr, ptr %lock_pointer
  call $system i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %spin
done:
  ret void
}

define internal void @wake(i64 %thread) #0 {
  %sleeping = call ptr @thread_word(i64 %thread, i64 1)
  %seen = load atomic i64, ptr %sleeping seq_cst, align 8
  %may_sleep = icmp ne i64 %seen, 0
  br i1 %may_sleep, label %clear, label %done
clear:
  %flag = atomicrmw xchg ptr %sleeping, i64 0 seq_cst
  %sleeps = icmp ne i64 %flag, 0
  br i1 %sleeps, label %release, label %done
release:
  %lock_pointer = call ptr @thread_word(i64 %thread, i64 2)
  %lock = load ptr, ptr %lock_pointer
  call $system void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; Runs tasks from the ticket of %victim until it is empty, and returns how many.
define internal i64 @drain(i64 %thread, i64 %victim) #0 {
entry:
  %is_own = icmp eq i64 %thread, %victim
  %ticket_pointer = call ptr @thread_word(i64 %victim, i64 0)
  %job = call ptr @word(i64 2, i64 0)
  br label %look
look:
  %count = phi i64 [0, %entry], [%count, %claim], [%next_count, %run]
  %ticket = load atomic i64, ptr %ticket_pointer seq_cst, align 8
  %next = and i64 %ticket, 4294967295
  %end = lshr i64 %ticket, 32
  %has_task = icmp ult i64 %next, %end
  br i1 %has_task, label %claim, label %done
claim:
  %change = select i1 %is_own, i64 1, i64 -4294967296
  %claimed = add i64 %ticket, %change
  %swap = cmpxchg ptr %ticket_pointer, i64 %ticket, i64 %claimed seq_cst seq_cst
  %has_won = extractvalue {i64, i1} %swap, 1
  br i1 %has_won, label %run, label %look
run:
  %last = sub i64 %end, 1
  %task = select i1 %is_own, i64 %next, i64 %last
  %function = load ptr, ptr %job
  %arguments = call i64 @read(ptr %job, i64 1)
  %units = call i64 @read(ptr %job, i64 2)
  %tasks = call i64 @read(ptr %job, i64 3)
  %low = mul i64 %task, %units
  %high = add i64 %low, %units
  %begin = udiv i64 %low, %tasks
  %stop = udiv i64 %high, %tasks
  %arguments_pointer = inttoptr i64 %arguments to ptr
  call void %function(ptr %arguments_pointer, i64 %begin, i64 %stop)
  %next_count = add i64 %count, 1
  br label %look
done:
  ret i64 %count
}

define internal void @take_part(i64 %thread) #0 {
entry:
  %threads_pointer = call ptr @word(i64 2, i64 4)
  %threads = load atomic i64, ptr %threads_pointer seq_cst, align 8
  br label %visit
visit:
  %turn = phi i64 [0, %entry], [%next_turn, %visit]
  %count = phi i64 [0, %entry], [%total, %visit]
  %ahead = add i64 %thread, %turn
  %victim = urem i64 %ahead, %threads
  %ran = call i64 @drain(i64 %thread, i64 %victim)
  %total = add i64 %count, %ran
  %next_turn = add i64 %turn, 1
  %has_more = icmp ult i64 %next_turn, %threads
  br i1 %has_more, label %visit, label %settle
settle:
  %remaining = call ptr @word(i64 1, i64 0)
  %before = atomicrmw sub ptr %remaining, i64 %total seq_cst
  %was_last = icmp eq i64 %before, %total
  br i1 %was_last, label %finish, label %done
finish:
  call void @wake(i64 0)
  br label %done
done:
  ret void
}

define internal $system void @worker(ptr %number) #0 {
entry:
  %thread = ptrtoint ptr %number to i64
  br label %serve
serve:
  call void @wait(i64 %thread)
  call void @take_part(i64 %thread)
  br label %serve
}

; Makes what is missing of %wanted threads, and returns how many there are. There may be no GIL, so a flag
; admits one caller at a time; the others make do with the threads that there are.
define internal i64 @start_threads(i64 %wanted) #0 {
entry:
  %started_pointer = call ptr @word(i64 0, i64 1)
  %starting = call ptr @word(i64 0, i64 2)
  %present = load atomic i64, ptr %started_pointer acquire, align 8
  %lacks_some = icmp ult i64 %present, %wanted
  br i1 %lacks_some, label %claim, label %make_do
claim:
  %swap = cmpxchg ptr %starting, i64 0, i64 1 seq_cst seq_cst
  %is_admitted = extractvalue {i64, i1} %swap, 1
  br i1 %is_admitted, label %test, label %make_do
make_do:
  ret i64 %present
test:
  %thread = load atomic i64, ptr %started_pointer acquire, align 8
  %is_short = icmp ult i64 %thread, %wanted
  br i1 %is_short, label %allocate, label %done
allocate:
  %lock = call $system ptr @PyThread_allocate_lock()
  %has_lock = icmp ne ptr %lock, null
  br i1 %has_lock, label %hold, label %done
hold:
  call $system i32 @PyThread_acquire_lock(ptr %lock, i32 0)
  %lock_pointer = call ptr @thread_word(i64 %thread, i64 2)
  store ptr %lock, ptr %lock_pointer
  %is_owner = icmp eq i64 %thread, 0
  br i1 %is_owner, label %count, label %spawn
spawn:
  %number = inttoptr i64 %thread to ptr
  %identity = call $system $thread_id @PyThread_start_new_thread(ptr @worker, ptr %number)
  %has_started = icmp ne $thread_id %identity, -1
  br i1 %has_started, label %count, label %done
count:
  %started = add i64 %thread, 1
  store atomic i64 %started, ptr %started_pointer release, align 8
  br label %test
done:
  store atomic i64 0, ptr %starting release, align 8
  ret i64 %thread
}

define internal void @launch(ptr %function, ptr %arguments, i64 %units, i64 %threads) #0 {
entry:
  %is_empty = icmp eq i64 %units, 0
  br i1 %is_empty, label %skip, label %divide
skip:
  ret void
divide:
  %is_shared = icmp ugt i64 %threads, 1
  br i1 %is_shared, label %acquire, label %alone
acquire:
  %swap = cmpxchg ptr @pool, i64 0, i64 1 seq_cst seq_cst
  %is_owner = extractvalue {i64, i1} %swap, 1
  br i1 %is_owner, label %publish, label %alone
alone:
  call void %function(ptr %arguments, i64 0, i64 %units)
  ret void
publish:
  %most = mul i64 %threads, $tasks_per_thread
  %tasks = call i64 @llvm.umin.i64(i64 %units, i64 %most)
  %job = call ptr @word(i64 2, i64 0)
  store ptr %function, ptr %job
  %arguments_word = ptrtoint ptr %arguments to i64
  call void @write(ptr %job, i64 1, i64 %arguments_word)
  call void @write(ptr %job, i64 2, i64 %units)
  call void @write(ptr %job, i64 3, i64 %tasks)
  %threads_pointer = call ptr @word(i64 2, i64 4)
  store atomic i64 %threads, ptr %threads_pointer release, align 8
  %remaining = call ptr @word(i64 1, i64 0)
  store atomic i64 %tasks, ptr %remaining release, align 8
  br label %deal
deal:
  %after = phi i64 [%threads, %publish], [%thread, %deal]
  %thread = sub i64 %after, 1
  %low = mul i64 %thread, %tasks
  %high = add i64 %low, %tasks
  %next = udiv i64 %low, %threads
  %end = udiv i64 %high, %threads
  %shifted = shl i64 %end, 32
  %ticket = or i64 %shifted, %next
  %ticket_pointer = call ptr @thread_word(i64 %thread, i64 0)
  store atomic i64 %ticket, ptr %ticket_pointer seq_cst, align 8
  call void @wake(i64 %thread)
  %has_more = icmp ne i64 %thread, 0
  br i1 %has_more, label %deal, label %work
work:
  call void @take_part(i64 0)
  call void @wait(i64 0)
  store atomic i64 0, ptr @pool release, align 8
  ret void
}

define internal i64 @data_of(ptr %objects, i64 %index) alwaysinline {
  %slot = getelementptr ptr, ptr %objects, i64 %index
  %array = load ptr, ptr %slot
  %field = getelementptr i8, ptr %array, i64 $data_offset
  %data = load i64, ptr %field
  ret i64 %data
}

; The head of a loop: points its cursors at the memory of the present step.
define internal void @aim(ptr %bases, ptr %arguments, i64 %argument_count, i64 %steps) #0 {
entry:
  %counter = call i64 @read(ptr %arguments, i64 0)
  %step = call i64 @read(ptr %bases, i64 %counter)
  %is_first = icmp eq i64 %step, 0
  %left = sub i64 %steps, %step
  %parity = and i64 %left, 1
  %choice = sub i64 3, %parity
  br label %test
test:
  %at = phi i64 [1, %entry], [%next, %set]
  %has_more = icmp ult i64 %at, %argument_count
  br i1 %has_more, label %set, label %done
set:
  %cursor = getelementptr i64, ptr %arguments, i64 %at
  %base_number = call i64 @read(ptr %cursor, i64 0)
  %first = call i64 @read(ptr %cursor, i64 1)
  %block = call i64 @read(ptr %cursor, i64 %choice)
  %start = call i64 @read(ptr %cursor, i64 4)
  %stride = call i64 @read(ptr %cursor, i64 5)
  %travelled = mul i64 %step, %stride
  %offset = add i64 %start, %travelled
  %usual = add i64 %block, %offset
  %has_first = icmp ne i64 %first, 0
  %takes_first = and i1 %is_first, %has_first
  %address = select i1 %takes_first, i64 %first, i64 %usual
  call void @write(ptr %bases, i64 %base_number, i64 %address)
  %next = add i64 %at, 6
  br label %test
done:
  ret void
}

; Whether a signal's handler has raised an exception. %since holds the time of the last look, at first 0.
define internal i1 @is_interrupted(ptr %since, ptr %state) #0 {
entry:
  %now = call i64 @nanoseconds()
  %last = load i64, ptr %since
  %elapsed = sub i64 %now, %last
  %is_early = icmp ult i64 %elapsed, $signal_nanoseconds
  br i1 %is_early, label %no, label %due
due:
  store i64 %now, ptr %since
  %is_first = icmp eq i64 %last, 0
  %holds_gil = icmp eq ptr %state, null
  %skips = or i1 %is_first, %holds_gil
  br i1 %skips, label %no, label %look
look:
  call $system void @PyEval_RestoreThread(ptr %state)
  %answer = call $system i32 @PyErr_CheckSignals()
  call $system ptr @PyEval_SaveThread()
  %has_raised = icmp ne i32 %answer, 0
  ret i1 %has_raised
no:
  ret i1 false
}

; A Python built-in, run(table, *arrays). It returns None, the status words of a failure, or no bytes
; if the arrays do not lie as the table expects.
define $system ptr @run(ptr %module, ptr %objects, i64 %object_count) #0 {
entry:
  %status = alloca [$status_words x i64], align 64
  store [$status_words x i64] zeroinitializer, ptr %status
  %table_word = call i64 @data_of(ptr %objects, i64 0)
  %table = inttoptr i64 %table_word to ptr
  %distance_count = call i64 @read(ptr %table, i64 0)
  %launch_count = call i64 @read(ptr %table, i64 1)
  %wanted = call i64 @read(ptr %table, i64 2)
  %most_arguments = call i64 @read(ptr %table, i64 3)
  %first_distance = getelementptr i64, ptr %table, i64 4
  %base_count = add i64 %object_count, 1
  %all_count = add i64 %base_count, %most_arguments
  %all_bases = alloca i64, i64 %all_count
  %bases = getelementptr i64, ptr %all_bases, i64 %most_arguments
  %arguments = alloca i64, i64 %most_arguments
  %since = alloca i64
  store i64 0, ptr %since
  br label %collect
collect:
  %object = phi i64 [0, %entry], [%next_object, %collect]
  %next_object = add i64 %object, 1
  %data = call i64 @data_of(ptr %objects, i64 %object)
  call void @write(ptr %bases, i64 %next_object, i64 %data)
  %has_objects = icmp ult i64 %next_object, %object_count
  br i1 %has_objects, label %collect, label %collected
collected:
  %status_word = ptrtoint ptr %status to i64
  call void @write(ptr %bases, i64 0, i64 0)
  call void @write(ptr %bases, i64 1, i64 %status_word)
  br label %distances
distances:
  %distance = phi ptr [%first_distance, %collected], [%next_distance, %measure]
  %measured = phi i64 [0, %collected], [%next_measured, %measure]
  %has_distances = icmp ult i64 %measured, %distance_count
  br i1 %has_distances, label %measure, label %decide
measure:
  %one = call i64 @read(ptr %distance, i64 0)
  %other = call i64 @read(ptr %distance, i64 1)
  %least = call i64 @read(ptr %distance, i64 2)
  %range = call i64 @read(ptr %distance, i64 3)
  %one_base = call i64 @read(ptr %bases, i64 %one)
  %other_base = call i64 @read(ptr %bases, i64 %other)
  %apart = sub i64 %one_base, %other_base
  %excess = sub i64 %apart, %least
  %is_as_planned = icmp ule i64 %excess, %range
  %next_distance = getelementptr i64, ptr %distance, i64 4
  %next_measured = add i64 %measured, 1
  br i1 %is_as_planned, label %distances, label %moved
moved:
  %refusal = call $system ptr @PyBytes_FromStringAndSize(ptr %status, i64 0)
  ret ptr %refusal
decide:
  %is_brief = icmp eq i64 %wanted, 0
  br i1 %is_brief, label %begin, label %release
release:
  %started = call i64 @start_threads(i64 %wanted)
  %saved = call $system ptr @PyEval_SaveThread()
  br label %begin
begin:
  %available = phi i64 [1, %decide], [%started, %release]
  %state = phi ptr [null, %decide], [%saved, %release]
  br label %launches
launches:
  %record = phi ptr [%distance, %begin], [%pair, %kernel], [%pair, %enter], [%pair, %head], [%pair, %tail], [%earlier, %again]
  %launched = phi i64 [0, %begin], [%next_launched, %kernel], [%next_launched, %enter], [%next_launched, %head], [%next_launched, %tail], [%fewer, %again]
  %site = load i64, ptr %status
  %is_sound = icmp eq i64 %site, 0
  %has_launches = icmp ult i64 %launched, %launch_count
  br i1 %has_launches, label %weigh, label %end
weigh:
  ; After a failure the run goes on for as long as something earlier may yet be to blame.
  %earliest = call i64 @read(ptr %record, i64 4)
  %may_precede = icmp sle i64 %earliest, %site
  %goes_on = or i1 %is_sound, %may_precede
  br i1 %goes_on, label %prepare, label %end
prepare:
  %argument_count = call i64 @read(ptr %record, i64 3)
  %first_pair = getelementptr i64, ptr %record, i64 5
  br label %pairs
pairs:
  %pair = phi ptr [%first_pair, %prepare], [%next_pair, %resolve]
  %argument = phi i64 [0, %prepare], [%next_argument, %resolve]
  %has_arguments = icmp ult i64 %argument, %argument_count
  br i1 %has_arguments, label %resolve, label %start
resolve:
  %base_number = call i64 @read(ptr %pair, i64 0)
  %addend = call i64 @read(ptr %pair, i64 1)
  %base = call i64 @read(ptr %bases, i64 %base_number)
  %resolved = add i64 %base, %addend
  call void @write(ptr %arguments, i64 %argument, i64 %resolved)
  %next_pair = getelementptr i64, ptr %pair, i64 2
  %next_argument = add i64 %argument, 1
  br label %pairs
start:
  %kind = load i64, ptr %record
  %units = call i64 @read(ptr %record, i64 1)
  %next_launched = add i64 %launched, 1
  switch i64 %kind, label %kernel [i64 0, label %enter  i64 1, label %head  i64 2, label %tail]
enter:
  %new_counter = call i64 @read(ptr %arguments, i64 0)
  call void @write(ptr %bases, i64 %new_counter, i64 0)
  br label %launches
head:
  call void @aim(ptr %bases, ptr %arguments, i64 %argument_count, i64 %units)
  br label %launches
tail:
  %counter = call i64 @read(ptr %arguments, i64 0)
  %step = call i64 @read(ptr %bases, i64 %counter)
  %next_step = add i64 %step, 1
  call void @write(ptr %bases, i64 %counter, i64 %next_step)
  %has_steps = icmp ult i64 %next_step, %units
  ; The step that fails is the last, so that no later one can take the blame.
  %repeats = and i1 %has_steps, %is_sound
  br i1 %repeats, label %again, label %launches
again:
  %words_back = call i64 @read(ptr %arguments, i64 1)
  %records_back = call i64 @read(ptr %arguments, i64 2)
  %earlier = getelementptr i64, ptr %record, i64 %words_back
  %fewer = add i64 %launched, %records_back
  %is_interrupted = call i1 @is_interrupted(ptr %since, ptr %state)
  br i1 %is_interrupted, label %abandon, label %launches
abandon:
  call $system void @PyEval_RestoreThread(ptr %state)
  ret ptr null
kernel:
  %function = load ptr, ptr %record
  %asked = call i64 @read(ptr %record, i64 2)
  %threads = call i64 @llvm.umin.i64(i64 %asked, i64 %available)
  call void @launch(ptr %function, ptr %arguments, i64 %units, i64 %threads)
  br label %launches
end:
  br i1 %is_brief, label %answer, label %reacquire
reacquire:
  call $system void @PyEval_RestoreThread(ptr %state)
  br label %answer
answer:
  br i1 %is_sound, label %succeed, label %fail
succeed:
  call $system void @Py_IncRef(ptr @None)
  ret ptr @None
fail:
  %status_bytes = mul i64 $status_words, 8
  %failure = call $system ptr @PyBytes_FromStringAndSize(ptr %status, i64 %status_bytes)
  ret ptr %failure
}

declare i64 @llvm.umin.i64(i64, i64)

attributes #0 = { nounwind noinline noredzone "no-builtins" "probe-stack"="inline-asm" }
