/* Runs an exported model with no Python. Inputs and outputs are files of raw elements.
 *
 *     tunecli compile resnet18 --format c -o build/model
 *     cc -O2 -I build examples/c/run_model.c build/model.o -lpthread -lm -o build/run_model
 *     build/run_model build/model.weights image.bin scores.bin
 *
 * An input with an open axis has its shape after its file, as in tokens.bin:2x7.
 * Given only the weights, it runs on zeros and writes nothing.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define MOST_AXES 32

static void fail(const char *message, const char *subject) {
    fprintf(stderr, "error: %s: %s\n", subject, message);
    exit(1);
}

static void *zeros(size_t bytes, const char *name) {
    void *data = calloc(bytes + 1, 1);
    if (data == NULL) fail("out of memory", name);
    return data;
}

/* Reads a shape such as 2x7, and returns the bytes of a tensor that has it. */
static size_t read_shape(const char *text, const tunecli_tensor *tensor, int64_t *axes) {
    size_t bytes = (atoi(tensor->dtype + strcspn(tensor->dtype, "0123456789")) + 7) / 8;
    if (bytes == 0) bytes = 1; /* bool */
    for (int axis = 0; axis < MOST_AXES; axis++) {
        char *end;
        axes[axis] = -1;
        if (*text == '\0') continue;
        bytes *= axes[axis] = strtoll(text, &end, 10);
        if (end == text) fail("needs its shape after its file, as in tokens.bin:2x7", tensor->name);
        text = end + (*end == 'x');
    }
    return bytes;
}

static void read_tensor(const char *path, void *data, size_t bytes) {
    FILE *file = fopen(path, "rb");
    if (file == NULL) fail("cannot be opened", path);
    if (fread(data, 1, bytes, file) != bytes || fgetc(file) != EOF) fail("has the wrong size", path);
    fclose(file);
}

static void write_tensor(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "wb");
    if (file == NULL || fwrite(data, 1, bytes, file) != bytes || fclose(file) != 0) {
        fail("cannot be written", path);
    }
}

static const char *status_text(int status) {
    switch (status) {
    case TUNECLI_NO_MEMORY: return "out of memory";
    case TUNECLI_UNREADABLE_WEIGHTS: return "cannot be opened";
    case TUNECLI_WRONG_WEIGHTS: return "is damaged, or belongs to another export";
    case TUNECLI_WRONG_CPU: return "was compiled for instruction sets that this CPU lacks";
    default: return "failed";
    }
}

int main(int argc, char **argv) {
    void *inputs[MODEL_INPUT_COUNT + 1], *outputs[MODEL_OUTPUT_COUNT];
    int64_t axes[MODEL_INPUT_COUNT + 1][MOST_AXES];
    const int64_t *shapes[MODEL_INPUT_COUNT + 1] = {NULL};
    size_t bytes[MODEL_INPUT_COUNT + 1];
    int with_files = argc > 2;
    if (argc < 2 || (with_files && argc != 2 + MODEL_INPUT_COUNT + MODEL_OUTPUT_COUNT)) {
        fprintf(stderr, "usage: %s WEIGHTS [%d input files, then %d output files]\n", argv[0],
                MODEL_INPUT_COUNT, MODEL_OUTPUT_COUNT);
        return 2;
    }

    model_instance *model;
    int status = model_create(&model, argv[1], 0);
    if (status != TUNECLI_OK) fail(status_text(status), argv[1]);

    for (int i = 0; i < MODEL_INPUT_COUNT; i++) {
        char *colon = with_files && !model_inputs[i].bytes ? strrchr(argv[2 + i], ':') : NULL;
        if (colon != NULL) *colon = '\0';
        bytes[i] = read_shape(colon ? colon + 1 : model_inputs[i].shape, &model_inputs[i], axes[i]);
        shapes[i] = axes[i];
    }
    if (model_set_shapes(model, shapes) != TUNECLI_OK) fail(model_error(model), "the inputs");
    for (int i = 0; i < MODEL_INPUT_COUNT; i++) {
        inputs[i] = zeros(bytes[i], model_inputs[i].name);
        if (with_files) read_tensor(argv[2 + i], inputs[i], bytes[i]);
    }
    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) {
        outputs[i] = zeros(model_output_bytes(model, i), model_outputs[i].name);
    }

    status = model_run(model, (const void *const *)inputs, outputs);
    if (status != TUNECLI_OK) fail(model_error(model), "the inputs");

    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) {
        const int64_t *shape;
        int rank = model_output_shape(model, i, &shape);
        printf("%s: %s ", model_outputs[i].name, model_outputs[i].dtype);
        for (int axis = 0; axis < rank; axis++) {
            printf(axis ? "x%lld" : "%lld", (long long)shape[axis]);
        }
        printf("\n");
        if (with_files) {
            const char *path = argv[2 + MODEL_INPUT_COUNT + i];
            write_tensor(path, model_output_data(model, i), model_output_bytes(model, i));
        }
        free(outputs[i]);
    }
    for (int i = 0; i < MODEL_INPUT_COUNT; i++) free(inputs[i]);
    model_destroy(model);
    return 0;
}
