/* infer MODEL.pt2: the three scores of each of two samples, by the model of classifier.py. */
#include <stdio.h>
#include <stdlib.h>

#include <torchrig/c_api.h>

static void check(torchrig_status status) {
  if (status == TORCHRIG_OK) return;
  fprintf(stderr, "%s\n", torchrig_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  float samples[2][4] = {{5.1f, 3.5f, 1.4f, 0.2f}, {6.7f, 3.0f, 5.2f, 2.3f}};
  const int64_t sizes[] = {2, 4};
  torchrig_model* model;
  torchrig_tensor *input, *output;
  const torchrig_tensor_info* scores;
  check(torchrig_model_load(argc > 1 ? argv[1] : "model.pt2", NULL, &model));
  check(torchrig_model_freeze(model));
  check(torchrig_tensor_from_memory(samples, TORCHRIG_FLOAT32, 2, sizes, NULL, &input));
  const torchrig_tensor* inputs[] = {input};
  check(torchrig_model_call(model, "forward", inputs, 1, &output, 1, 0));
  check(torchrig_tensor_describe(output, &scores));
  for (int i = 0; i < 2 * scores->sizes[1]; ++i) printf("%f\n", ((const float*)scores->data)[i]);
  check(torchrig_tensor_free(output));
  check(torchrig_tensor_free(input));
  check(torchrig_model_free(model));
  return 0;
}
