// Streams and events. All work is done at once, so they only record what is ordered before what, in vector clocks.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <fstream>
#include <map>
#include <mutex>

namespace simulated_cuda {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using c10::StreamId;

const Device CARD(c10::kCUDA, 0);

// Also writes the message down, since the program may swallow the error.
[[noreturn]] void fail(const std::string& message) {
  const char* path = std::getenv("SIMULATED_CUDA_FAULTS");
  std::ofstream(path ? path : "/dev/stderr", std::ios::app) << "Simulated CUDA: " + message + "\n";
  C10_THROW_ERROR(Error, message);
}

// For each stream, how many of its operations are known to have ended.
using Clock = std::map<StreamId, int64_t>;

// These are never destroyed, since daemon threads may use them while the process exits.
std::mutex& clock_lock = *new std::mutex;
std::map<StreamId, Clock>& stream_clocks = *new std::map<StreamId, Clock>;
// What the host has waited for. Whatever it launches afterwards comes later, on any stream.
Clock& host_clock = *new Clock;
thread_local StreamId current_stream = 0;
std::atomic<int64_t> launch_count, wait_count;

void merge(Clock& into, const Clock& other) {
  for (auto [stream, count] : other) into[stream] = std::max(into[stream], count);
}

void wait_on_host(StreamId stream) {
  ++wait_count;
  std::lock_guard guard(clock_lock);
  merge(host_clock, stream_clocks[stream]);
}

// The uses of one allocation that a later use must be ordered after.
class AccessHistory {
 public:
  // Notes a use by the current stream, and fails if it races with an earlier one.
  void add(const std::string& operation, bool writes) {
    std::lock_guard guard(clock_lock);
    Clock& clock = stream_clocks[current_stream];
    merge(clock, host_clock);
    const Access access{current_stream, ++clock[current_stream], &operation};
    if (last_write_) require_order(*last_write_, access, clock);
    if (writes) {
      for (const auto& [_, read] : later_reads_) require_order(read, access, clock);
      last_write_ = access;
      later_reads_.clear();
    } else {
      later_reads_[current_stream] = access;
    }
  }

 private:
  struct Access {
    StreamId stream;
    int64_t count;
    const std::string* operation;
  };

  static void require_order(const Access& earlier, const Access& later, Clock& clock) {
    if (clock[earlier.stream] < earlier.count) {
      fail(c10::str(*later.operation, " on stream ", later.stream, " races with ", *earlier.operation, " on stream ",
                    earlier.stream));
    }
  }

  std::optional<Access> last_write_;
  std::map<StreamId, Access> later_reads_;
};

// What torch.Stream, torch.Event and autograd call. An event is a copy of a stream's clock.
struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return CARD; }
  Device exchangeDevice(Device) const override { return CARD; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getDefaultStream(Device) const override { return Stream(Stream::DEFAULT, CARD); }
  Stream getStream(Device) const noexcept override { return Stream(Stream::UNSAFE, CARD, current_stream); }
  Stream getNewStream(Device, int) const override {
    static std::atomic<StreamId> count;
    return Stream(Stream::UNSAFE, CARD, ++count);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    return Stream(Stream::UNSAFE, CARD, std::exchange(current_stream, stream.id()));
  }

  void record(void** event, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    std::lock_guard guard(clock_lock);
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = stream_clocks[stream.id()];
  }
  void block(void* event, const Stream& stream) const override {
    std::lock_guard guard(clock_lock);
    if (event) merge(stream_clocks[stream.id()], *static_cast<Clock*>(event));
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  void synchronizeStream(const Stream& stream) const override { wait_on_host(stream.id()); }
  void synchronizeEvent(void* event) const override {
    ++wait_count;
    std::lock_guard guard(clock_lock);
    if (event) merge(host_clock, *static_cast<Clock*>(event));
  }
  void synchronizeDevice(const DeviceIndex) const override {
    ++wait_count;
    std::lock_guard guard(clock_lock);
    for (const auto& [_, clock] : stream_clocks) merge(host_clock, clock);
  }
  // The answer is always yes, and so the host has learnt as much as by waiting.
  bool queryStream(const Stream& stream) const override { return synchronizeStream(stream), true; }
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
};

}  // namespace simulated_cuda
