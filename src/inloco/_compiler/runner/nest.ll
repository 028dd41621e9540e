; Runs the kernel of a loop nest, which `_llvm/nest.py` writes. That calls back through the first words of a
; "run": 0 to launch a large step, 1 to look for Ctrl-C. The others are for those two functions:
; 2 host, 3 table, 4 context, 5 the address of the time of the last look, 6 times, 7 piece. Word 8 is the
; address of the variables.

define internal i64 @run_nest(
    ptr %host, ptr %table, ptr %operands, ptr %context, ptr %since, i64 %times, i64 %piece,
    ptr %variables) #0 {
  %run = alloca [9 x i64]
  call void @set_pointer(ptr %run, i64 0, ptr @launch_from_nest)
  call void @set_pointer(ptr %run, i64 1, ptr @is_nest_interrupted)
  call void @set_pointer(ptr %run, i64 2, ptr %host)
  call void @set_pointer(ptr %run, i64 3, ptr %table)
  call void @set_pointer(ptr %run, i64 4, ptr %context)
  call void @set_pointer(ptr %run, i64 5, ptr %since)
  call void @write(ptr %run, i64 6, i64 %times)
  call void @write(ptr %run, i64 7, i64 %piece)
  call void @set_pointer(ptr %run, i64 8, ptr %variables)
  %kernel = load ptr, ptr %operands
  %given = getelementptr i64, ptr %operands, i64 1
  %outcome = call i64 %kernel(ptr %given, ptr %run)
  call void @record_time(ptr %host, i64 %times, i64 %piece, i64 1)
  ret i64 %outcome
}

define internal void @launch_from_nest(ptr %run, ptr %operands) #0 {
  %host = call ptr @pointer_at(ptr %run, i64 2)
  %table = call ptr @pointer_at(ptr %run, i64 3)
  %most_threads = call i64 @read(ptr %table, i64 $Header_THREADS)
  %threads = call i64 @launch(ptr %host, ptr %operands, i64 %most_threads)
  %times = call i64 @read(ptr %run, i64 6)
  %piece = call i64 @read(ptr %run, i64 7)
  call void @record_time(ptr %host, i64 %times, i64 %piece, i64 %threads)
  ret void
}

define internal i1 @is_nest_interrupted(ptr %run) #0 {
  %context = call ptr @pointer_at(ptr %run, i64 4)
  %is_watched = icmp ne ptr %context, null
  br i1 %is_watched, label %watch, label %no
watch:
  %host = call ptr @pointer_at(ptr %run, i64 2)
  %since = call ptr @pointer_at(ptr %run, i64 5)
  %answer = call i1 @is_interrupted(ptr %host, ptr %context, ptr %since)
  ret i1 %answer
no:
  ret i1 false
}
