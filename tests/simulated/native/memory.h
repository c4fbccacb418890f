// Device memory: a caching allocator's books and rules, and the record of who touched which bytes.
#pragma once

#include <c10/core/Storage.h>

#include "streams.h"

namespace sim {

// The bytes from `begin` to `end` of a device storage, as one operation uses them.
struct Use {
  c10::Storage storage;
  size_t begin, end;
  bool writes;
};

// The CPU storage that holds a device storage's bytes.
c10::Storage host_memory(const c10::Storage& storage);
// Counts `memory` as an allocation on the device's current stream.
c10::DataPtr adopt(c10::Storage memory, int device);

// Submits an operation and reports its races and its unsafe reuse of freed memory.
// Without `work` it is a transfer.
void launch(const std::string& name, StreamIndex stream, const std::vector<Use>& uses,
            std::function<void()> work);

void record_stream(const c10::DataPtr& data, StreamIndex stream);
void set_capacity(int device, int64_t total, int64_t taken);
std::pair<int64_t, int64_t> capacity(int device);
int64_t allocation_count(int device);

c10::Allocator* pinned_allocator();
bool is_pinned(const void* pointer);

void install_memory();

}  // namespace sim
