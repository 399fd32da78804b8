// What the two files of the OpenCL driver share.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120 // NOLINT: the header asks for it
#include <CL/cl.h>

#include "device/gpu/driver.h"

// Takes the rank's device from those that the loader shows, and describes it.
bool opencl_choose(GpuRequest request, cl_device_id *device, GpuInfo *info, Error *error);
bool opencl_is_intel_gpu(cl_device_id device);
int64_t opencl_number(cl_device_id device, cl_device_info what);
