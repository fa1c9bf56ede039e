/* Runs an exported model with no Python. Inputs and outputs are files of raw elements.
 *
 *     tunecli compile resnet18 --format c -o build/model
 *     cc -O2 -I build examples/c/run_model.c build/model.o -lpthread -lm -o build/run_model
 *     build/run_model build/model.weights image.bin scores.bin
 *
 * Given only the weights, it runs on zeros and writes nothing.
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void fail(const char *message, const char *subject) {
    fprintf(stderr, "error: %s: %s\n", subject, message);
    exit(1);
}

static void *zeros(const tunecli_tensor *tensor) {
    void *data = calloc(tensor->bytes + 1, 1);
    if (data == NULL) fail("out of memory", tensor->name);
    return data;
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
    case TUNECLI_BAD_INDEX: return "an index is out of range";
    default: return "failed";
    }
}

int main(int argc, char **argv) {
    void *inputs[MODEL_INPUT_COUNT + 1], *outputs[MODEL_OUTPUT_COUNT];
    int with_files = argc > 2;
    if (argc < 2 || (with_files && argc != 2 + MODEL_INPUT_COUNT + MODEL_OUTPUT_COUNT)) {
        fprintf(stderr, "usage: %s WEIGHTS [%d input files, then %d output files]\n", argv[0],
                MODEL_INPUT_COUNT, MODEL_OUTPUT_COUNT);
        return 2;
    }
    for (int i = 0; i < MODEL_INPUT_COUNT; i++) {
        inputs[i] = zeros(&model_inputs[i]);
        if (with_files) read_tensor(argv[2 + i], inputs[i], model_inputs[i].bytes);
    }
    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) outputs[i] = zeros(&model_outputs[i]);

    model_instance *model;
    int status = model_create(&model, argv[1], 0);
    if (status != TUNECLI_OK) fail(status_text(status), argv[1]);
    status = model_run(model, (const void *const *)inputs, outputs);
    model_destroy(model);
    if (status != TUNECLI_OK) fail(status_text(status), "the inputs");

    for (int i = 0; i < MODEL_INPUT_COUNT; i++) free(inputs[i]);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) {
        const tunecli_tensor *tensor = &model_outputs[i];
        printf("%s: %s %s\n", tensor->name, tensor->dtype, tensor->shape);
        if (with_files) write_tensor(argv[2 + MODEL_INPUT_COUNT + i], outputs[i], tensor->bytes);
        free(outputs[i]);
    }
    return 0;
}
