// Include paths that a release installed, and that have moved since. They must keep compiling.

#include <torchrig/distributed/ddp.h>
#include <torchrig/distributed/reduce_op.h>
#include <torchrig/distributed/world.h>
#include <torchrig/serve/groups.h>
#include <torchrig/serve/model_handle.h>
#include <torchrig/serve/model_pool.h>
#include <torchrig/serve/pack.h>
#include <torchrig/serve/plan.h>
#include <torchrig/serve/training_task.h>
#include <torchrig/train/checkpoint_part.h>
#include <torchrig/train/checkpoints.h>
#include <torchrig/train/loader.h>
#include <torchrig/train/loader_core.h>
#include <torchrig/train/metrics.h>
#include <torchrig/train/progress.h>
#include <torchrig/train/seeds.h>
