/* libcuda, or with -DNVML the management library. Variables say what it answers:
   STUB_x_GPUS ("86 90"), STUB_x_STATUS (of initialisation; -1 hangs, -2 crashes), STUB_x_VERSION. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef NVML
#define SETTING(name) getenv("STUB_NVML_" name)
#else
#define SETTING(name) getenv("STUB_CUDA_" name)
#endif

static int gpus[16], count, started;

static int start(void) {
    int status = atoi(SETTING("STATUS"));
    char *rest = SETTING("GPUS");
    printf("a library that prints, without a line end");
    fflush(stdout);
    if (status == -1) sleep(600);
    if (status == -2) raise(SIGKILL);
    while (*rest) gpus[count++] = strtol(rest, &rest, 10);
    started = !status;
    return status;
}

#ifdef NVML
int nvmlInit_v2(void) { return start(); }
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "%s", SETTING("DRIVER"));
    return !started;
}
int nvmlSystemGetCudaDriverVersion(int *version) { *version = atoi(SETTING("VERSION")); return !started; }
/* As nvml.h says, this one asks libcuda, and gives LIBRARY_NOT_FOUND without it. */
int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    return getenv("STUB_CUDA_STATUS") ? nvmlSystemGetCudaDriverVersion(version) : 12;
}
int nvmlDeviceGetCount_v2(unsigned *result) { *result = count; return !started; }
/* A negative entry is the status for that GPU. Handles are pointers, so a truncated one would crash. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **handle) {
    *handle = &gpus[index];
    return gpus[index] < 0 ? -gpus[index] : 0;
}
int nvmlDeviceGetCudaComputeCapability(int *handle, int *major, int *minor) {
    *major = *handle / 10;
    *minor = *handle % 10;
    return 0;
}
int nvmlDeviceGetUUID(int *handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-%d%dab", (int)(handle - gpus), *handle);
    return getenv("STUB_NVML_NO_UUID") ? 3 : 0;
}
int nvmlDeviceGetMemoryInfo(int *handle, unsigned long long *memory) {
    if (!getenv("STUB_MIB")) return 3;
    memory[0] = memory[1] = memory[2] = atoll(getenv("STUB_MIB")) << 20;
    return 0;
}
#else
int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    if (!getenv("STUB_MIB")) return 1;
    *bytes = atoll(getenv("STUB_MIB")) << 20;
    return 0;
}
int cuInit(unsigned flags) { int status = start(); return status ? status : count ? 0 : 100; }
int cuDriverGetVersion(int *version) { *version = atoi(SETTING("VERSION")); return 0; }
int cuDeviceGetCount(int *result) { *result = count; return started ? 0 : 3; }
int cuDeviceGet(int *device, int index) { *device = index + 100; return 0; }
int cuDeviceGetName(char *text, int size, int device) {
    if (!getenv("STUB_CUDA_NAME")) return 1;
    snprintf(text, size, "%s%d", getenv("STUB_CUDA_NAME"), gpus[device - 100]);
    return 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    if (attribute != 75 && attribute != 76) return 1;
    *value = attribute == 75 ? gpus[device - 100] / 10 : gpus[device - 100] % 10;
    return 0;
}
#endif
