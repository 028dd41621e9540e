; The pool's host, over POSIX threads. A lock is a semaphore, since any thread may release one.

@host_functions = private constant [5 x ptr] [
    ptr @timespec_get, ptr @new_lock, ptr @acquire, ptr @release, ptr @start_thread]

define internal ptr @new_lock() #0 {
  %lock = call ptr @malloc(i64 32)
  %is_made = icmp ne ptr %lock, null
  br i1 %is_made, label %start, label %done
start:
  call i32 @sem_init(ptr %lock, i32 0, i32 1)
  br label %done
done:
  ret ptr %lock
}

; The pool only ever tries a new lock, so this always waits. A signal ends the wait early.
define internal i32 @acquire(ptr %lock, i32 %waits) #0 {
entry:
  br label %wait
wait:
  %result = call i32 @sem_wait(ptr %lock)
  %is_held = icmp eq i32 %result, 0
  br i1 %is_held, label %done, label %wait
done:
  ret i32 1
}

define internal void @release(ptr %lock) #0 {
  call i32 @sem_post(ptr %lock)
  ret void
}

; The thread's handle goes into the last word of its line. Some systems' stacks are too small for a kernel.
define internal i32 @start_thread(ptr %function, ptr %line) #0 {
  %attributes = alloca [16 x i64]
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 $stack_bytes)
  %handle = getelementptr i64, ptr %line, i64 15
  %error = call i32 @pthread_create(ptr %handle, ptr %attributes, ptr %function, ptr %line)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %has_failed = icmp ne i32 %error, 0
  %result = sext i1 %has_failed to i32
  ret i32 %result
}

; The processors that the process may use.
define internal i64 @count_processors() #0 {
  %mask = alloca i1024, align 8
  store i1024 1, ptr %mask, align 8
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %bits = load i1024, ptr %mask, align 8
  %wide = call i1024 @llvm.ctpop.i1024(i1024 %bits)
  %count = trunc i1024 %wide to i64
  ret i64 %count
}

; Gives the number of threads that runs may use. Starting them now keeps allocation out of a run.
define internal i64 @open_pool(ptr %host, i64 %wanted) #0 {
  call void @copy(ptr %host, ptr @host_functions, i64 5)
  %allowed = call i64 @llvm.umin.i64(i64 %wanted, i64 $thread_limit)
  %started = call i64 @start_threads(ptr %host, i64 %allowed)
  %threads = call i64 @llvm.umax.i64(i64 %started, i64 1)
  ret i64 %threads
}

define internal void @close_pool(ptr %host, i64 %threads) #0 {
entry:
  br label %next
next:
  %after = phi i64 [%threads, %entry], [%thread, %end]
  %thread = sub i64 %after, 1
  %is_worker = icmp ne i64 %thread, 0
  br i1 %is_worker, label %end, label %free
end:
  call void @dismiss(ptr %host, i64 %thread)
  %handle_pointer = call ptr @thread_word(ptr %host, i64 %thread, i64 15)
  %handle = load i64, ptr %handle_pointer
  call i32 @pthread_join(i64 %handle, ptr null)
  br label %next
free:
  ; Last, since a worker may be waking the owner. A thread that failed to start has left a lock too.
  %number = phi i64 [0, %next], [%next_number, %free]
  %lock_pointer = call ptr @thread_word(ptr %host, i64 %number, i64 2)
  %lock = load ptr, ptr %lock_pointer
  call void @free(ptr %lock)
  %next_number = add i64 %number, 1
  %has_more = icmp ult i64 %next_number, $thread_limit
  br i1 %has_more, label %free, label %done
done:
  ret void
}

declare i32 @timespec_get(ptr, i32)
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_wait(ptr)
declare i32 @sem_post(ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i1024 @llvm.ctpop.i1024(i1024)
declare i64 @llvm.umax.i64(i64, i64)
