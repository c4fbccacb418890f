// Generators that, like CUDA's, are a seed and an offset which advances when a kernel is launched.
#include <ATen/EmptyTensor.h>

#include "kernels.h"

namespace sim {
namespace {

struct Generator final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state;

  explicit Generator(int device)
      : GeneratorImpl(c10::Device(kType, device),
                      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state.seed;
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(state), "RNG state is wrong size");
    std::memcpy(&state, bytes.data(), sizeof(state));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({int64_t(sizeof(state))}, at::kByte);
    std::memcpy(bytes.data_ptr(), &state, sizeof(state));
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state = state;
    return copy;
  }
};

}  // namespace

at::Generator new_generator(int device) { return at::make_generator<Generator>(device); }

const at::Generator& default_generator(int device) {
  static auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (int index = 0; index < kDevices; index++) all->push_back(new_generator(index));
    return all;
  }();
  return generators->at(device);
}

// The seed of one kernel's CPU generator, by SplitMix64.
uint64_t next_seed(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kType,
              "Expected a 'sim' device type for generator but found '", generator.device().type(),
              "'");
  auto* source = generator.get<Generator>();
  std::lock_guard lock(source->mutex_);
  source->state.offset += 4;
  uint64_t mixed = source->state.seed + source->state.offset * 0x9e3779b97f4a7c15;
  mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
  mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
  return mixed ^ (mixed >> 31);
}

}  // namespace sim
