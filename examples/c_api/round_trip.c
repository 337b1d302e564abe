// Uploads a batch, saves and restores it, and reads it back, from C.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/readback.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/saved_tensors.h"
#include "ferry/runtime/c_api/staging.h"
#include "ferry/runtime/c_api/tensor.h"

static void Check(FerryError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", FerryErrorMessage(error));
  exit(1);
}

int main(void) {
  Check(FerryCheckAbi(FERRY_ABI_MAJOR, FERRY_ABI_MINOR));
  const char* config = "saved_tensors { device_budget: '0' }";
  FerryRuntime* runtime = NULL;
  FerryStream* stream = NULL;
  Check(FerryRuntimeCreate(config, strlen(config), "auto", NULL, &runtime));
  Check(FerryStreamCreate(runtime, &stream));

  // Upload a batch.
  const int32_t tokens[] = {3, 1, 4, 1};
  const int64_t shape[] = {4};
  const FerryFieldSpec spec = {"tokens", FERRY_INT32, 4};
  const FerryHostField field = {"tokens", FERRY_INT32, tokens, 1, shape};
  FerryStaging* staging = NULL;
  FerryBatch* batch = NULL;
  Check(FerryStagingCreate(runtime, &spec, 1, 0, &staging));
  Check(FerryStagingUpload(staging, &field, 1, stream, NULL, 0, &batch));

  // Save it, which offloads it at this budget, and then restore it.
  FerrySavedTensors* policy = NULL;
  FerrySaved* saved = NULL;
  FerryTensor* restored = NULL;
  const FerrySavable savable = {FerryBatchTensor(batch, 0), 0};
  Check(FerrySavedTensorsCreate(runtime, NULL, &policy));
  Check(FerrySavedTensorsPack(policy, savable, stream, &saved));
  FerryBatchDestroy(batch);
  Check(FerrySavedTensorsSettle(policy, stream));
  Check(FerrySavedUnpack(saved, stream, &restored));

  // Read it back to the host.
  const FerryTensor* tensors[] = {restored};
  const FerryValues values = {tensors, 1, {NULL, NULL, NULL}};
  FerryFuture* future = NULL;
  FerryResult* result = NULL;
  FerryTensorInfo host;
  Check(FerryFutureCreate(runtime, &values, stream, &future));
  Check(FerryFutureWait(future, FERRY_NO_TIMEOUT, &result));
  FerryTensorDescribe(FerryResultTensor(result, 0), &host);
  const bool good =
      memcmp((char*)host.base + host.offset, tokens, sizeof(tokens)) == 0 &&
      FerrySavedTensorsCounts(policy).cpu_copies == 1;

  FerryRuntimeDestroy(runtime);
  FerryStreamDestroy(stream);
  FerryStagingDestroy(staging);
  FerrySavedTensorsDestroy(policy);
  FerrySavedDestroy(saved);
  FerryTensorDestroy(restored);
  FerryFutureDestroy(future);
  FerryResultDestroy(result);
  return good ? 0 : 1;
}
