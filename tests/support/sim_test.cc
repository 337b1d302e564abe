#include "ferry/tests/support/sim_test.h"

#include <memory>
#include <string>
#include <utility>

#include "ferry/memory/device/device.h"
#include "gtest/gtest.h"

namespace ferry::testing {

DeviceFixture::DeviceFixture(std::shared_ptr<Device> device)
    : device_(std::move(device)),
      sim_(device_->kind() == DeviceKind::kSim
               ? static_cast<SimDevice*>(device_.get())
               : nullptr),
      stream_(NewStream("compute")) {}

DeviceFixture::~DeviceFixture() {
  if (sim_ != nullptr) {
    sim_->FailCall(0);
    sim_->FailAllocation(0);
    sim_->ResumeAll();
  }
  device_->RunDeferred();
  if (device_->health().ok() || !may_fail_) {
    FERRY_EXPECT_OK(device_->SynchronizeAll());
  }
  if (sim_ != nullptr) {
    for (const std::string& race : sim_->races()) ADD_FAILURE() << race;
  }
  // A test that stopped early has not cleaned up.
  if (::testing::Test::HasFailure()) return;
  if (sim_ != nullptr) {
    for (const std::string& leak : sim_->leaks()) {
      ADD_FAILURE() << "leak: " << leak;
    }
  } else {
    EXPECT_EQ(device_->stats().allocated_bytes, 0) << "device memory leaked";
  }
}

std::shared_ptr<Stream> DeviceFixture::NewStream(
    const std::string& name) const {
  return ValueOrDie(device_->CreateStream({.name = name}));
}

}  // namespace ferry::testing
