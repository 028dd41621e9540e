; The runner's two functions as Python built-ins. Their `self` is an array that holds the host, whose words
; from 6 on are these:
;   6 PyEval_SaveThread     8 PyErr_CheckSignals           10 PyLong_FromLongLong    12 None
;   7 PyEval_RestoreThread  9 PyBytes_FromStringAndSize    11 Py_IncRef              13 int
;  14 PyLong_AsVoidPtr

define internal ptr @data_of(ptr %array) alwaysinline {
  %field = getelementptr i8, ptr %array, i64 $data_offset
  %data = load ptr, ptr %field
  ret ptr %data
}

; An array's data, or the address that an int holds.
define internal ptr @address_in(ptr %host, ptr %object) alwaysinline {
  %data_field = getelementptr i8, ptr %object, i64 $data_offset
  %type = call ptr @pointer_at(ptr %data_field, i64 -1)
  %int = call ptr @pointer_at(ptr %host, i64 13)
  %is_int = icmp eq ptr %type, %int
  br i1 %is_int, label %number, label %array
array:
  %data = load ptr, ptr %data_field
  ret ptr %data
number:
  %convert = call ptr @pointer_at(ptr %host, i64 14)
  %address = call $system ptr %convert(ptr %object)
  ret ptr %address
}

; Whether a signal's handler has raised an exception.
define $system i32 @python_is_interrupted(ptr %host, ptr %state) #0 {
  %restore = call ptr @pointer_at(ptr %host, i64 7)
  call $system void %restore(ptr %state)
  %check = call ptr @pointer_at(ptr %host, i64 8)
  %answer = call $system i32 %check()
  %save = call ptr @pointer_at(ptr %host, i64 6)
  call $system ptr %save()
  ret i32 %answer
}

; set_sizes(table) gives the outcome.
define $system ptr @python_set_sizes(ptr %self, ptr %array) #0 {
  %host = call ptr @data_of(ptr %self)
  %table = call ptr @data_of(ptr %array)
  %outcome = call $system i64 @inloco_set_sizes(ptr %table)
  %make_int = call ptr @pointer_at(ptr %host, i64 10)
  %result = call $system ptr %make_int(i64 %outcome)
  ret ptr %result
}

; run(table, arena, *arrays) gives None, the status words and the variables of a failure, or no bytes if the arrays
; do not lie as the table's distances expect. Each of those is two arrays by number, least and range, as in
; `aliasing.py`.
define $system ptr @python_run(ptr %self, ptr %objects, i64 %object_count) #0 {
entry:
  %status = alloca [$status_words x i64], align 64
  %host = call ptr @data_of(ptr %self)
  %table_object = load ptr, ptr %objects
  %table = call ptr @data_of(ptr %table_object)
  %head = call i64 @frame_head(ptr %table)
  %words = add i64 %head, %object_count
  %frame = alloca i64, i64 %words
  %arena = getelementptr i64, ptr %frame, i64 %head
  br label %collect
collect:
  %number = phi i64 [1, %entry], [%next_number, %collect]
  %slot = phi ptr [%arena, %entry], [%next_slot, %collect]
  %object = call ptr @pointer_at(ptr %objects, i64 %number)
  %address = call ptr @address_in(ptr %host, ptr %object)
  store ptr %address, ptr %slot
  %next_slot = getelementptr ptr, ptr %slot, i64 1
  %next_number = add i64 %number, 1
  %has_objects = icmp ult i64 %next_number, %object_count
  br i1 %has_objects, label %collect, label %collected
collected:
  %arrays = getelementptr ptr, ptr %arena, i64 1
  %first_word = call i64 @read(ptr %table, i64 $Header_DISTANCES)
  %last_word = call i64 @read(ptr %table, i64 $Header_DISTANCES_END)
  br label %distances
distances:
  %word = phi i64 [%first_word, %collected], [%next_word, %measure]
  %has_distances = icmp ult i64 %word, %last_word
  br i1 %has_distances, label %measure, label %decide
measure:
  %distance = getelementptr i64, ptr %table, i64 %word
  %one = load i64, ptr %distance
  %one_address = call i64 @read(ptr %arrays, i64 %one)
  %other = call i64 @read(ptr %distance, i64 1)
  %other_address = call i64 @read(ptr %arrays, i64 %other)
  %apart = sub i64 %one_address, %other_address
  %least = call i64 @read(ptr %distance, i64 2)
  %excess = sub i64 %apart, %least
  %range = call i64 @read(ptr %distance, i64 3)
  %next_word = add i64 %word, 4
  %is_as_planned = icmp ule i64 %excess, %range
  br i1 %is_as_planned, label %distances, label %report
decide:
  %work = call i64 @read(ptr %table, i64 $Header_WORK)
  %is_brief = icmp slt i64 %work, $brief_work
  br i1 %is_brief, label %run, label %release
release:
  %save = call ptr @pointer_at(ptr %host, i64 6)
  %saved = call $system ptr %save()
  br label %run
run:
  %state = phi ptr [null, %decide], [%saved, %release]
  %outcome = call i64 @run_in(ptr %frame, ptr %arena, ptr %host, ptr %table, ptr %status, ptr %state)
  br i1 %is_brief, label %answer, label %reacquire
reacquire:
  %restore = call ptr @pointer_at(ptr %host, i64 7)
  call $system void %restore(ptr %state)
  br label %answer
answer:
  %is_done = icmp eq i64 %outcome, $Outcome_DONE
  br i1 %is_done, label %succeed, label %fail
succeed:
  %none = call ptr @pointer_at(ptr %host, i64 12)
  %keep = call ptr @pointer_at(ptr %host, i64 11)
  call $system void %keep(ptr %none)
  ret ptr %none
fail:
  %has_raised = icmp eq i64 %outcome, $Outcome_INTERRUPTED
  br i1 %has_raised, label %raise, label %record
raise:
  ret ptr null
record:
  %variable_count = call i64 @read(ptr %table, i64 $Header_VARIABLES)
  %record_words = add i64 %variable_count, $status_words
  %record_bytes = mul i64 %record_words, 8
  ; A copy has at least one word, so it takes the zero after the variables too.
  %copied = add i64 %variable_count, 1
  %room = add i64 %record_words, 1
  %failure = alloca i64, i64 %room
  call void @copy(ptr %failure, ptr %status, i64 $status_words)
  %after_status = getelementptr i64, ptr %failure, i64 $status_words
  %operand_count = call i64 @read(ptr %table, i64 $Header_MOST_OPERANDS)
  %variables = getelementptr i64, ptr %frame, i64 %operand_count
  call void @copy(ptr %after_status, ptr %variables, i64 %copied)
  br label %report
report:
  %contents = phi ptr [%status, %measure], [%failure, %record]
  %length = phi i64 [0, %measure], [%record_bytes, %record]
  %make_bytes = call ptr @pointer_at(ptr %host, i64 9)
  %bytes = call $system ptr %make_bytes(ptr %contents, i64 %length)
  ret ptr %bytes
}
