//! Where the running program keeps its variables.

use super::mapping::page_size;
use std::ops::Range;

/// The executable's pages. Shared libraries are not included.
#[derive(Default)]
pub struct Segments {
    /// What the loader has added to the addresses in the file.
    pub base: usize,
    /// A hash of the executable's layout and build id, which distinguishes it from other
    /// executables.
    pub identity: u64,
    // The ranges are private, because unsafe code trusts them to be loaded.
    writable: Vec<Writable>,
    constant: Vec<Range<usize>>,
}

impl Segments {
    /// The pages that the program can write, ascending.
    pub fn writable(&self) -> &[Writable] {
        &self.writable
    }

    /// Constants, code, and what the loader has protected after relocating it.
    pub fn constant(&self) -> &[Range<usize>] {
        &self.constant
    }
}

/// A run of writable pages.
pub struct Writable {
    /// The addresses of the pages.
    pub pages: Range<usize>,
    /// The address of the first page that started as all zeros (`.bss`).
    pub zeros_from: usize,
}

/// Reads the program headers.
pub fn segments() -> Segments {
    unsafe extern "C" fn first(
        info: *mut libc::dl_phdr_info,
        _: usize,
        out: *mut libc::c_void,
    ) -> i32 {
        // SAFETY: the loader passes a valid description, and `out` points to the `Segments` below.
        // A `PT_NOTE` segment with a nonzero address is mapped.
        unsafe {
            let info = &*info;
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let base = info.dlpi_addr as usize;
            let mut hash = xxhash_rust::xxh3::Xxh3Default::new();
            for header in headers {
                let (start, len) = (base + header.p_vaddr as usize, header.p_memsz as usize);
                match header.p_type {
                    libc::PT_LOAD => {
                        hash.update(bytemuck::bytes_of(&[header.p_vaddr, header.p_memsz]))
                    }
                    libc::PT_NOTE if header.p_vaddr != 0 => hash.update(
                        std::slice::from_raw_parts(std::ptr::with_exposed_provenance(start), len),
                    ),
                    _ => {}
                }
            }
            *out.cast() = Segments { identity: hash.digest(), ..classify(base, headers) };
        }
        1 // The executable comes first; stop there.
    }
    let mut segments = Segments::default();
    // SAFETY: the callback writes `segments` only during the call.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut segments).cast()) };
    segments
}

fn classify(base: usize, headers: &[libc::Elf64_Phdr]) -> Segments {
    let page = page_size();
    let addresses = |header: &libc::Elf64_Phdr| {
        let start = base.wrapping_add(header.p_vaddr as usize);
        start..start + header.p_memsz as usize
    };
    let relro = headers.iter().find(|h| h.p_type == libc::PT_GNU_RELRO).map_or(0..0, addresses);
    let mut segments = Segments { base, constant: vec![relro.clone()], ..Segments::default() };
    for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
        let range = addresses(header);
        if header.p_flags & libc::PF_W == 0 {
            segments.constant.push(range);
            continue;
        }
        // The RELRO part comes first in its segment. The loader makes only its whole pages
        // read-only, so a partial last page stays writable.
        let start = if range.contains(&relro.start) { relro.end } else { range.start };
        let pages = start / page * page..range.end.next_multiple_of(page);
        if !pages.is_empty() {
            let zeros_from = (range.start + header.p_filesz as usize).next_multiple_of(page);
            segments.writable.push(Writable { pages, zeros_from });
        }
    }
    segments
}

/// Whether the program is linked statically, so that the C library's state is among its variables.
pub fn is_static() -> bool {
    // SAFETY: the call has no preconditions. `AT_BASE` is the address of the dynamic loader, or 0
    // if there is none.
    unsafe { libc::getauxval(libc::AT_BASE) == 0 }
}

/// Whether `address` is in the executable's code, constants or variables.
pub fn is_in_executable(address: usize) -> bool {
    let Segments { writable, constant, .. } = segments();
    writable
        .iter()
        .map(|segment| &segment.pages)
        .chain(&constant)
        .any(|range| range.contains(&address))
}
