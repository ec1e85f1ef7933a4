/* Enough of libcuda for Triton to load and launch a kernel. It keeps what the last launch got. */
#include <stdint.h>
#include <string.h>

#include "cuda.h"

int expected_arguments; /* set by the test: the driver is not told how many there are */
uint64_t last_launch[6 + 512];

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **arguments, void **extra) {
  uint64_t head[] = {c->gridDimX,  c->gridDimY,       c->gridDimZ,
                     c->blockDimX, c->sharedMemBytes, (uint64_t)c->hStream};
  memcpy(last_launch, head, sizeof head);
  for (int i = 0; i < expected_arguments; i++) memcpy(&last_launch[6 + i], arguments[i], 8);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = 227 * 1024;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}
