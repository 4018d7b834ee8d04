// The card's memory and the host's pinned memory. Both are ordinary host memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "streams.h"

namespace simulated_cuda {

using at::Tensor;
using c10::DataPtr;
using c10::Storage;

constexpr int64_t CAPACITY = int64_t{16} << 30;
std::atomic<int64_t> allocated_bytes, peak_bytes;

void require_room(int64_t bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= CAPACITY - allocated_bytes, "CUDA out of memory. Tried to allocate ",
                   bytes, " bytes on the simulated device.");
}

// One allocation on the card. It owns the CPU storage that holds its bytes.
struct Allocation {
  explicit Allocation(Storage storage) : host(std::move(storage)), bytes(host.nbytes()) {
    require_room(bytes);
    peak_bytes = std::max(peak_bytes.load(), allocated_bytes += bytes);
  }
  ~Allocation() { allocated_bytes -= bytes; }

  const Storage host;
  const int64_t bytes;
  AccessHistory history;
};

DataPtr card_pointer(const Storage& host) {
  return {host.mutable_data(), new Allocation(host), [](void* self) { delete static_cast<Allocation*>(self); }, CARD};
}

Allocation& allocation_of(const Tensor& on_card) {
  return *static_cast<Allocation*>(on_card.storage().data_ptr().get_context());
}

struct CardAllocator final : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    require_room(bytes);
    return card_pointer(Storage(Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), /*resizable=*/true));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
CardAllocator& card_allocator = *new CardAllocator;

void copy_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor tensor_like(const Tensor& other, Storage storage, c10::DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), other.dtype());
  copy_layout(tensor, other);
  return tensor;
}

// Neither of these two copies any bytes.
Tensor as_cpu_tensor(const Tensor& on_card) {
  return tensor_like(on_card, allocation_of(on_card).host, c10::DispatchKey::CPU);
}

Tensor as_card_tensor(const Tensor& on_host) {
  const Storage& host = on_host.storage();
  Storage storage(Storage::use_byte_size_t(), host.nbytes(), card_pointer(host), &card_allocator, /*resizable=*/true);
  return tensor_like(on_host, std::move(storage), c10::DispatchKey::CUDA);
}

// A kernel may resize its output, and the tensor on the card must then follow.
void follow_resize(const Tensor& on_card, const Tensor& on_host) {
  const Storage &storage = on_card.storage(), &host = on_host.storage();
  if (storage.data() != host.data() || storage.nbytes() != host.nbytes()) {
    storage.set_data_ptr_noswap(card_pointer(host));
    storage.set_nbytes(host.nbytes());
  }
  if (on_card.sizes() != on_host.sizes() || on_card.strides() != on_host.strides()) copy_layout(on_card, on_host);
}

class PinnedAllocator final : public c10::Allocator {
 public:
  DataPtr allocate(size_t bytes) override {
    char* start = static_cast<char*>(c10::alloc_cpu(bytes));
    std::lock_guard guard(lock_);
    ends_[start] = start + bytes;
    return {start, start, release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  static bool holds(const void* address) {
    std::lock_guard guard(lock_);
    auto next = ends_.upper_bound(address);
    return next != ends_.begin() && address < std::prev(next)->second;
  }

 private:
  static void release(void* start) {
    std::lock_guard guard(lock_);
    ends_.erase(start);
    c10::free_cpu(start);
  }

  static inline std::mutex& lock_ = *new std::mutex;
  // The end of each buffer, by its start.
  static inline auto& ends_ = *new std::map<const void*, const void*>;
};
PinnedAllocator& pinned_allocator = *new PinnedAllocator;

}  // namespace simulated_cuda
