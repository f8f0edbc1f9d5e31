// NCCL. Every collective is made of messages between pairs of ranks, and a message is a file in NULL_GPU_MAIL.
// A rank sends when the collective is queued, and receives only when its stream is waited for. So code that
// reads a result without waiting gets wrong values, as it would on a GPU.

// nccl.h includes these, and they need headers that only CUDA's compiler has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__

#include <fcntl.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "null.h"

using std::string;

struct ncclComm {
  string name;
  int rank, size;
  int roll;                       // A file in which each living rank holds a lock on its own byte.
  std::map<string, long> counts;  // Of the messages so far, for each peer and direction.
  std::atomic<bool> has_lost_peer{false};
};

namespace {

using Arrival = std::function<void(const std::vector<string>&)>;

string mail(const string& name) { return string(getenv("NULL_GPU_MAIL")) + "/" + name; }

size_t width(ncclDataType_t type) {
  switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclFloat16: case ncclBfloat16: return 2;
    default: return 1;
  }
}

string next_message(ncclComm* comm, const string& direction, int from, int to) {
  string link = comm->name + "." + std::to_string(from) + "." + std::to_string(to);
  return mail(link + "." + std::to_string(comm->counts[direction + link]++));
}

bool moves_data() { return null::computes() && !null::stall(); }

void send(ncclComm* comm, int to, const void* data, size_t bytes) {
  if (!moves_data()) return;
  string path = next_message(comm, "sent", comm->rank, to);
  std::ofstream(path + ".new", std::ios::binary).write(static_cast<const char*>(data), bytes);
  rename((path + ".new").c_str(), path.c_str());
}

bool is_dead(ncclComm* comm, int rank) {
  char has_joined = 0;
  struct flock lock = {F_WRLCK, SEEK_SET, rank, 1};
  return rank != comm->rank && pread(comm->roll, &has_joined, 1, rank) == 1 && has_joined &&
         fcntl(comm->roll, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

void receive(ncclComm* comm, const std::vector<int>& senders, size_t bytes, void* stream, Arrival arrive) {
  if (!moves_data()) return;
  std::vector<string> paths;
  for (int from : senders) paths.push_back(next_message(comm, "received", from, comm->rank));
  null::enqueue(stream, [=] {
    for (size_t i = 0; i < paths.size(); i++) {
      bool is_gone = is_dead(comm, senders[i]);  // Asked first: a rank may send and then exit.
      if (access(paths[i].c_str(), F_OK) == 0) continue;
      if (is_gone) comm->has_lost_peer = true;
      return false;
    }
    std::vector<string> messages;
    for (const string& path : paths) {
      if (std::filesystem::file_size(path) != bytes) {
        fprintf(stderr, "The ranks disagree on the size of %s.\n", path.c_str());
        abort();
      }
      std::ifstream(path, std::ios::binary).read(messages.emplace_back(bytes, 0).data(), bytes);
      unlink(path.c_str());
    }
    arrive(messages);
    return true;
  });
}

Arrival joined_in(void* output) {
  return [=](const std::vector<string>& messages) {
    char* next = static_cast<char*>(output);
    for (const string& message : messages) next = std::copy(message.begin(), message.end(), next);
  };
}

struct BFloat16 {
  uint16_t bits;
  explicit BFloat16(float value) {
    uint32_t all;
    memcpy(&all, &value, 4);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;  // To the nearest, ties to even.
  }
  explicit operator float() const {
    uint32_t all = bits << 16;
    float value;
    memcpy(&value, &all, 4);
    return value;
  }
};

template <class Stored, class Exact = Stored>
void reduce(const std::vector<string>& messages, ncclRedOp_t op, void* output) {
  for (size_t i = 0; i < messages[0].size() / sizeof(Stored); i++) {
    auto value_of = [&](size_t rank) { return Exact(reinterpret_cast<const Stored*>(messages[rank].data())[i]); };
    Exact total = value_of(0);
    for (size_t rank = 1; rank < messages.size(); rank++) {
      Exact value = value_of(rank);
      if (op == ncclMax || op == ncclMin)
        total = op == ncclMax ? std::max(total, value) : std::min(total, value);
      else
        total = op == ncclProd ? total * value : total + value;
    }
    static_cast<Stored*>(output)[i] = Stored(op == ncclAvg ? total / Exact(messages.size()) : total);
  }
}

Arrival reduced_in(void* output, ncclDataType_t type, ncclRedOp_t op) {
  return [=](const std::vector<string>& messages) {
    switch (type) {
      case ncclBfloat16: return reduce<BFloat16, float>(messages, op, output);
      case ncclFloat32: return reduce<float>(messages, op, output);
      case ncclFloat64: return reduce<double>(messages, op, output);
      case ncclInt32: return reduce<int32_t>(messages, op, output);
      case ncclInt64: return reduce<int64_t>(messages, op, output);
      case ncclUint8: return reduce<uint8_t>(messages, op, output);
      default: abort();
    }
  };
}

void note(const char* kind, ncclComm* comm, void* stream, size_t bytes, int peer = -1) {
  null::trace("nccl %ld %s %s %d %d %zu %d", (long)stream, kind, comm->name.c_str(), comm->rank, comm->size, bytes,
              peer);
}

// Each rank sends `bytes` to every rank: the same bytes, or with `scatters` a part of its own to each.
ncclResult_t all_to_all(const char* kind, ncclComm* comm, void* stream, const void* input, size_t bytes,
                        bool scatters, Arrival arrive) {
  note(kind, comm, stream, bytes);
  null::finish(stream);  // Its input may be the output of the one before.
  std::vector<int> everyone;
  for (int rank = 0; rank < comm->size; rank++) {
    send(comm, rank, static_cast<const char*>(input) + (scatters ? rank * bytes : 0), bytes);
    everyone.push_back(rank);
  }
  receive(comm, everyone, bytes, stream, arrive);
  return ncclSuccess;
}

ncclComm* join(const string& name, int rank, int size) {
  null::trace("join %s %d", name.c_str(), size);
  int roll = open(mail(name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  struct flock lock = {F_WRLCK, SEEK_SET, rank, 1};
  if (fcntl(roll, F_SETLK, &lock) || pwrite(roll, "x", 1, rank) != 1) abort();
  return new ncclComm{name, rank, size, roll};
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d-%ld", getpid(), null::new_handle());
  return ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = join(id.internal, rank, size);
  return ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  struct Wish { int color, key, rank; } mine = {color, key, parent->rank};
  std::vector<Wish> wishes(parent->size, mine);
  all_to_all("split", parent, nullptr, &mine, sizeof mine, false, joined_in(wishes.data()));
  cudaStreamSynchronize(nullptr);
  int rank = 0, size = 0;
  for (Wish wish : wishes) {
    size += wish.color == color;
    rank += wish.color == color && std::tie(wish.key, wish.rank) < std::tie(key, mine.rank);
  }
  string name = parent->name + "-" + std::to_string(parent->counts["splits"]++) + "-" + std::to_string(color);
  *comm = color == NCCL_SPLIT_NOCOLOR ? nullptr : join(name, rank, size);
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->has_lost_peer || null::stall() == null::peer_dead ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t) { return "remote process exited or there was a network error"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGroupStart() {
  null::trace("group_start");
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  null::trace("group_end");
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return all_to_all("all_reduce", comm, stream, input, count * width(type), false, reduced_in(output, type, op));
}
ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return all_to_all("reduce_scatter", comm, stream, input, count * width(type), true, reduced_in(output, type, op));
}
ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return all_to_all("all_gather", comm, stream, input, count * width(type), false, joined_in(output));
}
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return all_to_all("all_to_all", comm, stream, input, count * width(type), true, joined_in(output));
}
ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  note("broadcast", comm, stream, count * width(type));
  null::finish(stream);
  for (int rank = 0; comm->rank == root && rank < comm->size; rank++) send(comm, rank, input, count * width(type));
  receive(comm, {root}, count * width(type), stream, joined_in(output));
  return ncclSuccess;
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int to, ncclComm_t comm,
                      cudaStream_t stream) {
  note("send", comm, stream, count * width(type), to);
  send(comm, to, input, count * width(type));
  return ncclSuccess;
}
ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int from, ncclComm_t comm,
                      cudaStream_t stream) {
  note("receive", comm, stream, count * width(type), from);
  receive(comm, {from}, count * width(type), stream, joined_in(output));
  return ncclSuccess;
}

}  // extern "C"
