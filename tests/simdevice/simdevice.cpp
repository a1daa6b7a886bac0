// A simulated accelerator behind PyTorch's PrivateUse1 device type.
//
// Tensors live in ordinary memory and every op runs at once on its CPU kernel. What is simulated
// is the bookkeeping of an asynchronous device: which work is ordered after which (vector clocks),
// how long it would take (virtual time) and how much memory it holds.
//
// Layout: 1. the machine model, 2. allocators, streams and RNG, 3. kernels, 4. registration.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::StreamId;
using Stack = torch::jit::Stack;

const c10::Device kSim(c10::kPrivateUse1, 0);
constexpr int kPoison = 0xFF;            // NaN in every float dtype, -1 in signed integers.
constexpr size_t kAllocationUnit = 512;  // CUDA's caching allocator rounds to this.
constexpr size_t kPageSize = 4096;

// The cudaError_t values that registering host memory can return.
enum Status { kSuccess = 0, kInvalidValue = 1, kNoMemory = 2, kAlreadyRegistered = 712, kNotRegistered = 713 };

thread_local StreamId current_stream = 0;

// ---------------------------------------------------------------------------------------------
// 1. The machine model
// ---------------------------------------------------------------------------------------------

// A point in the execution: how many ops of each stream precede it, and its virtual time.
struct Clock {
  std::vector<int64_t> ticks;
  double seconds = 0;

  int64_t at(StreamId stream) const { return stream < std::ssize(ticks) ? ticks[stream] : 0; }

  int64_t advance(StreamId stream) {
    if (stream >= std::ssize(ticks)) ticks.resize(stream + 1);
    return ++ticks[stream];
  }

  bool precedes(const Clock& other) const {
    for (StreamId stream = 0; stream < std::ssize(ticks); ++stream) {
      if (ticks[stream] > other.at(stream)) return false;
    }
    return true;
  }

  void join(const Clock& other) {
    if (other.ticks.size() > ticks.size()) ticks.resize(other.ticks.size());
    for (size_t i = 0; i < other.ticks.size(); ++i) ticks[i] = std::max(ticks[i], other.ticks[i]);
    seconds = std::max(seconds, other.seconds);
  }
};

// Something the host can wait for or poll: an event, or the tail of a stream.
struct Marker {
  Clock clock;
  bool polled = false;
};

struct Range {
  char* begin = nullptr;
  char* end = nullptr;

  size_t size() const { return end - begin; }
  bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
  bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
};

struct Access {
  Range range;
  bool writes;
  std::string_view op = {};  // Points at a literal or at the dispatcher's operator name.
  StreamId stream = 0;
  int64_t tick = 0;

  bool precedes(const Clock& clock) const { return tick <= clock.at(stream); }
};

// One allocation of device memory or of pinned host memory.
struct Block {
  c10::DataPtr memory;
  Range range;
  bool pinned;
  StreamId owner;
  std::set<StreamId> recorded_streams = {};
  std::vector<Access> history = {};

  size_t footprint() const { return (range.size() + kAllocationUnit - 1) / kAllocationUnit * kAllocationUnit; }

  std::string describe(const Access& access) const {
    return c10::str(access.op, " on stream ", access.stream, access.writes ? " writes" : " reads", " bytes [",
                    access.range.begin - range.begin, ", ", access.range.end - range.begin, ")");
  }
};

// An asynchronous copy to or from pinned memory that the host has not yet waited for.
struct Transfer {
  std::shared_ptr<Block> block;  // Like CUDA's host allocator, keep the memory until the copy ends.
  Access access;
  std::vector<char> withheld = {};  // A download's real bytes; the destination holds poison.
  size_t checksum = 0;

  size_t current_checksum() const { return std::hash<std::string_view>{}({access.range.begin, access.range.size()}); }
  void reveal() const { std::copy(withheld.begin(), withheld.end(), access.range.begin); }
};

enum Engine { kCompute, kUpload, kDownload, kEngineCount };

struct Counters {
  double bytes[kEngineCount] = {};
  double busy_seconds[kEngineCount] = {};
  double flops = 0;
  double kernels = 0;
  double host_syncs = 0;
  double pageable_copies = 0;
  double start_seconds = 0;
};

// All state of the device. Reach it through machine(), which holds the lock.
//
// Host threads share one clock: queues, futures and the autograd engine order threads in ways that
// cannot be seen from here, so a clock per thread would report races in correct programs.
struct Machine {
  size_t capacity = 0;
  double memory_fraction = 1;
  size_t registrable = 0, registered = 0;
  Status last_error = kSuccess;
  double link_bandwidth = 1, memory_bandwidth = 1, peak_flops = 1, launch_seconds = 0;
  bool logs_copies = false;
  std::vector<double> copy_log;  // The start and the end of each copy over the link.

  Clock host;
  std::vector<Marker> streams{1};
  double engine_free_at[kEngineCount] = {};
  std::map<const char*, std::shared_ptr<Block>> blocks;
  std::list<Transfer> in_flight;
  // Freed after record_stream: the bytes stay taken until the host has seen those streams get this far.
  std::vector<std::pair<Clock, size_t>> held;
  c10::CachingAllocator::Stat allocated;
  Counters counters;
  std::string deferred_race;

  // The point that work enqueued now would follow.
  Marker& tail(StreamId stream) {
    Marker& marker = streams.at(stream);
    marker.clock.join(host);
    return marker;
  }

  Clock all_streams() const {
    Clock clock = host;
    for (const Marker& stream : streams) clock.join(stream.clock);
    return clock;
  }

  std::shared_ptr<Block> find(const void* pointer) const {
    auto* address = static_cast<const char*>(pointer);
    auto next = blocks.upper_bound(address);
    if (next == blocks.begin()) return nullptr;
    const auto& block = std::prev(next)->second;
    return address < block->range.end ? block : nullptr;
  }

  bool is_pinned(const void* pointer) const {
    auto block = find(pointer);
    return block && block->pinned;
  }

  void add_block(c10::DataPtr memory, size_t size, bool pinned) {
    auto* begin = static_cast<char*>(memory.get());
    auto block = std::make_shared<Block>(Block{std::move(memory), {begin, begin + size}, pinned, current_stream});
    if (!pinned) {
      const auto limit = static_cast<size_t>(capacity * memory_fraction);
      auto fits = [&] { return allocated.current + block->footprint() <= limit; };
      if (!fits() && !held.empty()) synchronize_device();  // CUDA's last resort, too.
      // Lightning's batch-size finder looks for the word CUDA.
      TORCH_CHECK_WITH(OutOfMemoryError, fits(), "sim out of memory, as CUDA would be. Tried to allocate ", size,
                       " bytes with ", allocated.current, " of ", limit, " in use.");
      allocated.increase(block->footprint());
      // A caching allocator hands out memory that earlier work on this stream may still be using.
      const int64_t tick = tail(current_stream).clock.at(current_stream);
      block->history.push_back({block->range, true, "earlier use of the recycled allocation", current_stream, tick});
    }
    blocks.emplace(begin, std::move(block));
  }

  void remove_block(void* pointer) {
    const auto block = std::move(blocks.extract(static_cast<char*>(pointer)).mapped());
    if (block->pinned) return;
    // The owning stream reuses the memory as soon as the recorded streams have caught up.
    Clock reuse;
    for (const StreamId stream : block->recorded_streams) reuse.join(tail(stream).clock);
    held.emplace_back(reuse, block->footprint());
    release_held();
    reuse.join(tail(block->owner).clock);
    for (const Access& access : block->history) {
      if (!access.precedes(reuse)) {
        defer(c10::str("a block of stream ", block->owner, " was freed while ", block->describe(access),
                       "; call record_stream or make stream ", block->owner, " wait first"));
      }
    }
  }

  void release_held() {
    std::erase_if(held, [&](const auto& entry) {
      if (!entry.first.precedes(host)) return false;
      allocated.decrease(entry.second);
      return true;
    });
  }

  // As on CUDA, a failure is returned, and raised as well by the next kernel launch.
  Status fail(Status status) { return last_error = status; }

  Status register_host(char* begin, size_t size) {
    if (size == 0 || reinterpret_cast<uintptr_t>(begin) % kPageSize) return fail(kInvalidValue);
    const auto next = blocks.lower_bound(begin);
    if (find(begin) || (next != blocks.end() && next->first < begin + size)) return fail(kAlreadyRegistered);
    if (registered + size > registrable) return fail(kNoMemory);
    for (volatile char* page = begin; page < begin + size; page += kPageSize) *page = *page;  // Pinned is resident.
    registered += size;
    add_block(c10::DataPtr(begin, c10::kCPU), size, true);
    return kSuccess;
  }

  Status unregister_host(char* begin) {
    const auto found = blocks.find(begin);
    if (found == blocks.end()) return fail(kNotRegistered);
    // The memory may be unmapped next, so its transfers must never be looked at again.
    std::erase_if(in_flight, [&](const Transfer& transfer) {
      if (transfer.block != found->second) return false;
      defer("host memory was unregistered during: " + transfer.block->describe(transfer.access));
      return true;
    });
    registered -= found->second->range.size();
    blocks.erase(found);
    return kSuccess;
  }

  // Puts one op on the current stream and returns its tick. Throws if it races with earlier work.
  int64_t enqueue(std::string_view op, c10::ArrayRef<Access> accesses, Engine engine, double bytes, double flops = 0) {
    raise_deferred();
    const Status error = engine == kCompute ? std::exchange(last_error, kSuccess) : kSuccess;
    TORCH_CHECK(error == kSuccess, "sim error ", static_cast<int>(error), ", left by an earlier call, stopped ", op);
    host.seconds += launch_seconds;
    Marker& stream = tail(current_stream);
    stream.polled = false;
    const int64_t tick = stream.clock.advance(current_stream);
    for (const Access& access : accesses) {
      track({access.range, access.writes, op, current_stream, tick}, stream.clock);
    }

    const bool computes = engine == kCompute;
    const double duration = computes ? std::max(flops / peak_flops, bytes / memory_bandwidth) : bytes / link_bandwidth;
    // Copies of one direction queue for their engine; kernels of different streams run side by side.
    const double start = std::max(stream.clock.seconds, computes ? 0 : engine_free_at[engine]);
    stream.clock.seconds = engine_free_at[engine] = start + duration;
    if (logs_copies && !computes) copy_log.insert(copy_log.end(), {start, start + duration});
    counters.busy_seconds[engine] += duration;
    counters.bytes[engine] += bytes;
    counters.flops += flops;
    counters.kernels += computes;
    return tick;
  }

  void track(const Access& access, const Clock& now) {
    const auto block = access.range.size() ? find(access.range.begin) : nullptr;
    if (!block) return;
    for (const Access& earlier : block->history) {
      const bool conflicts = (earlier.writes || access.writes) && earlier.range.overlaps(access.range);
      TORCH_CHECK(!conflicts || earlier.precedes(now), "sim race: ", block->describe(access), " of a ",
                  block->pinned ? "pinned" : "device", " block, unordered with: ", block->describe(earlier));
    }
    // Forget what is finished, and what could only race with something that also races with this access.
    std::erase_if(block->history, [&](const Access& earlier) {
      const bool covered = access.range.contains(earlier.range) && (access.writes || !earlier.writes);
      return earlier.precedes(covered ? now : host);
    });
    block->history.push_back(access);
  }

  // Runs `change` on the real contents of a pinned range, then hides pending downloads again.
  template <typename Change>
  void with_real_bytes(Range range, Change change) {
    auto each_overlapping = [&](auto action) {
      for (Transfer& transfer : in_flight) {
        if (transfer.access.range.overlaps(range)) action(transfer);
      }
    };
    each_overlapping([&](Transfer& transfer) { check_untouched(transfer); });
    each_overlapping([](Transfer& transfer) { transfer.reveal(); });
    change();
    each_overlapping(
        [](Transfer& transfer) { std::memset(transfer.access.range.begin, kPoison, transfer.withheld.size()); });
    each_overlapping([](Transfer& transfer) { transfer.checksum = transfer.current_checksum(); });
  }

  void check_untouched(const Transfer& transfer) {
    if (transfer.checksum != transfer.current_checksum()) {
      defer("the host changed pinned memory before waiting for: " + transfer.block->describe(transfer.access));
    }
  }

  // The host learns that everything up to `clock` has finished.
  void observe(const Clock& clock) {
    host.join(clock);
    release_held();
    for (auto it = in_flight.begin(); it != in_flight.end();) {
      if (!it->access.precedes(host)) {
        ++it;
        continue;
      }
      const Transfer done = std::move(*it);
      it = in_flight.erase(it);
      check_untouched(done);
      if (done.access.writes) with_real_bytes(done.access.range, [&] { done.reveal(); });
    }
    raise_deferred();
  }

  void block_host(const Clock& clock) {
    ++counters.host_syncs;
    observe(clock);
  }

  void synchronize(StreamId stream) { block_host(tail(stream).clock); }
  void synchronize_device() { block_host(all_streams()); }

  // Unfinished work answers "no" once and then "yes": both branches get run and spin loops end.
  bool poll(Marker& marker) {
    if (marker.clock.seconds > host.seconds && !std::exchange(marker.polled, true)) return false;
    observe(marker.clock);
    return true;
  }

  bool poll(StreamId stream) { return poll(tail(stream)); }

  // For races found where throwing is not possible, such as in a deleter.
  void defer(std::string race) {
    if (deferred_race.empty()) deferred_race = std::move(race);
  }

  void raise_deferred() { TORCH_CHECK(deferred_race.empty(), "sim race: ", std::exchange(deferred_race, {})); }
};

// Never drop a tensor that Python has seen while holding this: that takes the GIL and can deadlock.
class LockedMachine {
 public:
  LockedMachine(Machine& machine, std::mutex& mutex) : machine_(machine), lock_(mutex) {}
  Machine* operator->() const { return &machine_; }

 private:
  Machine& machine_;
  std::lock_guard<std::mutex> lock_;
};

LockedMachine machine() {
  // Leaked, because tensors can outlive static destructors.
  static auto* instance = new Machine;
  static auto* mutex = new std::mutex;
  return {*instance, *mutex};
}

// ---------------------------------------------------------------------------------------------
// 2. Allocators, streams and RNG
// ---------------------------------------------------------------------------------------------

// Turns plain CPU memory into a device or pinned allocation, without copying.
c10::DataPtr adopt(c10::DataPtr memory, size_t size, bool pinned = false) {
  const c10::Device device = pinned ? c10::Device(c10::kCPU) : kSim;
  if (size == 0) return {nullptr, device};
  void* pointer = memory.get();
  machine()->add_block(std::move(memory), size, pinned);
  return {pointer, pointer, [](void* freed) { machine()->remove_block(freed); }, device};
}

// Fresh memory holds random bytes, as on a card: never the same twice, and not reliably NaN.
c10::DataPtr allocate_random(size_t size, bool pinned) {
  thread_local uint64_t state = 1;
  c10::DataPtr data = adopt(c10::GetCPUAllocator()->allocate(size), size, pinned);
  auto* bytes = static_cast<char*>(data.get());
  for (size_t at = 0; at < size; at += sizeof state) {
    state = state * 6364136223846793005 + 1442695040888963407;
    if (size - at >= sizeof state) std::memcpy(bytes + at, &state, sizeof state);
    else std::memcpy(bytes + at, &state, size - at);
  }
  return data;
}

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t size) override { return allocate_random(size, true); }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

struct SimAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override { return allocate_random(size, false); }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    auto locked = machine();
    if (auto block = locked->find(data.get())) block->recorded_streams.insert(stream.id());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    constexpr auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    stats.allocated_bytes[all] = stats.active_bytes[all] = stats.reserved_bytes[all] = machine()->allocated;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex) override { machine()->allocated.reset_accumulated(); }
  void resetPeakStats(c10::DeviceIndex) override { machine()->allocated.reset_peak(); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    auto locked = machine();
    return {locked->capacity - std::min<size_t>(locked->capacity, locked->allocated.current), locked->capacity};
  }
};

auto* const sim_allocator = new SimAllocator;
auto* const pinned_allocator = new PinnedAllocator;

struct SimGuard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream wrap(StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kSim, id); }
  static Marker& marker(void* event) { return *static_cast<Marker*>(event); }

  c10::DeviceType type() const override { return kSim.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kSim; }
  void setDevice(c10::Device device) const override { TORCH_CHECK(device.index() <= 0, "invalid device ", device); }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kSim;
  }

  c10::Stream getStream(c10::Device) const override { return wrap(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return wrap(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream getNewStream(c10::Device, int) const override {
    auto locked = machine();
    locked->streams.emplace_back();
    return wrap(std::ssize(locked->streams) - 1);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return wrap(std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override { return machine()->poll(stream.id()); }
  void synchronizeStream(const c10::Stream& stream) const override { machine()->synchronize(stream.id()); }
  void synchronizeDevice(c10::DeviceIndex) const override { machine()->synchronize_device(); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    sim_allocator->recordStream(data, stream);
  }

  // An event that was never recorded is null and, as on CUDA, counts as complete.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    auto locked = machine();
    if (!*event) *event = new Marker;
    marker(*event) = Marker{locked->tail(stream.id()).clock};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) machine()->tail(stream.id()).clock.join(marker(event).clock);
  }
  bool queryEvent(void* event) const override { return !event || machine()->poll(marker(event)); }
  void synchronizeEvent(void* event) const override {
    if (event) machine()->block_host(marker(event).clock);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return 1e3 * (marker(end).clock.seconds - marker(start).clock.seconds);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Marker*>(event); }
};

// Has its own state, as a GPU's generator does, but draws what a CPU generator of the same seed would.
struct SimGenerator final : c10::GeneratorImpl {
  at::Generator cpu;

  explicit SimGenerator(at::Generator state = at::detail::createCPUGenerator())
      : GeneratorImpl(kSim, c10::DispatchKeySet(DispatchKey::PrivateUse1)), cpu(std::move(state)) {}
  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.seed(); }
  void set_offset(uint64_t offset) override { cpu.set_offset(offset); }
  uint64_t get_offset() const override { return cpu.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { cpu.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return cpu.unsafeGetGeneratorImpl()->get_state(); }
  SimGenerator* clone_impl() const override { return new SimGenerator(cpu.clone()); }
};

const at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<SimGenerator>());
  return *generator;
}

struct SimHooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  at::Device getDeviceFromPtr(void*) const override { return kSim; }
  bool isPinnedPtr(const void* pointer) const override { return machine()->is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<SimGenerator>(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DataPtr data = sim_allocator->allocate(size);
    if (const size_t kept = std::min(size, storage.nbytes())) {
      auto* from = static_cast<char*>(storage.mutable_data());
      auto* to = static_cast<char*>(data.get());
      machine()->enqueue("storage resize", {{{from, from + kept}, false}, {{to, to + kept}, true}}, kCompute,
                         2. * kept);
      std::memcpy(to, from, kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

// ---------------------------------------------------------------------------------------------
// 3. Kernels
// ---------------------------------------------------------------------------------------------

const c10::DispatchKeySet kCpuKeys(DispatchKey::CPU);

// The ops inside a CPU kernel are no business of autograd or autocast.
const c10::DispatchKeySet kHiddenFromCpuKernels =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

bool is_sim(const Tensor& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

// From the first byte of a tensor to its last, gaps between strided elements included.
Range span(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  const size_t offset = tensor.storage_offset() * tensor.itemsize();
  const size_t size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  TORCH_CHECK(offset + size <= tensor.storage().nbytes(), "sim illegal memory access: the tensor needs ", offset + size,
              " bytes but its storage has ", tensor.storage().nbytes());
  char* begin = static_cast<char*>(tensor.storage().data_ptr().get()) + offset;
  return {begin, begin + size};
}

void copy_geometry(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor rewrap(const Tensor& like, c10::Storage storage, DispatchKey backend) {
  Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(backend), like.dtype());
  copy_geometry(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// Translates one call's tensors between the device and CPU tensors over the same memory.
class CpuBridge {
 public:
  Tensor to_cpu(const Tensor& tensor) {
    span(tensor);  // Throws before a kernel can run off the end of a shrunken storage.
    for (const auto& [sim, cpu] : tensors_) {
      if (sim.is_same(tensor)) return cpu;
    }
    return tensors_.emplace_back(tensor, rewrap(tensor, cpu_storage(tensor.storage()), DispatchKey::CPU)).second;
  }

  Tensor to_sim(const Tensor& tensor) {
    for (const auto& [sim, cpu] : tensors_) {
      if (cpu.is_same(tensor)) return sim;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kStrided && !tensor.is_quantized(),
                                "sim has only dense tensors");
    return rewrap(tensor, sim_storage(tensor.storage()), DispatchKey::PrivateUse1);
  }

  // Carries over what a kernel did to an out= argument: a new shape, perhaps in new memory.
  void sync_resize(const Tensor& tensor) {
    for (const auto& [sim, cpu] : tensors_) {
      if (!sim.is_same(tensor)) continue;
      if (const size_t size = cpu.storage().nbytes(); size > sim.storage().nbytes()) {
        sim.storage().set_data_ptr_noswap(adopt(cpu.storage().set_data_ptr({}), size));
        sim.storage().set_nbytes(size);
      }
      copy_geometry(sim, cpu);
      sim._set_conj(cpu.is_conj());
    }
  }

 private:
  // One CPU storage per device storage, so that the kernels' overlap checks still work.
  c10::Storage cpu_storage(const c10::Storage& storage) {
    for (const auto& [sim, cpu] : storages_) {
      if (sim.is_alias_of(storage)) return cpu;
    }
    c10::DataPtr borrowed(storage.mutable_data(), c10::kCPU);
    c10::Storage cpu({}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), storage.resizable());
    return storages_.emplace_back(storage, std::move(cpu)).second;
  }

  c10::Storage sim_storage(const c10::Storage& storage) {
    for (const auto& [sim, cpu] : storages_) {
      if (cpu.is_alias_of(storage)) return sim;
    }
    const size_t size = storage.nbytes();
    c10::DataPtr memory =
        storage.unique() ? storage.set_data_ptr({}) : c10::GetCPUAllocator()->clone(storage.data(), size);
    c10::Storage sim({}, size, adopt(std::move(memory), size), sim_allocator, /*resizable=*/true);
    return storages_.emplace_back(std::move(sim), storage).first;
  }

  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

// Replaces every defined tensor in an argument or result. Lists are the caller's, so they are copied.
template <typename Function>
void map_tensors(IValue& value, const Function& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      IValue item = list.get(i);
      map_tensors(item, function);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

// Matrix products, convolutions and attention; a multiply-add counts as two.
double count_flops(std::string_view op, c10::ArrayRef<IValue> arguments, c10::ArrayRef<IValue> results) {
  auto argument = [&](size_t index) -> const Tensor& { return arguments[index].toTensor(); };
  auto product = [&](size_t left) { return 2. * argument(left).numel() * argument(left + 1).size(-1); };
  auto convolution = [&](const Tensor& input, const Tensor& weight, const Tensor& output, bool transposed) {
    return 2. * (transposed ? input : output).numel() * weight.numel() / std::max<int64_t>(weight.size(0), 1);
  };
  auto attention = [&](size_t query, size_t is_causal) {
    return (arguments[is_causal].toBool() ? 2. : 4.) * argument(query).numel() * argument(query + 1).size(-2);
  };
  if (op == "aten::mm" || op == "aten::bmm") return product(0);
  if (op == "aten::addmm" || op == "aten::addmm_" || op == "aten::baddbmm" || op == "aten::baddbmm_") return product(1);
  if (op == "aten::_int_mm" || op == "aten::_scaled_mm") return product(0) / 2;  // At twice the rate.
  if (op == "aten::convolution")
    return convolution(argument(0), argument(1), results[0].toTensor(), arguments[6].toBool());
  if (op == "aten::convolution_backward") {
    const auto wanted = arguments[10].toBoolList();
    return (wanted.get(0) + wanted.get(1)) * convolution(argument(1), argument(2), argument(0), arguments[7].toBool());
  }
  if (op == "aten::_scaled_dot_product_flash_attention_for_cpu") return attention(0, 4);
  if (op == "aten::_scaled_dot_product_flash_attention_for_cpu_backward") return 2.5 * attention(1, 7);
  return 0;
}

// On a GPU the host must wait for an op whose Python result or output shape depends on the data.
bool blocks_host(const c10::OperatorHandle& op, bool has_mask_index) {
  if (op.schema().name() == "aten::index") return has_mask_index;
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

bool is_written(const c10::FunctionSchema& schema, const c10::Argument& argument, c10::ArrayRef<IValue> values) {
  // In training, batch norm updates its statistics although its schema does not say so.
  if (schema.name() == "aten::native_batch_norm" && argument.name().starts_with("running_")) return values[5].toBool();
  return argument.alias_info() && argument.alias_info()->isWrite();
}

at::Generator cpu_generator(const IValue& value) {
  const at::Generator generator = value.isNone() ? default_generator() : value.toGenerator();
  TORCH_CHECK(generator.device() == kSim, "Expected a 'sim' device type for generator but found '", generator.device(),
              "'");
  return generator.get<SimGenerator>()->cpu;
}

// Whether an op must compute in a wider type than its operands' to act as it does on CUDA. 16-bit
// products accumulate in fp32 (and are up to 25 times slower otherwise, on CPUs without bf16
// instructions); histc counts integers, which the CPU kernel refuses. A root is correctly rounded,
// where the CPU's last bit depends on the processor, and a norm does not lose digits in a long sum.
bool computes_wider(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> operands) {
  static const std::set<std::string> products{"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"};
  if (!schema.overload_name().empty()) return false;
  if (schema.name() == "aten::histc") return !operands[0].toTensor().is_floating_point();
  if (schema.name() == "aten::sqrt" || (schema.name() == "aten::linalg_vector_norm" && operands.back().isNone()))
    return operands[0].toTensor().scalar_type() == c10::kFloat;
  if (!products.count(schema.name())) return false;
  const auto dtype = operands[0].toTensor().scalar_type();
  return c10::isReducedFloatingType(dtype) && std::ranges::all_of(operands, [&](const IValue& value) {
           return !value.isTensor() || value.toTensor().scalar_type() == dtype;
         });
}

void call_cpu_kernel(const c10::OperatorHandle& op, Stack* stack, size_t base) {
  if (!computes_wider(op.schema(), c10::ArrayRef<IValue>(*stack).slice(base))) return op.redispatchBoxed(kCpuKeys, stack);
  const auto dtype = (*stack)[base].toTensor().scalar_type();
  const auto wider = dtype == c10::kFloat ? c10::kDouble : c10::kFloat;
  for (size_t i = base; i < stack->size(); ++i)
    map_tensors((*stack)[i], [wider](const Tensor& tensor) { return tensor.to(wider); });
  op.redispatchBoxed(kCpuKeys, stack);
  stack->back() = stack->back().toTensor().to(dtype);
}

// The kernel of nearly every op: run the CPU kernel on the same memory, then account for it.
void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  static const auto optional_generator = c10::OptionalType::create(c10::GeneratorType::get());
  const c10::impl::ExcludeDispatchKeyGuard hide(kHiddenFromCpuKernels);
  const auto& schema = op.schema();
  const size_t base = stack->size() - schema.arguments().size();
  CpuBridge bridge;
  std::vector<std::pair<Tensor, bool>> touched;
  bool has_mask_index = false;

  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    IValue& value = (*stack)[base + i];
    const bool written = is_written(schema, argument, c10::ArrayRef<IValue>(*stack).slice(base));
    const bool is_index = value.isOptionalTensorList();
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isGenerator() || (value.isNone() && *argument.type() == *optional_generator)) {
      value = cpu_generator(value);
    }
    map_tensors(value, [&](const Tensor& tensor) {
      has_mask_index |= is_index && tensor.scalar_type() == c10::kBool;
      if (is_sim(tensor)) return bridge.to_cpu(touched.emplace_back(tensor, written).first);
      // As on CUDA, only scalars and indices may come from the host.
      TORCH_CHECK(is_index || (tensor.dim() == 0 && !written),
                  "Expected all tensors to be on the same device, but found at least two devices, ", kSim, " and ",
                  tensor.device(), " (argument '", argument.name(), "' of ", schema.name(), ")");
      return tensor;
    });
  }

  const std::vector<IValue> arguments(stack->begin() + base, stack->end());
  call_cpu_kernel(op, stack, base);
  const double flops = count_flops(schema.name(), arguments, c10::ArrayRef<IValue>(*stack).slice(base));

  for (const auto& [tensor, written] : touched) {
    if (written) bridge.sync_resize(tensor);
  }
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    map_tensors((*stack)[base + i], [&](const Tensor& tensor) {
      Tensor result = bridge.to_sim(tensor);
      if (!schema.returns()[i].alias_info()) touched.emplace_back(result, true);
      return result;
    });
  }

  std::vector<Access> accesses;
  double bytes = 0;
  for (const auto& [tensor, written] : touched) {
    accesses.push_back({span(tensor), written});
    bytes += std::min(tensor.nbytes(), accesses.back().range.size());  // A broadcast tensor is read once.
  }
  machine()->enqueue(schema.name(), accesses, kCompute, bytes, flops);
  if (blocks_host(op, has_mask_index)) machine()->synchronize(current_stream);
}

// For ops whose CPU kernel handles only sizes, strides and storages and so takes device tensors as they are.
void run_on_metadata(const c10::OperatorHandle& op, Stack* stack) { op.redispatchBoxed(kCpuKeys, stack); }

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_same(from)) return to;
  const c10::impl::ExcludeDispatchKeyGuard hide(kHiddenFromCpuKernels);
  CpuBridge bridge;
  Tensor cpu_to = is_sim(to) ? bridge.to_cpu(to) : to;
  const Tensor cpu_from = is_sim(from) ? bridge.to_cpu(from) : from;
  if (to.numel() == 0) return to;
  const std::array<Access, 2> accesses{{{span(from), false}, {span(to), true}}};

  if (is_sim(to) && is_sim(from)) {
    cpu_to.copy_(cpu_from);
    machine()->enqueue("copy", accesses, kCompute, from.nbytes() + to.nbytes());
    return to;
  }

  const bool downloads = is_sim(from);
  const char* name = downloads ? "download" : "upload";
  const Tensor& host = downloads ? to : from;
  const Tensor& device = downloads ? from : to;
  const Range range = span(host);
  // CUDA converts dtypes on the device for a non-blocking copy and on the host for a blocking one.
  const double bytes = to.numel() * (non_blocking ? host : device).itemsize();
  // Python must not see a tensor under the lock, so copy through private ones.
  Tensor private_to = rewrap(cpu_to, cpu_to.storage(), DispatchKey::CPU);
  const Tensor private_from = rewrap(cpu_from, cpu_from.storage(), DispatchKey::CPU);

  auto locked = machine();
  // A host tensor with gaps goes through a pageable temporary, pinned or not.
  const bool pinned = locked->is_pinned(range.begin) && host.is_non_overlapping_and_dense();
  locked->counters.pageable_copies += !pinned;
  const int64_t tick = locked->enqueue(name, accesses, downloads ? kDownload : kUpload, bytes);
  const bool blocks = !non_blocking || (downloads && !pinned);
  if (blocks) locked->synchronize(current_stream);
  locked->with_real_bytes(range, [&] {
    private_to.copy_(private_from);
    if (blocks || !pinned) return;
    Transfer transfer{locked->find(range.begin), {range, downloads, name, current_stream, tick}};
    if (downloads) transfer.withheld.assign(range.begin, range.end);
    locked->in_flight.push_back(std::move(transfer));
  });
  return to;
}

void check_factory_options(std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  SimGuard().setDevice(device.value_or(kSim));
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device> device, std::optional<bool> pin_memory,
             std::optional<c10::MemoryFormat> format) {
  check_factory_options(device, pin_memory);
  return at::detail::empty_generic(size, sim_allocator, c10::DispatchKeySet(DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  check_factory_options(device, pin_memory);
  return at::detail::empty_strided_generic(size, stride, sim_allocator, c10::DispatchKeySet(DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

// Real zeros in place of the storage-less zero tensor that some derivative formulas ask for.
Tensor zero_tensor(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                   std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  return at::zeros(size, dtype, layout, device, pin_memory);
}

Tensor& set_empty(Tensor& self) { return self.set_(at::empty({0}, self.options())); }

void record_stream(Tensor& self, c10::Stream stream) { sim_allocator->recordStream(self.storage().data_ptr(), stream); }

// PyTorch allows `a.data = b` between CPU and CUDA tensors but leaves PrivateUse1 off that list.
bool can_set_data(const Tensor& self, const Tensor& from) {
  auto is_dense = [](const Tensor& tensor) {
    return (tensor.is_cpu() || is_sim(tensor)) && tensor.key_set().has(DispatchKey::Dense);
  };
  return is_dense(self) && is_dense(from);
}

// PyTorch sends accelerators to a fused dropout that rounds differently from the CPU's.
Tensor dropout(const Tensor& input, double p, bool train) {
  TORCH_CHECK(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  if (!train || p == 0 || input.numel() == 0) return input;
  if (p == 1) return input * at::zeros({}, input.options());
  return input * at::empty_like(input, c10::MemoryFormat::Contiguous).bernoulli_(1 - p).div_(1 - p);
}

// The CPU kernel has no generator argument and would draw from the host's generator.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double p, std::optional<bool> train) {
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, c10::kBool)};
  Tensor keep = at::empty_like(input, c10::kBool).bernoulli_(1 - p);
  return {input.mul(keep).mul_(p == 1 ? 0 : 1 / (1 - p)), keep};
}

// nn.LSTM and nn.GRU expect these fused cells of an accelerator, and the CPU has none.
Tensor add_bias(const Tensor& gates, const std::optional<Tensor>& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& cell,
                                             const std::optional<Tensor>& input_bias,
                                             const std::optional<Tensor>& hidden_bias) {
  const auto gates = (add_bias(input_gates, input_bias) + add_bias(hidden_gates, hidden_bias)).chunk(4, 1);
  const Tensor next_cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next_cell.tanh(), next_cell, Tensor()};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& state,
                                    const std::optional<Tensor>& input_bias, const std::optional<Tensor>& hidden_bias) {
  const auto input = add_bias(input_gates, input_bias).chunk(3, 1);
  const auto hidden = add_bias(hidden_gates, hidden_bias).chunk(3, 1);
  const Tensor candidate = (input[2] + (input[0] + hidden[0]).sigmoid() * hidden[2]).tanh();
  return {(state - candidate) * (input[1] + hidden[1]).sigmoid() + candidate, Tensor()};
}

// Picks the attention kernel the CPU would. The default, the math kernel, needs quadratic memory.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                         double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa) {
  return at::_ops::_fused_sdp_choice::redispatch(kCpuKeys, query, key, value, mask, dropout_p, is_causal, scale,
                                                 enable_gqa);
}

// Applies the CPU's autocast policy, not CUDA's, so that results can be compared bit for bit.
void autocast_like_cpu(const c10::OperatorHandle& op, Stack* stack) {
  static const std::set<std::string_view> lower_precision = {"_addmm_activation",
                                                             "_convolution",
                                                             "_native_multi_head_attention",
                                                             "addbmm",
                                                             "addmm",
                                                             "baddbmm",
                                                             "bmm",
                                                             "conv1d",
                                                             "conv2d",
                                                             "conv3d",
                                                             "conv_tbc",
                                                             "conv_transpose1d",
                                                             "conv_transpose2d",
                                                             "conv_transpose3d",
                                                             "linalg_vecdot",
                                                             "linear",
                                                             "matmul",
                                                             "mkldnn_rnn_layer",
                                                             "mm",
                                                             "prelu",
                                                             "scaled_dot_product_attention"};
  static const std::set<std::string_view> widest_input = {"cat", "index_copy", "stack"};

  const c10::impl::ExcludeDispatchKeyGuard once(DispatchKey::AutocastPrivateUse1);
  const auto name = std::string_view(op.schema().name()).substr(std::strlen("aten::"));
  auto map_arguments = [&](auto function) {
    for (auto it = stack->end() - op.schema().arguments().size(); it != stack->end(); ++it) map_tensors(*it, function);
  };
  bool keep_low = lower_precision.contains(name) || widest_input.contains(name);
  if (widest_input.contains(name)) {
    map_arguments([&](const Tensor& tensor) {
      keep_low &= tensor.scalar_type() != c10::kFloat;
      return tensor;
    });
  }
  const auto dtype = keep_low ? at::autocast::get_autocast_dtype(kSim.type()) : c10::kFloat;
  map_arguments([&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kSim.type()); });
  op.callBoxed(stack);
}

// ---------------------------------------------------------------------------------------------
// 4. Registration
// ---------------------------------------------------------------------------------------------

template <void (*kernel)(const c10::OperatorHandle&, Stack*)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

std::vector<std::string> aten_ops_with_kernel(DispatchKey key) {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<std::string> names;
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (name.name.starts_with("aten::") && op->hasKernelForDispatchKey(key)) names.push_back(c10::toString(name));
  }
  return names;
}

// Written in terms of other ops, so they also stand in for autograd's kernel.
void register_composites(torch::Library& m) {
  m.impl("_has_compatible_shallow_copy_type", can_set_data);
  m.impl("dropout", dropout);
  m.impl("_thnn_fused_lstm_cell", lstm_cell);
  m.impl("_thnn_fused_gru_cell", gru_cell);
}

void configure(int64_t capacity, double link_bandwidth, double memory_bandwidth, double peak_flops,
               int64_t registrable, double launch_seconds) {
  auto locked = machine();
  locked->launch_seconds = launch_seconds;
  locked->registrable = registrable;
  locked->capacity = capacity;
  locked->link_bandwidth = link_bandwidth;
  locked->memory_bandwidth = memory_bandwidth;
  locked->peak_flops = peak_flops;
}

void reset_counters() {
  auto locked = machine();
  const Clock now = locked->all_streams();
  locked->counters = {.start_seconds = now.seconds};
  locked->observe(now);
}

// In the order of the fields of simdevice.Counters.
std::vector<double> read_counters() {
  auto locked = machine();
  const Counters& c = locked->counters;
  return {c.bytes[kUpload],
          c.bytes[kDownload],
          c.flops,
          c.kernels,
          c.host_syncs,
          c.pageable_copies,
          c.busy_seconds[kCompute],
          c.busy_seconds[kUpload],
          c.busy_seconds[kDownload],
          locked->all_streams().seconds - c.start_seconds};
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, SimGuard);

TORCH_LIBRARY(simdevice, m) {
  c10::SetAllocator(kSim.type(), sim_allocator);
  at::setHostAllocator(kSim.type(), pinned_allocator);
  at::RegisterPrivateUse1HooksInterface(new SimHooks);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  m.def("configure", configure);
  m.def("register_host", [](int64_t address, int64_t size) -> int64_t {
    at::globalContext().lazyInitDevice(kSim.type());  // Until then is_pinned() says no to everything.
    return machine()->register_host(reinterpret_cast<char*>(address), size);
  });
  m.def("unregister_host",
        [](int64_t address) -> int64_t { return machine()->unregister_host(reinterpret_cast<char*>(address)); });
  m.def("registered_bytes", []() -> int64_t { return machine()->registered; });
  m.def("set_memory_fraction", [](double fraction) { machine()->memory_fraction = fraction; });
  m.def("memory_fraction", [] { return machine()->memory_fraction; });
  m.def("advance_host", [](double to) {
    auto locked = machine();
    return locked->host.seconds = std::max(locked->host.seconds, to);
  });
  m.def("event_seconds", [](int64_t event) { return SimGuard::marker(reinterpret_cast<void*>(event)).clock.seconds; });
  m.def("take_copy_log", [](bool goes_on) {
    auto locked = machine();
    locked->logs_copies = goes_on;
    return std::exchange(locked->copy_log, {});
  });
  m.def("reset_counters", reset_counters);
  m.def("read_counters", read_counters);
  m.def("default_generator", [] { return default_generator(); });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_efficientzerotensor", zero_tensor);
  m.impl("copy_", copy);
  m.impl("set_", set_empty);
  m.impl("record_stream", record_stream);
  m.impl("native_dropout", native_dropout);
  register_composites(m);
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
                           "resize_", "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor",
                           "is_set_to", "_fused_sdp_choice"}) {
    m.impl(name, boxed<run_on_metadata>());
  }
  // These pick their implementation by device inside a composite kernel.
  for (const char* name : {"convolution", "_convolution", "convolution_backward"}) m.impl(name, boxed<run_on_cpu>());
  // The fallback alone is not enough: a composite kernel outranks it, and may round differently.
  const auto done = aten_ops_with_kernel(DispatchKey::PrivateUse1);
  for (const auto& name : aten_ops_with_kernel(DispatchKey::CPU)) {
    if (std::find(done.begin(), done.end(), name) == done.end()) m.impl(name.c_str(), boxed<run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(boxed<run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_composites(m); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  for (const auto& name : aten_ops_with_kernel(DispatchKey::AutocastCPU))
    m.impl(name.c_str(), boxed<autocast_like_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
