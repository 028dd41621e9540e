// Written by `inloco export`, for $target. Link $name.o with -pthread, and ship $name.weights.
//
$tensors
#ifndef INLOCO_${name}_H
#define INLOCO_${name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// All exported models share these types, so that one's outputs can be another's inputs.
#ifndef INLOCO_TYPES
#define INLOCO_TYPES

enum { INLOCO_MOST_AXES = $most_axes, INLOCO_MESSAGE_BYTES = $message_bytes };

typedef enum {
    INLOCO_OK,
    INLOCO_BAD_ARGUMENT,   // a buffer is missing, too small or misaligned, or the model is in use
    INLOCO_BAD_SHAPE,      // the inputs' sizes are out of range, or do not fit together
    INLOCO_BAD_WEIGHTS,    // the file is unreadable, damaged, or from another export
    INLOCO_BAD_PROCESSOR,  // it lacks the target's instructions
    INLOCO_NO_MEMORY,
    INLOCO_NOT_FINITE,     // a checked run met a NaN or Inf
    INLOCO_BAD_DATA        // an operator refused a value, such as an index out of range
} inloco_status;

// A buffer of yours, which holds the elements in row-major order.
typedef struct {
    void *data;
    size_t bytes;
    int64_t rank, shape[INLOCO_MOST_AXES];
} inloco_tensor;

// What the list above says, for programs. Only an input has a rank and sizes here. `strided_bytes` is 0 unless
// it has strides. The value of a steering input decides a size or a branch.
typedef struct {
    const char *name, *type;
    int64_t item_bytes, strided_bytes, is_written, is_steering, rank;
    struct { int64_t least, most, step; } sizes[INLOCO_MOST_AXES];
} inloco_declaration;

#endif

enum { ${NAME}_INPUTS = $inputs, ${NAME}_OUTPUTS = $outputs };
// The inputs, then the outputs.
extern const inloco_declaration ${name}_tensors[];

// It serves one call at a time. Any number of them may be used at once, and share their weights' memory.
typedef struct ${name}_model ${name}_model;

// After a failure, `message` names the cause. It is NULL, or has room for INLOCO_MESSAGE_BYTES.

// Maps the weights file, and starts threads. 0 threads are $default_threads.
inloco_status ${name}_create(${name}_model **model, const char *weights, int threads, char *message);

// Gives each output its shape, and one without `data` also the `bytes` to allocate. A size that comes
// from data is an upper bound here. Only a steering input needs `data` yet. An input that overlaps an
// output is copied to scratch memory, which counts only if both have their `data`.
inloco_status ${name}_query(${name}_model *model, const inloco_tensor *inputs, inloco_tensor *outputs,
    size_t *scratch_bytes, char *message);

// Fills the outputs, and gives each its shape. It allocates nothing, and keeps nothing in `scratch`.
inloco_status ${name}_run(${name}_model *model, const inloco_tensor *inputs, inloco_tensor *outputs,
    void *scratch, size_t scratch_bytes, char *message);

// Ends the threads, and frees the model, which may be NULL.
void ${name}_destroy(${name}_model *model);

#ifdef __cplusplus
}
#endif
#endif
