// Stands in for libnvrtc.so. It compiles the source that it is given for the host, into a library that the stand-in
// driver loads. HEADERS and BUILT are the folders of this file and of its own library.

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "stream.h"
#include "traffic.h"

namespace {

constexpr int COMPILATION_FAILED = 6;

struct Program {
    std::string source, library, log;
};

}  // namespace

API nvrtcVersion(int* major, int* minor) {
    const int version = stoi(emulator::setting("NVRTC", emulator::setting("DRIVER", "13000").c_str()));
    return *major = version / 1000, *minor = version % 1000 / 10, 0;
}

API nvrtcCreateProgram(Program** out, const char* source, const char*, int, const char**, const char**) {
    return *out = new Program{source, "", ""}, 0;
}

API nvrtcCompileProgram(Program* program, int, const char**) {
    // A test plants a bug by setting EMULATOR_RIGHT to a piece of the source, and EMULATOR_WRONG to its replacement.
    if (const std::string right = emulator::setting("RIGHT", ""); !right.empty()) {
        const size_t at = program->source.find(right);
        if (at == std::string::npos) return program->log = "there is no place for the bug", COMPILATION_FAILED;
        program->source.replace(at, right.size(), emulator::setting("WRONG", ""));
    }
    // For counting, the thread sanitizer's hooks report each load and store to `traffic.cpp`.
    const std::string flags = emulator::counts_traffic()
                                  ? "-O2 -DCOUNTING -fsanitize=thread --param=tsan-instrument-func-entry-exit=0"
                                  : "-O1 -fsanitize=alignment -fsanitize-undefined-trap-on-error";
    const std::string stem = BUILT "/kernels-" + std::to_string(std::hash<std::string>{}(flags + program->source));
    program->library = stem + ".so";

    const int lock = open((stem + ".lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0666);
    flock(lock, LOCK_EX);
    bool built = std::filesystem::exists(program->library);
    if (!built) {
        std::ofstream(stem + ".cpp") << program->source;
        const std::string command =
            "cd '" BUILT "' && { c++ -std=c++20 -c -fPIC -fno-strict-aliasing " + flags + " -include '" HEADERS "/device.h' '" + stem +
            ".cpp' -o '" + stem + ".o' && c++ -shared -Wl,-Bsymbolic '" + stem + ".o' -L. -lcuda -o '" + stem + ".partial'; } 2>'" +
            stem + ".log'";
        built = system(command.c_str()) == 0 && rename((stem + ".partial").c_str(), program->library.c_str()) == 0;
        program->log = (std::ostringstream() << std::ifstream(stem + ".log").rdbuf()).str();
    }
    close(lock);
    return built ? 0 : COMPILATION_FAILED;
}

API nvrtcGetCUBINSize(Program* program, size_t* bytes) { return *bytes = program->library.size() + 1, 0; }
API nvrtcGetCUBIN(Program* program, char* out) { return strcpy(out, program->library.c_str()), 0; }
API nvrtcGetProgramLogSize(Program* program, size_t* bytes) { return *bytes = program->log.size() + 1, 0; }
API nvrtcGetProgramLog(Program* program, char* out) { return strcpy(out, program->log.c_str()), 0; }
API nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
