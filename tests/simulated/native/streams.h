// Streams and events: the order in which simulated work runs, and what each stream has waited for.
#pragma once

#include <c10/core/Stream.h>

#include <chrono>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace sim {

constexpr int kDevices = 4;
constexpr auto kType = c10::DeviceType::PrivateUse1;

// Numbers the streams of all devices.
using StreamIndex = int;
inline int device_of(StreamIndex stream) { return stream % kDevices; }
inline StreamIndex index_of(c10::Stream stream) {
  return stream.id() * kDevices + stream.device_index();
}
std::string describe(StreamIndex stream);

// A vector clock: for each stream, how many of its operations come before some point.
struct Clock {
  std::vector<int64_t> ticks;
  int64_t operator[](size_t stream) const { return stream < ticks.size() ? ticks[stream] : 0; }
  void merge(const Clock& other);
};

// Guards all simulated state. Whoever holds it must not run a kernel, free a tensor or call Python.
std::mutex& state_mutex();

// Passes a finding or a host wait to Python, which adds the source line.
extern void (*report)(const std::string& kind, const std::string& text);

int current_device();
StreamIndex current_stream(int device);
StreamIndex acquire_stream(int device);  // one that is not shared with `torch.Stream`s
void release_stream(StreamIndex stream);

// Notes a call that would create a CUDA context on `device`.
void use_context(int device, const char* what);
bool has_context(int device);
void set_own_device(int device);  // -1 if the process may use them all

Clock record(StreamIndex stream);
Clock record_device(int device);
void stream_wait(StreamIndex stream, const Clock& event);
bool is_complete(const Clock& event);
// The same, after which this thread may rely on the answer.
bool query(const Clock& event);
// Blocks without ordering anything. Returns false on a timeout; zero means none.
bool block_until(const Clock& event, std::chrono::milliseconds timeout = {});
// Reports a host wait and blocks. All later work comes after `event`.
void host_wait(const Clock& event, const std::string& what);
void forget_completed_work();
bool host_has_seen(StreamIndex stream, int64_t tick);  // needs the mutex

// Adds an operation to a stream. `check` gets its clock, under the mutex. `work` runs at once,
// unless the stream is waiting for a transfer: then it runs when that ends.
using Check = std::function<void(const Clock&)>;
void submit(StreamIndex stream, const Check& check, std::function<void()> work);

// The same for a transfer, which a thread carries out between `begin_transfer` and `end_transfer`.
void submit_transfer(StreamIndex stream, const Check& check);
void begin_transfer(StreamIndex stream);
void end_transfer(StreamIndex stream);

void install_streams();

}  // namespace sim
