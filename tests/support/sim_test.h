#ifndef FERRY_TESTS_SUPPORT_SIM_TEST_H_
#define FERRY_TESTS_SUPPORT_SIM_TEST_H_

#include <memory>
#include <string>

#include "ferry/memory/device/device.h"
#include "ferry/memory/device/sim/sim_device.h"   // IWYU pragma: export
#include "ferry/tests/support/status_matchers.h"  // IWYU pragma: export
#include "gtest/gtest.h"

namespace ferry::testing {

// A device and a stream, ready for a derived fixture's constructor. After that
// fixture's members are gone, the test fails on any race, leak or sticky error.
class DeviceFixture {
 public:
  explicit DeviceFixture(std::shared_ptr<Device> device);
  ~DeviceFixture();
  DeviceFixture(const DeviceFixture&) = delete;
  DeviceFixture& operator=(const DeviceFixture&) = delete;

  Device& device() const { return *device_; }
  const std::shared_ptr<Device>& shared_device() const { return device_; }

  // A stream named "compute".
  Stream& stream() const { return *stream_; }
  std::shared_ptr<Stream> NewStream(const std::string& name = "other") const;

  // Null on other back ends.
  SimDevice* sim() const { return sim_; }

  // For a test that leaves the device with a sticky error.
  void AllowDeviceFailure() { may_fail_ = true; }

 private:
  std::shared_ptr<Device> device_;
  SimDevice* sim_;
  std::shared_ptr<Stream> stream_;
  bool may_fail_ = false;
};

// For TEST_F cases that need `sim`.
class SimTest : public ::testing::Test, public DeviceFixture {
 protected:
  explicit SimTest(const SimOptions& options = {})
      : DeviceFixture(SimDevice::Create(options)) {}

  void Delay(Stream& stream) const { sim()->Delay(stream); }
};

}  // namespace ferry::testing

#endif  // FERRY_TESTS_SUPPORT_SIM_TEST_H_
