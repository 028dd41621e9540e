; Running a model. The run's arrays are the arena, the inputs, the hidden inputs, the outputs, the counts and the
; caller's list of outputs. The prologue has placed the hidden inputs and the counts.

define internal i32 @bind(ptr %model, ptr %inputs, ptr %outputs, ptr %message) #0 {
entry:
  %arrays = getelementptr ptr, ptr %model, i64 $arrays
  %variant = call ptr @pointer_at(ptr %model, i64 $Model_VARIANT)
  %count = call i64 @read(ptr %variant, i64 $Variant_ARRAYS)
  %last = sub i64 %count, 1
  call void @set_pointer(ptr %arrays, i64 %last, ptr %outputs)
  %hidden = call i64 @read(ptr %variant, i64 $Variant_HIDDEN)
  br label %next
next:
  %number = phi i64 [0, %entry], [%next_number, %bind]
  %has_more = icmp ult i64 %number, $tensors
  br i1 %has_more, label %bind, label %done
bind:
  %tensor = call ptr @given(ptr %inputs, ptr %outputs, i64 %number)
  %next_number = add i64 %number, 1
  %is_input = icmp ult i64 %number, $inputs
  %skipped = select i1 %is_input, i64 0, i64 %hidden
  %place = add i64 %next_number, %skipped
  %data = load ptr, ptr %tensor
  call void @set_pointer(ptr %arrays, i64 %place, ptr %data)
  %needed = call i64 @needed_bytes(ptr %model, i64 %number)
  %fault = call i32 @check_buffer(ptr %tensor, i64 %number, i64 %needed, ptr %message)
  %is_sound = icmp eq i32 %fault, $Status_OK
  br i1 %is_sound, label %next, label %done
done:
  %status = phi i32 [$Status_OK, %next], [%fault, %bind]
  ret i32 %status
}

define internal i32 @take_scratch(
    ptr %model, ptr %inputs, ptr %outputs, ptr %scratch, i64 %claimed, ptr %message) #0 {
entry:
  %needed_pointer = alloca i64
  %clash = call i32 @lay_out(ptr %model, ptr %inputs, ptr %outputs, ptr null, ptr %needed_pointer, ptr %message)
  %is_laid_out = icmp eq i32 %clash, $Status_OK
  br i1 %is_laid_out, label %measure, label %done
measure:
  %needed = load i64, ptr %needed_pointer
  %table = getelementptr i64, ptr %model, i64 $table
  %arena_bytes = call i64 @read(ptr %table, i64 $Header_SCRATCH_BYTES)
  %most_without_copies = add i64 %arena_bytes, 63
  %has_copies = icmp ugt i64 %needed, %most_without_copies
  %is_null = icmp eq ptr %scratch, null
  %bytes = select i1 %is_null, i64 0, i64 %claimed
  %is_enough = icmp uge i64 %bytes, %needed
  br i1 %is_enough, label %align, label %refuse
refuse:
  %cause = select i1 %has_copies, ptr @arena_and_copies, ptr @arena
  %status = call i32 @fail(ptr %message, i32 $Status_BAD_ARGUMENT, ptr @small_buffer, ptr %cause, i64 %needed, i64 %bytes)
  ret i32 %status
align:
  %start = ptrtoint ptr %scratch to i64
  %address = call i64 @whole_lines(i64 %start)
  call void @write(ptr %model, i64 $arrays, i64 %address)
  br i1 %has_copies, label %copy, label %done
copy:
  %arena = inttoptr i64 %address to ptr
  call i32 @lay_out(ptr %model, ptr %inputs, ptr %outputs, ptr %arena, ptr %needed_pointer, ptr %message)
  br label %done
done:
  ret i32 %clash
}

; A check is its status and the format of its message; see `messages.py`.
define internal i32 @report(ptr %checks, ptr %words, ptr %message) #0 {
  %site = load i64, ptr %words
  %number = sub i64 %site, 1
  %check = getelementptr [2 x i64], ptr %checks, i64 %number
  %status = load i32, ptr %check
  %format = call ptr @pointer_at(ptr %check, i64 1)
  ; The first detail tells a NaN from an Inf, as one of three bits.
  %seen = call i64 @read(ptr %words, i64 4)
  %bits = and i64 %seen, 7
  %kind = call ptr @pointer_at(ptr @kinds, i64 %bits)
  ; As in `index_error`.
  %value = call i64 @read(ptr %words, i64 1)
  %unwrapped = sub i64 %value, $no_wrap
  %is_negative = icmp slt i64 %unwrapped, 0
  %is_near = icmp sgt i64 %unwrapped, $no_wrap
  %was_shifted = and i1 %is_negative, %is_near
  %index = select i1 %was_shifted, i64 %unwrapped, i64 %value
  %result = call i32 @fail(ptr %message, i32 %status, ptr %format, ptr %kind, i64 %index, i64 0)
  ret i32 %result
}

; A run that fails leaves the state as it was.
define internal i32 @execute(ptr %model, ptr %message) #0 {
entry:
  %words = alloca [$status_words x i64]
  %variant = call ptr @pointer_at(ptr %model, i64 $Model_VARIANT)
  %checks = call ptr @pointer_at(ptr %variant, i64 $Variant_CHECKS)
  %can_fail = icmp ne ptr %checks, null
  %saved_bytes = select i1 %can_fail, i64 $state_bytes, i64 0
  %state = getelementptr i64, ptr %model, i64 $state
  %saved = getelementptr i64, ptr %model, i64 $saved_state
  call ptr @memcpy(ptr %saved, ptr %state, i64 %saved_bytes)
  %table = getelementptr i64, ptr %model, i64 $table
  %arrays = getelementptr ptr, ptr %model, i64 $arrays
  %count = call i64 @read(ptr %variant, i64 $Variant_ARRAYS)
  %outcome = call i64 @inloco_run(ptr %model, ptr %table, ptr %arrays, i64 %count, ptr %words, ptr null)
  %is_done = icmp eq i64 %outcome, $Outcome_DONE
  br i1 %is_done, label %done, label %restore
restore:
  call ptr @memcpy(ptr %state, ptr %saved, i64 %saved_bytes)
  %status = call i32 @report(ptr %checks, ptr %words, ptr %message)
  ret i32 %status
done:
  ret i32 $Status_OK
}

define i32 @${name}_run(ptr %model, ptr %inputs, ptr %outputs, ptr %scratch, i64 %scratch_bytes, ptr %message) #0 {
entry:
  %refusal = call i32 @enter(ptr %model, ptr %inputs, ptr %outputs, i1 true, ptr %message)
  %has_entered = icmp eq i32 %refusal, $Status_OK
  br i1 %has_entered, label %settle, label %refuse
refuse:
  ret i32 %refusal
settle:
  %shape_fault = call i32 @settle(ptr %model, ptr %inputs, ptr %outputs, ptr %message)
  %is_settled = icmp eq i32 %shape_fault, $Status_OK
  br i1 %is_settled, label %bind, label %done
bind:
  %buffer_fault = call i32 @bind(ptr %model, ptr %inputs, ptr %outputs, ptr %message)
  %is_bound = icmp eq i32 %buffer_fault, $Status_OK
  br i1 %is_bound, label %take_scratch, label %done
take_scratch:
  %scratch_fault = call i32 @take_scratch(
      ptr %model, ptr %inputs, ptr %outputs, ptr %scratch, i64 %scratch_bytes, ptr %message)
  %has_scratch = icmp eq i32 %scratch_fault, $Status_OK
  br i1 %has_scratch, label %execute, label %done
execute:
  %outcome = call i32 @execute(ptr %model, ptr %message)
  br label %done
done:
  %status = phi i32 [%shape_fault, %settle], [%buffer_fault, %bind], [%scratch_fault, %take_scratch], [%outcome, %execute]
  call void @leave(ptr %model)
  ret i32 %status
}
