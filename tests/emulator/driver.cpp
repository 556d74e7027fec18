// Stands in for libcuda.so.

#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>

#include "stream.h"
#include "threads.h"
#include "traffic.h"

using Graph = std::vector<std::function<bool()>>;

struct emulator::Stream {
    std::deque<std::function<bool()>> work;
    size_t done = 0;
    std::optional<Graph> capture;
};

using namespace emulator;

namespace {

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
};

struct Event {
    Stream* stream;
    size_t after;
};

constexpr size_t PAGE = 4096;

std::recursive_mutex mutex;
// Each allocation's size, by its start address.
std::map<const char*, size_t> device_memory, pinned_memory;
std::map<const Kernel*, size_t> most_dynamic_bytes;
size_t used_bytes;
bool lost;
thread_local intptr_t context;
thread_local bool capturing;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

std::vector<size_t> gpu_bytes() {
    std::vector<size_t> all;
    std::istringstream sizes(setting("GPUS", "8192"));
    for (size_t mib; sizes >> mib;) all.push_back(mib << 20);
    return all;
}

// Whether the EMULATOR_CONTROL file holds `word`. A test writes to it to inject a failure into a running program.
bool told(const std::string& word) {
    std::string written;
    std::ifstream(setting("CONTROL", "")) >> written;
    return written == word;
}

bool within(const std::map<const char*, size_t>& allocations, const void* pointer, size_t bytes) {
    const char* start = static_cast<const char*>(pointer);
    const auto after = allocations.upper_bound(start);
    return after != allocations.begin() && start + bytes <= std::prev(after)->first + std::prev(after)->second;
}

int run_until(Stream* stream, size_t done) {
    if (capturing) return CAPTURE_UNSUPPORTED;
    for (lost |= told("lost"); stream->done < done && !lost; stream->done++) {
        lost = !stream->work.front()();
        stream->work.pop_front();
    }
    return lost ? LAUNCH_FAILED : SUCCESS;
}

}  // namespace

// Begins each call that needs a working context on this thread.
#define IN_CONTEXT                         \
    const std::lock_guard guard(mutex);    \
    if (!context) return INVALID_CONTEXT; \
    if (lost) return LAUNCH_FAILED;

int emulator::enqueue(Stream* stream, std::function<bool()> work) {
    IN_CONTEXT
    stream->capture ? stream->capture->push_back(work) : stream->work.push_back(work);
    return SUCCESS;
}

bool emulator::on_device(const void* start, size_t bytes) {
    const std::lock_guard guard(mutex);
    return within(device_memory, start, bytes);
}

API cuInit(unsigned) { return gpu_bytes().empty() ? NO_DEVICE : SUCCESS; }
API cuDriverGetVersion(int* version) { return *version = stoi(setting("DRIVER", "13000")), SUCCESS; }
API cuDeviceGetCount(int* count) { return *count = gpu_bytes().size(), SUCCESS; }
API cuDeviceGet(int* device, int index) { return *device = index, size_t(index) < gpu_bytes().size() ? SUCCESS : INVALID_DEVICE; }
API cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "Emulated GPU"), SUCCESS; }
API cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = gpu_bytes()[device], SUCCESS; }
API cuDevicePrimaryCtxRetain(intptr_t* out, int device) { return *out = device + 1, SUCCESS; }
API cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
API cuCtxSetCurrent(intptr_t chosen) { return context = chosen, SUCCESS; }

API cuDeviceGetAttribute(int* value, int attribute, int) {
    const int capability = stoi(setting("CAPABILITY", "90"));
    const std::map<int, int> known = {{16, stoi(setting("MULTIPROCESSORS", "132"))}, {75, capability / 10}, {76, capability % 10}};
    return known.contains(attribute) ? *value = known.at(attribute), SUCCESS : INVALID_VALUE;
}

API cuGetErrorString(int status, const char** text) {
    const std::map<int, const char*> known = {
        {OUT_OF_MEMORY, "out of memory"}, {NO_DEVICE, "no CUDA-capable device is detected"}, {LAUNCH_FAILED, "unspecified launch failure"}};
    return *text = known.contains(status) ? known.at(status) : "the emulator refused a call", SUCCESS;
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
    IN_CONTEXT
    return *total = gpu_bytes()[context - 1], *free = *total - used_bytes, SUCCESS;
}

// New memory is filled with NaN and ends at a guard page. Only the start of a large block is filled, so that the system
// need not back the rest.
API cuMemAlloc_v2(char** out, size_t bytes) {
    IN_CONTEXT
    if (bytes == 0) return INVALID_VALUE;
    if (capturing) return CAPTURE_UNSUPPORTED;
    if (used_bytes + bytes > gpu_bytes()[context - 1] || told("full")) return OUT_OF_MEMORY;
    const size_t length = round_up(bytes, PAGE);
    char* pages = static_cast<char*>(mmap(nullptr, length + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (pages == MAP_FAILED || mprotect(pages, length, PROT_READ | PROT_WRITE) != 0) return OUT_OF_MEMORY;
    memset(pages, 0xff, std::min<size_t>(length, 16 << 20));
    *out = pages + length - round_up(bytes, 256);
    device_memory[*out] = bytes, used_bytes += bytes;
    track(*out, bytes);
    return SUCCESS;
}

// This does not wait for queued work, so work that still uses the memory crashes and exposes the bug.
API cuMemFree_v2(char* start) {
    IN_CONTEXT
    const size_t bytes = device_memory.at(start);
    device_memory.erase(start), used_bytes -= bytes;
    forget(start);
    return munmap(start - reinterpret_cast<uintptr_t>(start) % PAGE, round_up(bytes, PAGE) + PAGE);
}

API cuMemHostAlloc(char** out, size_t bytes, unsigned) {
    IN_CONTEXT
    return *out = new char[bytes], pinned_memory[*out] = bytes, SUCCESS;
}

API cuMemFreeHost(char* start) {
    IN_CONTEXT
    return pinned_memory.erase(start), delete[] start, SUCCESS;
}

// Only pinned memory is accepted. A real driver also takes pageable memory, but slowly.
API cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    IN_CONTEXT
    if (!on_device(to, bytes) || !within(pinned_memory, from, bytes)) return INVALID_VALUE;
    return enqueue(stream, [=] { return memcpy(to, from, bytes), true; });
}

API cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    IN_CONTEXT
    if (!within(pinned_memory, to, bytes) || !on_device(from, bytes)) return INVALID_VALUE;
    return enqueue(stream, [=] { return memcpy(to, from, bytes), true; });
}

API cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    if (!on_device(to, bytes) || !on_device(from, bytes)) return INVALID_VALUE;
    return enqueue(stream, [=] { return memcpy(to, from, bytes), true; });
}

API cuStreamCreate(Stream** out, unsigned) {
    IN_CONTEXT
    return *out = new Stream, SUCCESS;
}

API cuStreamSynchronize(Stream* stream) {
    IN_CONTEXT
    return run_until(stream, stream->done + stream->work.size());
}

API cuStreamDestroy_v2(Stream* stream) { return delete stream, SUCCESS; }
API cuEventCreate(Event** out, unsigned) { return *out = new Event{}, SUCCESS; }
API cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }

API cuEventRecord(Event* event, Stream* stream) {
    IN_CONTEXT
    return *event = {stream, stream->done + stream->work.size()}, SUCCESS;
}

API cuEventSynchronize(Event* event) {
    IN_CONTEXT
    return event->stream ? run_until(event->stream, event->after) : SUCCESS;
}

// The image is the path of what the stand-in compiler built.
API cuModuleLoadData(void** module, const char* image) {
    IN_CONTEXT
    return (*module = dlopen(image, RTLD_NOW)) ? SUCCESS : INVALID_IMAGE;
}

API cuModuleUnload(void*) { return SUCCESS; }
API cuModuleGetFunction(void** kernel, void* module, const char* name) { return (*kernel = dlsym(module, name)) ? SUCCESS : NOT_FOUND; }

API cuFuncGetParamInfo(const Kernel* kernel, size_t index, size_t* offset, size_t* bytes) {
    return *offset = 0, *bytes = kernel->params_bytes, index == 0 ? SUCCESS : INVALID_VALUE;
}

API cuFuncSetAttribute(const Kernel* kernel, int attribute, int bytes) {
    IN_CONTEXT
    constexpr int MOST_DYNAMIC_SHARED = 8;
    if (attribute != MOST_DYNAMIC_SHARED || size_t(bytes) > MOST_DYNAMIC_BYTES) return INVALID_VALUE;
    return most_dynamic_bytes[kernel] = bytes, SUCCESS;
}

API cuLaunchKernel(const Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned dynamic_bytes, Stream* stream, const char* const* params, void**) {
    IN_CONTEXT
    const bool fits = x > 0 && y > 0 && z > 0 && y < 65536 && z < 65536 && threads > 0 && threads <= kernel->most_threads;
    const bool is_emulated = threads % 32 == 0 && threads_y == 1 && threads_z == 1;
    if (!fits || !is_emulated || dynamic_bytes > most_dynamic_bytes[kernel]) return INVALID_VALUE;
    const std::vector<char> own(params[0], params[0] + kernel->params_bytes);
    return enqueue(stream, [=] { return launch(*kernel, {x, y, z}, {threads, 1, 1}, dynamic_bytes, own.data()); });
}

API cuStreamBeginCapture_v2(Stream* stream, int) {
    IN_CONTEXT
    return stream->capture.emplace(), capturing = true, SUCCESS;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    IN_CONTEXT
    *graph = new Graph(std::move(stream->capture.value()));
    return stream->capture.reset(), capturing = false, SUCCESS;
}

API cuGraphInstantiateWithFlags(Graph** out, const Graph* graph, unsigned long long) {
    return told("full") ? OUT_OF_MEMORY : (*out = new Graph(*graph), SUCCESS);
}

API cuGraphLaunch(const Graph* graph, Stream* stream) {
    if (std::ofstream log{setting("REPLAYS", ""), std::ios::app}) log << graph->size() << '\n';
    if (setting("BROKEN", "") == "graphs") return SUCCESS;
    for (const auto& work : *graph) {
        if (const int status = enqueue(stream, work)) return status;
    }
    return SUCCESS;
}

API cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
API cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }
