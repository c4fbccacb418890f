// Autocast, with CUDA's policies and torch's own cache of cast weights.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>

#include "kernels.h"

// From ATen/autocast_mode.h, which takes long to compile.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace sim {
namespace {

constexpr auto kKey = c10::DispatchKey::AutocastPrivateUse1;

bool eligible(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  const at::Tensor& tensor = value.toTensor();
  return tensor.is_privateuseone() && tensor.is_floating_point() &&
         tensor.scalar_type() != at::kDouble;
}

bool holds_float32(const c10::IValue& value) {
  if (value.isList()) return std::ranges::any_of(value.toListRef(), holds_float32);
  return eligible(value) && value.toTensor().scalar_type() == at::kFloat;
}

c10::IValue cast(const c10::IValue& value, at::ScalarType dtype) {
  if (eligible(value)) return at::autocast::cached_cast(dtype, value.toTensor(), kType);
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, cast(list.get(i), dtype));
  return list;
}

struct Autocast final : c10::OperatorKernel {
  std::string policy;
  explicit Autocast(std::string policy) : policy(std::move(policy)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard once(kKey);
    const auto& parameters = op.schema().arguments();
    auto arguments = std::span(*stack).last(parameters.size());
    if (policy == "FP32_SET_OPT_DTYPE") {
      auto& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
      if (eligible(arguments[0]) && dtype.isNone()) dtype = at::kFloat;
    } else {
      bool wide = policy == "FP32" ||
                  (policy == "PROMOTE" && std::ranges::any_of(arguments, holds_float32));
      auto dtype = wide ? at::kFloat : at::autocast::get_autocast_dtype(kType);
      for (auto& argument : arguments) argument = cast(argument, dtype);
    }
    op.callBoxed(stack);
  }
};

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace

void set_autocast_policy(const std::string& op, const std::string& policy) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library->impl(op.c_str(),
                torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Autocast>(policy)));
}

}  // namespace sim
