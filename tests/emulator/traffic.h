// Counts the bytes that each launch moves to and from the device's memory, and appends them to the file EMULATOR_TRAFFIC.
//
// Within a launch, a 32-byte sector counts when it is first read and when it is first written, as if the L2 cache held all
// that is used again. Loads that say they will not be needed again, as those of weights do, count every time. Nothing is
// taken to stay in the cache between launches. The tensor cores' arithmetic is left out, so results mean nothing.
#pragma once

#include <cstddef>

namespace emulator {

bool counts_traffic();
void track(const char* start, size_t bytes);
void forget(const char* start);
void count_bytes(size_t bytes);
void count_access(const void* address, size_t bytes, bool is_write);
void end_launch(const char* name);

}  // namespace emulator
