// What the stand-ins for the CUDA runtime and for torch's CUDA calls share.
#pragma once

#include "machine.h"

#define EXPORTED __attribute__((visibility("default")))

// Mirrored by Controls in library.py, which says what each field means.
struct Controls {
  int64_t scalars_on_device, layout, settings, views_elsewhere, failing_allocation;
  int64_t backwards, capturing, last_blocks_only, dry;
  int64_t launches, argument_bytes, waits, allocations, nanoseconds, instructions, accesses;
};

extern "C" EXPORTED Controls controls;

namespace ptx {

// Null unless a guard has made the device current.
void* current_stream();

// Lets a launch reach each tensor whose address was asked for, and that is still alive.
void grant_tensors(Launch& launch);

// Frees those that a capture has kept.
void release_tensors();

}  // namespace ptx
