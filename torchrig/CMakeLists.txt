# Some rooms, as objects. The shared library exports only what its public headers declare, so the
# command, and the tests and benchmarks that need more, link objects in its place.
function(torchrig_rooms target)
  add_library(${target} OBJECT)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  target_compile_definitions(${target} PRIVATE TORCHRIG_VERSION="${PROJECT_VERSION}")
  target_compile_options(${target} PRIVATE -fopenmp-simd -fno-semantic-interposition)
  target_link_libraries(${target} PUBLIC torch
    PRIVATE torchrig_highway torchrig_json torchrig_rapidjson torchrig_xxhash Threads::Threads)
  if(OpenMP_CXX_FOUND)
    # at::parallel_for is inline, and runs on one thread without this.
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# What runs in each step of training, and the loop of the checksums.
torchrig_rooms(torchrig_steps)
torchrig_unit(torchrig_steps core
  core/autocast_state.cpp core/backward.cpp core/cgroups.cpp core/cuda_module.cpp core/debug.cpp
  core/environment.cpp core/frozen.cpp core/gradients.cpp core/intercept.cpp core/node_scopes.cpp core/ownership.cpp
  core/private_random.cpp core/random.cpp core/saved_tensors.cpp core/share.cpp core/sparse.cpp
  core/storage.cpp core/streams.cpp core/tensors.cpp core/text.cpp core/unset.cpp
  core/unset_guard.cpp core/warnings.cpp cpu/allocator.cpp cpu/block_cache.cpp
  cpu/convolution_gradients.cpp cpu/direct_gradients.cpp cpu/processor.cpp cpu/product_choice.cpp
  cpu/products.cpp cpu/spare_memory.cpp cpu/tuning.cpp io/checksum.cpp)
torchrig_unit(torchrig_steps comm
  comm/transports/c10d_transport.cpp comm/transports/device_backend.cpp
  comm/transports/reduce_kernel.cpp comm/transports/running_work.cpp
  comm/transports/shared_memory.cpp comm/transports/shared_segment.cpp comm/transports/topology.cpp
  comm/transports/transport.cpp comm/collectives.cpp comm/communicator.cpp comm/current.cpp
  comm/device_transport.cpp comm/device_watch.cpp comm/differentiable.cpp comm/job.cpp
  comm/launch_info.cpp comm/messenger.cpp comm/rendezvous.cpp comm/sockets.cpp comm/team.cpp
  comm/watch.cpp comm/world.cpp)
torchrig_unit(torchrig_steps parallel
  parallel/averager.cpp parallel/averaging_reducer.cpp parallel/batch_norm_interceptor.cpp
  parallel/buckets.cpp parallel/channel_math.cpp parallel/ddp.cpp parallel/device_batch_norm.cpp
  parallel/drift.cpp parallel/join.cpp parallel/mean_graph.cpp parallel/reducer.cpp
  parallel/registry.cpp parallel/replica.cpp parallel/row_check_bypass.cpp parallel/same_model.cpp
  parallel/square_sum.cpp parallel/sync_batch_norm.cpp parallel/zero_reducer.cpp optim/autocast.cpp
  optim/clipping.cpp optim/ema.cpp optim/fused_step.cpp optim/initial_rates.cpp
  optim/loss_scaler.cpp optim/master_weights.cpp optim/optimizer.cpp optim/optimizer_state.cpp
  optim/schedules.cpp optim/skipped_steps.cpp optim/stepped_parameters.cpp optim/stock_stepper.cpp)
target_link_libraries(torchrig_steps PRIVATE ${CMAKE_DL_LIBS})

# The rest of training, whose time goes into LibTorch, the disk and the rooms above.
torchrig_rooms(torchrig_runs)
torchrig_optimise_less(torchrig_runs)
torchrig_unit(torchrig_runs io
  io/atomic_file.cpp io/contents.cpp io/distributed_checkpoint.cpp io/formats.cpp io/input_file.cpp
  io/json.cpp io/numpy_values.cpp io/pack_format.cpp io/pickle.cpp io/pickle_text.cpp
  io/pickled_tensors.cpp io/pt2_archive.cpp io/pt2_programs.cpp
  io/python_values.cpp io/safetensors.cpp
  io/safetensors_header.cpp io/shard_commit.cpp io/shards.cpp io/share_list.cpp io/stored_tensor.cpp
  io/tensor_file.cpp io/tensor_writer.cpp io/torch_archive.cpp io/torch_contents.cpp
  io/torch_objects.cpp io/torch_writer.cpp io/zip_archive.cpp)
torchrig_unit(torchrig_runs module
  module/digest.cpp module/evaluation.cpp module/key_matching.cpp module/module_view.cpp module/move.cpp
  module/names.cpp module/overlap.cpp module/parameters.cpp module/recompute.cpp module/replay.cpp
  module/share_files.cpp module/skip_init.cpp module/state_dict.cpp module/stock_layers.cpp
  module/ties.cpp module/tree.cpp sharding/blocks.cpp sharding/comm_stream.cpp
  sharding/common_memory.cpp sharding/construction.cpp sharding/cutting.cpp sharding/fully_shard.cpp
  sharding/fully_sharded_reducer.cpp sharding/gather_buckets.cpp sharding/gathered.cpp
  sharding/gathering.cpp sharding/gradient_share.cpp sharding/negotiation.cpp
  sharding/reductions.cpp sharding/sharded_model.cpp sharding/share_holders.cpp
  sharding/transfer_scheduler.cpp sharding/use_order.cpp)
torchrig_unit(torchrig_runs checkpoint
  data/indexed_feed.cpp data/loader.cpp data/loader_core.cpp data/prefetcher.cpp data/sampler.cpp
  data/seeds.cpp data/shuffled_stream.cpp data/stream_feed.cpp report/event_log.cpp
  report/metrics.cpp report/progress.cpp checkpoint/capture.cpp checkpoint/checkpoint_folder.cpp
  checkpoint/checkpoint_info.cpp checkpoint/checkpoint_part.cpp checkpoint/checkpoints.cpp
  checkpoint/joint_write.cpp checkpoint/lineage.cpp checkpoint/manifest.cpp
  checkpoint/restoration.cpp checkpoint/retention.cpp checkpoint/run.cpp checkpoint/run_tensors.cpp
  checkpoint/saved_checkpoint.cpp checkpoint/shards.cpp checkpoint/shared_pieces.cpp
  checkpoint/sigterm_flag.cpp checkpoint/snapshot.cpp checkpoint/tracked_value.cpp
  checkpoint/value_codec.cpp)

torchrig_rooms(torchrig_serving)
torchrig_unit(torchrig_serving exported
  graph/expression.cpp graph/numbers.cpp exported/call_form.cpp exported/custom_backward.cpp
  exported/compiled_program.cpp exported/exported.cpp exported/folded_constants.cpp exported/input_layout.cpp
  exported/interpreter.cpp exported/module_tree.cpp exported/program.cpp exported/signature.cpp
  cpu/kernels/work.cpp cpu/activation_memory.cpp cpu/real_tokens.cpp cpu/smooth_chains.cpp module/losses.cpp inference/fused_calls.cpp
  inference/fused_operators.cpp exported/structure.cpp pool/allocations.cpp pool/arena.cpp pool/comparison.cpp pool/copy_route.cpp pool/executor.cpp pool/groups.cpp
  pool/model_handle.cpp pool/model_pool.cpp pool/local_weights.cpp pool/pack.cpp pool/pipeline.cpp pool/placement.cpp
  pool/plan.cpp pool/region.cpp pool/residency.cpp pool/row_lookup.cpp pool/script_state.cpp
  pool/timeline.cpp pool/training_task.cpp pool/transfers.cpp pool/weights.cpp pool/workspace.cpp
  pool/workspace_memory.cpp)

torchrig_unit(torchrig_serving variants
  variants/adaptation.cpp variants/adapted_layer.cpp variants/base.cpp variants/changes.cpp
  variants/lora_config.cpp variants/matching.cpp variants/names.cpp variants/packing.cpp
  variants/source.cpp variants/weight_uses.cpp exported/lora_layers.cpp pool/pooled_variant.cpp
  pool/variant_slot.cpp)

torchrig_unit(torchrig_serving text
  text/added_tokens.cpp text/byte_pairs.cpp text/decoders.cpp text/framing.cpp text/models.cpp
  text/normalizers.cpp text/parts.cpp text/pattern.cpp text/pre_tokenizers.cpp text/precompiled.cpp
  text/tokenizer.cpp text/unicode.cpp text/unigram.cpp)
target_link_libraries(torchrig_serving PRIVATE torchrig_pcre2 torchrig_utf8proc)

# Reading programs and folders, and what only calls other code.
torchrig_rooms(torchrig_reading)
torchrig_optimise_less(torchrig_reading)
torchrig_unit(torchrig_reading graph
  graph/aliases.cpp graph/argument_types.cpp graph/effects.cpp graph/graph.cpp graph/layers.cpp
  graph/operators.cpp graph/parser.cpp graph/passes.cpp graph/printer.cpp graph/regions.cpp
  graph/row_rules.cpp graph/rows.cpp graph/size.cpp graph/verifier.cpp
  inference/chain_fusion.cpp inference/compilation.cpp inference/layer_fusion.cpp inference/patterns.cpp
  inference/quantization.cpp inference/reduction_fusion.cpp inference/rewriter.cpp
  inference/simplification.cpp inference/token_plan.cpp)
torchrig_unit(torchrig_reading reading
  exported/batch_norm_forms.cpp exported/builtin_operators.cpp exported/detection_operators.cpp
  exported/draft.cpp exported/equal_programs.cpp exported/functionalized.cpp exported/graph_reader.cpp exported/inferences.cpp
  exported/lost_gradients.cpp exported/manifest.cpp exported/mode_comparison.cpp exported/model.cpp
  exported/modes.cpp exported/native_inputs.cpp exported/native_package.cpp exported/operands.cpp
  exported/origins.cpp exported/payloads.cpp exported/quantized_file.cpp
  exported/quantized_operators.cpp exported/transforms.cpp)

torchrig_rooms(torchrig_c_api)
torchrig_unit(torchrig_c_api c_api
  c_api/boundary.cpp c_api/checkpoints.cpp c_api/dlpack.cpp c_api/gradients.cpp c_api/method.cpp
  c_api/model.cpp c_api/optimizer.cpp c_api/options.cpp c_api/process.cpp c_api/tensor.cpp c_api/world.cpp)

if(TORCHRIG_BUILD_SERVER)
  torchrig_unit(torchrig_serving requests
    server/scheduling/batch.cpp server/scheduling/binding.cpp server/scheduling/log.cpp server/scheduling/runner.cpp
    server/scheduling/scheduler.cpp server/scheduling/sequences.cpp
    server/scheduling/served_model.cpp server/scheduling/statistics.cpp server/scheduling/status.cpp
    server/scheduling/tensors.cpp server/http/compression.cpp server/http/curl_command.cpp
    server/http/front.cpp server/http/metrics.cpp server/http/reply_encoder.cpp
    server/http/request_decoder.cpp server/http/routes.cpp server/http/status_page.cpp
    server/http/triton_json.cpp
    server/scheduling/text_jobs.cpp server/http/text_decoder.cpp server/http/text_encoder.cpp
    server/http/text_tensors.cpp)
  torchrig_unit(torchrig_reading models
    server/backends/backend.cpp server/backends/exported_backend.cpp server/backends/index_check.cpp
    server/backends/native_backend.cpp server/backends/script_arguments.cpp
    server/backends/script_backend.cpp server/backends/script_sequence.cpp
    server/backends/script_writes.cpp server/backends/write_watch.cpp server/workers/exchange.cpp
    server/workers/remote_weights.cpp server/workers/shared_arena.cpp server/workers/worker.cpp
    server/workers/worker_pool.cpp server/workers/worker_process.cpp server/models/description.cpp
    server/models/file_model.cpp server/models/folder.cpp server/models/method_binding.cpp
    server/models/model_host.cpp server/models/model_record.cpp server/models/repository.cpp
    server/models/bases.cpp server/models/folder_model.cpp server/models/variant_model.cpp server/models/text_description.cpp
    server/models/text_proto.cpp server/models/triton_config.cpp server/models/upkeep.cpp
    server/server.cpp server/service.cpp)
  # It needs Boost's headers, and none of LibTorch's.
  target_sources(torchrig_serving PRIVATE server/http/connections.cpp)
  target_link_libraries(torchrig_serving PRIVATE torchrig_boost ZLIB::ZLIB ${CMAKE_DL_LIBS})
endif()

# Highway includes a kernel's source again for each instruction set. Its tiles stay in registers
# only when optimised, whatever the build type. With sanitizers, -O2 takes minutes to compile.
target_sources(torchrig_steps PRIVATE cpu/kernels/product_kernel.cpp)
target_sources(torchrig_serving PRIVATE cpu/kernels/int8_kernel.cpp cpu/kernels/layer_kernels.cpp)
set_property(SOURCE cpu/kernels/int8_kernel.cpp cpu/kernels/layer_kernels.cpp cpu/kernels/product_kernel.cpp
  PROPERTY COMPILE_OPTIONS $<IF:$<BOOL:${TORCHRIG_SANITIZE}>,-O1,-O2>)

target_sources(torchrig_runs PRIVATE comm/transports/gloo.cpp)
find_path(TORCHRIG_GLOO_INCLUDE_DIR gloo/context.h PATHS ${TORCH_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(NOT TORCHRIG_GLOO_INCLUDE_DIR)
  set_property(SOURCE comm/transports/gloo.cpp PROPERTY
    COMPILE_OPTIONS -isystem ${CMAKE_CURRENT_SOURCE_DIR}/comm/transports/gloo_declarations)
endif()

# All that the demo needs, and all that there is.
add_library(torchrig_training INTERFACE)
target_link_libraries(torchrig_training INTERFACE
  torchrig_check torchrig_steps $<TARGET_OBJECTS:torchrig_steps> torchrig_runs $<TARGET_OBJECTS:torchrig_runs>)
add_library(torchrig_objects INTERFACE)
target_link_libraries(torchrig_objects INTERFACE
  torchrig_training torchrig_serving $<TARGET_OBJECTS:torchrig_serving>
  torchrig_reading $<TARGET_OBJECTS:torchrig_reading> $<TARGET_OBJECTS:torchrig_c_api>)

# Its source says why it is a library of its own. It runs before the loader has filled its PLT, and
# before a sanitizer has started.
add_library(torchrig_check SHARED core/libtorch_version.cpp)
target_link_libraries(torchrig_check PRIVATE torch)
target_compile_options(torchrig_check PRIVATE -O1 -fno-plt -fno-builtin -fno-sanitize=all)
set_target_properties(torchrig_check PROPERTIES CXX_VISIBILITY_PRESET hidden)
# Nothing calls it, so the linker must be told to keep it.
target_link_options(torchrig_check INTERFACE
  "LINKER:--push-state,--no-as-needed,$<TARGET_FILE:torchrig_check>,--pop-state")

add_library(torchrig SHARED)
add_library(torchrig::torchrig ALIAS torchrig)
add_library(torchrig::c ALIAS torchrig)
target_compile_features(torchrig PUBLIC cxx_std_20)
target_link_libraries(torchrig PUBLIC torch
  PRIVATE torchrig_check torchrig_steps torchrig_runs torchrig_serving torchrig_reading torchrig_c_api)
target_link_options(torchrig PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(torchrig PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# A wheel cannot hold the links between a library's names.
if(NOT TORCHRIG_WHEEL)
  set_target_properties(torchrig torchrig_check PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()

# See Note [The CUDA module].
if(TARGET torchrig_torch_cuda)
  add_library(torchrig_cuda MODULE)
  torchrig_unit(torchrig_cuda cuda comm/transports/nccl.cpp server/workers/cuda_memory.cpp)
  torchrig_optimise_less(torchrig_cuda)
  target_include_directories(torchrig_cuda PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(torchrig_cuda PRIVATE torchrig_torch_cuda)
  target_link_options(torchrig_cuda PRIVATE LINKER:--no-undefined)
  set_target_properties(torchrig_cuda PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  add_dependencies(torchrig torchrig_cuda)
  add_dependencies(torchrig_training torchrig_cuda)
endif()

# The public headers are c_api.h, torchrig.h and those that it includes. The others are not installed.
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
torchrig_collect_headers(c_api.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS torchrig.h)
target_sources(torchrig PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR} FILES ${public_headers})
