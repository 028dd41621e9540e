"""The function through which kernels record a failure in a run's status words."""

from inloco._artifact.checks import REPORT_DETAILS

_DETAILS = ", ".join(f"i64 %detail{number}" for number in range(REPORT_DETAILS))
_STORE_DETAILS = "\n  ".join(
    f"%word{number} = getelementptr i64, ptr %status, i64 {4 + number}\n"
    f"  store i64 %detail{number}, ptr %word{number}"
    for number in range(REPORT_DETAILS)
)
# Most reports lose, and find that out without the lock: the site is published last, and only falls.
REPORT = f"""
define internal void @report(ptr %status, i64 %site, i64 %index, i64 %seen, {_DETAILS})
    cold noinline nounwind noredzone "no-builtins" {{
entry:
  %index_word = getelementptr i64, ptr %status, i64 1
  %seen_word = getelementptr i64, ptr %status, i64 2
  %lock = getelementptr i64, ptr %status, i64 3
  br label %look
look:
  %is_locked = phi i1 [false, %entry], [true, %acquire]
  %old_site = load atomic i64, ptr %status acquire, align 8
  %old_index = load atomic i64, ptr %index_word monotonic, align 8
  %old_seen = load atomic i64, ptr %seen_word monotonic, align 8
  %rank = sub i64 %old_site, 1
  %own_rank = sub i64 %site, 1
  %is_earlier = icmp ult i64 %own_rank, %rank
  %is_same = icmp eq i64 %site, %old_site
  %is_lower = icmp slt i64 %index, %old_index
  %leads = and i1 %is_same, %is_lower
  %wins = or i1 %is_earlier, %leads
  %joined = or i64 %old_seen, %seen
  %is_new = icmp ne i64 %joined, %old_seen
  %adds = and i1 %is_same, %is_new
  %matters = or i1 %wins, %adds
  br i1 %is_locked, label %decide, label %hesitate
hesitate:
  br i1 %matters, label %acquire, label %done
acquire:
  %held = atomicrmw xchg ptr %lock, i64 1 acquire
  %is_free = icmp eq i64 %held, 0
  br i1 %is_free, label %look, label %acquire
decide:
  br i1 %matters, label %merge, label %release
merge:
  %all_seen = select i1 %is_earlier, i64 %seen, i64 %joined
  store atomic i64 %all_seen, ptr %seen_word monotonic, align 8
  br i1 %wins, label %record, label %release
record:
  store atomic i64 %index, ptr %index_word monotonic, align 8
  {_STORE_DETAILS}
  store atomic i64 %site, ptr %status release, align 8
  br label %release
release:
  store atomic i64 0, ptr %lock release, align 8
  br label %done
done:
  ret void
}}"""
