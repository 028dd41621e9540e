// Feeds one model's output to another. Prints the result, and the allocations of creating and of running.
#include <pthread.h>
#include <sys/types.h>

#include <cstdio>
#include <vector>

#include "first.h"
#include "second.h"

static int allocations;

#define COUNTED(type, name, parameters, arguments) \
    extern "C" type __real_##name parameters;      \
    extern "C" type __wrap_##name parameters { return allocations++, __real_##name arguments; }
COUNTED(void *, malloc, (size_t a), (a))
COUNTED(void *, aligned_alloc, (size_t a, size_t b), (a, b))
COUNTED(void *, mmap, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f))
COUNTED(int, pthread_create, (pthread_t *a, const pthread_attr_t *b, void *(*c)(void *), void *d), (a, b, c, d))

int main() {
    const int count = 300000;
    std::vector<float> x(count), y(count);
    for (int i = 0; i < count; i++) x[i] = float(i % 5);
    float total = 0;
    inloco_tensor input = {x.data(), count * sizeof(float), 1, {count}};
    inloco_tensor middle = {y.data(), count * sizeof(float), 0, {}}, output = {&total, sizeof total, 0, {}};

    first_model *first;
    second_model *second;
    size_t first_bytes, second_bytes;
    if (first_create(&first, "first.weights", 3, NULL) || second_create(&second, "second.weights", 0, NULL)) return 1;
    if (first_query(first, &input, &middle, &first_bytes, NULL)) return 2;
    if (second_query(second, &middle, &output, &second_bytes, NULL)) return 3;
    std::vector<char> scratch(first_bytes > second_bytes ? first_bytes : second_bytes);

    int before = allocations;
    if (first_run(first, &input, &middle, scratch.data(), scratch.size(), NULL)) return 4;
    if (second_run(second, &middle, &output, scratch.data(), scratch.size(), NULL)) return 5;
    std::printf("%f %d %d\n", total, before, allocations - before);
    first_destroy(first);
    second_destroy(second);
}
