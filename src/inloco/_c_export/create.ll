; Creating and destroying a model, whose words `layout.py` lists. `module.py` fills in the $$names, and adds the
; data and the texts.

; Writes the message, and gives the status. A format may use a text and then numbers, in that order.
define internal i32 @fail(ptr %message, i32 %status, ptr %format, ptr %text, i64 %first, i64 %second) #0 {
  %is_wanted = icmp ne ptr %message, null
  %room = select i1 %is_wanted, i64 $message_bytes, i64 0
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %message, i64 %room, ptr %format, ptr %text, i64 %first, i64 %second)
  ret i32 %status
}

define internal i32 @fail_plainly(ptr %message, i32 %status, ptr %format) #0 {
  %result = call i32 @fail(ptr %message, i32 %status, ptr %format, ptr null, i64 0, i64 0)
  ret i32 %result
}

; The name of the first feature that the processor lacks, or null. See `module.py`.
%feature = type {ptr, ptr, [4 x i32], i32, i32}
define internal ptr @lacking_feature() #0 {
entry:
  %registers = alloca [4 x i32]
  br label %next
next:
  %feature = phi ptr [@features, %entry], [%next_feature, %ask]
  %name = load ptr, ptr %feature
  %is_last = icmp eq ptr %name, null
  br i1 %is_last, label %done, label %ask
ask:
  %row = load %feature, ptr %feature
  %probe = extractvalue %feature %row, 1
  %question = extractvalue %feature %row, 2
  %register = extractvalue %feature %row, 3
  %mask = extractvalue %feature %row, 4
  store [4 x i32] %question, ptr %registers
  call void %probe(ptr %registers)
  %answer_pointer = getelementptr i32, ptr %registers, i32 %register
  %answer = load i32, ptr %answer_pointer
  %bits = and i32 %answer, %mask
  %is_there = icmp eq i32 %bits, %mask
  %next_feature = getelementptr %feature, ptr %feature, i64 1
  br i1 %is_there, label %next, label %done
done:
  ret ptr %name
}

; The probe for AArch64: AT_HWCAP.
define internal void @hwcap(ptr %registers) #0 {
  %bits = call i64 @getauxval(i64 16)
  store i64 %bits, ptr %registers, align 4
  ret void
}

; As in `weights.py`.
define internal i64 @checksum(ptr %weights) #0 {
entry:
  br label %mix
mix:
  %index = phi i64 [0, %entry], [%next_index, %mix]
  %sum = phi i64 [0, %entry], [%next_sum, %mix]
  %word = call i64 @read(ptr %weights, i64 %index)
  %salt = mul i64 %index, $mixer
  %salted = add i64 %word, %salt
  %high = lshr i64 %salted, 32
  %folded = xor i64 %salted, %high
  %mixed = mul i64 %folded, $mixer
  %mixed_high = lshr i64 %mixed, 32
  %term = xor i64 %mixed, %mixed_high
  %next_sum = add i64 %sum, %term
  %next_index = add i64 %index, 1
  %has_more = icmp ult i64 %next_index, $weights_words
  br i1 %has_more, label %mix, label %done
done:
  ret i64 %next_sum
}

define internal i32 @map_weights(ptr %result, ptr %path, ptr %message) #0 {
entry:
  ; O_CLOEXEC, and O_NONBLOCK lest a pipe hold it up.
  %file = call i32 (ptr, i32, ...) @open(ptr %path, i32 u0x80800)
  %is_open = icmp sge i32 %file, 0
  br i1 %is_open, label %map, label %unreadable
unreadable:
  %cannot_open = call i32 @fail(ptr %message, i32 $Status_BAD_WEIGHTS, ptr @no_weights, ptr %path, i64 0, i64 0)
  ret i32 %cannot_open
map:
  ; SEEK_END; PROT_READ and MAP_PRIVATE.
  %bytes = call i64 @lseek(i32 %file, i64 0, i32 2)
  %weights = call ptr @mmap(ptr null, i64 $weights_bytes, i32 1, i32 2, i32 %file, i64 0)
  %is_mapped = icmp ne ptr %weights, inttoptr (i64 -1 to ptr)
  br i1 %is_mapped, label %measure, label %unmappable
unmappable:
  %cannot_map = call i32 @fail(ptr %message, i32 $Status_BAD_WEIGHTS, ptr @no_mapping, ptr %path, i64 0, i64 0)
  call i32 @close(i32 %file)
  ret i32 %cannot_map
measure:
  call i32 @close(i32 %file)
  %is_whole = icmp eq i64 %bytes, $weights_bytes
  br i1 %is_whole, label %verify, label %refuse
verify:
  %sum = call i64 @checksum(ptr %weights)
  %belongs = icmp eq i64 %sum, $checksum
  br i1 %belongs, label %done, label %refuse
refuse:
  %format = phi ptr [@other_length, %measure], [@other_contents, %verify]
  call i32 @munmap(ptr %weights, i64 $weights_bytes)
  %status = call i32 @fail(
      ptr %message, i32 $Status_BAD_WEIGHTS, ptr %format, ptr %path, i64 %bytes, i64 $weights_bytes)
  ret i32 %status
done:
  store ptr %weights, ptr %result
  ret i32 $Status_OK
}

define i32 @${name}_create(ptr %result, ptr %path, i32 %asked, ptr %message) #0 {
entry:
  %weights_pointer = alloca ptr
  %has_result = icmp ne ptr %result, null
  br i1 %has_result, label %check_arguments, label %bad_arguments
check_arguments:
  store ptr null, ptr %result
  %has_path = icmp ne ptr %path, null
  %is_count = icmp ule i32 %asked, $thread_limit
  %are_sound = and i1 %has_path, %is_count
  br i1 %are_sound, label %check_processor, label %bad_arguments
bad_arguments:
  %misused = call i32 @fail_plainly(ptr %message, i32 $Status_BAD_ARGUMENT, ptr @bad_creation)
  ret i32 %misused
check_processor:
  %feature = call ptr @lacking_feature()
  %is_able = icmp eq ptr %feature, null
  br i1 %is_able, label %map, label %bad_processor
bad_processor:
  %unable = call i32 @fail(ptr %message, i32 $Status_BAD_PROCESSOR, ptr @no_feature, ptr %feature, i64 0, i64 0)
  ret i32 %unable
map:
  %status = call i32 @map_weights(ptr %weights_pointer, ptr %path, ptr %message)
  %is_mapped = icmp eq i32 %status, $Status_OK
  br i1 %is_mapped, label %allocate, label %done
allocate:
  %weights = load ptr, ptr %weights_pointer
  %model = call ptr @aligned_alloc(i64 128, i64 $model_bytes)
  %is_allocated = icmp ne ptr %model, null
  br i1 %is_allocated, label %start, label %no_memory
no_memory:
  call i32 @munmap(ptr %weights, i64 $weights_bytes)
  %short = call i32 @fail_plainly(ptr %message, i32 $Status_NO_MEMORY, ptr @no_memory)
  ret i32 %short
start:
  call ptr @memset(ptr %model, i32 0, i64 $model_bytes)
  call void @set_pointer(ptr %model, i64 $Model_KERNELS, ptr @kernels)
  call void @set_pointer(ptr %model, i64 $Model_WEIGHTS, ptr %weights)
  %state = getelementptr i64, ptr %model, i64 $state
  %first_state = getelementptr i8, ptr %weights, i64 $first_state
  call ptr @memcpy(ptr %state, ptr %first_state, i64 $state_bytes)
  call i64 @getrandom(ptr %state, i64 $random_bytes, i32 0)
  %processors = call i64 @count_processors()
  %has_option = icmp ne i64 $default_threads, 0
  %default = select i1 %has_option, i64 $default_threads, i64 %processors
  %given = zext i32 %asked to i64
  %is_given = icmp ne i64 %given, 0
  %wanted = select i1 %is_given, i64 %given, i64 %default
  %threads = call i64 @open_pool(ptr %model, i64 %wanted)
  call void @write(ptr %model, i64 $Model_THREADS, i64 %threads)
  store ptr %model, ptr %result
  br label %done
done:
  ret i32 %status
}

define void @${name}_destroy(ptr %model) #0 {
  %is_model = icmp ne ptr %model, null
  br i1 %is_model, label %free, label %done
free:
  %threads = call i64 @read(ptr %model, i64 $Model_THREADS)
  call void @close_pool(ptr %model, i64 %threads)
  %weights = call ptr @pointer_at(ptr %model, i64 $Model_WEIGHTS)
  call i32 @munmap(ptr %weights, i64 $weights_bytes)
  call void @free(ptr %model)
  br label %done
done:
  ret void
}

declare i32 @snprintf(ptr, i64, ptr, ...)
declare i64 @getauxval(i64)
declare i64 @getrandom(ptr, i64, i32)
declare i32 @open(ptr, i32, ...)
declare i32 @close(i32)
declare i64 @lseek(i32, i64, i32)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare ptr @aligned_alloc(i64, i64)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
