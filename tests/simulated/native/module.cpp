// The Python module: torch's hooks, and a c10d backend that hands each call to transport.py.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "kernels.h"

namespace sim {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

struct Hooks final : at::PrivateUse1HooksInterface {
  static int resolve(c10::DeviceIndex index) { return index < 0 ? current_device() : index; }

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return has_context(resolve(index));
  }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(resolve(index));
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(resolve(index));
  }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  at::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }
};

struct Work final : c10d::Work {
  Clock end;
  int device;
  bool is_barrier;

  Work(StreamIndex stream, bool is_barrier)
      : end(record(stream)), device(device_of(stream)), is_barrier(is_barrier) {}

  bool isCompleted() override { return query(end); }
  void synchronize() override { stream_wait(current_stream(device), end); }
  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (timeout == kNoTimeout && !is_barrier) return true;
    TORCH_CHECK_WITH(DistBackendError, block_until(end, timeout), "The operation timed out.");
    host_wait(end, is_barrier ? "barrier" : "Work.wait with a timeout");
    return true;
  }
};

// Queues a transfer on a communicator's stream, after the current stream's work.
// Returns the CPU's views of its inputs and outputs.
std::pair<Tensors, Tensors> post(const std::string& name, StreamIndex stream, const Tensors& inputs,
                                 const Tensors& outputs) {
  std::vector<Use> uses;
  std::pair<Tensors, Tensors> views;
  for (bool writes : {false, true}) {
    for (const at::Tensor& tensor : writes ? outputs : inputs) {
      uses.push_back(use_of(tensor, writes));
      (writes ? views.second : views.first).push_back(on_host(tensor));
      record_stream(tensor.storage().data_ptr(), stream);
    }
  }
  stream_wait(stream, record(current_stream(device_of(stream))));
  launch(name, stream, uses, nullptr);
  return views;
}

class Backend final : public c10d::Backend {
 public:
  Backend(py::object group, int rank, int size)
      : c10d::Backend(rank, size), group(group.release()) {}
  ~Backend() override {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire python;
    group.dec_ref();
  }

  const std::string getBackendName() const override { return "simccl"; }
  void setSequenceNumberForGroup() override {}
  void abort() override { tell("abort"); }
  void shutdown() override { tell("shutdown"); }
  c10d::ErrorType getError() override {
    py::gil_scoped_acquire python;
    return group.attr("failed").cast<bool>() ? c10d::ErrorType::COMM_ERROR
                                             : c10d::ErrorType::SUCCESS;
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return call("send", tensors.at(0), peer);
  }
  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return call("recv", tensors.at(0), peer);
  }
  WorkPtr barrier(const c10d::BarrierOptions&) override { return call("barrier"); }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return call("broadcast", tensors, options.rootRank);
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return call("all_reduce", tensors, options.reduceOp.op_);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return call("all_reduce", tensors, options.reduceOp.op_);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return call("reduce", tensors, options.reduceOp.op_, options.rootRank);
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions&) override {
    return call("all_gather", outputs.at(0), inputs.at(0));
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions&) override {
    return call("all_gather_into_tensor", Tensors{output}, Tensors{input});
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions&) override {
    return call("all_gather_into_tensor", outputs, inputs);
  }
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return call("reduce_scatter", outputs.at(0), inputs.at(0), options.reduceOp.op_);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return call("reduce_scatter_tensor", Tensors{output}, Tensors{input}, options.reduceOp.op_);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return call("reduce_scatter_tensor", outputs, inputs, options.reduceOp.op_);
  }
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    return call("gather", outputs.empty() ? Tensors{} : outputs[0], inputs.at(0));
  }
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    return call("scatter", outputs.at(0), inputs.empty() ? Tensors{} : inputs[0], options.rootRank);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>&,
                        std::vector<int64_t>& input_splits, const c10d::AllToAllOptions&) override {
    return call("all_to_all_single", output, input, input_splits);
  }

  py::handle group;

 private:
  void tell(const char* method) {
    py::gil_scoped_acquire python;
    group.attr(method)();
  }

  template <typename... Arguments>
  WorkPtr call(const std::string& method, const Arguments&... arguments) {
    py::gil_scoped_acquire python;
    auto stream = group.attr(method.c_str())(arguments...).template cast<StreamIndex>();
    return c10::make_intrusive<Work>(stream, method == "barrier");
  }
};

py::handle reporter;

void install(py::object on_report) {
  reporter = on_report.release();
  report = [](const std::string& kind, const std::string& text) {
    py::gil_scoped_acquire python;
    reporter(kind, text);
  };
  install_streams();
  install_memory();
  install_kernels();
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace

PYBIND11_MODULE(simulated_native, module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  module.attr("DEVICES") = kDevices;
  module.def("install", install);
  module.def("set_autocast_policy", set_autocast_policy);
  module.def("default_generator",
             [](int device) { return at::Generator(default_generator(device)); });
  module.def("set_own_device", set_own_device);
  module.def("set_capacity", set_capacity);
  module.def("capacity", capacity);
  module.def("allocation_count", allocation_count);
  module.def("forget_completed_work", forget_completed_work);
  module.def("acquire_stream", acquire_stream);
  module.def("release_stream", release_stream);
  module.def("post", post);
  module.def("begin_transfer", begin_transfer, WithoutGil());
  module.def("end_transfer", end_transfer, WithoutGil());

  py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<Backend, c10::intrusive_ptr<Backend>>(module, "Backend", base)
      .def(py::init([](py::object group, int rank, int size) {
        return c10::make_intrusive<Backend>(group, rank, size);
      }))
      .def_property_readonly("group", [](const Backend& self) { return self.group; })
      .def("get_error", &Backend::getError);
}

}  // namespace sim
