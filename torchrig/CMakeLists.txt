add_library(torchrig SHARED)
add_library(torchrig::torchrig ALIAS torchrig)

torchrig_unit(torchrig core
  core/debug.cpp core/environment.cpp core/intercept.cpp core/storage.cpp core/tensors.cpp core/text.cpp
  core/warnings.cpp)
torchrig_unit(torchrig cpu
  cpu/allocator.cpp cpu/block_cache.cpp cpu/convolution_gradients.cpp cpu/direct_gradients.cpp
  cpu/processor.cpp cpu/product_choice.cpp cpu/products.cpp cpu/spare_memory.cpp cpu/tuning.cpp)
torchrig_unit(torchrig io
  io/atomic_file.cpp io/checksum.cpp io/formats.cpp io/input_file.cpp io/json.cpp
  io/pack_format.cpp io/pickle.cpp io/safetensors.cpp io/shards.cpp io/stored_tensor.cpp
  io/tensor_file.cpp io/torch_archive.cpp io/torch_contents.cpp io/torch_writer.cpp
  io/zip_archive.cpp)
torchrig_unit(torchrig module
  module/evaluation.cpp module/key_matching.cpp module/module_view.cpp module/move.cpp
  module/names.cpp module/overlap.cpp module/parameters.cpp module/skip_init.cpp
  module/state_dict.cpp module/stock_layers.cpp module/ties.cpp module/tree.cpp)
torchrig_unit(torchrig transports
  distributed/backends/c10d_transport.cpp distributed/backends/nccl.cpp
  distributed/backends/reduce_kernel.cpp distributed/backends/shared_memory.cpp
  distributed/backends/shared_segment.cpp distributed/backends/topology.cpp
  distributed/backends/transport.cpp distributed/job.cpp distributed/launch_info.cpp
  distributed/rendezvous.cpp distributed/sockets.cpp distributed/watch.cpp)
torchrig_unit(torchrig distributed
  distributed/batch_norm_interceptor.cpp distributed/buckets.cpp distributed/channel_math.cpp
  distributed/collectives.cpp distributed/ddp.cpp distributed/join.cpp distributed/replica.cpp
  distributed/square_sum.cpp distributed/sync_batch_norm.cpp distributed/world.cpp)
torchrig_unit(torchrig optim
  optim/autocast.cpp optim/clipping.cpp optim/fused_step.cpp optim/loss_scaler.cpp
  optim/optimizer.cpp optim/optimizer_state.cpp optim/schedules.cpp optim/sharded_step.cpp
  optim/stepped_parameters.cpp)
torchrig_unit(torchrig train
  train/checkpoint_folder.cpp train/checkpoint_part.cpp train/checkpoints.cpp train/event_log.cpp
  train/loader.cpp train/loader_core.cpp train/metrics.cpp train/prefetcher.cpp
  train/private_random.cpp train/progress.cpp train/run_state.cpp train/seeds.cpp
  train/value_codec.cpp)
torchrig_unit(torchrig serve
  serve/arena.cpp serve/copy_route.cpp serve/groups.cpp serve/model_handle.cpp
  serve/model_pool.cpp serve/pack.cpp serve/pipeline.cpp serve/plan.cpp serve/region.cpp
  serve/residency.cpp serve/row_lookup.cpp serve/timeline.cpp serve/training_task.cpp
  serve/transfers.cpp serve/weights.cpp serve/workers.cpp)

# Highway includes the kernel's source again for each instruction set. Its tiles stay in registers
# only when optimised, whatever the build type.
target_sources(torchrig PRIVATE cpu/product_kernel.cpp)
set_property(SOURCE cpu/product_kernel.cpp PROPERTY COMPILE_OPTIONS -O2)

target_sources(torchrig PRIVATE distributed/backends/gloo.cpp)
find_path(TORCHRIG_GLOO_INCLUDE_DIR gloo/context.h PATHS ${TORCH_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(NOT TORCHRIG_GLOO_INCLUDE_DIR)
  set_property(SOURCE distributed/backends/gloo.cpp PROPERTY
    COMPILE_OPTIONS -isystem ${CMAKE_CURRENT_SOURCE_DIR}/distributed/backends/gloo_declarations)
endif()

if(TARGET torch_cuda)
  # A wheel brings its own NCCL, whose header must be the one that LibTorch was built with.
  find_path(TORCHRIG_NCCL_INCLUDE_DIR nccl.h HINTS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include REQUIRED)
  target_include_directories(torchrig SYSTEM PRIVATE ${TORCHRIG_NCCL_INCLUDE_DIR})
endif()

# The public headers are torchrig.h and those that it includes. The others are not installed.
function(torchrig_collect_headers header)
  if(NOT header IN_LIST public_headers)
    list(APPEND public_headers ${header})
    file(STRINGS ${header} lines REGEX "^#include \"torchrig/")
    foreach(line IN LISTS lines)
      string(REGEX REPLACE "^#include \"torchrig/([^\"]*)\".*" "\\1" included "${line}")
      torchrig_collect_headers(${included})
    endforeach()
    set(public_headers ${public_headers} PARENT_SCOPE)
  endif()
endfunction()
torchrig_collect_headers(torchrig.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS torchrig.h)
target_sources(torchrig PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR} FILES ${public_headers})

target_compile_features(torchrig PUBLIC cxx_std_20)
target_compile_definitions(torchrig PRIVATE TORCHRIG_VERSION="${PROJECT_VERSION}")
target_compile_options(torchrig PRIVATE -fopenmp-simd -fno-semantic-interposition)
target_link_libraries(torchrig PUBLIC torch PRIVATE torchrig_highway torchrig_json torchrig_xxhash Threads::Threads)
if(OpenMP_CXX_FOUND)
  # at::parallel_for is inline, and runs on one thread without this.
  target_link_libraries(torchrig PRIVATE OpenMP::OpenMP_CXX)
endif()
set_target_properties(torchrig PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
