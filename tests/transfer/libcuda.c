/* A stand-in for the CUDA driver, whose "device" memory is the host's. It rejects any argument that it does not expect.
   The signatures are those of cuda.h. */
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, NOT_REGISTERED = 713 };
#define STREAM ((void *)0x7f0000001234)
#define ALLOCATION 4096 /* every allocation is one aligned page */

typedef struct { unsigned char bytes[64]; } IpcHandle;
typedef struct { int order, source_hint[2], destination_hint[2], flags; } Attributes;

size_t batches, single_copies, registered_bytes;
static void *registered;
static char *mapped;

static int version(void) { return atoi(getenv("DRIVER_VERSION")); }
static int get_version(int *out) { *out = version(); return OK; }

static int host_register(void *address, size_t size, unsigned flags) {
    registered = address, registered_bytes = size;
    return flags ? INVALID_VALUE : OK;
}

static int host_unregister(void *address) {
    if (!registered_bytes || address != registered) return NOT_REGISTERED;
    registered_bytes = 0;
    return OK;
}

static int address_range(size_t *base, size_t *size, size_t address) {
    *base = address / ALLOCATION * ALLOCATION, *size = ALLOCATION;
    return OK;
}

/* The handle starts with zeros and ends with the address, so it survives only if all 64 bytes do. */
static int ipc_get(IpcHandle *handle, char *base) {
    for (int i = 0; i < 56; i++) handle->bytes[i] = i < 2 ? 0 : 200 + i;
    memcpy(handle->bytes + 56, &base, 8);
    return (size_t)base % ALLOCATION ? INVALID_VALUE : OK;
}

static int ipc_open(char **base, IpcHandle handle, unsigned flags) {
    IpcHandle expected;
    memcpy(base, handle.bytes + 56, 8);
    if (ipc_get(&expected, *base) || memcmp(&expected, &handle, 64) || flags != 1) return INVALID_VALUE;
    mapped = *base;
    return OK;
}

static int ipc_close(char *base) {
    if (base != mapped) return INVALID_VALUE;
    mapped = NULL;
    return OK;
}

static int copy(char *destination, char *source, size_t size, void *stream) {
    if (stream != STREAM) return INVALID_VALUE;
    memcpy(destination, source, size), single_copies++;
    return OK;
}

static int batch_13(char **destinations, char **sources, size_t *sizes, size_t count, Attributes *attributes,
                    size_t *firsts, size_t num_attributes, void *stream) {
    Attributes expected = {.order = 1, .flags = 1}; /* in stream order, and overlapping with compute */
    if (stream != STREAM || num_attributes != 1 || firsts[0] || memcmp(attributes, &expected, sizeof expected))
        return INVALID_VALUE;
    for (size_t i = 0; i < count; i++) memcpy(destinations[i], sources[i], sizes[i]);
    batches++;
    return OK;
}

static int batch_12(char **destinations, char **sources, size_t *sizes, size_t count, Attributes *attributes,
                    size_t *firsts, size_t num_attributes, size_t *failed, void *stream) {
    return batch_13(destinations, sources, sizes, count, attributes, firsts, num_attributes, stream);
}

int cuGetProcAddress_v2(const char *name, void **function, int wanted, unsigned long long flags, void *status) {
#define OFFER(symbol, own) if (!strcmp(name, symbol) && wanted <= version()) *function = (own)
    *function = NULL;
    OFFER("cuDriverGetVersion", get_version);
    OFFER("cuMemHostRegister", host_register);
    OFFER("cuMemHostUnregister", host_unregister);
    OFFER("cuMemGetAddressRange", address_range);
    OFFER("cuIpcGetMemHandle", ipc_get);
    OFFER("cuIpcOpenMemHandle", ipc_open);
    OFFER("cuIpcCloseMemHandle", ipc_close);
    OFFER("cuMemcpyAsync", copy);
    OFFER("cuMemcpyBatchAsync", wanted >= 13000 ? (void *)batch_13 : (void *)batch_12);
    return OK;
}
