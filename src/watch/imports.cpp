#include "watch/imports.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <span>

// NOLINTBEGIN(performance-no-int-to-ptr,*-union-access): ELF's tables hold addresses in unions
namespace halfwatch::detail {
namespace {

Redirected overwrite(const dl_phdr_info& library, uintptr_t place, void* value) {
  const std::atomic_ref slot(*reinterpret_cast<void**>(place));
  if (slot == value) return Redirected::earlier;
  const auto page_size = static_cast<uintptr_t>(getpagesize());
  const auto page_of = [&](uintptr_t address) { return address - address % page_size; };
  bool read_only = false;  // the loader has made it so
  for (const auto& segment : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    const uintptr_t begin = library.dlpi_addr + segment.p_vaddr;
    read_only |= segment.p_type == PT_GNU_RELRO && place >= page_of(begin) &&
                 place < page_of(begin + segment.p_memsz);
  }
  void* const page = reinterpret_cast<void*>(page_of(place));
  if (read_only && mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0) return Redirected::never;
  slot = value;
  if (read_only) mprotect(page, page_size, PROT_READ);
  return Redirected::now;
}

}  // namespace

Redirected redirect_import(const dl_phdr_info& library, std::string_view name, void* replacement) {
  std::array<uintptr_t, DT_NUM> dynamic{};
  for (const auto& segment : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    if (segment.p_type != PT_DYNAMIC) continue;
    const auto* entry = reinterpret_cast<const Elf64_Dyn*>(library.dlpi_addr + segment.p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag > 0 && entry->d_tag < DT_NUM) dynamic[entry->d_tag] = entry->d_un.d_ptr;
    }
  }
  // glibc has added the library's address to these, and other loaders have not.
  const auto address = [&](int tag) {
    return dynamic[tag] + (dynamic[tag] < library.dlpi_addr ? library.dlpi_addr : 0);
  };
  const auto* const symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto* const names = reinterpret_cast<const char*>(address(DT_STRTAB));
  Redirected done = Redirected::never;
  for (const auto& [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    for (const Elf64_Rela& import : std::span(reinterpret_cast<const Elf64_Rela*>(address(table)),
                                              dynamic[bytes] / sizeof(Elf64_Rela))) {
      if (names + symbols[ELF64_R_SYM(import.r_info)].st_name == name)
        done = std::max(done, overwrite(library, library.dlpi_addr + import.r_offset, replacement));
    }
  }
  return done;
}

}  // namespace halfwatch::detail
// NOLINTEND(performance-no-int-to-ptr,*-union-access)
