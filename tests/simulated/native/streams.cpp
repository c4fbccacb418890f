#include "streams.h"

#include <Python.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <set>

namespace sim {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using Lock = std::unique_lock<std::mutex>;

constexpr int kPoolSize = 32;  // as in CUDA, `torch.Stream()` takes these in turn

struct Task {
  int64_t tick;
  Clock after;
  std::function<void()> work;  // empty for a transfer, and once it has started
};

struct State {
  std::mutex mutex;
  std::condition_variable progress;
  std::map<StreamIndex, Clock> clocks;
  std::map<StreamIndex, std::deque<Task>> queues;  // only of streams with unfinished work
  std::set<StreamIndex> acquired;
  Clock host;  // what the host has waited for
  std::atomic<int> streams_made[kDevices] = {};
  std::atomic<bool> contexts[kDevices] = {};
  std::atomic<int> own_device = -1;
};
State& state = *new State;  // never destroyed, since tensors may outlive static objects

thread_local int this_device = 0;
thread_local c10::StreamId this_streams[kDevices] = {};
// Kept by thread, so that a watchdog's polling does not hide the races of other threads.
thread_local Clock polled;

bool finished(const Clock& event) {
  for (const auto& [stream, queue] : state.queues) {
    if (event[stream] >= queue.front().tick) return false;
  }
  return true;
}

Task next_task(StreamIndex stream, const Check& check) {
  Clock& clock = state.clocks[stream];
  clock.merge(polled);
  Task task{clock[stream] + 1, clock, nullptr};
  clock.ticks.resize(std::max<size_t>(clock.ticks.size(), stream + 1));
  clock.ticks[stream] = task.tick;
  check(clock);
  return task;
}

void pop_task(StreamIndex stream) {
  state.queues[stream].pop_front();
  if (state.queues[stream].empty()) state.queues.erase(stream);
  state.progress.notify_all();
}

// Runs one queued kernel whose turn has come, if there is one.
bool run_queued_kernel() {
  Lock lock(state.mutex);
  for (auto& [index, queue] : state.queues) {
    if (!queue.front().work || !finished(queue.front().after)) continue;
    StreamIndex stream = index;
    auto work = std::exchange(queue.front().work, nullptr);
    lock.unlock();
    try {
      work();
    } catch (const std::exception& error) {
      std::string text = error.what();
      report("kernel error", text.substr(0, text.find('\n')));
    }
    work = nullptr;
    lock.lock();
    pop_task(stream);
    return true;
  }
  return false;
}

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static int index(Device device) {
    TORCH_CHECK(device.index() < kDevices, "invalid device ordinal: ", device);
    return device.has_index() ? device.index() : this_device;
  }
  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(kType, index(device)), id);
  }
  static Event& event(void* pointer) { return *static_cast<Event*>(pointer); }

  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kType, this_device); }
  void setDevice(Device device) const override {
    if (index(device) != this_device) use_context(index(device), "set_device");
    this_device = index(device);
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  // Guards restore the device with this, which in CUDA creates no context.
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) this_device = device.index();
  }

  Stream getStream(Device device) const override {
    return stream(device, this_streams[index(device)]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    use_context(index(device), "a new stream");
    return stream(device, 1 + state.streams_made[index(device)]++ % kPoolSize);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(this_streams[next.device_index()], next.id()));
  }
  bool queryStream(const Stream& stream) const override {
    return query(sim::record(index_of(stream)));
  }
  void synchronizeStream(const Stream& stream) const override {
    use_context(stream.device_index(), "Stream.synchronize");
    host_wait(sim::record(index_of(stream)), "Stream.synchronize");
  }
  void synchronizeDevice(DeviceIndex device) const override {
    int which = index(Device(kType, device));
    use_context(which, "synchronize");
    host_wait(record_device(which), "synchronize");
  }

  void record(void** pointer, const Stream& stream, DeviceIndex device,
              c10::EventFlag) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "Event device index ", +device,
                " does not match recording stream's device index ", +stream.device_index());
    use_context(stream.device_index(), "Event.record");
    if (!*pointer) *pointer = new Event;
    event(*pointer) = {sim::record(index_of(stream)), std::chrono::steady_clock::now()};
  }
  void block(void* pointer, const Stream& stream) const override {
    if (!pointer) return;
    use_context(stream.device_index(), "Stream.wait_event");
    stream_wait(index_of(stream), event(pointer).clock);
  }
  bool queryEvent(void* pointer) const override { return !pointer || query(event(pointer).clock); }
  void synchronizeEvent(void* pointer) const override {
    if (pointer) host_wait(event(pointer).clock, "Event.synchronize");
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    TORCH_CHECK(is_complete(event(start).clock) && is_complete(event(end).clock),
                "Both events must be completed before calculating elapsed time.");
    return std::chrono::duration<double, std::milli>(event(end).time - event(start).time).count();
  }
  void destroyEvent(void* pointer, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(pointer);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    c10::getDeviceAllocator(kType)->recordStream(data, stream);
  }
};

}  // namespace

void (*report)(const std::string&, const std::string&) = nullptr;

std::mutex& state_mutex() { return state.mutex; }

void Clock::merge(const Clock& other) {
  if (ticks.size() < other.ticks.size()) ticks.resize(other.ticks.size());
  for (size_t i = 0; i < other.ticks.size(); i++) ticks[i] = std::max(ticks[i], other.ticks[i]);
}

std::string describe(StreamIndex stream) {
  int id = stream / kDevices;
  std::string name = id > kPoolSize ? "a communicator's stream" : c10::str("stream ", id);
  return c10::str(id ? name : "the default stream", " of sim:", device_of(stream));
}

int current_device() { return this_device; }

StreamIndex current_stream(int device) { return this_streams[device] * kDevices + device; }

StreamIndex acquire_stream(int device) {
  use_context(device, "a communicator");
  Lock lock(state.mutex);
  StreamIndex stream = (kPoolSize + 1) * kDevices + device;
  while (!state.acquired.insert(stream).second) stream += kDevices;
  return stream;
}

void release_stream(StreamIndex stream) {
  Lock lock(state.mutex);
  state.host.merge(state.clocks[stream]);  // ending a communicator waits for its stream
  state.acquired.erase(stream);
}

void use_context(int device, const char* what) {
  state.contexts[device] = true;
  int own = state.own_device;
  if (own >= 0 && device != own) {
    report("stray context", c10::str(what, " on sim:", device, " by the process of sim:", own));
  }
}

bool has_context(int device) { return state.contexts[device]; }

void set_own_device(int device) { state.own_device = device; }

Clock record(StreamIndex stream) {
  Lock lock(state.mutex);
  return state.clocks[stream];
}

Clock record_device(int device) {
  Lock lock(state.mutex);
  Clock all;
  for (const auto& [stream, clock] : state.clocks) {
    if (device_of(stream) == device) all.merge(clock);
  }
  return all;
}

void stream_wait(StreamIndex stream, const Clock& event) {
  Lock lock(state.mutex);
  state.clocks[stream].merge(event);
}

bool is_complete(const Clock& event) {
  Lock lock(state.mutex);
  return finished(event);
}

bool query(const Clock& event) {
  if (!is_complete(event)) return false;
  polled.merge(event);
  return true;
}

bool block_until(const Clock& event, std::chrono::milliseconds timeout) {
  if (is_complete(event)) return true;
  PyThreadState* python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;  // transfers need it
  {
    Lock lock(state.mutex);
    auto done = [&] { return finished(event); };
    if (timeout.count()) {
      state.progress.wait_for(lock, timeout, done);
    } else {
      state.progress.wait(lock, done);
    }
  }
  if (python) PyEval_RestoreThread(python);
  return is_complete(event);
}

void host_wait(const Clock& event, const std::string& what) {
  report("host wait", what);
  block_until(event);
  Lock lock(state.mutex);
  state.host.merge(event);
}

void forget_completed_work() {
  Lock lock(state.mutex);
  for (const auto& [stream, clock] : state.clocks) {
    if (finished(clock)) state.host.merge(clock);
  }
}

bool host_has_seen(StreamIndex stream, int64_t tick) { return state.host[stream] >= tick; }

void submit(StreamIndex stream, const Check& check, std::function<void()> work) {
  Lock lock(state.mutex);
  Task task = next_task(stream, check);
  if (finished(task.after)) {
    lock.unlock();
    work();
  } else {
    task.work = std::move(work);
    state.queues[stream].push_back(std::move(task));
  }
}

void submit_transfer(StreamIndex stream, const Check& check) {
  Lock lock(state.mutex);
  Task task = next_task(stream, check);
  state.queues[stream].push_back(std::move(task));
}

void begin_transfer(StreamIndex stream) {
  Lock lock(state.mutex);
  state.progress.wait(lock, [&] { return finished(state.queues.at(stream).front().after); });
}

void end_transfer(StreamIndex stream) {
  {
    Lock lock(state.mutex);
    pop_task(stream);
  }
  while (run_queued_kernel()) {
  }
}

void install_streams() { c10::impl::registerDeviceGuard(kType, new Guard); }

}  // namespace sim
