#include "kernels.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

namespace sim {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kKeys(DispatchKey::PrivateUse1);

// Within it, CPU calls are hidden from autograd, autocast and the caller's dispatch modes.
struct PlainDispatch : c10::impl::ForceDispatchKeyGuard {
  PlainDispatch()
      : ForceDispatchKeyGuard(
            c10::default_included_set,
            c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

Tensor view_like(const Tensor& like, c10::Storage storage, c10::DispatchKeySet keys) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                    like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

Tensor to_device(Tensor result, int device) {
  TORCH_CHECK_NOT_IMPLEMENTED(!result.is_nested(), "Nested tensors are not simulated.");
  if (result.is_sparse()) return result.to(c10::Device(kType, device));
  if (result.storage().use_count() > 1) result = result.clone();
  const c10::Storage& memory = result.storage();
  c10::Storage storage({}, memory.nbytes(), adopt(memory, device), c10::GetAllocator(kType), true);
  return view_like(result, std::move(storage), kKeys);
}

// Applies `change` to each tensor in an argument or a result.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  }
  return found;
}

bool is_written(const c10::Argument& parameter) {
  return parameter.alias_info() && parameter.alias_info()->isWrite();
}

// One call of an operation that the CPU's kernel computes.
class Call {
 public:
  Call(const OperatorHandle& op, Stack arguments)
      : op_(op),
        schema_(op.schema()),
        name_(schema_.name().substr(schema_.name().find("::") + 2)),
        arguments_(std::move(arguments)) {
    find_device();
    if (auto index = schema_.argumentIndexWithName("generator")) {
      const IValue& given = arguments_[*index];
      seed_ = next_seed(given.isNone() ? default_generator(device_) : given.toGenerator());
    }
  }

  Stack run() {
    StreamIndex stream = current_stream(device_);
    if (waits_for_device()) host_wait(record(stream), name_);
    if (!is_complete(record(stream))) {
      if (auto results = enqueue(stream)) return *results;
      block_until(record(stream));
    }
    Stack given = host_arguments(on_host), results = given;
    op_.callBoxed(results);
    results = device_results(given, results);
    launch(name_, stream, uses(results), [] {});
    return results;
  }

 private:
  void find_device() {
    std::optional<c10::Device> found;
    for (size_t i = 0; i < arguments_.size(); i++) {
      const c10::Argument& parameter = schema_.arguments()[i];
      if (arguments_[i].isDevice()) found = arguments_[i].toDevice();
      for (const Tensor& tensor : tensors_in(arguments_[i])) {
        bool is_index =
            arguments_[i].isOptionalTensorList() || parameter.name().ends_with("lengths");
        if (tensor.is_cpu() && (is_index || (tensor.dim() == 0 && !is_written(parameter))))
          continue;
        TORCH_CHECK(
            !found || *found == tensor.device(),
            "Expected all tensors to be on the same device, but found at least two devices, ",
            *found, " and ", tensor.device(), "! (when checking the arguments of ", name_, ")");
        found = tensor.device();
      }
    }
    TORCH_CHECK(found && found->is_privateuseone(), name_,
                " got indices on a device for a CPU tensor");
    device_ = found->has_index() ? found->index() : current_device();
  }

  // Whether CUDA's kernel needs a value from the device, or uploads from pageable memory.
  bool waits_for_device() const {
    if (arguments_.size() > 1 && arguments_[1].isOptionalTensorList()) {
      auto indices = tensors_in(arguments_[1]);
      auto is_mask = [](const Tensor& index) {
        return index.dtype() == at::kBool || index.dtype() == at::kByte;
      };
      bool puts_a_number =
          name_ != "index" && arguments_[2].toTensor().is_cpu() && !arguments_[3].toBool();
      if (puts_a_number && indices.size() == 1 && is_mask(indices[0]))
        return false;  // a masked_fill_
      return std::ranges::any_of(
          indices, [&](const Tensor& index) { return index.is_cpu() || is_mask(index); });
    }
    if (auto size = schema_.argumentIndexWithName("output_size");
        size && name_ == "repeat_interleave") {
      return arguments_[*size].isNone();
    }
    static const std::set<std::string> untagged = {"_unique", "unique_dim_consecutive", "nonzero",
                                                   "masked_select", "_to_sparse"};
    return op_.hasTag(at::Tag::dynamic_output_shape) ||
           op_.hasTag(at::Tag::data_dependent_output) || untagged.count(name_);
  }

  // Queues the kernel behind a transfer. Its results get their shapes from a run on dummy values.
  std::optional<Stack> enqueue(StreamIndex stream) {
    for (int dummy : {0, 1}) {
      Stack given = host_arguments([&](const Tensor& tensor) {
        size_t nbytes = use_of(tensor, false).end;
        c10::Storage memory({}, nbytes, c10::GetAllocator(c10::kCPU), true);
        Tensor stand_in =
            view_like(tensor, std::move(memory), c10::DispatchKeySet(DispatchKey::CPU));
        return stand_in.fill_(dummy);
      });
      Stack results = given;
      try {
        op_.callBoxed(results);
      } catch (const c10::Error&) {
        continue;
      }
      results = device_results(given, results);
      std::vector<Tensor> outputs = tensors_in(results);
      for (Tensor& output : outputs) output = on_host(output);
      launch(name_, stream, uses(results),
             [op = op_, stack = host_arguments(on_host), outputs]() mutable {
               PlainDispatch plain;
               c10::InferenceMode any_tensor_may_be_written;
               op.callBoxed(stack);
               std::vector<Tensor> computed = tensors_in(stack);
               for (size_t i = 0; i < outputs.size(); i++) {
                 if (!computed[i].is_alias_of(outputs[i])) outputs[i].copy_(computed[i]);
               }
             });
      return results;
    }
    return std::nullopt;
  }

  Stack host_arguments(const std::function<Tensor(const Tensor&)>& convert) const {
    Stack stack;
    for (const IValue& argument : arguments_) {
      stack.push_back(argument.isDevice()
                          ? c10::Device(c10::kCPU)
                          : map_tensors(argument, [&](const Tensor& tensor) {
                              if (!tensor.is_cpu()) return convert(tensor);
                              // A launch takes the values of its CPU arguments with it.
                              return tensor.unsafeGetTensorImpl()->is_wrapped_number()
                                         ? tensor
                                         : tensor.clone();
                            }));
    }
    if (seed_)
      stack[*schema_.argumentIndexWithName("generator")] = at::detail::createCPUGenerator(*seed_);
    return stack;
  }

  // Moves new results to the device, and repeats on written arguments any resizing by the kernel.
  Stack device_results(const Stack& given, Stack results) const {
    for (size_t i = 0; i < arguments_.size(); i++) {
      if (!is_written(schema_.arguments()[i])) continue;
      auto ours = tensors_in(arguments_[i]), theirs = tensors_in(given[i]);
      for (size_t k = 0; k < ours.size(); k++) follow_resize(ours[k], theirs[k]);
    }
    for (size_t i = 0; i < results.size(); i++) {
      const c10::AliasInfo* alias = schema_.returns()[i].alias_info();
      if (!alias) {
        results[i] = map_tensors(results[i],
                                 [&](const Tensor& result) { return to_device(result, device_); });
        continue;
      }
      for (size_t k = 0; k < arguments_.size(); k++) {
        const c10::AliasInfo* other = schema_.arguments()[k].alias_info();
        if (other && *other == *alias) results[i] = arguments_[k];
      }
    }
    return results;
  }

  void follow_resize(const Tensor& ours, const Tensor& theirs) const {
    if (ours.sizes() == theirs.sizes() && ours.strides() == theirs.strides()) return;
    const c10::Storage& memory = theirs.storage();
    if (memory.nbytes() > ours.storage().nbytes()) {
      ours.storage().set_data_ptr_noswap(adopt(memory, device_));
      ours.storage().set_nbytes(memory.nbytes());
    }
    ours.unsafeGetTensorImpl()->set_sizes_and_strides(theirs.sizes(), theirs.strides(),
                                                      theirs.storage_offset());
  }

  std::vector<Use> uses(const Stack& results) const {
    std::vector<Use> found;
    for (size_t i = 0; i < arguments_.size(); i++) {
      for (const Tensor& tensor : tensors_in(arguments_[i])) {
        if (!tensor.is_cpu()) found.push_back(use_of(tensor, is_written(schema_.arguments()[i])));
      }
    }
    for (size_t i = 0; i < results.size(); i++) {
      if (schema_.returns()[i].alias_info()) continue;
      for (const Tensor& tensor : tensors_in(results[i])) {
        if (!tensor.is_sparse()) found.push_back(use_of(tensor, true));
      }
    }
    return found;
  }

  const OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  std::string name_;
  Stack arguments_;
  int device_ = 0;
  std::optional<uint64_t> seed_;
};

void compute(const OperatorHandle& op, Stack* stack) {
  PlainDispatch plain;
  Stack results = Call(op, torch::jit::pop(*stack, op.schema().arguments().size())).run();
  stack->insert(stack->end(), results.begin(), results.end());
}

// For views and the like, whose CPU kernels change only a tensor's description.
void describe_only(const OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard guard(
      torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_same(from) || to.numel() == 0) return to;
  PlainDispatch plain;
  std::vector<Use> uses;
  if (!from.is_cpu()) uses.push_back(use_of(from, false));
  if (!to.is_cpu()) uses.push_back(use_of(to, true));
  auto work = [target = on_host(to), source = on_host(from).expand(to.sizes())] {
    PlainDispatch plain;
    c10::InferenceMode any_tensor_may_be_written;
    target.copy_(source);
  };
  StreamIndex stream = current_stream((from.is_cpu() ? to : from).get_device());
  if (!from.is_cpu() && !to.is_cpu()) {
    // It runs on the source's stream, with a barrier on either side against the destination's.
    StreamIndex other = current_stream(to.get_device());
    stream_wait(stream, record(other));
    launch("copy_", stream, uses, work);
    stream_wait(other, record(stream));
    return to;
  }
  launch("copy_", stream, uses, work);
  std::string direction = from.is_cpu() ? "upload" : "download";
  if (!non_blocking) {
    host_wait(record(stream), direction);
  } else if (!is_pinned((from.is_cpu() ? from : to).const_data_ptr())) {
    report("host wait", "pageable " + direction);  // the driver may wait, but promises no order
    block_until(record(stream));
  }
  return to;
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool> pin,
             std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, c10::GetAllocator(kType), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<at::Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, c10::GetAllocator(kType), kKeys,
                                           c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& self, c10::IntArrayRef size,
                     std::optional<at::MemoryFormat> format) {
  if (self.sizes() != size) self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  size_t nbytes = use_of(self, true).end;
  if (nbytes > self.storage().nbytes()) resize_storage(self.storage(), nbytes);
  return self;
}

Tensor& set_empty(Tensor& self) { return self.set_(self.new_empty({0})); }

void tensor_record_stream(Tensor& self, c10::Stream stream) {
  record_stream(self.storage().data_ptr(), index_of(stream));
}

// As with CUDA, `parameter.data = ...` may move a tensor between the CPU and a device.
bool can_swap_data(const Tensor& self, const Tensor& from) {
  auto is_plain = [](const Tensor& tensor) {
    return tensor.layout() == at::kStrided && (tensor.is_cpu() || tensor.is_privateuseone());
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

torch::Library& new_library(const char* name, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
}

}  // namespace

Use use_of(const Tensor& tensor, bool writes) {
  if (tensor.numel() == 0) return {tensor.storage(), 0, 0, writes};
  size_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                tensor.storage_offset());
  return {tensor.storage(), tensor.storage_offset() * tensor.itemsize(), end, writes};
}

Tensor on_host(const Tensor& tensor) {
  c10::Storage memory = tensor.is_cpu() ? tensor.storage() : host_memory(tensor.storage());
  TORCH_CHECK(use_of(tensor, false).end <= memory.nbytes(),
              "Illegal memory access: a tensor of shape ", tensor.sizes(), " on ", tensor.device(),
              " has a storage of ", memory.nbytes(), " bytes");
  return view_like(tensor, std::move(memory), c10::DispatchKeySet(DispatchKey::CPU));
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::Storage resized({}, nbytes, c10::GetAllocator(kType), true);
  if (size_t kept = std::min(nbytes, storage.nbytes())) {
    launch("resize_", current_stream(current_device()),
           {{storage, 0, kept, false}, {resized, 0, kept, true}},
           [to = host_memory(resized), from = host_memory(storage), kept] {
             std::memcpy(to.mutable_data(), from.data(), kept);
           });
  }
  storage.set_data_ptr_noswap(std::move(resized.mutable_data_ptr()));
  storage.set_nbytes(nbytes);
}

void install_kernels() {
  using torch::CppFunction;
  new_library("_", DispatchKey::PrivateUse1)
      .fallback(CppFunction::makeFromBoxedFunction<compute>());
  new_library("aten", DispatchKey::AutogradPrivateUse1)
      .impl("_has_compatible_shallow_copy_type", can_swap_data);

  torch::Library& aten = new_library("aten", DispatchKey::PrivateUse1);
  aten.impl("_has_compatible_shallow_copy_type", can_swap_data);
  aten.impl("copy_", copy);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("native_dropout", at::native::native_dropout_cpu);  // so that it draws from the device
  aten.impl("record_stream", tensor_record_stream);
  aten.impl("resize_", resize);
  aten.impl("set_", set_empty);
  aten.impl("_fused_sdp_choice", at::native::_fused_sdp_choice_cpp);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(
      at::native::_fused_sdp_choice_cpp);

  // Torch's default kernels would come before the fallback. They are slower, or missing
  // (convolution).
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") ||
        op->hasKernelForDispatchKey(DispatchKey::PrivateUse1) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
      continue;
    }
    bool is_convolution = name.name == "aten::convolution" || name.name == "aten::_convolution" ||
                          name.name == "aten::convolution_backward";
    if (!op->hasKernelForDispatchKey(DispatchKey::CPU) && !is_convolution) continue;
    const auto& returns = op->schema().returns();
    bool is_view = !returns.empty() && returns[0].alias_info() && !is_written(returns[0]);
    bool describes = is_view || name.name == "aten::set_" || name.name == "aten::is_set_to" ||
                     op->hasTag(at::Tag::inplace_view);
    aten.impl(c10::toString(name).c_str(), describes
                                               ? CppFunction::makeFromBoxedFunction<describe_only>()
                                               : CppFunction::makeFromBoxedFunction<compute>());
  }
}

}  // namespace sim
