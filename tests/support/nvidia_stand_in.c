// Stands in for NVIDIA's two libraries, NVML and libcuda. It computes nothing.
//
// Every call reads the machine's state afresh from $STOKER_SYSROOT/nvidia, which nvidia_hosts.py writes: a folder for
// each GPU or MIG instance, and a file for each fact. A fact without a file is "not supported". Built with -DOLD, it
// lacks the calls that came after driver 470.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10 };
enum { NO_DEVICE = 100, INVALID_DEVICE = 101, NO_COMPILER = 221 };

// A handle is the name of a folder: GPU n has 100 * (n + 1), and its MIG instances have the numbers that follow.
typedef long Handle;
enum { MACHINE = 0, STEP = 100, MIG_SLOTS = 7, TEXT = 256 };

static int text(Handle handle, const char *fact, char *value, unsigned size) {
    char path[4096];
    snprintf(path, sizeof path, "%s/nvidia/%ld/%s", getenv("STOKER_SYSROOT"), handle, fact);
    FILE *file = fopen(path, "r");
    if (!file) return NOT_SUPPORTED;
    value[fread(value, 1, size - 1, file)] = 0;
    fclose(file);
    return 0;
}

static long long number(Handle handle, const char *fact, long long otherwise) {
    char value[TEXT];
    return text(handle, fact, value, TEXT) ? otherwise : atoll(value);
}

static Handle parent(Handle handle) { return handle / STEP * STEP; }
static int failure(Handle handle) { return handle ? number(parent(handle), "nvml_error", 0) : 2; }
static int exists(Handle handle) { return number(handle, "uuid", -1) != -1; }

#define ANSWER(handle, fact, out) do { \
    if (failure(handle)) return failure(handle); \
    if (number(handle, fact, -1) < 0) return NOT_SUPPORTED; \
    *(out) = number(handle, fact, 0); \
} while (0)
#define NUMBER(call, fact) int call(Handle handle, unsigned *out) { ANSWER(handle, fact, out); return 0; }
#define STRING(call, fact) \
    int call(Handle handle, char *out, unsigned size) { return failure(handle) ?: text(handle, fact, out, size); }

// NVML

int nvmlInitWithFlags(unsigned flags) { return number(MACHINE, "nvml_error", 0); }
const char *nvmlErrorString(int status) { return "an error of the stand-in"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(MACHINE, "driver", out, size); }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = number(MACHINE, "count", 0), 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *out) { return failure(*out = STEP * (index + 1)); }

int nvmlDeviceGetHandleByUUID(const char *wanted, Handle *out) {
    char uuid[TEXT];
    for (Handle gpu = STEP; exists(gpu); gpu += STEP)
        for (Handle handle = gpu; !text(handle, "uuid", uuid, TEXT); handle++)
            if (!strcmp(uuid, wanted)) return failure(*out = handle);
    return NOT_FOUND;
}

STRING(nvmlDeviceGetUUID, "uuid")
STRING(nvmlDeviceGetName, "name")
STRING(nvmlDeviceGetVbiosVersion, "vbios")
NUMBER(nvmlDeviceGetMinorNumber, "minor")
NUMBER(nvmlDeviceGetCurrPcieLinkWidth, "lanes")
NUMBER(nvmlDeviceGetMaxPcieLinkWidth, "max_lanes")
NUMBER(nvmlDeviceGetPowerUsage, "milliwatts")
NUMBER(nvmlDeviceGetUtilizationRates, "busy")
NUMBER(nvmlDeviceGetGpuInstanceId, "instance")

int nvmlDeviceGetTemperature(Handle handle, int sensor, unsigned *out) { ANSWER(handle, "celsius", out); return 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Handle handle, u64 *out) { ANSWER(handle, "throttles", out); return 0; }
int nvmlDeviceGetMigMode(Handle handle, unsigned *now, unsigned *next) { ANSWER(handle, "mig", now); return 0; }
int nvmlDeviceGetMaxMigDeviceCount(Handle handle, unsigned *out) { return *out = MIG_SLOTS, 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(Handle handle, unsigned slot, Handle *out) {
    return exists(*out = handle + 1 + slot) ? 0 : NOT_FOUND;
}

int nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
    ANSWER(handle, "capability", major);
    return *minor = *major % 10, *major /= 10, 0;
}

struct Pci { char legacy_id[16]; unsigned domain, bus; };
int nvmlDeviceGetPciInfo_v3(Handle handle, struct Pci *out) { ANSWER(handle, "bus", &out->bus); return 0; }

int nvmlDeviceGetMemoryInfo(Handle handle, u64 *out) {
    ANSWER(handle, "memory", &out[0]);
    ANSWER(handle, "used", &out[2]);
    return out[1] = out[0] - out[2], 0;
}

int nvmlDeviceGetTotalEccErrors(Handle handle, int uncorrected, int period, u64 *out) {
    ANSWER(handle, uncorrected ? "uncorrectable" : "corrected", out);
    return 0;
}

int nvmlDeviceGetRemappedRows(Handle handle, unsigned *corrected, unsigned *others, unsigned *pending, unsigned *failed) {
    ANSWER(handle, "remap_pending", pending);
    ANSWER(handle, "remap_failed", failed);
    return 0;
}

int nvmlDeviceGetP2PStatus(Handle first, Handle second, int capability, unsigned *status) {
    return *status = number(first, "nvlink", -1) == number(second, "nvlink", -2) ? 0 : 5, 0;
}

struct Process { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; };

int nvmlDeviceGetComputeRunningProcesses_v2(Handle handle, unsigned *count, struct Process *out) {
    long pid = number(handle, "pid", 0);
    if (pid && !out) return *count = 1, TOO_SMALL;
    if (pid) *out = (struct Process){pid, 1ull << 30};
    return *count = pid != 0, 0;
}

int nvmlDeviceGetGraphicsRunningProcesses_v2(Handle handle, unsigned *count, struct Process *out) { return *count = 0; }

#ifndef OLD
int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned *count, struct Process *out) {
    return nvmlDeviceGetComputeRunningProcesses_v2(handle, count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Handle handle, unsigned *count, struct Process *out) { return *count = 0; }

struct Field { unsigned id, scope; long long time, latency; unsigned type, status; u64 value; };

int nvmlDeviceGetFieldValues(Handle handle, int count, struct Field *field) {
    enum { RECOVERY_ACTION = 230 };
    field->status = field->id == RECOVERY_ACTION ? 0 : NOT_SUPPORTED;
    return field->value = number(handle, "recovery", 0), failure(handle);
}

struct Memory { unsigned version; u64 total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo_v2(Handle handle, struct Memory *out) {
    ANSWER(handle, "memory", &out->total);
    ANSWER(handle, "used", &out->used);
    return 0;
}
#endif

// An event set reports a GPU's "xid" file once, when it appears.
struct EventSet { Handle gpu; long reported; };
struct Event { Handle gpu; u64 type, xid; unsigned gpu_instance, compute_instance; };

int nvmlEventSetCreate(struct EventSet **out) { return *out = calloc(1, sizeof **out), 0; }
int nvmlDeviceRegisterEvents(Handle handle, u64 types, struct EventSet *set) { return set->gpu = handle, 0; }

int nvmlEventSetWait_v2(struct EventSet *set, struct Event *out, unsigned milliseconds) {
    for (unsigned waited = 0; waited < milliseconds; waited += 10, usleep(10000)) {
        long xid = number(set->gpu, "xid", set->reported);
        if (xid != set->reported) {
            *out = (struct Event){set->gpu, 8, set->reported = xid, number(set->gpu, "xid_instance", -1), -1};
            return 0;
        }
    }
    return TIMEOUT;
}

// CUDA. It numbers the GPUs that it can use, fastest first unless told otherwise. GPUs in MIG mode come last, each
// standing for its first instance. CUDA_VISIBLE_DEVICES chooses among them, up to its first entry that names nothing.

static Handle visible[64];
static int visible_count, started;

static long rank(Handle gpu) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    long slowness = order && !strcmp(order, "PCI_BUS_ID") ? 0 : 1000 - number(gpu, "capability", 0);
    return (number(parent(gpu), "mig", 0) * 2000 + slowness) * 256 + number(parent(gpu), "bus", 0);
}

static int by_rank(const void *a, const void *b) { return rank(*(Handle *)a) - rank(*(Handle *)b); }

static int has_device_file(long gpu) {
    char path[4096];
    snprintf(path, sizeof path, "%s/dev/nvidia%ld", getenv("STOKER_SYSROOT"), (long)number(gpu, "minor", 0));
    return !access(path, F_OK);
}

int cuInit(unsigned flags) {
    if (started) return 0;
    if (number(MACHINE, "cuda_error", 0)) return number(MACHINE, "cuda_error", 0);
    Handle all[64], found;
    int count = 0;
    for (Handle gpu = STEP; exists(gpu); gpu += STEP)
        if (!failure(gpu) && has_device_file(gpu) && !number(gpu, "hidden_from_cuda", 0)) all[count++] = gpu + number(gpu, "mig", 0);
    qsort(all, count, sizeof *all, by_rank);
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    for (visible_count = 0; !mask && visible_count < count; visible_count++) visible[visible_count] = all[visible_count];
    for (char *entry = mask ? strtok(strdup(mask), ",") : NULL; entry; entry = strtok(NULL, ",")) {
        if (*entry >= '0' && *entry <= '9' && atoi(entry) < count) found = all[atoi(entry)];
        else if (nvmlDeviceGetHandleByUUID(entry, &found) || number(found, "hidden_from_cuda", 0)) break;
        if (number(found, "cuda_error", 0)) return number(found, "cuda_error", 0);
        visible[visible_count++] = found;
    }
    return (started = visible_count > 0) ? 0 : NO_DEVICE;
}

int cuGetErrorName(int status, const char **out) { return *out = "CUDA_ERROR_OF_THE_STAND_IN", 0; }
int cuDeviceGetCount(int *out) { return *out = visible_count, 0; }
int cuDeviceGet(int *out, int ordinal) { return *out = ordinal, ordinal < visible_count ? 0 : INVALID_DEVICE; }

int cuDeviceGetUuid(unsigned char *out, int device) {
    char uuid[TEXT], *digit = uuid + 4;
    if (device >= visible_count || text(parent(visible[device]), "uuid", uuid, TEXT)) return INVALID_DEVICE;
    for (int at = 0; at < 16; at++, digit += 2) sscanf(digit += *digit == '-', "%2hhx", out + at);
    return 0;
}

int cuCtxCreate_v2(void **out, unsigned flags, int device) { return number(visible[device], "context_error", 0); }
int cuDeviceGetAttribute(int *out, int attribute, int device) { return *out = 0; }
int cuModuleLoadData(void **out, const void *code) { return NO_COMPILER; }
