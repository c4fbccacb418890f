// Torch's operations on simulated tensors, computed by the CPU's kernels.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include "memory.h"

namespace sim {

// A CPU tensor that shares a device tensor's bytes, and keeps them alive without holding its
// storage.
at::Tensor on_host(const at::Tensor& tensor);
Use use_of(const at::Tensor& tensor, bool writes);
void resize_storage(const c10::Storage& storage, size_t nbytes);
void install_kernels();

// generators.cpp
const at::Generator& default_generator(int device);
at::Generator new_generator(int device);
uint64_t next_seed(const at::Generator& generator);

// autocast.cpp
void set_autocast_policy(const std::string& op, const std::string& policy);

}  // namespace sim
