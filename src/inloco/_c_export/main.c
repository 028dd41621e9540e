// Runs the model once. It takes a raw file for each input, and then one to write for each output.
#define _DEFAULT_SOURCE
#include "$name.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { INPUTS = ${NAME}_INPUTS, TENSORS = ${NAME}_INPUTS + ${NAME}_OUTPUTS };

static void fail(const char *subject, const char *fault) {
    fprintf(stderr, "%s: %s\n", subject, fault);
    exit(1);
}

static void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes ? bytes : 1);
    if (!memory) fail("$name", "out of memory");
    // Huge pages make a large model a few percent faster.
    size_t page = 1 << 16, skipped = -(uintptr_t)memory % page;
    if (bytes >= 4 << 20) madvise((char *)memory + skipped, bytes - page, MADV_HUGEPAGE);
    return memory;
}

// Cuts a shape such as ":1x16" off the end of the argument, and tells whether it had one.
static int take_shape(char *argument, inloco_tensor *tensor) {
    char *text = strrchr(argument, ':');
    if (!text || !text[1] || text[1 + strspn(text + 1, "0123456789x")]) return 0;
    for (*text++ = 0; *text; text += *text == 'x') {
        if (*text == 'x' || tensor->rank == INLOCO_MOST_AXES) fail(argument, "write its shape like 1x16");
        tensor->shape[tensor->rank++] = strtoll(text, &text, 10);
    }
    return 1;
}

// The length of a file tells the size of one axis. With more that vary, this gives 0.
static int infer_shape(const inloco_declaration *declared, inloco_tensor *tensor) {
    int64_t *varying = NULL;
    size_t count = tensor->bytes / (size_t)declared->item_bytes;
    for (tensor->rank = 0; tensor->rank < declared->rank; tensor->rank++) {
        int64_t *size = &tensor->shape[tensor->rank];
        *size = declared->sizes[tensor->rank].least;
        if (*size == declared->sizes[tensor->rank].most) count /= *size ? (size_t)*size : 1;
        else if (varying) return 0;
        else varying = size;
    }
    if (varying) *varying = (int64_t)count;
    return 1;
}

static size_t bytes_of(const inloco_declaration *declared, const inloco_tensor *tensor) {
    size_t bytes = (size_t)declared->item_bytes;
    for (int64_t axis = 0; axis < tensor->rank; axis++) bytes *= (size_t)tensor->shape[axis];
    return declared->strided_bytes ? (size_t)declared->strided_bytes : bytes;
}

// `before` is the input before this one, or NULL.
static void load(char *path, const inloco_declaration *declared, inloco_tensor *tensor, const inloco_tensor *before) {
    int has_shape = take_shape(path, tensor);
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, strerror(errno));
    for (size_t room = 1 << 16; !feof(file); room *= 2) {
        char *data = (char *)realloc(tensor->data, room);
        if (!data) fail(path, "out of memory");
        tensor->data = data;
        tensor->bytes += fread(data + tensor->bytes, 1, room - tensor->bytes, file);
        if (ferror(file)) fail(path, strerror(errno));
    }
    fclose(file);
    if (!has_shape && !infer_shape(declared, tensor)) {
        if (!before || memcmp(declared->sizes, declared[-1].sizes, sizeof declared->sizes))
            fail(path, "several of its sizes may vary, so end the argument in its shape, as in FILE:2x16");
        tensor->rank = before->rank;
        memcpy(tensor->shape, before->shape, sizeof tensor->shape);
    }
    if (tensor->bytes != bytes_of(declared, tensor)) {
        fprintf(stderr, "%s: it has %zu bytes, and input '%s', of type %s, needs %zu\n",
                path, tensor->bytes, declared->name, declared->type, bytes_of(declared, tensor));
        exit(1);
    }
}

static void save(const char *path, const inloco_declaration *declared, const inloco_tensor *tensor) {
    size_t bytes = bytes_of(declared, tensor);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(tensor->data, 1, bytes, file) != bytes || fclose(file)) fail(path, strerror(errno));
    printf("%s %s (", declared->name, declared->type);
    for (int64_t axis = 0; axis < tensor->rank; axis++) printf(axis ? ", %" PRId64 : "%" PRId64, tensor->shape[axis]);
    printf(")\n");
}

int main(int count, char **arguments) {
    static inloco_tensor tensors[TENSORS + 1];
    inloco_tensor *inputs = tensors, *outputs = tensors + INPUTS;
    const inloco_declaration *declared = ${name}_tensors;
    if (count != 1 + TENSORS) {
        fprintf(stderr, "Run it beside $name.weights, with a raw file for each of these. $name.h has their shapes.\n");
        for (int i = 0; i < TENSORS; i++)
            fprintf(stderr, "  %s %s, %s\n", i < INPUTS ? "input" : "output", declared[i].name, declared[i].type);
        return 2;
    }
    for (int i = 0; i < INPUTS; i++) load(arguments[1 + i], &declared[i], &tensors[i], i ? &tensors[i - 1] : NULL);

    char message[INLOCO_MESSAGE_BYTES];
    ${name}_model *model;
    inloco_status status = ${name}_create(&model, "$name.weights", 0, message);
    if (status) fail(status == INLOCO_BAD_WEIGHTS ? "run it in its export's folder" : "$name", message);

    size_t scratch_bytes;
    if (${name}_query(model, inputs, outputs, &scratch_bytes, message)) fail("$name", message);
    void *scratch = allocate(scratch_bytes);
    for (int i = INPUTS; i < TENSORS; i++) tensors[i].data = allocate(tensors[i].bytes);

    if (${name}_run(model, inputs, outputs, scratch, scratch_bytes, message)) fail("$name", message);
    for (int i = INPUTS; i < TENSORS; i++) save(arguments[1 + i], &declared[i], &tensors[i]);

    ${name}_destroy(model);
    free(scratch);
    for (int i = 0; i < TENSORS; i++) free(tensors[i].data);
    return 0;
}
