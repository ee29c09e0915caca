#pragma once

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tpkit/core/base.hpp"
#include "tpkit/core/error.hpp"

namespace tpkit {

/// The name of a file or folder. Strings convert to it.
using Path = std::filesystem::path;

namespace detail {

/// Throws a FileError that starts with the file's name. Text from the file is made printable.
[[noreturn, gnu::cold, gnu::noinline]] inline void fail_in_with(std::string_view file,
                                                                StreamedParts parts) {
  throw FileError(printable(concat(file, ": ", text_of(parts))));
}

template <class... Parts>
[[noreturn]] void fail_in(std::string_view file, const Parts&... parts) {
  fail_in_with(file, {Streamed(parts)...});
}

[[noreturn]] inline void fail_with_errno(const Path& path, std::string_view action) {
  const int error = errno;
  fail_in(path.native(), "cannot ", action, ": ", std::generic_category().message(error));
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

  /// `path` is for error messages.
  void write(Index offset, const void* data, Index size, const Path& path) const {
    for (Index done = 0; done < size;) {
      const ssize_t count = pwrite(number_, static_cast<const char*>(data) + done,
                                   to_size(size - done), offset + done);
      if (count < 0 && errno != EINTR) fail_with_errno(path, "write it");
      if (count > 0) done += count;
    }
  }

 private:
  int number_;
};

/// Also true of a broken link, which should be reported rather than passed over.
inline bool is_present(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

inline bool is_folder(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

/// The names of what `folder` holds, in order.
inline std::set<std::string> names_in(const Path& folder) {
  std::error_code error;
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder / ".", error))
    names.insert(entry.path().filename());
  if (error) fail_in(folder.native(), "cannot list it: ", error.message());
  return names;
}

/// The deleter of a mapped file. Its type identifies a tensor's owner as a mapping.
struct Unmap {
  std::size_t size;
  Path path;
  struct stat opened;  ///< The file's status when it was mapped.

  void operator()(void* start) const { munmap(start, size); }
};

inline bool is_mapping(const std::shared_ptr<const void>& owner) {
  return std::get_deleter<Unmap>(owner) != nullptr;
}

/// If `owner` is a mapped file, drops its pages from this process's resident memory. They are paged
/// in again when touched.
inline void release_pages(const std::shared_ptr<const void>& owner) {
  if (const Unmap* mapping = std::get_deleter<Unmap>(owner))
    madvise(const_cast<void*>(owner.get()), mapping->size, MADV_DONTNEED);
}

/// Throws a FileError if `owner` is a mapped file that has since been written to. Its mapping then
/// shows the new bytes, or faults. A file that was renamed over or removed does no harm.
inline void require_unchanged(const std::shared_ptr<const void>& owner) {
  const Unmap* mapping = std::get_deleter<Unmap>(owner);
  struct stat now{};
  if (mapping == nullptr || stat(mapping->path.c_str(), &now) != 0) return;
  const struct stat& then = mapping->opened;
  const auto content = [](const struct stat& of) {
    return std::tuple(of.st_size, of.st_mtim.tv_sec, of.st_mtim.tv_nsec);
  };
  if (now.st_dev == then.st_dev && now.st_ino == then.st_ino && content(now) != content(then))
    fail_in(mapping->path.native(), "it was changed while this job was reading it");
}

/// A whole file, mapped for reading. Pages are read when touched, and shared between ranks.
struct MappedFile {
  explicit MappedFile(const Path& path) {
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status{};
    if (file.get() < 0 || fstat(file.get(), &status) != 0) fail_with_errno(path, "open it");
    if (!S_ISREG(status.st_mode)) fail_in(path.native(), "not a regular file");
    const std::size_t size = to_size(status.st_size);
    if (size == 0) return;
    void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
    if (start == MAP_FAILED) fail_with_errno(path, "map it");
    owner = std::shared_ptr<void>(start, Unmap{size, absolute(path), status});
    bytes = {static_cast<const char*>(start), size};
  }

  void release_pages() const { detail::release_pages(owner); }

  std::shared_ptr<void> owner;
  std::string_view bytes;
};

/// The file that writing to `path` should change: the end of its symbolic links, which need not
/// exist yet.
inline Path link_target(const Path& path) {
  constexpr int most_links = 40;
  Path target = path;
  for (int links = 0; links <= most_links; ++links) {
    std::error_code no_link;
    const Path next = std::filesystem::read_symlink(target, no_link);
    if (no_link) return target;
    target = target.parent_path() / next;
  }
  fail_in(path.native(), "cannot write it: its symbolic links form a loop");
}

/// A file that appears whole at `commit`, or not at all. Until then an existing one stays as it is.
/// A symbolic link stays too, and its target is replaced.
class AtomicFile {
 public:
  explicit AtomicFile(Path path)
      : path_(std::move(path)),
        target_(link_target(path_)),
        temporary_(target_.parent_path() / concat(".tpkit-", std::random_device{}(), ".partial")),
        file_(create(path_, temporary_)) {}
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile() { unlink(temporary_.c_str()); }

  void write(Index offset, const void* data, Index size) { file_.write(offset, data, size, path_); }

  void commit() {
    // The old file's permissions are kept, where the file system has any.
    if (struct stat old{}; stat(path_.c_str(), &old) == 0) fchmod(file_.get(), old.st_mode & 0777);
    if (fsync(file_.get()) != 0) fail_with_errno(path_, "write it");
    // Gives an unnamed file its name. Where it has one already, this fails and does no harm.
    const std::string link = concat("/proc/self/fd/", file_.get());
    static_cast<void>(
        linkat(AT_FDCWD, link.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0);
    if (std::rename(temporary_.c_str(), target_.c_str()) != 0) fail_with_errno(path_, "write it");
    // So that the new name survives a power cut. Not every file system can promise that.
    fsync(Descriptor(open((target_.parent_path() / ".").c_str(), O_RDONLY | O_CLOEXEC)).get());
  }

 private:
  static int create(const Path& path, const Path& temporary) {
    if (struct stat status{}; stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
      fail_in(path.native(), "cannot write it: it exists and is not a regular file");
    }

#ifdef O_TMPFILE
    // A file with no name leaves nothing behind if the process is killed.
    if (access("/proc/self/fd", X_OK) == 0) {
      const int unnamed =
          open((temporary.parent_path() / ".").c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
      if (unnamed >= 0) return unnamed;
    }
#endif
    const int number = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (number < 0) fail_with_errno(path, "create it");
    return number;
  }

  Path path_;
  Path target_;
  Path temporary_;
  Descriptor file_;
};

/// Writes a file that appears whole or not at all.
inline void write_file(const Path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(0, bytes.data(), std::ssize(bytes));
  file.commit();
}

}  // namespace detail

/// Whether writing to `a` and to `b` would reach one file, which need not exist yet. False if
/// either path is empty.
inline bool same_place(const Path& a, const Path& b) {
  const auto place = [](const Path& path) {
    return weakly_canonical(absolute(detail::link_target(path)));
  };
  return !a.empty() && !b.empty() && place(a) == place(b);
}

/// Throws a FileError if `output` is the same existing file as one of `inputs`, under any name.
inline void refuse_to_overwrite(const Path& output, const std::vector<Path>& inputs) {
  for (const Path& input : inputs) {
    if (std::error_code missing; std::filesystem::equivalent(output, input, missing)) {
      detail::fail_in(output.native(), "the output would overwrite an input");
    }
  }
}

/// Makes `folder` and those above it, unless they exist. Throws a FileError.
inline void create_folder(const Path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) detail::fail_in(folder.native(), "cannot create the folder: ", error.message());
}

/// Throws a FileError now if a file could not be written at `path` later.
inline void require_writable(const Path& path) { const detail::AtomicFile trial(path); }

}  // namespace tpkit
