#pragma once

#include <cerrno>
#include <optional>

#include <sys/file.h>

#include "tpkit/io/files.hpp"

namespace tpkit {

/// Claims a folder for one job, so that two jobs never mix their files in it. One rank holds the
/// lock for as long as the job may write. The system releases it when the process ends, also by a
/// kill, so a lock is never stale.
class FolderLock {
 public:
  /// Locks `folder`, and creates it if need be. Throws a FileError if another job holds its lock.
  explicit FolderLock(const Path& folder) : path_(folder / ".tpkit.lock") {
    create_folder(folder);
    // The last holder may remove the file between our opening and locking it.
    do {
      // A network file system shares locks between hosts only on files that are open for writing.
      const int file = file_.emplace(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)).get();
      if (file < 0) detail::fail_with_errno(path_, "create it");
      held_ = flock(file, LOCK_EX | LOCK_NB) == 0;
      if (!held_ && errno == EWOULDBLOCK) {
        detail::fail_in(folder.native(),
                        "another job is saving to this folder; stop it, or choose another folder");
      }
    } while (held_ && !is_still_named());
  }

  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() { unlink(path_.c_str()); }

  /// Whether the folder is locked. False on a file system without locks, where nothing keeps
  /// another job out.
  bool held() const { return held_; }

 private:
  bool is_still_named() const {
    struct stat opened{};
    struct stat named{};
    return file_ && fstat(file_->get(), &opened) == 0 && stat(path_.c_str(), &named) == 0 &&
           opened.st_ino == named.st_ino;
  }

  Path path_;
  std::optional<detail::Descriptor> file_;
  bool held_ = false;
};

}  // namespace tpkit
