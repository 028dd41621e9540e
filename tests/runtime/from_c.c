/* Runs the artifact in "artifact.h". Each line of the input is a number of rows and a limit. It answers with
 * the outcome, the failure's site and index, and the threads started; and appends the result to "results". */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "runner.h"

typedef struct {
    const unsigned char *bytes;
    size_t size, entry;
} blob;

#include "artifact.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

static inloco_host host = INLOCO_POSIX_HOST;
static int started;

static int start_counted(void (*function)(void *), void *argument) {
    started++;
    return inloco_start_thread(function, argument);
}

static char *mapped(blob source, int protection) {
    char *memory = mmap(NULL, source.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(memory, source.bytes, source.size);
    __builtin___clear_cache(memory, memory + source.size);
    if (mprotect(memory, source.size, protection)) abort();
    return memory + source.entry;
}

int main(void) {
    host.start_thread = start_counted;
    char *code = mapped(runner, PROT_READ | PROT_EXEC);
    inloco_set_sizes_entry *set_sizes = (inloco_set_sizes_entry *)(code + SET_SIZES);
    inloco_run_entry *run = (inloco_run_entry *)(code + RUN);
    int64_t *table = (int64_t *)mapped(first_table, PROT_READ | PROT_WRITE), *next = table + INLOCO_FIRST_ADDRESS;
    table[INLOCO_INSTRUCTIONS] = (int64_t)mapped(instructions, PROT_READ);
    table[INLOCO_THREADS] = 3;
    for (size_t at = 0; at < COUNT(kernels); at++) *next++ = (int64_t)mapped(kernels[at], PROT_READ | PROT_EXEC);
    for (size_t at = 0; at < COUNT(constants); at++) *next++ = (int64_t)mapped(constants[at], PROT_READ);

    FILE *results = fopen("results", "wb");
    long long rows;
    float limit;
    int is_interrupted = 1;
    while (scanf("%lld %f", &rows, &limit) == 2) {
        int64_t status[INLOCO_STATUS_WORDS] = {0};
        table[ROWS] = rows;
        int64_t outcome = set_sizes(table);
        if (outcome == INLOCO_DONE) {
            float *x = malloc(rows * WIDTH * sizeof *x), *y = malloc(rows * WIDTH * sizeof *y);
            for (long long at = 0; at < rows * WIDTH; at++) x[at] = at % 7;
            void *arrays[] = {aligned_alloc(64, table[INLOCO_SCRATCH_BYTES]), x, &limit, y};
            outcome = run(&host, table, arrays, COUNT(arrays), status, limit == 0 ? &is_interrupted : NULL);
            if (outcome == INLOCO_DONE) fwrite(y, sizeof *y, rows * WIDTH, results);
            free(arrays[0]), free(x), free(y);
        }
        printf("%d %d %d %d\n", (int)outcome, (int)status[0], (int)status[1], started);
    }
    return fclose(results);
}
