// Unloads a plug-in while one of its threads is inside getaddrinfo, and then lets that return.
#include <dlfcn.h>
#include <netdb.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <string>
#include <thread>

namespace {

std::atomic<long> looking_up = 0;
std::atomic<bool> unloaded = false;

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
extern "C" int getaddrinfo(const char* name, const char* /*service*/, const addrinfo* hints, addrinfo** /*found*/) {
  if (name && std::string(name) == "localhost" && hints && (hints->ai_flags & AI_NUMERICHOST) == 0) {
    looking_up = ::syscall(SYS_gettid);
    looking_up.notify_all();
    unloaded.wait(false);
  }
  return EAI_NONAME;
}

int main() {
  void* const plugin = ::dlopen("./plugin.so", RTLD_NOW);
  if (!plugin) return 1;
  // On a thread that ends, since glibc keeps a library that a living thread has a destructor in.
  std::thread(reinterpret_cast<void (*)(void (*)())>(::dlsym(plugin, "give_up_a_connect")), [] {
    looking_up.wait(0);
  }).join();
  ::dlclose(plugin);
  unloaded = true;
  unloaded.notify_all();
  while (std::filesystem::exists("/proc/self/task/" + std::to_string(looking_up))) std::this_thread::yield();
}
