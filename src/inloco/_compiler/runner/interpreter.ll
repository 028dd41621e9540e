; Runs the instructions that `_artifact/instructions.py` describes.

define internal i64 @field(ptr %instruction, i64 %index) alwaysinline {
  %pointer = getelementptr i32, ptr %instruction, i64 %index
  %narrow = load i32, ptr %pointer
  %value = sext i32 %narrow to i64
  ret i64 %value
}

; Sets a variable by one of the arithmetic instructions, and returns whether 64 bits could hold the result.
define internal i1 @calculate(i64 %opcode, i64 %left, i64 %right, ptr %target) #0 {
entry:
  switch i64 %opcode, label %compare [
    i64 $Opcode_ADD, label %add  i64 $Opcode_MULTIPLY, label %multiply  i64 $Opcode_DIVIDE, label %divide]
add:
  %sum = call {i64, i1} @llvm.sadd.with.overflow.i64(i64 %left, i64 %right)
  br label %checked
multiply:
  %product = call {i64, i1} @llvm.smul.with.overflow.i64(i64 %left, i64 %right)
  br label %checked
checked:
  %pair = phi {i64, i1} [%sum, %add], [%product, %multiply]
  %wrapped = extractvalue {i64, i1} %pair, 0
  %overflows = extractvalue {i64, i1} %pair, 1
  store i64 %wrapped, ptr %target
  %fits = xor i1 %overflows, true
  ret i1 %fits
divide:
  %is_positive = icmp sgt i64 %right, 0
  br i1 %is_positive, label %floor, label %refuse
refuse:
  ret i1 false
floor:
  ; For n < 0, the floor of n / d is ~(~n / d).
  %sign = ashr i64 %left, 63
  %magnitude = xor i64 %left, %sign
  %divided = udiv i64 %magnitude, %right
  %quotient = xor i64 %divided, %sign
  store i64 %quotient, ptr %target
  ret i1 true
compare:
  %is_at_least = icmp sge i64 %left, %right
  %is_equal = icmp eq i64 %left, %right
  %wants_equal = icmp eq i64 %opcode, $Opcode_EQUAL
  %holds = select i1 %wants_equal, i1 %is_equal, i1 %is_at_least
  %truth = zext i1 %holds to i64
  %wants_minimum = icmp eq i64 %opcode, $Opcode_MINIMUM
  %takes_left = xor i1 %is_at_least, %wants_minimum
  %extreme = select i1 %takes_left, i64 %left, i64 %right
  %wants_extreme = icmp ule i64 %opcode, $Opcode_MINIMUM
  %answer = select i1 %wants_extreme, i64 %extreme, i64 %truth
  store i64 %answer, ptr %target
  ret i1 true
}

define internal i64 @aim(ptr %operands) #0 {
  %step = load i64, ptr %operands
  %steps = call i64 @read(ptr %operands, i64 1)
  %first = call i64 @read(ptr %operands, i64 2)
  %left = sub i64 %steps, %step
  %parity = and i64 %left, 1
  %choice = sub i64 4, %parity
  %block = call i64 @read(ptr %operands, i64 %choice)
  %start = call i64 @read(ptr %operands, i64 5)
  %stride = call i64 @read(ptr %operands, i64 6)
  %travelled = mul i64 %step, %stride
  %offset = add i64 %start, %travelled
  %usual = add i64 %block, %offset
  %is_first = icmp eq i64 %step, 0
  %has_first = icmp ne i64 %first, 0
  %takes_first = and i1 %is_first, %has_first
  %address = select i1 %takes_first, i64 %first, i64 %usual
  ret i64 %address
}

; Whether the host wants the run to end. %since holds the time of the last look, at first 0.
define internal i1 @is_interrupted(ptr %host, ptr %context, ptr %since) #0 {
entry:
  %now = call i64 @nanoseconds(ptr %host)
  %last = load i64, ptr %since
  %elapsed = sub i64 %now, %last
  %is_early = icmp ult i64 %elapsed, $signal_nanoseconds
  br i1 %is_early, label %no, label %due
due:
  store i64 %now, ptr %since
  %is_first = icmp eq i64 %last, 0
  br i1 %is_first, label %no, label %look
look:
  %ask = call ptr @pointer_at(ptr %host, i64 5)
  %answer = call $system i32 %ask(ptr %host, ptr %context)
  %has_raised = icmp ne i32 %answer, 0
  ret i1 %has_raised
no:
  ret i1 false
}

define internal void @record_time(ptr %host, i64 %times, i64 %piece, i64 %threads) #0 {
  %is_timed = icmp ne i64 %times, 0
  br i1 %is_timed, label %record, label %done
done:
  ret void
record:
  %start = inttoptr i64 %times to ptr
  %entry = getelementptr [2 x i64], ptr %start, i64 %piece
  %now = call i64 @nanoseconds(ptr %host)
  store i64 %now, ptr %entry
  %earlier = call i64 @read(ptr %entry, i64 1)
  %is_more = icmp sgt i64 %threads, %earlier
  %most = select i1 %is_more, i64 %threads, i64 %earlier
  call void @write(ptr %entry, i64 1, i64 %most)
  ret void
}

; The instruction that a word of the header names.
define internal ptr @place(ptr %table, i64 %name) alwaysinline {
  %code = call ptr @pointer_at(ptr %table, i64 $Header_INSTRUCTIONS)
  %word = call i64 @read(ptr %table, i64 %name)
  %instruction = getelementptr i32, ptr %code, i64 %word
  ret ptr %instruction
}

; Runs the instructions from %first up to %end, and returns an outcome. The prologue has no %host.
define internal i64 @interpret(
    ptr %host, ptr %table, ptr %variables, ptr %operands, ptr %status, ptr %context, i64 %times,
    ptr %first, ptr %end) #0 {
entry:
  %since = alloca i64
  store i64 0, ptr %since
  br label %fetch
fetch:
  %instruction = phi ptr [%first, %entry], [%pair, %proceed], [%elsewhere, %jump]
  %has_more = icmp ult ptr %instruction, %end
  br i1 %has_more, label %decode, label %finish
decode:
  %count = call i64 @field(ptr %instruction, i64 3)
  %first_pair = getelementptr i32, ptr %instruction, i64 $head_words
  %last_operand = getelementptr i64, ptr %operands, i64 %count
  br label %resolve
resolve:
  %this_pair = phi ptr [%first_pair, %decode], [%pair, %resolve]
  %operand = phi ptr [%operands, %decode], [%next_operand, %resolve]
  %variable = call i64 @field(ptr %this_pair, i64 0)
  %base = call i64 @read(ptr %variables, i64 %variable)
  %word = call i64 @field(ptr %this_pair, i64 1)
  %addend = call i64 @read(ptr %table, i64 %word)
  %resolved = add i64 %base, %addend
  store i64 %resolved, ptr %operand
  %pair = getelementptr i32, ptr %this_pair, i64 2
  %next_operand = getelementptr i64, ptr %operand, i64 1
  %has_operands = icmp ult ptr %next_operand, %last_operand
  br i1 %has_operands, label %resolve, label %dispatch
dispatch:
  %opcode = call i64 @field(ptr %instruction, i64 0)
  %target_number = call i64 @field(ptr %instruction, i64 1)
  %immediate = call i64 @field(ptr %instruction, i64 2)
  %target = getelementptr i64, ptr %variables, i64 %target_number
  %value = load i64, ptr %operands
  %site = load i64, ptr %status
  %is_launch = icmp eq i64 %opcode, $Opcode_LAUNCH
  br i1 %is_launch, label %weigh, label %choose
choose:
  switch i64 %opcode, label %arithmetic [
    i64 $Opcode_AIM, label %aim  i64 $Opcode_NEXT, label %next  i64 $Opcode_READ, label %read
    i64 $Opcode_WHILE, label %branch  i64 $Opcode_BRANCH, label %branch  i64 $Opcode_LOOP, label %loop
    i64 $Opcode_GUARD, label %guard  i64 $Opcode_WRITE, label %write  i64 $Opcode_PARALLEL, label %parallel
    i64 $Opcode_NEST, label %nest]
weigh:
  ; After a failure the run goes on for as long as something earlier may yet be to blame. No failure is site 0.
  %rank = sub i64 %site, 1
  %own_rank = sub i64 %immediate, 1
  %goes_on = icmp ule i64 %own_rank, %rank
  br i1 %goes_on, label %kernel, label %finish
kernel:
  %most_threads = call i64 @read(ptr %table, i64 $Header_THREADS)
  %threads = call i64 @launch(ptr %host, ptr %operands, i64 %most_threads, ptr null)
  call void @record_time(ptr %host, i64 %times, i64 %target_number, i64 %threads)
  br label %proceed
parallel:
  call void @parallel_loop(ptr %host, ptr %table, ptr %variables, ptr %operands, ptr %instruction, ptr %pair)
  br label %jump
nest:
  %ending = call i64 @run_nest(
      ptr %host, ptr %table, ptr %operands, ptr %context, ptr %since, i64 %times, i64 %target_number, ptr %variables)
  switch i64 %ending, label %proceed [
    i64 $Outcome_FAILED_CHECK, label %finish  i64 $Outcome_INTERRUPTED, label %abandon]
arithmetic:
  %right = call i64 @read(ptr %operands, i64 1)
  %fits = call i1 @calculate(i64 %opcode, i64 %value, i64 %right, ptr %target)
  %may_wrap = icmp ne ptr %host, null
  %is_accepted = or i1 %fits, %may_wrap
  br i1 %is_accepted, label %proceed, label %overflow
overflow:
  ret i64 $Outcome_OVERFLOW
guard:
  %holds = icmp eq i64 %value, %immediate
  br i1 %holds, label %proceed, label %refuse
refuse:
  ret i64 $Outcome_FAILED_GUARD
aim:
  %address = call i64 @aim(ptr %operands)
  store i64 %address, ptr %target
  br label %proceed
read:
  %source = inttoptr i64 %value to ptr
  %datum = load i64, ptr %source, align 1
  store i64 %datum, ptr %target
  br label %proceed
write:
  %destination = inttoptr i64 %value to ptr
  %written = call i64 @read(ptr %operands, i64 1)
  store i64 %written, ptr %destination
  br label %proceed
branch:
  %is_true = icmp ne i64 %value, 0
  br i1 %is_true, label %proceed, label %jump
loop:
  store i64 0, ptr %target
  %has_any_steps = icmp sgt i64 %value, 0
  br i1 %has_any_steps, label %proceed, label %jump
next:
  %step = load i64, ptr %target
  %next_step = add i64 %step, 1
  %has_steps = icmp slt i64 %next_step, %value
  ; The step that fails is the last, so that no later one can take the blame.
  %is_sound = icmp eq i64 %site, 0
  %counter = select i1 %is_sound, i64 %next_step, i64 %step
  store i64 %counter, ptr %target
  %repeats = and i1 %has_steps, %is_sound
  br i1 %repeats, label %again, label %proceed
again:
  %is_watched = icmp ne ptr %context, null
  br i1 %is_watched, label %watch, label %jump
watch:
  %is_interrupted = call i1 @is_interrupted(ptr %host, ptr %context, ptr %since)
  br i1 %is_interrupted, label %abandon, label %jump
abandon:
  ret i64 $Outcome_INTERRUPTED
jump:
  %elsewhere = getelementptr i32, ptr %pair, i64 %immediate
  br label %fetch
proceed:
  br label %fetch
finish:
  %last_site = load i64, ptr %status
  %has_failed = icmp ne i64 %last_site, 0
  %outcome = select i1 %has_failed, i64 $Outcome_FAILED_CHECK, i64 $Outcome_DONE
  ret i64 %outcome
}

; Runs the prologue. Whoever loads an artifact has put the addresses, the threads and the parameters in the table.
define internal $system i64 @inloco_set_sizes(ptr %table) #0 {
  %operands = alloca [2 x i64]
  ; The table's first word is zero: where the prologue starts, and a status with no failure.
  %first = call ptr @place(ptr %table, i64 $Header_ZERO)
  %end = call ptr @place(ptr %table, i64 $Header_BODY)
  %outcome = call i64 @interpret(
      ptr null, ptr %table, ptr %table, ptr %operands, ptr %table, ptr null, i64 0, ptr %first, ptr %end)
  ret i64 %outcome
}

; A run's frame holds operands, then the variables. These are its words before the arena's variable.
define internal i64 @frame_head(ptr %table) alwaysinline {
  %operands = call i64 @read(ptr %table, i64 $Header_MOST_OPERANDS)
  %variables = call i64 @read(ptr %table, i64 $Header_VARIABLES)
  %below = add i64 %operands, %variables
  %words = add i64 %below, $Base_ARENA
  ret i64 %words
}

; %arrays is the place in the frame from which it holds the addresses of the arena and the arrays.
define internal i64 @run_in(ptr %frame, ptr %arrays, ptr %host, ptr %table, ptr %status, ptr %context) alwaysinline {
  store [$status_words x i64] zeroinitializer, ptr %status
  %variables = getelementptr i64, ptr %arrays, i64 -$Base_ARENA
  store i64 0, ptr %variables
  %status_variable = getelementptr ptr, ptr %variables, i64 $Base_STATUS
  store ptr %status, ptr %status_variable
  %times = call i64 @read(ptr %table, i64 $Header_TIMES)
  %first = call ptr @place(ptr %table, i64 $Header_BODY)
  %end = call ptr @place(ptr %table, i64 $Header_END)
  %outcome = call i64 @interpret(
      ptr %host, ptr %table, ptr %variables, ptr %frame, ptr %status, ptr %context, i64 %times, ptr %first, ptr %end)
  ret i64 %outcome
}

; Copies at least one word.
define internal void @copy(ptr %target, ptr %source, i64 %count) #0 {
entry:
  br label %copy
copy:
  %number = phi i64 [0, %entry], [%next_number, %copy]
  %word = call i64 @read(ptr %source, i64 %number)
  call void @write(ptr %target, i64 %number, i64 %word)
  %next_number = add i64 %number, 1
  %has_more = icmp ult i64 %next_number, %count
  br i1 %has_more, label %copy, label %done
done:
  ret void
}

; The %count arrays are the arena, on a boundary of 64 bytes, the inputs, the outputs, and any counts.
define internal $system i64 @inloco_run(ptr %host, ptr %table, ptr %given, i64 %count, ptr %status, ptr %context) #0 {
  %head = call i64 @frame_head(ptr %table)
  %words = add i64 %head, %count
  %frame = alloca i64, i64 %words
  %arrays = getelementptr i64, ptr %frame, i64 %head
  call void @copy(ptr %arrays, ptr %given, i64 %count)
  %outcome = call i64 @run_in(ptr %frame, ptr %arrays, ptr %host, ptr %table, ptr %status, ptr %context)
  ret i64 %outcome
}

declare {i64, i1} @llvm.sadd.with.overflow.i64(i64, i64)
declare {i64, i1} @llvm.smul.with.overflow.i64(i64, i64)
