// Calls a library's kernels for another process: see test_arm64.py. A request is a header, the places of the pointers,
// and a block of memory that starts with the call's struct. The reply is the status and that memory.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <vector>

struct Header {
  char kernel[32];
  std::int64_t element_bytes, pointers, words;
};

static bool receive(std::vector<std::int64_t>& words) { return std::fread(words.data(), 8, words.size(), stdin) == words.size(); }

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  for (Header header; std::fread(&header, sizeof header, 1, stdin);) {
    std::vector<std::int64_t> pointers(header.pointers), memory(header.words);
    if (!receive(pointers) || !receive(memory)) return 1;
    for (std::int64_t place : pointers) memory[place] += reinterpret_cast<std::int64_t>(memory.data());
    const auto kernel = reinterpret_cast<int (*)(void*, int)>(dlsym(library, header.kernel));
    const std::int64_t status = kernel(memory.data(), header.element_bytes);
    std::fwrite(&status, 8, 1, stdout), std::fwrite(memory.data(), 8, memory.size(), stdout), std::fflush(stdout);
  }
}
