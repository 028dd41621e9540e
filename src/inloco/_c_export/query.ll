; Choosing the variant for a call's inputs, and finding the memory that it needs.
;
; The model keeps a *known* tensor for each of a call's. An input's has the shape of the last call, and in place of
; `data` its value if it steers. A variant's prologue reads those, and fills in the rest; see `linking.py`.

define internal ptr @tensor_at(ptr %tensors, i64 %number) alwaysinline {
  %tensor = getelementptr [$Tensor_WORDS x i64], ptr %tensors, i64 %number
  ret ptr %tensor
}

; The inputs have the first numbers, and the outputs the others.
define internal ptr @given(ptr %inputs, ptr %outputs, i64 %number) alwaysinline {
  %is_input = icmp ult i64 %number, $inputs
  %tensors = select i1 %is_input, ptr %inputs, ptr %outputs
  %first = select i1 %is_input, i64 0, i64 $inputs
  %place = sub i64 %number, %first
  %tensor = call ptr @tensor_at(ptr %tensors, i64 %place)
  ret ptr %tensor
}

define internal ptr @known(ptr %model, i64 %number) alwaysinline {
  %tensors = getelementptr i64, ptr %model, i64 $Model_KNOWN
  %tensor = call ptr @tensor_at(ptr %tensors, i64 %number)
  ret ptr %tensor
}

define internal i64 @needed_bytes(ptr %model, i64 %number) alwaysinline {
  %known = call ptr @known(ptr %model, i64 %number)
  %bytes = call i64 @read(ptr %known, i64 $Tensor_BYTES)
  ret i64 %bytes
}

define internal i64 @declared(i64 %number, i64 %word) alwaysinline {
  %pointer = getelementptr [$Declaration_WORDS x i64], ptr @${name}_tensors, i64 %number, i64 %word
  %value = load i64, ptr %pointer
  ret i64 %value
}

; Fails with a message about one tensor.
define internal i32 @blame(ptr %message, i32 %status, ptr %format, i64 %number, i64 %first, i64 %second) #0 {
  %label = call ptr @pointer_at(ptr @labels, i64 %number)
  %result = call i32 @fail(ptr %message, i32 %status, ptr %format, ptr %label, i64 %first, i64 %second)
  ret i32 %result
}

define internal i32 @check_buffer(ptr %tensor, i64 %number, i64 %needed, ptr %message) #0 {
  %address = call i64 @read(ptr %tensor, i64 $Tensor_DATA)
  %claimed = call i64 @read(ptr %tensor, i64 $Tensor_BYTES)
  %is_null = icmp eq i64 %address, 0
  %bytes = select i1 %is_null, i64 0, i64 %claimed
  %is_small = icmp ult i64 %bytes, %needed
  br i1 %is_small, label %small, label %align
small:
  %too_small = call i32 @blame(
      ptr %message, i32 $Status_BAD_ARGUMENT, ptr @small_buffer, i64 %number, i64 %needed, i64 %bytes)
  ret i32 %too_small
align:
  %alignment = getelementptr i8, ptr @alignments, i64 %number
  %narrow_unit = load i8, ptr %alignment
  %unit = zext i8 %narrow_unit to i64
  %mask = sub i64 %unit, 1
  %excess = and i64 %address, %mask
  %is_aligned = icmp eq i64 %excess, 0
  br i1 %is_aligned, label %done, label %misaligned
misaligned:
  %status = call i32 @blame(ptr %message, i32 $Status_BAD_ARGUMENT, ptr @misaligned, i64 %number, i64 %unit, i64 0)
  ret i32 %status
done:
  ret i32 $Status_OK
}

; A new value in a known tensor calls for a new choice.
define internal void @note(ptr %model, ptr %known, i64 %word, i64 %value) alwaysinline {
  %old = call i64 @read(ptr %known, i64 %word)
  %is_same = icmp eq i64 %old, %value
  br i1 %is_same, label %done, label %change
change:
  call void @write(ptr %known, i64 %word, i64 %value)
  call void @write(ptr %model, i64 $Model_VARIANT, i64 0)
  br label %done
done:
  ret void
}

define internal i32 @note_input(ptr %model, ptr %tensor, i64 %number, ptr %message) #0 {
entry:
  %value_pointer = alloca i64
  %known = call ptr @known(ptr %model, i64 %number)
  %rank = call i64 @read(ptr %tensor, i64 $Tensor_RANK)
  %wanted_rank = call i64 @declared(i64 %number, i64 $Declaration_RANK)
  %has_rank = icmp eq i64 %rank, %wanted_rank
  br i1 %has_rank, label %next, label %other_rank
other_rank:
  %bad_rank = call i32 @blame(
      ptr %message, i32 $Status_BAD_SHAPE, ptr @other_rank, i64 %number, i64 %wanted_rank, i64 %rank)
  ret i32 %bad_rank
next:
  %axis = phi i64 [0, %entry], [%next_axis, %keep]
  %has_more = icmp ult i64 %axis, %rank
  br i1 %has_more, label %test, label %steer
test:
  %word = add i64 %axis, $Tensor_SHAPE
  %size = call i64 @read(ptr %tensor, i64 %word)
  %offset = mul i64 %axis, 3
  %least_word = add i64 %offset, $Declaration_SIZES
  %most_word = add i64 %least_word, 1
  %step_word = add i64 %least_word, 2
  %least = call i64 @declared(i64 %number, i64 %least_word)
  %most = call i64 @declared(i64 %number, i64 %most_word)
  %step = call i64 @declared(i64 %number, i64 %step_word)
  %above = sub i64 %size, %least
  %span = sub i64 %most, %least
  %is_within = icmp ule i64 %above, %span
  %rest = urem i64 %above, %step
  %is_on_step = icmp eq i64 %rest, 0
  %is_served = and i1 %is_within, %is_on_step
  br i1 %is_served, label %keep, label %out_of_range
out_of_range:
  %range = call ptr @pointer_at(ptr @ranges, i64 %number)
  %bad_size = call i32 @fail(ptr %message, i32 $Status_BAD_SHAPE, ptr @out_of_range, ptr %range, i64 %axis, i64 %size)
  ret i32 %bad_size
keep:
  call void @note(ptr %model, ptr %known, i64 %word, i64 %size)
  %next_axis = add i64 %axis, 1
  br label %next
steer:
  %flag = call i64 @declared(i64 %number, i64 $Declaration_IS_STEERING)
  %steers = icmp ne i64 %flag, 0
  br i1 %steers, label %check, label %done
check:
  %bytes = call i64 @declared(i64 %number, i64 $Declaration_ITEM_BYTES)
  %fault = call i32 @check_buffer(ptr %tensor, i64 %number, i64 %bytes, ptr %message)
  %is_sound = icmp eq i32 %fault, $Status_OK
  br i1 %is_sound, label %fetch, label %done
fetch:
  %data = load ptr, ptr %tensor
  store i64 0, ptr %value_pointer
  call ptr @memcpy(ptr %value_pointer, ptr %data, i64 %bytes)
  %value = load i64, ptr %value_pointer
  call void @note(ptr %model, ptr %known, i64 $Tensor_DATA, i64 %value)
  br label %done
done:
  %status = phi i32 [$Status_OK, %steer], [%fault, %check], [$Status_OK, %fetch]
  ret i32 %status
}

; Makes the table of the first variant whose guards hold for the known inputs.
define internal i32 @choose(ptr %model, ptr %message) #0 {
entry:
  %table = getelementptr i64, ptr %model, i64 $table
  %threads = call i64 @read(ptr %model, i64 $Model_THREADS)
  br label %try
try:
  %number = phi i64 [0, %entry], [%next_number, %next]
  %variant = getelementptr [$Variant_WORDS x i64], ptr @variants, i64 %number
  %first_table = call ptr @pointer_at(ptr %variant, i64 $Variant_TABLE)
  %words = call i64 @read(ptr %variant, i64 $Variant_TABLE_WORDS)
  call void @copy(ptr %table, ptr %first_table, i64 %words)
  %instructions = call i64 @read(ptr %variant, i64 $Variant_INSTRUCTIONS)
  call void @write(ptr %table, i64 $Header_INSTRUCTIONS, i64 %instructions)
  call void @write(ptr %table, i64 $Header_THREADS, i64 %threads)
  %model_word = call i64 @read(ptr %variant, i64 $Variant_MODEL_WORD)
  call void @set_pointer(ptr %table, i64 %model_word, ptr %model)
  %outcome = call i64 @inloco_set_sizes(ptr %table)
  %serves = icmp eq i64 %outcome, $Outcome_DONE
  br i1 %serves, label %found, label %next
found:
  call void @set_pointer(ptr %model, i64 $Model_VARIANT, ptr %variant)
  ret i32 $Status_OK
next:
  %next_number = add i64 %number, 1
  %has_more = icmp ult i64 %next_number, $variants
  br i1 %has_more, label %try, label %none
none:
  %status = call i32 @fail_plainly(ptr %message, i32 $Status_BAD_SHAPE, ptr @no_variant)
  ret i32 %status
}

; Readies the model for these inputs, and gives the outputs their shapes.
define internal i32 @settle(ptr %model, ptr %inputs, ptr %outputs, ptr %message) #0 {
entry:
  br label %next_input
next_input:
  %number = phi i64 [0, %entry], [%next_number, %note]
  %is_input = icmp ult i64 %number, $inputs
  br i1 %is_input, label %note, label %look
note:
  %input = call ptr @tensor_at(ptr %inputs, i64 %number)
  %fault = call i32 @note_input(ptr %model, ptr %input, i64 %number, ptr %message)
  %next_number = add i64 %number, 1
  %is_sound = icmp eq i32 %fault, $Status_OK
  br i1 %is_sound, label %next_input, label %done
look:
  %variant = call i64 @read(ptr %model, i64 $Model_VARIANT)
  %is_ready = icmp ne i64 %variant, 0
  br i1 %is_ready, label %next_output, label %choose
choose:
  %choice = call i32 @choose(ptr %model, ptr %message)
  %is_found = icmp eq i32 %choice, $Status_OK
  br i1 %is_found, label %next_output, label %done
next_output:
  %place = phi i64 [$inputs, %look], [$inputs, %choose], [%next_place, %describe]
  %is_output = icmp ult i64 %place, $tensors
  br i1 %is_output, label %describe, label %done
describe:
  %output = call ptr @given(ptr %inputs, ptr %outputs, i64 %place)
  %known = call ptr @known(ptr %model, i64 %place)
  %to = getelementptr i64, ptr %output, i64 $Tensor_RANK
  %from = getelementptr i64, ptr %known, i64 $Tensor_RANK
  %rank = load i64, ptr %from
  %words = add i64 %rank, 1
  call void @copy(ptr %to, ptr %from, i64 %words)
  %next_place = add i64 %place, 1
  br label %next_output
done:
  %status = phi i32 [%fault, %note], [%choice, %choose], [$Status_OK, %next_output]
  ret i32 %status
}

; Where a call's use of a buffer ends. A query may still be given the buffers of a smaller call.
define internal i64 @end_of(ptr %model, ptr %tensor, i64 %number) alwaysinline {
  %start = load i64, ptr %tensor
  %needed = call i64 @needed_bytes(ptr %model, i64 %number)
  %claimed = call i64 @read(ptr %tensor, i64 $Tensor_BYTES)
  %bytes = call i64 @llvm.umin.i64(i64 %needed, i64 %claimed)
  %end = add i64 %start, %bytes
  ret i64 %end
}

; The number of the first written tensor that overlaps this other one, or -1. One without data overlaps none.
define internal i64 @overwriter(ptr %model, ptr %inputs, ptr %outputs, i64 %number) #0 {
entry:
  %tensor = call ptr @given(ptr %inputs, ptr %outputs, i64 %number)
  %start = load i64, ptr %tensor
  %end = call i64 @end_of(ptr %model, ptr %tensor, i64 %number)
  br label %next
next:
  %cursor = phi ptr [@written, %entry], [%next_cursor, %compare]
  %other = load i64, ptr %cursor
  %is_last = icmp slt i64 %other, 0
  br i1 %is_last, label %done, label %compare
compare:
  %other_tensor = call ptr @given(ptr %inputs, ptr %outputs, i64 %other)
  %other_start = load i64, ptr %other_tensor
  %other_end = call i64 @end_of(ptr %model, ptr %other_tensor, i64 %other)
  %low = call i64 @llvm.umax.i64(i64 %start, i64 %other_start)
  %high = call i64 @llvm.umin.i64(i64 %end, i64 %other_end)
  %meet = icmp ult i64 %low, %high
  %lowest = call i64 @llvm.umin.i64(i64 %start, i64 %other_start)
  %have_data = icmp ne i64 %lowest, 0
  %are_two = icmp ne i64 %other, %number
  %matter = and i1 %have_data, %are_two
  %overlap = and i1 %meet, %matter
  %next_cursor = getelementptr i64, ptr %cursor, i64 1
  br i1 %overlap, label %done, label %next
done:
  ret i64 %other
}

define internal i64 @whole_lines(i64 %bytes) alwaysinline {
  %raised = add i64 %bytes, 63
  %lines = and i64 %raised, -64
  ret i64 %lines
}

; Scratch memory holds the arena, and then a copy of each input that an output overlaps. This finds their bytes.
; If there is a place for them, it also makes the copies, and has the run read those.
define internal i32 @lay_out(ptr %model, ptr %inputs, ptr %outputs, ptr %place, ptr %result, ptr %message) #0 {
entry:
  %table = getelementptr i64, ptr %model, i64 $table
  %arena_bytes = call i64 @read(ptr %table, i64 $Header_SCRATCH_BYTES)
  br label %next
next:
  %number = phi i64 [0, %entry], [%next_number, %look], [%next_number, %reserve], [%next_number, %copy]
  %used = phi i64 [%arena_bytes, %entry], [%used, %look], [%total, %reserve], [%total, %copy]
  %has_more = icmp ult i64 %number, $tensors
  br i1 %has_more, label %look, label %done
look:
  %next_number = add i64 %number, 1
  %other = call i64 @overwriter(ptr %model, ptr %inputs, ptr %outputs, i64 %number)
  %is_apart = icmp slt i64 %other, 0
  br i1 %is_apart, label %next, label %judge
judge:
  ; The written inputs come first, so `other` is an output only if none of those overlaps.
  %flag = call i64 @declared(i64 %number, i64 $Declaration_IS_WRITTEN)
  %is_read = icmp eq i64 %flag, 0
  %is_under_output = icmp uge i64 %other, $inputs
  %can_copy = and i1 %is_read, %is_under_output
  br i1 %can_copy, label %reserve, label %refuse
refuse:
  %status = call i32 @blame(ptr %message, i32 $Status_BAD_ARGUMENT, ptr @overlap, i64 %number, i64 0, i64 0)
  ret i32 %status
reserve:
  %offset = call i64 @whole_lines(i64 %used)
  %bytes = call i64 @needed_bytes(ptr %model, i64 %number)
  %total = add i64 %offset, %bytes
  %has_place = icmp ne ptr %place, null
  br i1 %has_place, label %copy, label %next
copy:
  %input = call ptr @tensor_at(ptr %inputs, i64 %number)
  %data = load ptr, ptr %input
  %copied = getelementptr i8, ptr %place, i64 %offset
  call ptr @memcpy(ptr %copied, ptr %data, i64 %bytes)
  %arrays = getelementptr ptr, ptr %model, i64 $arrays
  call void @set_pointer(ptr %arrays, i64 %next_number, ptr %copied)
  br label %next
done:
  ; The caller's block may start anywhere within a line.
  %is_used = icmp ne i64 %used, 0
  %slack = select i1 %is_used, i64 63, i64 0
  %needed = add i64 %used, %slack
  store i64 %needed, ptr %result
  ret i32 $Status_OK
}

; Takes the model for one call, unless an argument is missing or another call has it.
define internal i32 @enter(ptr %model, ptr %inputs, ptr %outputs, i1 %has_the_rest, ptr %message) #0 {
entry:
  %has_model = icmp ne ptr %model, null
  %has_inputs = icmp ne ptr %inputs, null
  %has_outputs = icmp ne ptr %outputs, null
  %takes_none = icmp eq i64 $inputs, 0
  %gives_none = icmp eq i64 $inputs, $tensors
  %can_read = or i1 %has_inputs, %takes_none
  %can_write = or i1 %has_outputs, %gives_none
  %has_tensors = and i1 %can_read, %can_write
  %has_others = and i1 %has_model, %has_the_rest
  %is_complete = and i1 %has_tensors, %has_others
  br i1 %is_complete, label %claim, label %refuse
claim:
  %busy = getelementptr i64, ptr %model, i64 $Model_BUSY
  %was_busy = atomicrmw xchg ptr %busy, i64 1 acquire
  %is_ours = icmp eq i64 %was_busy, 0
  br i1 %is_ours, label %done, label %refuse
refuse:
  %format = phi ptr [@null_argument, %entry], [@in_use, %claim]
  %status = call i32 @fail_plainly(ptr %message, i32 $Status_BAD_ARGUMENT, ptr %format)
  ret i32 %status
done:
  ret i32 $Status_OK
}

define internal void @leave(ptr %model) alwaysinline {
  %busy = getelementptr i64, ptr %model, i64 $Model_BUSY
  store atomic i64 0, ptr %busy release, align 8
  ret void
}

define i32 @${name}_query(ptr %model, ptr %inputs, ptr %outputs, ptr %scratch_bytes, ptr %message) #0 {
entry:
  %has_result = icmp ne ptr %scratch_bytes, null
  %refusal = call i32 @enter(ptr %model, ptr %inputs, ptr %outputs, i1 %has_result, ptr %message)
  %has_entered = icmp eq i32 %refusal, $Status_OK
  br i1 %has_entered, label %settle, label %refuse
refuse:
  ret i32 %refusal
settle:
  %fault = call i32 @settle(ptr %model, ptr %inputs, ptr %outputs, ptr %message)
  %is_settled = icmp eq i32 %fault, $Status_OK
  br i1 %is_settled, label %next, label %done
next:
  %number = phi i64 [$inputs, %settle], [%next_number, %look], [%next_number, %tell]
  %has_more = icmp ult i64 %number, $tensors
  br i1 %has_more, label %look, label %measure
look:
  %next_number = add i64 %number, 1
  %output = call ptr @given(ptr %inputs, ptr %outputs, i64 %number)
  %data = load ptr, ptr %output
  %has_buffer = icmp ne ptr %data, null
  br i1 %has_buffer, label %next, label %tell
tell:
  %bytes = call i64 @needed_bytes(ptr %model, i64 %number)
  call void @write(ptr %output, i64 $Tensor_BYTES, i64 %bytes)
  br label %next
measure:
  %clash = call i32 @lay_out(ptr %model, ptr %inputs, ptr %outputs, ptr null, ptr %scratch_bytes, ptr %message)
  br label %done
done:
  %status = phi i32 [%fault, %settle], [%clash, %measure]
  call void @leave(ptr %model)
  ret i32 %status
}
