; A pool of threads that run one kernel together. `__init__.py` fills in the $$names. Calls to and from the host
; have the $$system's own convention.
;
; The host is an array of 128-byte lines, so that no two threads spin on one cache line.
;   line 0      its functions, which are listed below
;   line 1      busy, threads started, whether a caller is starting more, GOMP_parallel, omp_get_thread_num
;   line 2      tasks remaining
;   line 3      the job: function, arguments, units, tasks, threads
;   line 4 + i  thread i: ticket, sleeping, lock, i, the host, dismissed. Thread 0 is whichever caller owns the pool.
; A ticket is a range of tasks, next in its low half and end in its high half. Its thread takes from
; the front, so it meets the same data in each launch, and others steal from the back. A thread reads
; the job only after it has claimed a task, and the owner waits for claimed tasks alone: a worker that
; is asleep or descheduled holds up nobody.
;
;   0 timespec_get(time, base)      2 acquire(lock, waits)    4 start_thread(function, argument); -1 if it fails
;   1 new_lock(); null if it fails  3 release(lock)           5 is_interrupted(host, context), if a run has a context
; A new lock is free, and any thread may release a held one.
;
; A host that has OpenMP's two functions starts no threads: each launch is a parallel region of the caller's team.

$pause_declaration

define internal ptr @word(ptr %host, i64 %line, i64 %index) alwaysinline {
  %pointer = getelementptr [16 x i64], ptr %host, i64 %line, i64 %index
  ret ptr %pointer
}

define internal ptr @thread_word(ptr %host, i64 %thread, i64 %index) alwaysinline {
  %line = add i64 %thread, 4
  %pointer = call ptr @word(ptr %host, i64 %line, i64 %index)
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

define internal ptr @pointer_at(ptr %pointers, i64 %index) alwaysinline {
  %pointer = getelementptr ptr, ptr %pointers, i64 %index
  %value = load ptr, ptr %pointer
  ret ptr %value
}

define internal i64 @nanoseconds(ptr %host) #0 {
  %time = alloca [2 x i64]
  %get_time = call ptr @pointer_at(ptr %host, i64 0)
  call $system i32 %get_time(ptr %time, i32 1)
  %seconds = call i64 @read(ptr %time, i64 0)
  %rest_word = call i64 @read(ptr %time, i64 1)
  %rest = and i64 %rest_word, 4294967295
  %scaled = mul i64 %seconds, 1000000000
  %now = add i64 %scaled, %rest
  ret i64 %now
}

define internal i1 @is_dismissed(ptr %host, i64 %thread) alwaysinline {
  %pointer = call ptr @thread_word(ptr %host, i64 %thread, i64 5)
  %flag = load atomic i64, ptr %pointer seq_cst, align 8
  %is_dismissed = icmp ne i64 %flag, 0
  ret i1 %is_dismissed
}

; A worker waits for tasks or its dismissal, and the owner for the last task to end.
define internal i1 @is_ready(ptr %host, i64 %thread) #0 {
  %is_owner = icmp eq i64 %thread, 0
  br i1 %is_owner, label %owner, label %worker
owner:
  %remaining_pointer = call ptr @word(ptr %host, i64 2, i64 0)
  %remaining = load atomic i64, ptr %remaining_pointer seq_cst, align 8
  %is_done = icmp eq i64 %remaining, 0
  ret i1 %is_done
worker:
  %ticket_pointer = call ptr @thread_word(ptr %host, i64 %thread, i64 0)
  %ticket = load atomic i64, ptr %ticket_pointer seq_cst, align 8
  %next = and i64 %ticket, 4294967295
  %end = lshr i64 %ticket, 32
  %has_task = icmp ult i64 %next, %end
  %is_dismissed = call i1 @is_dismissed(ptr %host, i64 %thread)
  %is_called = or i1 %has_task, %is_dismissed
  ret i1 %is_called
}

define internal void @wait(ptr %host, i64 %thread) #0 {
entry:
  %sleeping = call ptr @thread_word(ptr %host, i64 %thread, i64 1)
  %lock_pointer = call ptr @thread_word(ptr %host, i64 %thread, i64 2)
  br label %spin
spin:
  %turn = phi i64 [1, %entry], [%next_turn, %pause], [%next_turn, %clock], [1, %sleep], [1, %withdraw]
  %since = phi i64 [0, %entry], [%since, %pause], [%start, %clock], [0, %sleep], [0, %withdraw]
  %is_ready = call i1 @is_ready(ptr %host, i64 %thread)
  br i1 %is_ready, label %done, label %pause
pause:
  $pause
  %next_turn = add i64 %turn, 1
  %phase = and i64 %turn, 63
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %clock, label %spin
clock:
  %now = call i64 @nanoseconds(ptr %host)
  %is_first = icmp eq i64 %since, 0
  %start = select i1 %is_first, i64 %now, i64 %since
  ; Unsigned, so a clock that is set back ends the spinning too.
  %elapsed = sub i64 %now, %start
  %is_early = icmp ult i64 %elapsed, $spin_nanoseconds
  br i1 %is_early, label %spin, label %announce
announce:
  store atomic i64 1, ptr %sleeping seq_cst, align 8
  %became_ready = call i1 @is_ready(ptr %host, i64 %thread)
  br i1 %became_ready, label %withdraw, label %sleep
withdraw:
  ; Whoever clears the flag first decides: if a waker did, its release of the lock must be consumed.
  %flag = atomicrmw xchg ptr %sleeping, i64 0 seq_cst
  %was_woken = icmp eq i64 %flag, 0
  br i1 %was_woken, label %sleep, label %spin
sleep:
  %lock = load ptr, ptr %lock_pointer
  %acquire = call ptr @pointer_at(ptr %host, i64 2)
  call $system i32 %acquire(ptr %lock, i32 1)
  br label %spin
done:
  ret void
}

define internal void @wake(ptr %host, i64 %thread) #0 {
  %sleeping = call ptr @thread_word(ptr %host, i64 %thread, i64 1)
  %seen = load atomic i64, ptr %sleeping seq_cst, align 8
  %may_sleep = icmp ne i64 %seen, 0
  br i1 %may_sleep, label %clear, label %done
clear:
  %flag = atomicrmw xchg ptr %sleeping, i64 0 seq_cst
  %sleeps = icmp ne i64 %flag, 0
  br i1 %sleeps, label %release, label %done
release:
  %lock_pointer = call ptr @thread_word(ptr %host, i64 %thread, i64 2)
  %lock = load ptr, ptr %lock_pointer
  %release_lock = call ptr @pointer_at(ptr %host, i64 3)
  call $system void %release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; Runs tasks from the ticket of %victim until it is empty, and returns how many.
define internal i64 @drain(ptr %host, i64 %thread, i64 %victim) #0 {
entry:
  %is_own = icmp eq i64 %thread, %victim
  %ticket_pointer = call ptr @thread_word(ptr %host, i64 %victim, i64 0)
  %job = call ptr @word(ptr %host, i64 3, i64 0)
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
  call void %function(ptr %arguments_pointer, i64 %begin, i64 %stop, i64 %thread)
  %next_count = add i64 %count, 1
  br label %look
done:
  ret i64 %count
}

define internal void @take_part(ptr %host, i64 %thread) #0 {
entry:
  %threads_pointer = call ptr @word(ptr %host, i64 3, i64 4)
  %threads = load atomic i64, ptr %threads_pointer seq_cst, align 8
  br label %visit
visit:
  %turn = phi i64 [0, %entry], [%next_turn, %visit]
  %count = phi i64 [0, %entry], [%total, %visit]
  %ahead = add i64 %thread, %turn
  %victim = urem i64 %ahead, %threads
  %ran = call i64 @drain(ptr %host, i64 %thread, i64 %victim)
  %total = add i64 %count, %ran
  %next_turn = add i64 %turn, 1
  %has_more = icmp ult i64 %next_turn, %threads
  br i1 %has_more, label %visit, label %settle
settle:
  %remaining = call ptr @word(ptr %host, i64 2, i64 0)
  %before = atomicrmw sub ptr %remaining, i64 %total seq_cst
  %was_last = icmp eq i64 %before, %total
  br i1 %was_last, label %finish, label %done
finish:
  call void @wake(ptr %host, i64 0)
  br label %done
done:
  ret void
}

define internal $system void @worker(ptr %line) #0 {
entry:
  %thread = call i64 @read(ptr %line, i64 3)
  %host = call ptr @pointer_at(ptr %line, i64 4)
  br label %serve
serve:
  call void @wait(ptr %host, i64 %thread)
  %is_dismissed = call i1 @is_dismissed(ptr %host, i64 %thread)
  br i1 %is_dismissed, label %done, label %work
work:
  call void @take_part(ptr %host, i64 %thread)
  br label %serve
done:
  ret void
}

; Has a worker's function return. No launch may be under way.
define internal void @dismiss(ptr %host, i64 %thread) #0 {
  %flag = call ptr @thread_word(ptr %host, i64 %thread, i64 5)
  store atomic i64 1, ptr %flag seq_cst, align 8
  call void @wake(ptr %host, i64 %thread)
  ret void
}

; The whole team comes, since OpenMP ends the threads that a smaller region leaves out.
define internal $system void @team_member(ptr %host) #0 {
  %ask_pointer = call ptr @word(ptr %host, i64 1, i64 4)
  %ask = load ptr, ptr %ask_pointer
  %number = call $system i32 %ask()
  %thread = zext i32 %number to i64
  %threads_pointer = call ptr @word(ptr %host, i64 3, i64 4)
  %threads = load i64, ptr %threads_pointer
  %is_wanted = icmp ult i64 %thread, %threads
  br i1 %is_wanted, label %work, label %done
work:
  call void @take_part(ptr %host, i64 %thread)
  br label %done
done:
  ret void
}

; Makes what is missing of %wanted threads, and returns how many there are. A flag admits one caller at a
; time; the others make do with the threads that there are.
define internal i64 @start_threads(ptr %host, i64 %wanted) #0 {
entry:
  %started_pointer = call ptr @word(ptr %host, i64 1, i64 1)
  %starting = call ptr @word(ptr %host, i64 1, i64 2)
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
  %new_lock = call ptr @pointer_at(ptr %host, i64 1)
  %lock = call $system ptr %new_lock()
  %has_lock = icmp ne ptr %lock, null
  br i1 %has_lock, label %hold, label %done
hold:
  %acquire = call ptr @pointer_at(ptr %host, i64 2)
  call $system i32 %acquire(ptr %lock, i32 0)
  %lock_pointer = call ptr @thread_word(ptr %host, i64 %thread, i64 2)
  store ptr %lock, ptr %lock_pointer
  %is_owner = icmp eq i64 %thread, 0
  br i1 %is_owner, label %count, label %spawn
spawn:
  %line = call ptr @thread_word(ptr %host, i64 %thread, i64 0)
  call void @write(ptr %line, i64 3, i64 %thread)
  %host_word = ptrtoint ptr %host to i64
  call void @write(ptr %line, i64 4, i64 %host_word)
  %start_thread = call ptr @pointer_at(ptr %host, i64 4)
  %identity = call $system i32 %start_thread(ptr @worker, ptr %line)
  %has_started = icmp ne i32 %identity, -1
  br i1 %has_started, label %count, label %done
count:
  %started = add i64 %thread, 1
  store atomic i64 %started, ptr %started_pointer release, align 8
  br label %test
done:
  store atomic i64 0, ptr %starting release, align 8
  ret i64 %thread
}

; %operands are the kernel, its units, its work and its arguments. Returns how many threads it has used.
; The kernel also gets the number of its thread, which most ignore. %watched is the run of a loop nest, or null.
define internal i64 @launch(ptr %host, ptr %operands, i64 %most_threads, ptr %watched) #0 {
entry:
  %function = load ptr, ptr %operands
  %units = call i64 @read(ptr %operands, i64 1)
  %estimate = call i64 @read(ptr %operands, i64 2)
  %arguments = getelementptr i64, ptr %operands, i64 3
  %is_empty = icmp eq i64 %units, 0
  br i1 %is_empty, label %skip, label %weigh
skip:
  ret i64 1
weigh:
  %half = ashr i64 %estimate, 1
  %is_heavy = icmp sge i64 %half, $work_per_thread
  br i1 %is_heavy, label %divide, label %alone
divide:
  %worthwhile = udiv i64 %estimate, $work_per_thread
  %useful = call i64 @llvm.umin.i64(i64 %worthwhile, i64 %units)
  %wanted = call i64 @llvm.umin.i64(i64 %useful, i64 %most_threads)
  %region_pointer = call ptr @word(ptr %host, i64 1, i64 3)
  %region = load ptr, ptr %region_pointer
  %borrows = icmp ne ptr %region, null
  br i1 %borrows, label %count, label %start
start:
  %started = call i64 @start_threads(ptr %host, i64 %wanted)
  br label %count
count:
  %available = phi i64 [%wanted, %divide], [%started, %start]
  %threads = call i64 @llvm.umin.i64(i64 %wanted, i64 %available)
  %is_shared = icmp ugt i64 %threads, 1
  br i1 %is_shared, label %acquire, label %alone
acquire:
  ; The launches inside a parallel loop all find it busy, and should not fight over its line.
  %busy = call ptr @word(ptr %host, i64 1, i64 0)
  %seen = load atomic i64, ptr %busy monotonic, align 8
  %is_free = icmp eq i64 %seen, 0
  br i1 %is_free, label %claim, label %alone
claim:
  %swap = cmpxchg ptr %busy, i64 0, i64 1 seq_cst seq_cst
  %is_owner = extractvalue {i64, i1} %swap, 1
  br i1 %is_owner, label %publish, label %alone
alone:
  call void %function(ptr %arguments, i64 0, i64 %units, i64 0)
  ret i64 1
publish:
  %most = mul i64 %threads, $tasks_per_thread
  %tasks = call i64 @llvm.umin.i64(i64 %units, i64 %most)
  %job = call ptr @word(ptr %host, i64 3, i64 0)
  store ptr %function, ptr %job
  %arguments_word = ptrtoint ptr %arguments to i64
  call void @write(ptr %job, i64 1, i64 %arguments_word)
  call void @write(ptr %job, i64 2, i64 %units)
  call void @write(ptr %job, i64 3, i64 %tasks)
  %threads_pointer = call ptr @word(ptr %host, i64 3, i64 4)
  store atomic i64 %threads, ptr %threads_pointer release, align 8
  %remaining = call ptr @word(ptr %host, i64 2, i64 0)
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
  %ticket_pointer = call ptr @thread_word(ptr %host, i64 %thread, i64 0)
  store atomic i64 %ticket, ptr %ticket_pointer seq_cst, align 8
  call void @wake(ptr %host, i64 %thread)
  %has_more = icmp ne i64 %thread, 0
  br i1 %has_more, label %deal, label %dealt
dealt:
  br i1 %borrows, label %borrow, label %work
borrow:
  call $system void %region(ptr @team_member, ptr %host, i32 0, i32 0)
  br label %release
work:
  call void @take_part(ptr %host, i64 0)
  call void @watch_while_waiting(ptr %host, ptr %watched)
  call void @wait(ptr %host, i64 0)
  br label %release
release:
  store atomic i64 0, ptr %busy release, align 8
  ret i64 %threads
}

declare i64 @llvm.umin.i64(i64, i64)

attributes #0 = { nounwind noinline noredzone "no-builtins" "probe-stack"="inline-asm" }
