/* torchrig for C99, and for any language that can call C. docs/c-api.md has examples.
 *
 * Errors. Every function but torchrig_last_error() returns a status. After a failure, the handles
 * and pointers that the function was to give are null. No exception leaves a function. An argument
 * may be null only where its comment says so. A handle of the wrong type is an error.
 *
 * Ownership. Each handle that a function gives has one owner, the caller, who frees it once.
 * Handles may be freed in any order, and freeing null does nothing. No function takes a handle
 * over. Strings and structs that a function points to belong to the library.
 *
 * Growth. Options are a JSON object, such as {"lr": 0.01}, or null for the defaults. An unknown key
 * is an error. Later versions may add keys, functions, statuses, dtypes, flags, and members at the
 * end of a struct. The caller never allocates a struct, so a compiled program keeps working.
 *
 * Threads. Any thread may use any handle. Several threads may use one handle at once if each passes
 * it as a pointer to const: so they may call one model at once, with the same inputs too. A handle
 * that is passed without const must be in no other call. A function that changes a model's weights
 * or gradients (a step, a backward pass, a copy to a weight, a resume) counts as such a use of the
 * model, and so does a call of a method that writes to its buffers, or of a distributed model. Do
 * not cancel a thread inside a function, nor use the library in a child of fork().
 *
 * Ranks. All ranks of a world must call the functions that are marked collective in the same order.
 */
#ifndef TORCHRIG_C_API_H
#define TORCHRIG_C_API_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)
/* NOLINTBEGIN(modernize-use-using) */

typedef int32_t torchrig_status;
enum {
  TORCHRIG_OK = 0,
  TORCHRIG_ERROR_USAGE = 1,         /* An argument, an option or a model is not as it must be. */
  TORCHRIG_ERROR_FILE = 2,          /* A file is damaged, of another format, or does not fit. */
  TORCHRIG_ERROR_NEWER_FORMAT = 3,  /* A later torchrig wrote the file. */
  TORCHRIG_ERROR_SYSTEM = 4,        /* A file is missing, or the disk or the memory is full. */
  TORCHRIG_ERROR_COMMUNICATION = 5, /* Another rank has died, is late, or is in another call. */
  TORCHRIG_ERROR_DRIFT = 6          /* Ranks that should keep equal weights would not. */
};

typedef int32_t torchrig_dtype;
enum {
  TORCHRIG_OTHER_DTYPE = 0, /* One that only DLPack can carry, or an output that is None or text. */
  TORCHRIG_FLOAT32 = 1,
  TORCHRIG_FLOAT64 = 2,
  TORCHRIG_FLOAT16 = 3,
  TORCHRIG_BFLOAT16 = 4,
  TORCHRIG_INT8 = 5,
  TORCHRIG_INT16 = 6,
  TORCHRIG_INT32 = 7,
  TORCHRIG_INT64 = 8,
  TORCHRIG_UINT8 = 9,
  TORCHRIG_BOOL = 10, /* One byte, 0 or 1. */
  TORCHRIG_COMPLEX64 = 11,
  TORCHRIG_COMPLEX128 = 12
};

/* The flags of a call. TORCHRIG_RECORD records it, so that its results can be differentiated. */
enum { TORCHRIG_RECORD = 1 };

typedef struct torchrig_tensor torchrig_tensor;
typedef struct torchrig_model torchrig_model;
typedef struct torchrig_optimizer torchrig_optimizer;
typedef struct torchrig_checkpoints torchrig_checkpoints;
typedef struct torchrig_world torchrig_world;
struct DLManagedTensorVersioned; /* From dlpack.h, version 1. */

/* ---- The process ---- */

/* The cause and the cure of this thread's last failure, or "". Valid until its next failure. */
const char* torchrig_last_error(void);
torchrig_status torchrig_version(const char** version);
/* The threads that an operator may use. By default all cores, or OMP_NUM_THREADS. The program's
 * own OpenMP regions keep their number of threads. */
torchrig_status torchrig_set_num_threads(int32_t count);
/* Seeds LibTorch's generators, as torch.manual_seed() does. */
torchrig_status torchrig_manual_seed(uint64_t seed);

/* ---- Tensors ---- */

typedef struct torchrig_tensor_info {
  const void* data; /* Null on a GPU, and perhaps when there are no elements. */
  torchrig_dtype dtype;
  int32_t ndim;
  const int64_t* sizes;
  const int64_t* strides; /* In elements. */
} torchrig_tensor_info;

/* A tensor on the caller's memory, which is not copied, and must outlast the handle. The caller may
 * change the values between calls. Strides are in elements, and null strides mean C's order. With
 * ndim 0 it is one number, and `sizes` may be null. With no elements, `data` may be null. */
torchrig_status torchrig_tensor_from_memory(void* data, torchrig_dtype dtype, int32_t ndim,
                                            const int64_t* sizes, const int64_t* strides,
                                            torchrig_tensor** tensor);
/* A tensor on the memory of `source`, or on a copy if that memory is read-only. On success the
 * library owns `source`, and calls its deleter. On failure the caller still does. */
torchrig_status torchrig_tensor_from_dlpack(struct DLManagedTensorVersioned* source,
                                            torchrig_tensor** tensor);
/* Shares the tensor's memory. The caller calls the result's deleter, before or after freeing the
 * handle. Memory that came from torchrig_tensor_from_memory() must last until then. */
torchrig_status torchrig_tensor_to_dlpack(const torchrig_tensor* tensor,
                                          struct DLManagedTensorVersioned** shared);
/* The result is valid until the handle is freed. */
torchrig_status torchrig_tensor_describe(const torchrig_tensor* tensor,
                                         const torchrig_tensor_info** info);
/* The value of a tensor that has one element. */
torchrig_status torchrig_tensor_item(const torchrig_tensor* tensor, double* value);
/* Copies values between tensors of the same sizes, with any strides and devices. It converts the
 * dtype, but not from floating to integer. Use it to put a result into an array of your own. */
torchrig_status torchrig_tensor_copy(torchrig_tensor* to, const torchrig_tensor* from);
torchrig_status torchrig_tensor_free(torchrig_tensor* tensor);

/* ---- Models ---- */

typedef struct torchrig_model_info {
  size_t method_count;
  const char* const* methods;
  size_t parameter_count; /* A tied parameter counts once. */
  const char* const* parameters;
  size_t buffer_count;
  const char* const* buffers;
} torchrig_model_info;

/* An input or an output. A Python number is a tensor with ndim 0. */
typedef struct torchrig_value_info {
  const char* name; /* With dots where Python's value is nested: "past.0". */
  torchrig_dtype dtype;
  int32_t ndim;
  const int64_t* sizes; /* -1 for a size that may vary. */
} torchrig_value_info;

/* Nested values are flattened. Inputs whose values the export fixed are left out. */
typedef struct torchrig_signature {
  size_t input_count;
  const torchrig_value_info* const* inputs;
  size_t output_count;
  const torchrig_value_info* const* outputs;
  const char* text; /* For people, with the range of each size. */
} torchrig_signature;

/* Opens a .pt2, in the modes that the model had at export. Options: "device", such as "cuda:0";
 * and "program", "trust_native_code", "use_graph_gradients",
 * "same_in_eval" and "equal_weights_are_one", as in rig::ExportedOptions. */
torchrig_status torchrig_model_load(const char* path, const char* options, torchrig_model** model);
/* These two results are valid until the model is freed. A signature is for the present mode. Here
 * and below, a null `method` is forward(). */
torchrig_status torchrig_model_describe(const torchrig_model* model,
                                        const torchrig_model_info** info);
torchrig_status torchrig_model_signature(const torchrig_model* model, const char* method,
                                         const torchrig_signature** signature);
/* Python's train(), or with 0 its eval(). */
torchrig_status torchrig_model_set_training(torchrig_model* model, int32_t is_training);
/* For good: eval mode, read-only weights, no gradients, and the fastest calls. */
torchrig_status torchrig_model_freeze(torchrig_model* model);
/* Calls a method, and fills `outputs` with new handles. The counts are those of its signature. An
 * output that is None or text is null. The others are in C's order, on the model's device, and
 * have memory of their own. The inputs are read in place. But a recorded call keeps a copy of them,
 * so that the caller may change or free them before the backward pass. An input that the Python
 * method writes to is written, and needs the layout that its example had at export. */
torchrig_status torchrig_model_call(const torchrig_model* model, const char* method,
                                    const torchrig_tensor* const* inputs, size_t input_count,
                                    torchrig_tensor** outputs, size_t output_count, uint32_t flags);
/* A new handle to a parameter or a buffer itself, by Python's name. Change it only with
 * torchrig_tensor_copy(). Take it after torchrig_model_distribute(), which may move it. */
torchrig_status torchrig_model_weight(const torchrig_model* model, const char* name,
                                      torchrig_tensor** weight);
/* Writes the whole model to a path that ends in .pt2, and else only its weights, in the format that
 * the extension names, such as .safetensors or .pt. The file is replaced in one step. */
torchrig_status torchrig_model_save(const torchrig_model* model, const char* path);
/* Reads weights from any such file. Its names and sizes must be the model's. */
torchrig_status torchrig_model_load_weights(torchrig_model* model, const char* path);
torchrig_status torchrig_model_free(torchrig_model* model);

/* ---- Gradients ---- */

/* Asks for the gradient of an input, before a recorded call. With 0, stops training a weight.
 * Either way it clears the gradient that has been summed so far. */
torchrig_status torchrig_tensor_set_requires_grad(torchrig_tensor* tensor, int32_t is_required);
/* A copy of the gradient that torchrig_backward() has summed, or null if there is none yet. */
torchrig_status torchrig_tensor_grad(const torchrig_tensor* tensor, torchrig_tensor** gradient);
/* The mean "mse" or "l1" loss of two tensors of the same sizes, or the mean "cross_entropy" of
 * logits and classes, which count from 0. It is recorded if `output` or `target` was. */
torchrig_status torchrig_loss(const char* name, const torchrig_tensor* output,
                              const torchrig_tensor* target, torchrig_tensor** loss);
/* Adds to the gradients of the weights, and of the inputs that ask for one, and frees the record.
 * `output_gradients` has the derivative of your own loss by each output. It, or an entry, may be
 * null for outputs of one element, and is then 1. Collective for a distributed model. */
torchrig_status torchrig_backward(const torchrig_tensor* const* outputs,
                                  const torchrig_tensor* const* output_gradients, size_t count);
/* Fills `gradients` with new handles to the gradients of `output` by `inputs`, which may be weights
 * too. It adds to nothing, and keeps the record. `output_gradient` is as above. With
 * TORCHRIG_RECORD the results can be differentiated in turn, as for a loss on forces. */
torchrig_status torchrig_gradients(const torchrig_tensor* output,
                                   const torchrig_tensor* output_gradient,
                                   const torchrig_tensor* const* inputs,
                                   torchrig_tensor** gradients, size_t count, uint32_t flags);

/* ---- Optimizers ---- */

/* "sgd", "adam" or "adamw", on the parameters that are now trainable. The options have Python's
 * names and defaults: "lr" and "weight_decay"; for SGD "momentum", "dampening" and "nesterov"; for
 * the others "betas", "eps" and "amsgrad". With "max_grad_norm", each step clips first. */
torchrig_status torchrig_optimizer_create(torchrig_model* model, const char* name,
                                          const char* options, torchrig_optimizer** optimizer);
torchrig_status torchrig_optimizer_zero_grad(torchrig_optimizer* optimizer);
/* Collective for a distributed model. */
torchrig_status torchrig_optimizer_step(torchrig_optimizer* optimizer);
torchrig_status torchrig_optimizer_set_lr(torchrig_optimizer* optimizer, double lr);
torchrig_status torchrig_optimizer_free(torchrig_optimizer* optimizer);

/* ---- Checkpoints. In a world, saving and resuming are collective. ---- */

/* A run's folder, for the model, the optimizer (which may be null) and the random generators.
 * Options: "keep" and "share_unchanged", as in rig::CheckpointOptions. */
torchrig_status torchrig_checkpoints_open(const char* folder, torchrig_model* model,
                                          torchrig_optimizer* optimizer, const char* options,
                                          torchrig_checkpoints** checkpoints);
/* Adds a tensor that each rank saves for itself, such as a solver's field. A resume writes into its
 * memory, which must outlast `checkpoints`, and needs the same number of ranks. */
torchrig_status torchrig_checkpoints_track(torchrig_checkpoints* checkpoints, const char* name,
                                           torchrig_tensor* tensor);
/* Writes a checkpoint atomically. `step` is a number of your own, which a resume gives back. */
torchrig_status torchrig_checkpoints_save(torchrig_checkpoints* checkpoints, int64_t step);
/* Restores the newest checkpoint, bit for bit. If there is none, `step` is 0. */
torchrig_status torchrig_checkpoints_resume(torchrig_checkpoints* checkpoints, int64_t* step);
torchrig_status torchrig_checkpoints_free(torchrig_checkpoints* checkpoints);

/* ---- Worlds. The library links no MPI and calls none, so MPI_Init() is the program's own. ---- */

/* Joins all processes of the job that mpirun, srun, torchrun or `torchrig run` started, or makes a
 * world of one. Options: "timeout" in seconds, and "device", "cpu" or "cuda". Collective. */
torchrig_status torchrig_world_create(const char* options, torchrig_world** world);
/* For a world of ranks that the program chooses, such as those of an MPI communicator. Rank 0 calls
 * this with the name of its host, or with null if all ranks are on that host. It gets an address,
 * as text that ends in a zero, which it sends to the other ranks, as with MPI_Bcast(). */
enum { TORCHRIG_ADDRESS_SIZE = 272 };
torchrig_status torchrig_world_listen(const char* host, char* address, size_t address_size);
/* Then every rank joins at that address, with the same options as above. Collective. With a
 * `size` of 1 the address is not read, and a rank of a larger job works on its own. */
torchrig_status torchrig_world_join(const char* address, int32_t rank, int32_t size,
                                    const char* options, torchrig_world** world);
torchrig_status torchrig_world_rank(const torchrig_world* world, int32_t* rank, int32_t* size);
/* Makes the model data-parallel, before it has an optimizer. It moves to the world's device and
 * gets rank 0's weights. Each backward pass then averages the weights' gradients over the ranks.
 * In training mode BatchNorm takes all ranks' batches as one, which makes such a call collective.
 * Options: "sync_batch_norm", "broadcast_buffers" and "compress_gradients". Collective. */
torchrig_status torchrig_model_distribute(torchrig_model* model, const torchrig_world* world,
                                          const char* options);
torchrig_status torchrig_world_free(torchrig_world* world);

/* NOLINTEND(modernize-use-using) */
#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
