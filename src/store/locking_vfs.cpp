#include "store/locking_vfs.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <vector>

namespace kw {

namespace {

struct Bytes {
  off_t start;
  off_t count = 1;
};

// In the database.
constexpr Bytes kPending{0x40000000};
constexpr Bytes kReserved{kPending.start + 1};
constexpr Bytes kShared{kPending.start + 2, 510};
constexpr Bytes kPendingAndReserved{kPending.start, 2};
constexpr Bytes kEveryLock{kPending.start, 512};
// In the log's index.
constexpr off_t kFirstIndexLock = 120;
constexpr Bytes kIndexInUse{kFirstIndexLock + SQLITE_SHM_NLOCK};

/// A descriptor to hold locks by. Results are SQLite's codes.
class Lockable {
 public:
  explicit Lockable(int descriptor) : descriptor_(descriptor) {}
  Lockable(const Lockable&) = delete;
  Lockable& operator=(const Lockable&) = delete;
  ~Lockable() {
    // Closing would not be enough while a forked child has the descriptor too.
    set(F_UNLCK, {0, 0});
    close(descriptor_);
  }

  int descriptor() const { return descriptor_; }

  int set(short type, Bytes bytes) const {
    // A forked child shares its parent's locks, and must neither use nor release them.
    if (getpid() != process_) return SQLITE_IOERR_LOCK;
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = bytes.start, .l_len = bytes.count};
    if (fcntl(descriptor_, F_OFD_SETLK, &range) == 0) return SQLITE_OK;
    return errno == EAGAIN || errno == EACCES || errno == EINTR ? SQLITE_BUSY : SQLITE_IOERR_LOCK;
  }

  /// The lock that another holds, or F_UNLCK. A failure counts as F_WRLCK, on which nobody acts.
  short held_by_another(Bytes bytes) const {
    struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = bytes.start, .l_len = bytes.count};
    fcntl(descriptor_, F_OFD_GETLK, &range);
    return range.l_type;
  }

 private:
  int descriptor_;
  pid_t process_ = getpid();
};

/// The methods of one open database: the system's for reading and writing, and ours for locks and the log's index.
struct Connection : sqlite3_io_methods {
  const sqlite3_io_methods* system;
  std::string index_path;
  Lockable database;
  int level = SQLITE_LOCK_NONE;
  std::unique_ptr<Lockable> index;
  std::vector<std::span<char>> regions;
};

Connection& connection_of(sqlite3_file* file) {
  return const_cast<Connection&>(static_cast<const Connection&>(*file->pMethods));
}

int lock(sqlite3_file* file, int level) {
  Connection& connection = connection_of(file);
  const Lockable& database = connection.database;
  if (connection.level >= level) return SQLITE_OK;
  int status = SQLITE_OK;
  if (level == SQLITE_LOCK_RESERVED) {
    status = database.set(F_WRLCK, kReserved);
  } else if (level == SQLITE_LOCK_SHARED) {
    // A writer that waits for readers to leave holds the pending byte, which keeps new ones out.
    status = database.set(F_RDLCK, kPending);
    if (status == SQLITE_OK) status = database.set(F_RDLCK, kShared);
    database.set(F_UNLCK, kPending);
  } else {
    status = database.set(F_WRLCK, kPending);
    if (status != SQLITE_OK) return status;
    connection.level = SQLITE_LOCK_PENDING;
    status = database.set(F_WRLCK, kShared);
  }
  if (status == SQLITE_OK) connection.level = level;
  return status;
}

int unlock(sqlite3_file* file, int level) {
  Connection& connection = connection_of(file);
  if (connection.level <= level) return SQLITE_OK;
  connection.level = level;
  if (level == SQLITE_LOCK_NONE) return connection.database.set(F_UNLCK, kEveryLock);
  const int status = connection.database.set(F_RDLCK, kShared);
  return status == SQLITE_OK ? connection.database.set(F_UNLCK, kPendingAndReserved) : status;
}

int check_reserved(sqlite3_file* file, int* is_reserved) {
  const Connection& connection = connection_of(file);
  *is_reserved = connection.level > SQLITE_LOCK_SHARED || connection.database.held_by_another(kReserved) != F_UNLCK;
  return SQLITE_OK;
}

int open_index(Connection& connection) {
  struct stat database {};
  if (fstat(connection.database.descriptor(), &database) != 0) return SQLITE_IOERR_FSTAT;
  const mode_t mode = database.st_mode & ACCESSPERMS;
  const int descriptor = open(connection.index_path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, mode);
  if (descriptor < 0) return SQLITE_CANTOPEN;
  auto index = std::make_unique<Lockable>(descriptor);
  // Whoever may use the database must be able to use its index.
  fchmod(descriptor, mode);
  std::ignore = fchown(descriptor, database.st_uid, database.st_gid);

  // An index that nobody is using may be stale, so its first user empties it.
  const short others = index->held_by_another(kIndexInUse);
  int status = others == F_WRLCK ? SQLITE_BUSY : SQLITE_OK;
  if (others == F_UNLCK) {
    status = index->set(F_WRLCK, kIndexInUse);
    if (status == SQLITE_OK && ftruncate(descriptor, 0) != 0) status = SQLITE_IOERR_SHMOPEN;
  }
  if (status == SQLITE_OK) status = index->set(F_RDLCK, kIndexInUse);
  if (status == SQLITE_OK) connection.index = std::move(index);
  return status;
}

int map_index(sqlite3_file* file, int region, int region_bytes, int extends, void volatile** address) {
  Connection& connection = connection_of(file);
  *address = nullptr;
  if (const int status = connection.index ? SQLITE_OK : open_index(connection); status != SQLITE_OK) return status;
  const int descriptor = connection.index->descriptor();
  if (std::ssize(connection.regions) <= region) connection.regions.resize(region + 1);
  std::span<char>& mapped = connection.regions[region];
  const off_t start = off_t{region} * region_bytes;
  if (mapped.empty()) {
    if (lseek(descriptor, 0, SEEK_END) < start + region_bytes) {
      if (extends == 0) return SQLITE_OK;
      // Allocated now, since a full disk would later be a SIGBUS.
      if (posix_fallocate(descriptor, start, region_bytes) != 0) return SQLITE_IOERR_SHMSIZE;
    }
    const off_t lead = start % getpagesize();
    void* memory = mmap(nullptr, lead + region_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, start - lead);
    if (memory == MAP_FAILED) return SQLITE_IOERR_SHMMAP;
    mapped = {static_cast<char*>(memory), static_cast<size_t>(lead + region_bytes)};
  }
  *address = mapped.last(region_bytes).data();
  return SQLITE_OK;
}

int lock_index(sqlite3_file* file, int first, int count, int flags) {
  const Connection& connection = connection_of(file);
  if (!connection.index) return SQLITE_IOERR_SHMLOCK;
  const short type = (flags & SQLITE_SHM_UNLOCK) != 0 ? F_UNLCK : (flags & SQLITE_SHM_SHARED) != 0 ? F_RDLCK : F_WRLCK;
  return connection.index->set(type, {kFirstIndexLock + first, count});
}

int unmap_index(sqlite3_file* file, int deletes) {
  Connection& connection = connection_of(file);
  for (const std::span<char> region : connection.regions) {
    if (!region.empty()) munmap(region.data(), region.size());
  }
  connection.regions.clear();
  if (deletes != 0 && connection.index) unlink(connection.index_path.c_str());
  connection.index.reset();
  return SQLITE_OK;
}

int close_database(sqlite3_file* file) {
  const std::unique_ptr<Connection> connection(&connection_of(file));
  file->pMethods = connection->system;
  return file->pMethods->xClose(file);
}

template <bool shares_memory>
int open_file(sqlite3_vfs* /*ours*/, const char* path, sqlite3_file* file, int flags, int* granted) {
  sqlite3_vfs* system = sqlite3_vfs_find("unix");
  int opened_as = 0;
  const int status = system->xOpen(system, path, file, flags, &opened_as);
  if (granted != nullptr) *granted = opened_as;
  if (status != SQLITE_OK || (flags & SQLITE_OPEN_MAIN_DB) == 0 || path == nullptr) return status;
  const int descriptor = open(path, ((opened_as & SQLITE_OPEN_READONLY) != 0 ? O_RDONLY : O_RDWR) | O_CLOEXEC);
  if (descriptor < 0) return SQLITE_CANTOPEN;
  auto* connection = new Connection{*file->pMethods, file->pMethods, std::string(path) + "-shm", Lockable(descriptor)};
  connection->iVersion = shares_memory ? 2 : 1;
  connection->xClose = close_database;
  connection->xLock = lock;
  connection->xUnlock = unlock;
  connection->xCheckReservedLock = check_reserved;
  connection->xShmMap = map_index;
  connection->xShmLock = lock_index;
  connection->xShmBarrier = [](sqlite3_file* /*file*/) { std::atomic_thread_fence(std::memory_order_seq_cst); };
  connection->xShmUnmap = unmap_index;
  file->pMethods = connection;
  return SQLITE_OK;
}

template <bool shares_memory>
const char* registered(const char* name) {
  static sqlite3_vfs vfs = *sqlite3_vfs_find("unix");
  vfs.zName = name;
  vfs.xOpen = open_file<shares_memory>;
  sqlite3_vfs_register(&vfs, /*makeDflt=*/0);
  return name;
}

}  // namespace

const char* locking_vfs(bool shares_memory) {
  static const char* const local = registered<true>("kernelwright");
  static const char* const remote = registered<false>("kernelwright-remote");
  return shares_memory ? local : remote;
}

}  // namespace kw
