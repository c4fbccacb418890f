#include "memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <map>
#include <set>

namespace sim {
namespace {

using c10::CachingDeviceAllocator::DeviceStats;
using Lock = std::unique_lock<std::mutex>;

constexpr int64_t kGranule = 512;

struct Access {
  std::string name;
  StreamIndex stream;
  int64_t tick;
  size_t begin, end;
  bool writes;

  bool precedes(const Clock& clock) const {
    return clock[stream] >= tick || host_has_seen(stream, tick);
  }
};
using LastAccesses = std::map<StreamIndex, Access>;

// Bytes are never really handed out twice. Instead a new block is taken to overlap every block that
// was freed on its stream, so that a hazard shows whatever the sizes.
struct Block {
  c10::Storage memory;
  int64_t size;
  StreamIndex home;
  LastAccesses inherited;  // checked at the first write
  std::vector<Access> accesses;
  std::set<StreamIndex> recorded;
};

struct Pool {
  int64_t cached = 0;  // free bytes that only this stream can take
  LastAccesses freed;
};

struct DeviceMemory {
  int64_t total = int64_t(80) << 30;
  int64_t taken = 0;  // by other processes
  int64_t allocations = 0;
  DeviceStats stats;
  std::map<StreamIndex, Pool> pools;

  int64_t free() const { return total - taken - stats.reserved_bytes[0].current; }
  void empty_cache() {
    for (auto& [stream, pool] : pools)
      stats.reserved_bytes[0].decrease(std::exchange(pool.cached, 0));
  }
};
DeviceMemory* const devices = new DeviceMemory[kDevices];
auto& pinned = *new std::map<const char*, c10::DataPtr>;  // by the address of the end
auto& pinned_mutex = *new std::mutex;

// Takes `nbytes` from the current stream's cache or from the device, or raises.
std::unique_ptr<Block> reserve(size_t nbytes, int index) {
  use_context(index, "an allocation");
  Lock lock(state_mutex());
  DeviceMemory& device = devices[index];
  StreamIndex home = current_stream(index);
  Pool& pool = device.pools[home];
  int64_t size = (nbytes + kGranule - 1) / kGranule * kGranule;
  if (size - pool.cached > device.free()) device.empty_cache();
  if (size > 0 && size - pool.cached > device.free()) {
    device.stats.num_ooms++;
    TORCH_CHECK_WITH(OutOfMemoryError, false, "sim:", index,
                     " is out of memory. Tried to allocate ", size, " bytes, with ", device.free(),
                     " of ", device.total, " free.");
  }
  int64_t reused = std::min(size, pool.cached);
  pool.cached -= reused;
  device.stats.reserved_bytes[0].increase(size - reused);
  device.stats.allocated_bytes[0].increase(size);
  device.stats.allocation[0].increase(1);
  device.allocations++;
  std::erase_if(pool.freed, [](const auto& entry) { return entry.second.precedes({}); });
  return std::make_unique<Block>(Block{{}, size, home, pool.freed});
}

void free_block(void* pointer) {
  std::unique_ptr<Block> block(static_cast<Block*>(pointer));
  Lock lock(state_mutex());
  DeviceMemory& device = devices[device_of(block->home)];
  Pool& pool = device.pools[block->home];
  pool.cached += block->size;
  device.stats.allocated_bytes[0].decrease(block->size);
  device.stats.allocation[0].decrease(1);
  for (const Access& access : block->accesses) {
    // The allocator holds a block back until the streams recorded on it have passed it.
    if (access.stream != block->home && block->recorded.count(access.stream)) continue;
    Access& last = pool.freed[access.stream];
    if (access.tick > last.tick) last = access;
  }
}

c10::DataPtr wrap(std::unique_ptr<Block> block, c10::Storage memory) {
  block->memory = std::move(memory);
  void* data = block->memory.mutable_data();
  c10::Device device(kType, device_of(block->home));
  return {data, block.release(), free_block, device};
}

Block& block_of(const c10::DataPtr& data) {
  Block* block = data.cast_context<Block>(free_block);
  TORCH_CHECK(block, "This memory did not come from the simulated allocator.");
  return *block;
}

using Findings = std::vector<std::pair<std::string, std::string>>;

void check_reuse(Block& block, const Access& access, const Clock& clock, Findings& findings) {
  for (const auto& [stream, old] : std::exchange(block.inherited, {})) {
    if (old.precedes(clock)) continue;
    findings.emplace_back("unsafe reuse", c10::str(access.name, " on ", describe(access.stream),
                                                   " may overwrite freed memory that ", old.name,
                                                   " on ", describe(stream), " still uses"));
    devices[device_of(block.home)].pools[block.home].freed.erase(stream);  // once is enough
  }
}

void check_races(Block& block, const Access& access, const Clock& clock, Findings& findings) {
  for (const Access& old : block.accesses) {
    bool overlaps = old.begin < access.end && access.begin < old.end;
    if (!overlaps || !(old.writes || access.writes) || old.precedes(clock)) continue;
    findings.emplace_back("race",
                          c10::str(access.name, " on ", describe(access.stream),
                                   access.writes ? " writes" : " reads", " what ", old.name, " on ",
                                   describe(old.stream), old.writes ? " writes" : " reads"));
  }
  std::erase_if(block.accesses, [&](const Access& old) {
    bool covered = access.begin <= old.begin && old.end <= access.end;
    bool superseded = covered && old.stream == access.stream && (access.writes || !old.writes);
    return superseded || old.precedes({});
  });
  block.accesses.push_back(access);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  static DeviceMemory& device(c10::DeviceIndex index) {
    TORCH_CHECK(index < kDevices, "invalid device ordinal: ", +index);
    return devices[index < 0 ? current_device() : index];
  }

  c10::DataPtr allocate(size_t nbytes) override {
    auto block = reserve(nbytes, current_device());
    return wrap(std::move(block), c10::Storage({}, nbytes, c10::GetCPUAllocator(), true));
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_stream(data, index_of(stream));
  }
  void emptyCache(c10::MempoolId_t) override {
    Lock lock(state_mutex());
    for (int index = 0; index < kDevices; index++) devices[index].empty_cache();
  }
  DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    Lock lock(state_mutex());
    DeviceStats stats = device(index).stats;
    stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    reset(index, &Stat::reset_accumulated);
  }
  void resetPeakStats(c10::DeviceIndex index) override { reset(index, &Stat::reset_peak); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    DeviceMemory& memory = device(index);
    use_context(&memory - devices, "mem_get_info");
    Lock lock(state_mutex());
    return {std::max<int64_t>(memory.free(), 0), memory.total};
  }

 private:
  using Stat = c10::CachingAllocator::Stat;
  static void reset(c10::DeviceIndex index, void (Stat::*how)()) {
    Lock lock(state_mutex());
    DeviceStats& stats = device(index).stats;
    for (auto* each : {&stats.allocation, &stats.allocated_bytes, &stats.reserved_bytes})
      ((*each)[0].*how)();
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    nbytes = std::max<size_t>(nbytes, 1);
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(nbytes);
    char* data = static_cast<char*>(memory.get());
    Lock lock(pinned_mutex);
    pinned[data + nbytes] = std::move(memory);
    return {data, data + nbytes, release, c10::kCPU};
  }
  static void release(void* end) {
    Lock lock(pinned_mutex);
    pinned.erase(static_cast<char*>(end));
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
};

}  // namespace

c10::Storage host_memory(const c10::Storage& storage) {
  return block_of(storage.data_ptr()).memory;
}

c10::DataPtr adopt(c10::Storage memory, int device) {
  auto block = reserve(memory.nbytes(), device);
  return wrap(std::move(block), std::move(memory));
}

void launch(const std::string& name, StreamIndex stream, const std::vector<Use>& uses,
            std::function<void()> work) {
  use_context(device_of(stream), "a kernel");
  Findings findings;
  auto check = [&](const Clock& clock) {
    for (const Use& use : uses) {
      if (use.begin == use.end) continue;
      Block& block = block_of(use.storage.data_ptr());
      Access access{name, stream, clock[stream], use.begin, use.end, use.writes};
      if (use.writes) check_reuse(block, access, clock, findings);
      check_races(block, access, clock, findings);
    }
  };
  if (work) {
    submit(stream, check, std::move(work));
  } else {
    submit_transfer(stream, check);
  }
  for (const auto& [kind, text] : findings) report(kind, text);
}

void record_stream(const c10::DataPtr& data, StreamIndex stream) {
  if (!data) return;
  Lock lock(state_mutex());
  block_of(data).recorded.insert(stream);
}

void set_capacity(int device, int64_t total, int64_t taken) {
  Lock lock(state_mutex());
  devices[device].total = total;
  devices[device].taken = taken;
  devices[device].empty_cache();
}

std::pair<int64_t, int64_t> capacity(int device) {
  return {devices[device].total, devices[device].taken};
}

int64_t allocation_count(int device) { return devices[device].allocations; }

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* pointer) {
  Lock lock(pinned_mutex);
  auto found = pinned.upper_bound(static_cast<const char*>(pointer));
  return found != pinned.end() && found->second.get() <= pointer;
}

void install_memory() { c10::SetAllocator(kType, new DeviceAllocator); }

}  // namespace sim
