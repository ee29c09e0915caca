#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "tpkit/core/range.hpp"

namespace tpkit::detail {

/// Zeroed memory that the processes of a host share, through a file in /dev/shm. It needs no
/// MPI. MPI_Win_allocate_shared has no deadline, hangs or raises SIGBUS when /dev/shm is nearly
/// full, and can only be freed by all ranks at once. Here no step waits for another process, and a
/// step that fails just returns an error.
class SharedMemory {
 public:
  explicit SharedMemory(Index bytes) : bytes_(bytes) {}
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory() {
    close_file();
    if (data_ != nullptr) munmap(data_, to_size(bytes_));
  }

  /// Creates the file, and returns the number by which others `open` it; zero on failure.
  Index create() {
    Index number = 0;
    if (getentropy(&number, sizeof number) != 0 || number == 0) return 0;
    file_ =
        ::open(path_of(number).c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file_ < 0) return 0;
    created_ = path_of(number);
    // Leave room: others' files in /dev/shm grow with use, and MPI dies if its own cannot.
    struct statvfs space{};
    const bool has_room =
        fstatvfs(file_, &space) == 0 && to_size(bytes_) <= space.f_bavail * space.f_frsize / 8;
    return has_room && ftruncate(file_, bytes_) == 0 ? number : 0;
  }

  void open(Index number) { file_ = ::open(path_of(number).c_str(), O_RDWR | O_CLOEXEC); }

  /// Maps the file, and reserves the pages of `own`, so that using them cannot fail later.
  bool map(Range own) {
    struct stat file{};
    if (fstat(file_, &file) != 0 || file.st_uid != geteuid() || file.st_size != bytes_ ||
        posix_fallocate(file_, own.start, own.size()) != 0)
      return false;
    void* data = mmap(nullptr, to_size(bytes_), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
    if (data != MAP_FAILED) data_ = static_cast<std::byte*>(data);
    return data_ != nullptr;
  }

  /// Closes and removes the file, once all ranks have mapped it. The memory then has no name, and
  /// is freed when the last process unmaps it.
  void close_file() {
    if (file_ >= 0) close(std::exchange(file_, -1));
    if (!created_.empty()) unlink(std::exchange(created_, {}).c_str());
  }

  std::byte* data() const { return data_; }

 private:
  static std::string path_of(Index number) {
    return "/dev/shm/tpkit-" + std::to_string(static_cast<std::uint64_t>(number));
  }

  Index bytes_;
  int file_ = -1;
  std::string created_;
  std::byte* data_ = nullptr;
};

}  // namespace tpkit::detail
