// The native part of a stand-in for libcuda: the door through which the bindings find its functions, and a
// GPU that runs a block's threads as fibers and checks each of their accesses.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <ucontext.h>

namespace {

struct Range {
    uintptr_t start, end;
    bool holds(uintptr_t address, size_t size) const { return start <= address && address + size <= end; }
};

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 18, FINISHED = -1;

alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
void *fibers[MOST_THREADS][5], *scheduler[5];
// The line of the barrier at which each thread waits.
int places[MOST_THREADS];
bool is_started[MOST_THREADS];
unsigned block, thread;

void (*entry)(const int64_t *);
const int64_t *arguments;
const Range *allocations, *allocations_end;
Range image, recent;
char fault[200];

[[noreturn]] __attribute__((noinline)) void jump(void **place) { __builtin_longjmp(place, 1); }

__attribute__((noinline)) void pause(int place) {
    places[thread] = place;
    if (!__builtin_setjmp(fibers[thread])) jump(scheduler);
}

void serve() {
    for (;;) {
        entry(arguments);
        pause(FINISHED);
    }
}

__attribute__((noinline)) void resume() {
    if (__builtin_setjmp(scheduler)) return;
    if (is_started[thread]) jump(fibers[thread]);
    is_started[thread] = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    setcontext(&context);
}

[[noreturn]] void fail(const char *what, uintptr_t address) {
    snprintf(fault, sizeof fault, "%s at %#lx, in thread %u of block %u", what, address, thread, block);
    jump(scheduler);
}

inline void check(uintptr_t address, size_t size, const char *what) {
    const uintptr_t stack = (uintptr_t)stacks[thread];
    if (recent.holds(address, size) || image.holds(address, size) || address - stack < STACK_BYTES) return;
    const Range *next = std::upper_bound(
        allocations, allocations_end, address, [](uintptr_t at, const Range &each) { return at < each.start; });
    if (next == allocations || !next[-1].holds(address, size)) fail(what, address);
    recent = next[-1];
}

void run_block(unsigned size) {
    for (bool is_backwards = block & 1;; is_backwards = !is_backwards) {
        for (unsigned turn = 0; turn < size && !*fault; ++turn) {
            thread = is_backwards ? size - 1 - turn : turn;
            resume();
        }
        if (!*fault && std::count(places, places + size, places[0]) != size)
            snprintf(fault, sizeof fault, "the threads of block %u do not all reach the same barrier", block);
        if (*fault || places[0] == FINISHED) return;
    }
}

}  // namespace

extern "C" {

void *(*find_function)(const char *name, int version);

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t, int *status) {
    *function = find_function(name, version);
    if (status) *status = !*function;
    return 0;
}

unsigned simulated_block() { return block; }
unsigned simulated_thread() { return thread; }
void simulated_barrier(int line) { pause(line); }

// The compiler's sanitisers call these before each access.
#define CHECKS(size) \
    void __asan_load##size##_noabort(uintptr_t address) { check(address, size, "a wild read"); } \
    void __asan_store##size##_noabort(uintptr_t address) { check(address, size, "a wild write"); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __asan_loadN_noabort(uintptr_t address, size_t size) { check(address, size, "a wild read"); }
void __asan_storeN_noabort(uintptr_t address, size_t size) { check(address, size, "a wild write"); }
void __asan_handle_no_return() {}
void __ubsan_handle_type_mismatch_v1(void *, uintptr_t address) { fail("a misaligned access", address); }

// Gives the first fault, or an empty text. Blocks run last to first, since a kernel may assume no order.
const char *run_grid(void (*kernel)(const int64_t *), const Range *own, const int64_t *words, unsigned blocks,
                     unsigned size, const Range *live, size_t count) {
    entry = kernel, image = *own, arguments = words, allocations = live, allocations_end = live + count;
    recent = {}, *fault = 0;
    for (block = blocks; block-- > 0 && !*fault;) run_block(size);
    // Fibers that were stopped inside the kernel start afresh.
    if (*fault) std::fill(is_started, is_started + MOST_THREADS, false);
    return fault;
}
}
