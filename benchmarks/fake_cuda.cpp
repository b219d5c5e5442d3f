// Gives a CPU build of torch the device guard and the hooks that indexing and autograd ask of CUDA.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device kOnlyDevice{c10::kCUDA, 0};
const c10::Stream kOnlyStream{c10::Stream::DEFAULT, kOnlyDevice};

struct OneDeviceGuard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return kOnlyDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kOnlyDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return kOnlyStream; }
  c10::Stream getDefaultStream(c10::Device) const override { return kOnlyStream; }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return kOnlyStream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

}  // namespace

namespace at {

// torch looks the hooks up once, by this class's name, so they must be there before its import.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" void install_device_guard() {
  static const OneDeviceGuard guard;
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)].store(&guard);
}
