// A Vulkan driver shim that makes lavapipe keep a real GPU's rules: separate, limited, unmappable
// VRAM; choosy host imports; a transfer queue; injected faults. It also counts the work it is given.
// Each simulated GPU is one copy of this library, NAME.so, configured by $SIMGPU_NAME (see docs/contributing.md).
#define _GNU_SOURCE
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <vulkan/vk_icd.h>

#define MIB (1ull << 20)
#define REAL(name) static PFN_vk##name real_##name
#define LOCKED(...) do { pthread_mutex_lock(&lock); __VA_ARGS__; pthread_mutex_unlock(&lock); } while (0)

static char name[64], settings[1024];
static void *lavapipe;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, queue_lock = PTHREAD_MUTEX_INITIALIZER;

// ---- settings: ",key=value,key=value,"; the first match wins

static const char *setting(const char *key) {
    char needle[64];
    int length = snprintf(needle, sizeof needle, ",%s=", key);
    const char *found = strstr(settings, needle);
    return found ? found + length : NULL;
}
static uint64_t number(const char *key, uint64_t fallback) {
    return setting(key) ? strtoull(setting(key), NULL, 0) : fallback;
}
static bool is(const char *key, const char *value) {
    const char *text = setting(key);
    return text && !strncmp(text, value, strlen(value)) && text[strlen(value)] == ',';
}
static void *chained(const void *head, VkStructureType type) {
    for (const VkBaseInStructure *link = head; link; link = link->pNext)
        if (link->sType == type) return (void *)link;
    return NULL;
}

// ---- counters

typedef struct { uint64_t dispatches, barriers, copied; } Work;
enum { VRAM, HOST, IMPORTED, POOLS };
static uint64_t used[POOLS], peak[POOLS], devices, allocations, refused, submits, pipelines, recorded;
static Work executed;
static bool lost;
static uint64_t losses;

// Real VRAM takes no page faults. With prefault=1 it is carved from memory touched before main() starts.
static char *pool_next, *pool_end;
static void prefault(uint64_t size) {
    pool_next = aligned_alloc(2 * MIB, size);
    pool_end = pool_next + size;
    madvise(pool_next, size, MADV_HUGEPAGE);
    memset(pool_next, 0xff, size);
}
static void *carve(uint64_t size) {
    char *start = NULL;
    size = (size + 4095) & ~4095ull;
    LOCKED(if (size <= (uint64_t)(pool_end - pool_next)) start = pool_next, pool_next += size);
    return start;
}

__attribute__((constructor)) static void start(void) {
    Dl_info self;
    char variable[80];
    dladdr(start, &self);
    sscanf(strrchr(self.dli_fname, '/') + 1, "%63[^.]", name);
    snprintf(variable, sizeof variable, "SIMGPU_%s", name);
    snprintf(settings, sizeof settings, ",%s,", getenv(variable) ? getenv(variable) : "");
    lavapipe = dlopen(getenv("SIMGPU_DRIVER"), RTLD_NOW | RTLD_NODELETE);
    if (!lavapipe) { fprintf(stderr, "simgpu: %s\n", dlerror()); abort(); }
    if (number("prefault", 0)) prefault(number("vram", 4096) * MIB);
}

__attribute__((destructor)) static void report(void) {
    FILE *file = devices && getenv("SIMGPU_STATS") ? fopen(getenv("SIMGPU_STATS"), "a") : NULL;
    if (!file) return;
    fprintf(file,
            "{\"gpu\":\"%s\",\"vram_peak\":%lu,\"host_peak\":%lu,\"imported_peak\":%lu,\"leaked\":%lu,"
            "\"allocations\":%lu,\"imports_refused\":%lu,\"submits\":%lu,\"pipelines\":%lu,"
            "\"dispatches_recorded\":%lu,\"dispatches\":%lu,\"barriers\":%lu,\"copied\":%lu,\"losses\":%lu}\n",
            name, peak[VRAM], peak[HOST], peak[IMPORTED], used[VRAM] + used[HOST] + used[IMPORTED],
            allocations, refused, submits, pipelines, recorded, executed.dispatches, executed.barriers,
            executed.copied, losses);
    fclose(file);
}

// ---- identity and limits

static uint64_t max_allocation(void) { return number("max_alloc", 2048) * MIB; }
static uint64_t import_alignment(void) { return number("import_align", 4096); }

static void disguise(VkPhysicalDeviceProperties *device) {
    device->deviceType = is("type", "integrated") ? VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU
                         : is("type", "cpu")      ? VK_PHYSICAL_DEVICE_TYPE_CPU
                                                  : VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    device->vendorID = number("vendor", device->vendorID);
    snprintf(device->deviceName, sizeof device->deviceName, "Simulated %s", name);
    device->limits.maxStorageBufferRange = number("max_range", 128) * MIB;
    device->limits.minStorageBufferOffsetAlignment = number("offset_align", 16);
}
REAL(GetPhysicalDeviceProperties);
static void GetPhysicalDeviceProperties(VkPhysicalDevice gpu, VkPhysicalDeviceProperties *out) {
    real_GetPhysicalDeviceProperties(gpu, out);
    disguise(out);
}
REAL(GetPhysicalDeviceProperties2);
static void GetPhysicalDeviceProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2 *out) {
    real_GetPhysicalDeviceProperties2(gpu, out);
    disguise(&out->properties);
#define WITH(Type, TYPE) for (VkPhysicalDevice##Type *it = chained(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##TYPE); it; it = NULL)
    WITH(IDProperties, ID_PROPERTIES) it->deviceUUID[15] = number("card", 0);
    WITH(Vulkan11Properties, VULKAN_1_1_PROPERTIES) {
        it->deviceUUID[15] = number("card", 0);
        it->maxMemoryAllocationSize = max_allocation();
    }
    WITH(Maintenance3Properties, MAINTENANCE_3_PROPERTIES) it->maxMemoryAllocationSize = max_allocation();
    WITH(DriverProperties, DRIVER_PROPERTIES) it->driverID = number("driver", it->driverID);
    WITH(Vulkan12Properties, VULKAN_1_2_PROPERTIES) {
        it->driverID = number("driver", it->driverID);
        it->shaderDenormPreserveFloat16 |= number("denorm", 0);
    }
    WITH(ShaderIntegerDotProductProperties, SHADER_INTEGER_DOT_PRODUCT_PROPERTIES)
        it->integerDotProduct4x8BitPackedSignedAccelerated |= number("fast_dots", 0);
    WITH(ExternalMemoryHostPropertiesEXT, EXTERNAL_MEMORY_HOST_PROPERTIES_EXT)
        it->minImportedHostPointerAlignment = import_alignment();
}

REAL(GetPhysicalDeviceFeatures2);
static void GetPhysicalDeviceFeatures2(VkPhysicalDevice gpu, VkPhysicalDeviceFeatures2 *out) {
    real_GetPhysicalDeviceFeatures2(gpu, out);
    WITH(CooperativeMatrixFeaturesKHR, COOPERATIVE_MATRIX_FEATURES_KHR) it->cooperativeMatrix &= number("coopmat", 0);
}

static bool hidden(const char *extension) {
    return (is("import", "none") && strstr(extension, "external_memory_host")) ||
           (!number("coopmat", 0) && strstr(extension, "cooperative_matrix")) ||
           (!number("budget", 1) && strstr(extension, "memory_budget"));
}
REAL(EnumerateDeviceExtensionProperties);
static VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice gpu, const char *layer, uint32_t *count,
                                                   VkExtensionProperties *out) {
    VkExtensionProperties all[512];
    uint32_t total = 512, kept = 0;
    real_EnumerateDeviceExtensionProperties(gpu, layer, &total, all);
    for (uint32_t i = 0; i < total; i++)
        if (!hidden(all[i].extensionName)) all[kept++] = all[i];
    if (!out || *count > kept) *count = kept;
    if (out) memcpy(out, all, *count * sizeof *out);
    return *count < kept ? VK_INCOMPLETE : VK_SUCCESS;
}

// ---- memory: heap 0 is VRAM, heap 1 is the host's

static VkPhysicalDeviceMemoryProperties memory(void) {
    const VkMemoryPropertyFlags local = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                                mapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    return (VkPhysicalDeviceMemoryProperties){
        .memoryTypeCount = number("rebar", 0) || !(is("type", "discrete") || !setting("type")) ? 4 : 3,
        .memoryTypes = {{local, 0}, {mapped, 1}, {mapped | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, 1}, {local | mapped, 0}},
        .memoryHeapCount = 2,
        .memoryHeaps = {{number("vram", 4096) * MIB, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}, {number("host", 12288) * MIB, 0}},
    };
}
static uint64_t heap_usage(uint32_t heap) { return heap == 0 ? used[VRAM] : used[HOST] + used[IMPORTED]; }
static uint32_t all_types(void) { return (1u << memory().memoryTypeCount) - 1; }

REAL(GetPhysicalDeviceMemoryProperties);
static void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice gpu, VkPhysicalDeviceMemoryProperties *out) {
    *out = memory();
}
REAL(GetPhysicalDeviceMemoryProperties2);
static void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceMemoryProperties2 *out) {
    out->memoryProperties = memory();
    WITH(MemoryBudgetPropertiesEXT, MEMORY_BUDGET_PROPERTIES_EXT)
        for (uint32_t heap = 0; heap < VK_MAX_MEMORY_HEAPS; heap++) {
            it->heapBudget[heap] = out->memoryProperties.memoryHeaps[heap].size;
            it->heapUsage[heap] = heap < 2 ? heap_usage(heap) : 0;
        }
}
REAL(GetBufferMemoryRequirements);
static void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements *out) {
    real_GetBufferMemoryRequirements(device, buffer, out);
    out->memoryTypeBits = all_types();
}
REAL(GetBufferMemoryRequirements2);
static void GetBufferMemoryRequirements2(VkDevice device, const VkBufferMemoryRequirementsInfo2 *info, VkMemoryRequirements2 *out) {
    real_GetBufferMemoryRequirements2(device, info, out);
    out->memoryRequirements.memoryTypeBits = all_types();
}
REAL(GetDeviceBufferMemoryRequirements);
static void GetDeviceBufferMemoryRequirements(VkDevice device, const VkDeviceBufferMemoryRequirements *info, VkMemoryRequirements2 *out) {
    real_GetDeviceBufferMemoryRequirements(device, info, out);
    out->memoryRequirements.memoryTypeBits = all_types();
}
REAL(GetMemoryHostPointerPropertiesEXT);
static VkResult GetMemoryHostPointerPropertiesEXT(VkDevice device, VkExternalMemoryHandleTypeFlagBits type, const void *pointer,
                                                  VkMemoryHostPointerPropertiesEXT *out) {
    out->memoryTypeBits = 1u << 2;
    return VK_SUCCESS;
}

// Every page of the range must be mapped, and of a kind that the `import` setting accepts.
static bool importable(const void *pointer, uint64_t size) {
    uint64_t next = (uint64_t)pointer, end = next + size, low, high, inode;
    if ((next | size) % import_alignment() || size > number("max_import", 2048) * MIB) return false;
    char line[4352], access[5];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (next < end && fgets(line, sizeof line, maps)) {
        if (sscanf(line, "%lx-%lx %4s %*s %*s %lu", &low, &high, access, &inode) != 4 || high <= next) continue;
        bool read_only = access[1] != 'w';
        if (low > next || (is("import", "writable") && read_only) || (is("import", "anon") && (read_only || inode))) break;
        next = high;
    }
    fclose(maps);
    return next >= end;
}

typedef struct Block { VkDeviceMemory handle; uint64_t size; int pool; bool mappable; struct Block *next; } Block;
static Block *blocks;
static Block **find_block(VkDeviceMemory handle) {
    Block **link = &blocks;
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    return link;
}

REAL(MapMemory);
REAL(GetDeviceProcAddr);
// New memory holds NaNs, so that reading what nothing wrote shows, and so that it counts in the resident set.
static void poison(VkDevice device, VkDeviceMemory handle, uint64_t size) {
    void *bytes;
    if (((PFN_vkMapMemory)real_GetDeviceProcAddr(device, "vkMapMemory"))(device, handle, 0, size, 0, &bytes)) return;
    memset(bytes, 0xff, size);
    ((PFN_vkUnmapMemory)real_GetDeviceProcAddr(device, "vkUnmapMemory"))(device, handle);
}

REAL(AllocateMemory);
static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info, const VkAllocationCallbacks *callbacks, VkDeviceMemory *out) {
    const VkImportMemoryHostPointerInfoEXT *import = chained(info, VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT);
    const VkMemoryType type = memory().memoryTypes[info->memoryTypeIndex];
    const uint64_t size = info->allocationSize;
    const int pool = import ? IMPORTED : type.heapIndex == 0 ? VRAM : HOST;
    if (import && (is("import", "refuse") || !importable(import->pHostPointer, size))) {
        LOCKED(refused++);
        return VK_ERROR_INVALID_EXTERNAL_HANDLE;
    }
    bool granted;
    LOCKED({
        granted = ++allocations != number("fail_alloc", 0) && size <= max_allocation() &&
                  heap_usage(type.heapIndex) + size <= memory().memoryHeaps[type.heapIndex].size;
        if (granted && (used[pool] += size) > peak[pool]) peak[pool] = used[pool];
    });
    if (!granted) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    VkMemoryAllocateInfo real = *info;
    real.memoryTypeIndex = 0;
    VkImportMemoryHostPointerInfoEXT carved = {VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT, info->pNext,
                                               VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT, pool == VRAM ? carve(size) : NULL};
    if (carved.pHostPointer) real.pNext = &carved;
    VkResult result = real_AllocateMemory(device, &real, callbacks, out);
    if (result) { LOCKED(used[pool] -= size); return result; }
    if (!import && number("poison", 1)) poison(device, *out, size);
    Block *block = malloc(sizeof *block);
    LOCKED(*block = ((Block){*out, size, pool, type.propertyFlags & VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT, blocks}); blocks = block);
    return VK_SUCCESS;
}
REAL(FreeMemory);
static void FreeMemory(VkDevice device, VkDeviceMemory handle, const VkAllocationCallbacks *callbacks) {
    LOCKED({
        Block **link = find_block(handle);
        Block *block = *link;
        if (block) { used[block->pool] -= block->size; *link = block->next; free(block); }
    });
    real_FreeMemory(device, handle, callbacks);
}
static VkResult MapMemory(VkDevice device, VkDeviceMemory handle, VkDeviceSize offset, VkDeviceSize size, VkMemoryMapFlags flags, void **out) {
    bool mappable;
    LOCKED(mappable = *find_block(handle) && (*find_block(handle))->mappable);
    return mappable ? real_MapMemory(device, handle, offset, size, flags, out) : VK_ERROR_MEMORY_MAP_FAILED;
}

// ---- commands: tallied when recorded, counted each time that they are submitted

#define SLOTS 65536
static struct { VkCommandBuffer commands; Work work; } tallies[SLOTS];
static Work *tally(VkCommandBuffer commands) {
    size_t slot = ((size_t)commands >> 4) % SLOTS;
    for (int probes = 0; probes < 64 && tallies[slot].commands && tallies[slot].commands != commands; probes++)
        slot = (slot + 1) % SLOTS;
    tallies[slot].commands = commands;
    return &tallies[slot].work;
}
static void add(Work *sum, const Work *part) {
    sum->dispatches += part->dispatches, sum->barriers += part->barriers, sum->copied += part->copied;
}
REAL(BeginCommandBuffer);
static VkResult BeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo *info) {
    LOCKED(*tally(commands) = (Work){0});
    return real_BeginCommandBuffer(commands, info);
}
REAL(CmdDispatch);
static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    LOCKED(tally(commands)->dispatches++; recorded++);
    real_CmdDispatch(commands, x, y, z);
}
REAL(CmdDispatchIndirect);
static void CmdDispatchIndirect(VkCommandBuffer commands, VkBuffer buffer, VkDeviceSize offset) {
    LOCKED(tally(commands)->dispatches++; recorded++);
    real_CmdDispatchIndirect(commands, buffer, offset);
}
REAL(CmdPipelineBarrier);
static void CmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags from, VkPipelineStageFlags to, VkDependencyFlags flags,
                               uint32_t n, const VkMemoryBarrier *global, uint32_t m, const VkBufferMemoryBarrier *buffers,
                               uint32_t k, const VkImageMemoryBarrier *images) {
    LOCKED(tally(commands)->barriers++);
    real_CmdPipelineBarrier(commands, from, to, flags, n, global, m, buffers, k, images);
}
REAL(CmdPipelineBarrier2);
static void CmdPipelineBarrier2(VkCommandBuffer commands, const VkDependencyInfo *info) {
    LOCKED(tally(commands)->barriers++);
    real_CmdPipelineBarrier2(commands, info);
}
REAL(CmdCopyBuffer);
static void CmdCopyBuffer(VkCommandBuffer commands, VkBuffer from, VkBuffer to, uint32_t count, const VkBufferCopy *regions) {
    LOCKED(for (uint32_t i = 0; i < count; i++) tally(commands)->copied += regions[i].size);
    real_CmdCopyBuffer(commands, from, to, count, regions);
}
REAL(CmdCopyBuffer2);
static void CmdCopyBuffer2(VkCommandBuffer commands, const VkCopyBufferInfo2 *info) {
    LOCKED(for (uint32_t i = 0; i < info->regionCount; i++) tally(commands)->copied += info->pRegions[i].size);
    real_CmdCopyBuffer2(commands, info);
}
REAL(CmdExecuteCommands);
static void CmdExecuteCommands(VkCommandBuffer commands, uint32_t count, const VkCommandBuffer *parts) {
    LOCKED(for (uint32_t i = 0; i < count; i++) add(tally(commands), tally(parts[i])));
    real_CmdExecuteCommands(commands, count, parts);
}
REAL(CreateComputePipelines);
static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count, const VkComputePipelineCreateInfo *infos,
                                       const VkAllocationCallbacks *callbacks, VkPipeline *out) {
    LOCKED(pipelines += count);
    if (is("compiler", "crashes")) abort();
    while (is("compiler", "hangs")) pause();
    return real_CreateComputePipelines(device, cache, count, infos, callbacks, out);
}

// ---- a compiler that gets one kind of instruction wrong

enum { EXT_INST = 12, COPY_OBJECT = 83, QUANTIZE_TO_F16 = 116, F_ADD = 129, F_SUB = 131, SHUFFLE = 345, SHUFFLE_XOR = 346,
       S_DOT = 4450, U_DOT = 4451, MATRIX_MUL_ADD = 4459, UNPACK_HALF = 62 };

// Writes what stands for one SPIR-V instruction at `out`, and returns its end.
static uint32_t *miscompile(const uint32_t *in, uint32_t *out, uint32_t *next_id) {
    const uint32_t length = in[0] >> 16, opcode = in[0] & 0xffff;
    memcpy(out, in, 4 * length);
    if (is("wrong", "dots") && opcode == S_DOT) out[0] = length << 16 | U_DOT;
    if (is("wrong", "shuffles") && opcode == SHUFFLE_XOR) out[0] = length << 16 | SHUFFLE;
    if (is("wrong", "sums") && opcode == F_ADD) out[0] = length << 16 | F_SUB;
    if (is("wrong", "matrices") && opcode == MATRIX_MUL_ADD) {
        out[0] = 4 << 16 | COPY_OBJECT, out[3] = in[5];
        return out + 4;
    }
    // Quantising flushes subnormal halves to zero, and changes no others.
    if (is("wrong", "subnormals") && opcode == EXT_INST && in[4] == UNPACK_HALF) {
        out[2] = (*next_id)++;
        memcpy(out + length, (uint32_t[]){4 << 16 | QUANTIZE_TO_F16, in[1], in[2], out[2]}, 16);
        return out + length + 4;
    }
    return out + length;
}
REAL(CreateShaderModule);
static VkResult CreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo *info, const VkAllocationCallbacks *callbacks, VkShaderModule *out) {
    uint32_t *code = memcpy(malloc(2 * info->codeSize), info->pCode, 20), *end = code + 5;
    for (const uint32_t *in = info->pCode + 5; in < info->pCode + info->codeSize / 4; in += in[0] >> 16)
        end = miscompile(in, end, &code[3]);
    VkShaderModuleCreateInfo real = *info;
    real.pCode = code, real.codeSize = 4 * (end - code);
    VkResult result = real_CreateShaderModule(device, &real, callbacks, out);
    free(code);
    return result;
}

// ---- queues: family 1, transfer only, or else queue 1 of family 0, is a second door to lavapipe's one queue

typedef struct { VK_LOADER_DATA loader; VkQueue real; VkDevice device; } Queue;
static VkQueue unwrap(VkQueue queue) { return ((Queue *)queue)->real; }
static uint32_t families(void) { return number("dma", 1) ? 2 : 1; }

REAL(GetPhysicalDeviceQueueFamilyProperties);
static void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice gpu, uint32_t *count, VkQueueFamilyProperties *out) {
    if (!out || *count > families()) *count = families();
    for (uint32_t i = 0; out && i < *count; i++) {
        real_GetPhysicalDeviceQueueFamilyProperties(gpu, &(uint32_t){1}, &out[i]);
        if (i == 0) out[i].queueCount = number("queues", 1);
        if (i == 1) out[i].queueFlags = VK_QUEUE_TRANSFER_BIT;
    }
}
REAL(GetPhysicalDeviceQueueFamilyProperties2);
static void GetPhysicalDeviceQueueFamilyProperties2(VkPhysicalDevice gpu, uint32_t *count, VkQueueFamilyProperties2 *out) {
    if (!out || *count > families()) *count = families();
    for (uint32_t i = 0; out && i < *count; i++) {
        real_GetPhysicalDeviceQueueFamilyProperties2(gpu, &(uint32_t){1}, &out[i]);
        if (i == 0) out[i].queueFamilyProperties.queueCount = number("queues", 1);
        if (i == 1) out[i].queueFamilyProperties.queueFlags = VK_QUEUE_TRANSFER_BIT;
    }
}
REAL(CreateDevice);
static VkResult CreateDevice(VkPhysicalDevice gpu, const VkDeviceCreateInfo *info, const VkAllocationCallbacks *callbacks, VkDevice *out) {
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo real = *info;
    real.queueCreateInfoCount = 1, real.pQueueCreateInfos = &queue;
    LOCKED(devices++; lost = false);
    return real_CreateDevice(gpu, &real, callbacks, out);
}
REAL(GetDeviceQueue);
REAL(GetDeviceQueue2);
static void GetDeviceQueue(VkDevice device, uint32_t family, uint32_t index, VkQueue *out) {
    static struct { VkDevice device; Queue queues[2]; } table[4096];
    VkQueue real;
    ((PFN_vkGetDeviceQueue)real_GetDeviceProcAddr(device, "vkGetDeviceQueue"))(device, 0, 0, &real);
    LOCKED({
        size_t slot = 0;
        while (table[slot].device && table[slot].device != device) slot++;
        Queue *queue = &table[slot].queues[family + index];
        if (!queue->real) set_loader_magic_value(queue);
        table[slot].device = device;
        queue->real = real, queue->device = device;
        *out = (VkQueue)queue;
    });
}
static void GetDeviceQueue2(VkDevice device, const VkDeviceQueueInfo2 *info, VkQueue *out) {
    GetDeviceQueue(device, info->queueFamilyIndex, info->queueIndex, out);
}
REAL(CreateCommandPool);
static VkResult CreateCommandPool(VkDevice device, const VkCommandPoolCreateInfo *info, const VkAllocationCallbacks *callbacks, VkCommandPool *out) {
    VkCommandPoolCreateInfo real = *info;
    real.queueFamilyIndex = 0;
    return real_CreateCommandPool(device, &real, callbacks, out);
}

REAL(QueueWaitIdle);
static VkResult QueueWaitIdle(VkQueue queue) {
    pthread_mutex_lock(&queue_lock);
    VkResult result = real_QueueWaitIdle(unwrap(queue));
    pthread_mutex_unlock(&queue_lock);
    return lost ? VK_ERROR_DEVICE_LOST : result;
}
REAL(DeviceWaitIdle);
static VkResult DeviceWaitIdle(VkDevice device) {
    return lost ? VK_ERROR_DEVICE_LOST : real_DeviceWaitIdle(device);
}
static bool drains(VkQueue queue) {
#define DIRECT(name) ((PFN_vk##name)real_GetDeviceProcAddr(device, "vk" #name))
    VkDevice device = ((Queue *)queue)->device;
    VkFence fence;
    DIRECT(CreateFence)(device, &(VkFenceCreateInfo){VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}, NULL, &fence);
    pthread_mutex_lock(&queue_lock);
    DIRECT(QueueSubmit)(unwrap(queue), 0, NULL, fence);
    pthread_mutex_unlock(&queue_lock);
    return DIRECT(WaitForFences)(device, 1, &fence, VK_TRUE, 500000000) == VK_SUCCESS;
}
// Counts a submission, and spends `walk` microseconds on each imported page, as RADV does.
// A loss waits for one at which earlier work has drained, so that freeing is safe.
static bool survives(VkQueue queue) {
    static bool due;
    usleep(number("walk", 0) * (used[IMPORTED] / 4096));
    LOCKED(due |= ++submits == number("lose_at", 0));
    if (due && drains(queue)) due = false, lost = true, losses++;
    return !lost;
}
REAL(QueueSubmit);
static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *infos, VkFence fence) {
    if (!survives(queue)) return VK_ERROR_DEVICE_LOST;
    for (uint32_t i = 0; i < count; i++)
        for (uint32_t j = 0; j < infos[i].commandBufferCount; j++) LOCKED(add(&executed, tally(infos[i].pCommandBuffers[j])));
    pthread_mutex_lock(&queue_lock);
    VkResult result = real_QueueSubmit(unwrap(queue), count, infos, fence);
    pthread_mutex_unlock(&queue_lock);
    return result;
}
REAL(QueueSubmit2);
static VkResult QueueSubmit2(VkQueue queue, uint32_t count, const VkSubmitInfo2 *infos, VkFence fence) {
    if (!survives(queue)) return VK_ERROR_DEVICE_LOST;
    for (uint32_t i = 0; i < count; i++)
        for (uint32_t j = 0; j < infos[i].commandBufferInfoCount; j++)
            LOCKED(add(&executed, tally(infos[i].pCommandBufferInfos[j].commandBuffer)));
    pthread_mutex_lock(&queue_lock);
    VkResult result = real_QueueSubmit2(unwrap(queue), count, infos, fence);
    pthread_mutex_unlock(&queue_lock);
    return result;
}
// Labels are dropped: lavapipe must not be handed a wrapped queue.
REAL(SetDebugUtilsObjectNameEXT);
static VkResult SetDebugUtilsObjectNameEXT(VkDevice device, const VkDebugUtilsObjectNameInfoEXT *info) { return VK_SUCCESS; }
REAL(QueueInsertDebugUtilsLabelEXT);
static void QueueInsertDebugUtilsLabelEXT(VkQueue queue, const VkDebugUtilsLabelEXT *label) {}
REAL(QueueBeginDebugUtilsLabelEXT);
static void QueueBeginDebugUtilsLabelEXT(VkQueue queue, const VkDebugUtilsLabelEXT *label) {}
REAL(QueueEndDebugUtilsLabelEXT);
static void QueueEndDebugUtilsLabelEXT(VkQueue queue) {}

// Waits go in slices, so that a loss on another thread ends them.
#define SLICE 50000000ull
#define WAIT(call)                                                        \
    for (;; timeout -= SLICE) {                                           \
        if (lost) return VK_ERROR_DEVICE_LOST;                            \
        uint64_t slice = timeout < SLICE ? timeout : SLICE;               \
        VkResult result = call;                                           \
        if (result != VK_TIMEOUT || timeout <= SLICE) return result;      \
    }
REAL(WaitForFences);
static VkResult WaitForFences(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all, uint64_t timeout) {
    WAIT(real_WaitForFences(device, count, fences, all, slice))
}
REAL(WaitSemaphores);
static VkResult WaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo *info, uint64_t timeout) {
    WAIT(real_WaitSemaphores(device, info, slice))
}
REAL(GetFenceStatus);
static VkResult GetFenceStatus(VkDevice device, VkFence fence) {
    return lost ? VK_ERROR_DEVICE_LOST : real_GetFenceStatus(device, fence);
}
REAL(GetSemaphoreCounterValue);
static VkResult GetSemaphoreCounterValue(VkDevice device, VkSemaphore semaphore, uint64_t *value) {
    return lost ? VK_ERROR_DEVICE_LOST : real_GetSemaphoreCounterValue(device, semaphore, value);
}

// ---- entry points

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *function);

static PFN_vkVoidFunction intercept(const char *function, PFN_vkVoidFunction real) {
#define HOOK(name) {"vk" #name, (PFN_vkVoidFunction)name, (PFN_vkVoidFunction *)&real_##name}
    static const struct { const char *name; PFN_vkVoidFunction ours, *real; } hooks[] = {
        HOOK(GetDeviceProcAddr), HOOK(GetPhysicalDeviceProperties), HOOK(GetPhysicalDeviceProperties2),
        HOOK(EnumerateDeviceExtensionProperties), HOOK(GetPhysicalDeviceMemoryProperties),
        HOOK(GetPhysicalDeviceMemoryProperties2), HOOK(GetBufferMemoryRequirements), HOOK(GetBufferMemoryRequirements2),
        HOOK(GetDeviceBufferMemoryRequirements), HOOK(GetMemoryHostPointerPropertiesEXT), HOOK(AllocateMemory),
        HOOK(FreeMemory), HOOK(MapMemory), HOOK(BeginCommandBuffer), HOOK(CmdDispatch), HOOK(CmdDispatchIndirect),
        HOOK(CmdPipelineBarrier), HOOK(CmdPipelineBarrier2), HOOK(CmdCopyBuffer), HOOK(CmdCopyBuffer2),
        HOOK(CmdExecuteCommands), HOOK(CreateComputePipelines), HOOK(GetPhysicalDeviceQueueFamilyProperties),
        HOOK(GetPhysicalDeviceQueueFamilyProperties2), HOOK(CreateDevice), HOOK(GetDeviceQueue), HOOK(GetDeviceQueue2),
        HOOK(CreateCommandPool), HOOK(QueueWaitIdle), HOOK(QueueSubmit), HOOK(QueueSubmit2),
        HOOK(QueueBeginDebugUtilsLabelEXT), HOOK(QueueEndDebugUtilsLabelEXT), HOOK(WaitForFences), HOOK(WaitSemaphores),
        HOOK(GetFenceStatus), HOOK(GetSemaphoreCounterValue), HOOK(DeviceWaitIdle), HOOK(GetPhysicalDeviceFeatures2),
        HOOK(SetDebugUtilsObjectNameEXT), HOOK(QueueInsertDebugUtilsLabelEXT), HOOK(CreateShaderModule),
    };
    for (size_t i = 0; real && i < sizeof hooks / sizeof *hooks; i++) {
        size_t length = strlen(hooks[i].name);
        if (strncmp(function, hooks[i].name, length) || (function[length] && strcmp(function + length, "KHR"))) continue;
        *hooks[i].real = real;
        return hooks[i].ours;
    }
    return real;
}
static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *function) {
    return intercept(function, real_GetDeviceProcAddr(device, function));
}
PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *function) {
    return intercept(function, ((PFN_vkGetInstanceProcAddr)dlsym(lavapipe, __func__))(instance, function));
}
PFN_vkVoidFunction vk_icdGetPhysicalDeviceProcAddr(VkInstance instance, const char *function) {
    return intercept(function, ((PFN_vkGetInstanceProcAddr)dlsym(lavapipe, __func__))(instance, function));
}
VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    if (*version > 6) *version = 6;  // from 7 on the loader would look these three up through lavapipe
    return ((PFN_vk_icdNegotiateLoaderICDInterfaceVersion)dlsym(lavapipe, __func__))(version);
}
