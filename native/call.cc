// Python runs on the thread that launches the program, while the stream is idle. A worker with the stream
// waiting on a flag would let that thread run ahead, but any device-wide wait in the callback (freeing memory,
// loading a kernel) would then deadlock, and a failure could not stop the program.
#include "call.h"

#include <stdexcept>
#include <string>

#include "workers.h"

namespace shunter {
namespace {

// A result that no longer needs the GIL.
struct Upload {
  Bytes destination;
  Block large;
  std::string small;
};

nb::list Describe(const Buffers& buffers) {
  nb::list all;
  for (size_t i = 0; i < buffers.bytes.size(); ++i) {
    nb::list shape;
    for (int64_t size : buffers.shapes[i]) shape.append(size);
    all.append(nb::make_tuple(reinterpret_cast<uintptr_t>(buffers.bytes[i].data), nb::tuple(shape)));
  }
  return all;
}

std::vector<Upload> Collect(const Link& link, const nb::list& arrays, const Buffers& results) {
  if (arrays.size() != results.bytes.size()) throw std::logic_error("A callback gave the wrong number of results.");
  std::vector<Upload> uploads;
  for (size_t i = 0; i < arrays.size(); ++i) {
    nb::object array = arrays[i];
    if (array.is_none()) continue;
    Bytes source = BytesOf(array);
    Bytes destination = results.bytes[i];
    if (source.size != destination.size) throw std::logic_error("A callback gave a result of the wrong size.");
    if (source.size < kSmallBytes) {
      uploads.push_back({destination, nullptr, std::string(static_cast<char*>(source.data), source.size)});
    } else if (Block block = BlockOf(link.pool(), array)) {
      uploads.push_back({destination, block, {}});
    } else if (link.gpu() == nullptr) {
      nb::gil_scoped_release release;
      link.Copy(destination.data, source.data, source.size);
    } else {
      nb::gil_scoped_release release;
      block = link.pool().Take(source.size);
      Workers::Shared().Copy(block.get(), source.data, source.size);
      uploads.push_back({destination, block, {}});
    }
  }
  return uploads;
}

void Send(const Link& link, const std::vector<Upload>& uploads) {
  bool lends_memory = false;
  for (const Upload& upload : uploads) {
    const void* source = upload.large ? static_cast<const void*>(upload.large.get()) : upload.small.data();
    link.Copy(upload.destination.data, source, upload.destination.size);
    lends_memory |= upload.large != nullptr;
  }
  if (lends_memory) link.Wait();
}

}  // namespace

void Call(const Link& link, const Callback& callback, const Buffers& arguments, const Buffers& results,
          int device, int64_t run) {
  // On the CPU platform the buffers are always copied, so that an array which is kept stays good.
  const bool in_place = callback.on_device && link.gpu() != nullptr;
  Packing packing(arguments.bytes);
  Block block;
  if (!in_place) {
    block = link.pool().Take(packing.size);
    link.Pack(block.get(), packing, arguments.bytes);
    link.Wait();
  }

  std::vector<Upload> uploads;
  {
    Pass pass;
    if (!pass) {
      if (callback.has_peers) return;
      throw std::runtime_error("A host callback cannot run, because Python is exiting.");
    }
    nb::gil_scoped_acquire gil;
    try {
      nb::list values =
          in_place ? Describe(arguments) : Unpack(link.pool(), block, packing, arguments.shapes, callback.argument_dtypes);
      nb::object stream = in_place ? nb::int_(reinterpret_cast<uintptr_t>(link.stream())) : nb::object(nb::none());
      ResultAllocator allocator(link.pool(), in_place ? std::span<const Bytes>() : results.bytes);
      nb::object reply = callback.run(values, Describe(results), stream, device, run);
      if (nb::isinstance<nb::str>(reply)) throw std::runtime_error(nb::borrow<nb::str>(reply).c_str());
      uploads = Collect(link, nb::borrow<nb::list>(reply), results);
    } catch (const nb::python_error& error) {
      throw std::runtime_error(error.what());  // Lets go of the Python objects while the pass is held.
    }
  }
  Send(link, uploads);
}

}  // namespace shunter
