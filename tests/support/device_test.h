#ifndef FERRY_TESTS_SUPPORT_DEVICE_TEST_H_
#define FERRY_TESTS_SUPPORT_DEVICE_TEST_H_

#include <memory>
#include <string>

#include "ferry/memory/device/device.h"
#include "ferry/memory/device/sim/sim_device.h"   // IWYU pragma: export
#include "ferry/tests/support/backends.h"         // IWYU pragma: export
#include "ferry/tests/support/sim_test.h"         // IWYU pragma: export
#include "ferry/tests/support/status_matchers.h"  // IWYU pragma: export
#include "gtest/gtest.h"

namespace ferry::testing {

// Runs each case on every back end that ferry_device_test links:
//
//   class FooTest : public DeviceTest {};
//   TEST_P(FooTest, Works) { ... }
//   FERRY_INSTANTIATE_DEVICE_TESTS(FooTest);
//
// See DeviceFixture for the accessors, and for what is checked afterwards.
class DeviceTest : public ::testing::TestWithParam<std::string>,
                   public DeviceFixture {
 protected:
  explicit DeviceTest(const SimOptions& options = {});

  // Holds up the work queued on `stream` from now on; see DelayStream.
  static void Delay(Stream& stream, int microseconds = 5000);
};

std::string BackendSuffix(const ::testing::TestParamInfo<std::string>& info);

}  // namespace ferry::testing

#define FERRY_INSTANTIATE_DEVICE_TESTS(suite)                         \
  INSTANTIATE_TEST_SUITE_P(                                           \
      , suite, ::testing::ValuesIn(::ferry::testing::BackendNames()), \
      ::ferry::testing::BackendSuffix)

#endif  // FERRY_TESTS_SUPPORT_DEVICE_TEST_H_
