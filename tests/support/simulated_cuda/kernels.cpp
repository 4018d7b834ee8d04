// Registers the device with torch, and gives each operation a CUDA kernel that checks the rules and calls the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include <set>

#include "memory.h"

namespace simulated_cuda {

using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

// arithmetic.py registers kernels under this spare key. They take CPU tensors, and replace the CPU's own kernels.
constexpr DispatchKey CUDA_ARITHMETIC = DispatchKey::PrivateUse3;

// The host needs these results, or their sizes, so it waits for the stream.
const std::set<std::string> WAITING = {
    "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::bincount",
};
// These take indices from the host.
const std::set<std::string> INDEXING = {"aten::index", "aten::_index_put_impl_"};
// These have no kernel of the CPU's own, but must not be taken apart on the card.
const std::set<std::string> WHOLE = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};

// Applies `change` to a tensor, or to each one in a list.
void map_tensors(IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index) {
      IValue element = list.get(index);
      map_tensors(element, change);
      list.set(index, std::move(element));
    }
    value = std::move(list);
  }
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

bool may_be_on_host(const std::string& operation, const c10::Argument& argument, const Tensor& tensor) {
  const bool is_scalar = tensor.dim() == 0 && !is_written(argument) && argument.type()->kind() != c10::ListType::Kind;
  return is_scalar || operation == "aten::copy_" || (INDEXING.contains(operation) && argument.name() == "indices");
}

bool makes_host_wait(const std::string& operation, c10::ArrayRef<IValue> arguments) {
  if (operation != "aten::copy_") return WAITING.contains(operation);
  const bool crosses = arguments[0].toTensor().is_cuda() != arguments[1].toTensor().is_cuda();
  return crosses && !arguments[2].toBool();
}

void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const size_t first = stack->size() - schema.arguments().size();
  const bool waits = makes_host_wait(name, c10::ArrayRef<IValue>(*stack).slice(first));

  // Each tensor that the operation writes to: as the caller gave it, and as the CPU's kernel sees it.
  std::vector<std::pair<Tensor, Tensor>> outputs;
  for (size_t index = 0; index < schema.arguments().size(); ++index) {
    const c10::Argument& argument = schema.arguments()[index];
    IValue& value = (*stack)[first + index];
    if (value.isDevice()) value = Device(c10::kCPU);
    map_tensors(value, [&](const Tensor& given) {
      if (given.is_cuda()) {
        if (given.numel()) allocation_of(given).history.add(name, is_written(argument));
      } else if (!may_be_on_host(name, argument, given)) {
        fail(c10::str("Expected all tensors to be on the same device, but ", argument.name(), " of ", name, " is on ",
                      given.device()));
      }
      Tensor on_host = given.is_cuda() ? as_cpu_tensor(given) : given;
      if (is_written(argument)) outputs.emplace_back(given, on_host);
      return on_host;
    });
  }

  const DispatchKey kernel = op.hasKernelForDispatchKey(CUDA_ARITHMETIC) ? CUDA_ARITHMETIC : DispatchKey::CPU;
  op.redispatchBoxed(c10::DispatchKeySet(kernel), stack);
  ++launch_count;

  for (const auto& [given, on_host] : outputs) {
    if (given.is_cuda()) follow_resize(given, on_host);
  }
  for (size_t index = first; index < stack->size(); ++index) {
    map_tensors((*stack)[index], [&](const Tensor& result) {
      for (const auto& [given, on_host] : outputs) {
        if (result.is_same(on_host)) return given;
      }
      Tensor on_card = as_card_tensor(result);
      allocation_of(on_card).history.add(name, /*writes=*/true);
      return on_card;
    });
  }
  if (waits) wait_on_host(current_stream);
}

// For views, and operations that only call others. The CPU's code for them works on any device's tensors.
void pass_through(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

bool touches_no_values(const c10::FunctionSchema& schema) {
  const auto& returns = schema.returns();
  const bool is_view = returns.size() == 1 && returns[0].alias_info() && !is_written(returns[0]);
  return is_view || schema.name() == "aten::set_" || schema.name() == "aten::is_set_to";
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  const c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &card_allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device>, std::optional<bool>) {
  const c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &card_allocator, keys, c10::dtype_or_default(dtype));
}

void register_kernels() {
  // In a CUDA build of torch these replace its own kernels, and it would warn of that.
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard silenced(&silence);

  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    const bool computes = op->hasKernelForDispatchKey(DispatchKey::CPU) || WHOLE.contains(name.name);
    if (computes && !touches_no_values(op->schema())) {
      aten.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
    } else if (computes || op->hasKernelForDispatchKey(DispatchKey::CUDA)) {
      aten.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<pass_through>());
    }
  }
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
}

// How torch asks about its CUDA backend. Those without `override` are missing from older versions.
struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return CARD; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &card_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return PinnedAllocator::holds(address); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return at::detail::getDefaultCPUGenerator(); }
};

struct Registration {
  Registration() {
    const auto make_hooks = [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); };
    at::CUDAHooksRegistry()->Register("CUDAHooks", make_hooks, c10::REGISTRY_PREFERRED);
    c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new DeviceGuard);
    c10::SetAllocator(c10::kCUDA, &card_allocator, /*priority=*/UINT8_MAX);
    register_kernels();
  }
} registration;

}  // namespace simulated_cuda

// For api.py.
extern "C" {
int64_t memory_capacity() { return simulated_cuda::CAPACITY; }
int64_t memory_allocated() { return simulated_cuda::allocated_bytes; }
int64_t max_memory_allocated() { return simulated_cuda::peak_bytes; }
int64_t launches() { return simulated_cuda::launch_count; }
int64_t host_waits() { return simulated_cuda::wait_count; }
void reset_peak_memory() { simulated_cuda::peak_bytes = simulated_cuda::allocated_bytes.load(); }
}
