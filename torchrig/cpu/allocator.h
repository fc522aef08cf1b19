#pragma once

#include <c10/core/Allocator.h>

namespace torchrig::detail {

/// Whether large CPU tensors come from the BlockCache from now on. Turning it off releases what is
/// kept, and tensors that are still alive stay valid. An allocator that the program has set itself
/// is left in place.
void use_block_cache(bool on);

/// Takes large blocks from that cache and gives them back to it, whether it is on or not.
c10::Allocator& reusing_allocator();

}  // namespace torchrig::detail
