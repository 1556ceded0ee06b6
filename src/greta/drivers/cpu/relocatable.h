// Commands that are submitted again and again, with other addresses among their arguments.
#pragma once

#include <cstring>

#include "thread_pool.h"

namespace greta {

// A relocation: word `at` of the arguments is a slot's address plus `offset`.
struct Pointer {
  uint64_t at, slot, offset;
};

struct Relocatable {
  const Command* commands;  // Their arguments point into `words`.
  const uint64_t* words;
  const Pointer* pointers;
  size_t command_count, word_count, pointer_count;
  bool brief;  // They take less time than waking another thread would.
};

// A copy for one submission.
struct Relocated {
  std::vector<uint64_t> words;
  std::vector<Command> commands;

  Relocated(const Relocatable& from, const uint64_t* addresses)
      : words(from.words, from.words + from.word_count),
        commands(from.commands, from.commands + from.command_count) {
    for (size_t i = 0; i < from.pointer_count; i++) {
      const Pointer& pointer = from.pointers[i];
      std::memcpy(&words[pointer.at], addresses + pointer.slot, sizeof(uint64_t));
      words[pointer.at] += pointer.offset;
    }
    for (Command& command : commands) {
      command.arguments = &words[static_cast<const uint64_t*>(command.arguments) - from.words];
    }
  }
  Relocated(const Relocated&) = delete;
};

}  // namespace greta
