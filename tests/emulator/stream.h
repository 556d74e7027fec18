// What the stand-in libraries share.
#pragma once

#include <cstdlib>
#include <functional>
#include <string>

#define API extern "C" int

namespace emulator {

// Work is done as late as it may be: when the host waits for it. So a missing wait shows. It fails by returning false.
struct Stream;
int enqueue(Stream* stream, std::function<bool()> work);

// Whether these bytes lie in one allocation on the device.
bool on_device(const void* start, size_t bytes);

inline std::string setting(const char* name, const char* otherwise) {
    const char* value = getenv((std::string("EMULATOR_") + name).c_str());
    return value ? value : otherwise;
}

}  // namespace emulator
