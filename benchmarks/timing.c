// Linked into an export's sample with --wrap=net_run, this repeats the sample's one run, and prints its seconds.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

inloco_status __real_net_run(net_model *, const inloco_tensor *, inloco_tensor *, void *, size_t, char *);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Each line that it reads asks for a batch of runs that lasts so many seconds.
inloco_status __wrap_net_run(net_model *model, const inloco_tensor *inputs, inloco_tensor *outputs,
                             void *scratch, size_t bytes, char *message) {
    for (double seconds; scanf("%lf", &seconds) == 1;) {
        double start = now();
        int count = 0;
        do {
            if (__real_net_run(model, inputs, outputs, scratch, bytes, message)) exit(1);
            count++;
        } while (now() - start < seconds);
        printf("%g\n", (now() - start) / count);
        fflush(stdout);
    }
    return __real_net_run(model, inputs, outputs, scratch, bytes, message);
}
