# Include paths that a release has installed, each with the header that now has its contents. The
# build makes a forwarding header for each. An entry is never removed.
set(moved_headers
  distributed/ddp.h=parallel/ddp.h
  distributed/reduce_op.h=comm/transports/reduce_op.h
  distributed/world.h=comm/world.h
  serve/groups.h=pool/groups.h
  serve/model_handle.h=pool/model_handle.h
  serve/model_pool.h=pool/model_pool.h
  serve/pack.h=pool/pack.h
  serve/plan.h=pool/plan.h
  serve/training_task.h=pool/training_task.h
  train/checkpoint_part.h=checkpoint/checkpoint_part.h
  train/checkpoints.h=checkpoint/checkpoints.h
  train/loader.h=data/loader.h
  train/loader_core.h=data/loader_core.h
  train/metrics.h=report/metrics.h
  train/progress.h=report/progress.h
  train/seeds.h=data/seeds.h)

set(forwarding_folder ${PROJECT_BINARY_DIR}/forwarding)
set(forwarding_headers)
foreach(entry IN LISTS moved_headers)
  string(REGEX MATCH "(.*)=(.*)" entry ${entry})
  set(header ${forwarding_folder}/torchrig/${CMAKE_MATCH_1})
  file(CONFIGURE OUTPUT ${header} CONTENT "#pragma once\n\n#include \"torchrig/${CMAKE_MATCH_2}\"\n")
  list(APPEND forwarding_headers ${header})
endforeach()
