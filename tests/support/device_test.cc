#include "ferry/tests/support/device_test.h"

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/host/host_device.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

// A fatal failure in a constructor keeps the test's body from running. The
// stand-in only lets the remaining constructors finish.
std::shared_ptr<Device> OpenOrFail(const std::string& name,
                                   const SimOptions& options) {
  absl::StatusOr<std::shared_ptr<Device>> device = OpenBackend(name, options);
  [&] { FERRY_ASSERT_OK(device); }();
  return device.ok() ? *device : CreateHostDevice();
}

}  // namespace

DeviceTest::DeviceTest(const SimOptions& options)
    : DeviceFixture(OpenOrFail(GetParam(), options)) {}

void DeviceTest::Delay(Stream& stream, int microseconds) {
  FERRY_EXPECT_OK(DelayStream(stream, microseconds));
}

std::string BackendSuffix(const ::testing::TestParamInfo<std::string>& info) {
  return info.param;
}

}  // namespace ferry::testing
