//! Redirecting the calls that a loaded library makes to other libraries.
//!
//! A shared library calls `socket`, say, through a slot of its global offset table, which the
//! loader fills. Writing that slot changes the calls of that one library, and leaves those of the
//! program alone.

use super::mapping::page_size;
use object::NativeEndian as Endian;
use object::elf::{self, Dyn64, Rela64, Sym64};
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

/// The name of an imported function, and the address of the function to call in its place.
pub type Redirection = (&'static CStr, usize);

/// Calls `visit` with the file name and the description of the executable and of each library, in
/// the order in which they were loaded.
fn each_loaded(mut visit: impl FnMut(&[u8], &libc::dl_phdr_info)) {
    type Visitor<'a> = &'a mut dyn FnMut(&[u8], &libc::dl_phdr_info);
    unsafe extern "C" fn each(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and `visit` is the reference below.
        unsafe {
            let path = CStr::from_ptr((*info).dlpi_name).to_bytes();
            (*visit.cast::<Visitor>())(
                path.rsplit(|&byte| byte == b'/').next().unwrap_or(path),
                &*info,
            );
        }
        0
    }
    let mut visit: Visitor = &mut visit;
    // SAFETY: the callback uses `visit` only during the call.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}

/// Whether a library whose file name starts with `prefix` was loaded before the one that holds
/// `address`.
pub fn is_loaded_before(prefix: &str, address: usize) -> bool {
    let mut is_before = None;
    each_loaded(|name, library| {
        // SAFETY: the loader's description of a loaded library is valid.
        let headers =
            unsafe { std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
        let offset = (address as u64).wrapping_sub(library.dlpi_addr);
        let holds =
            |header: &libc::Elf64_Phdr| offset.wrapping_sub(header.p_vaddr) < header.p_memsz;
        if name.starts_with(prefix.as_bytes()) {
            is_before.get_or_insert(true);
        } else if headers.iter().any(holds) {
            is_before.get_or_insert(false);
        }
    });
    is_before == Some(true)
}

/// Applies `redirections` to each loaded library whose file name starts with one of `prefixes`.
///
/// # Safety
/// Each new function has the signature and the contract of the one that it replaces, and is never
/// unloaded.
pub unsafe fn redirect(prefixes: &[&str], redirections: &[Redirection]) {
    each_loaded(|name, library| {
        if prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes())) {
            // SAFETY: the caller's promise.
            unsafe { redirect_one(library, redirections) };
        }
    });
}

/// # Safety
/// As for [`redirect`], and `library` describes a library that is loaded.
unsafe fn redirect_one(library: &libc::dl_phdr_info, redirections: &[Redirection]) -> Option<()> {
    let base = library.dlpi_addr as usize;
    // SAFETY: every address below comes from the library's own tables, which stay mapped. A slot is
    // a word that holds a function's address, and a thread that is calling through it gets the old
    // one or the new one.
    unsafe {
        let headers = std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into());
        let segment = |kind| {
            let header = headers.iter().find(|header| header.p_type == kind)?;
            Some(base + header.p_vaddr as usize..base + (header.p_vaddr + header.p_memsz) as usize)
        };
        let dynamic = segment(libc::PT_DYNAMIC)?;
        let entries: &[Dyn64<Endian>] = table(dynamic.start, dynamic.len());
        let value = |tag: u32| {
            let entry = entries.iter().find(|entry| entry.d_tag.get(Endian) == tag.into())?;
            Some(entry.d_val.get(Endian) as usize)
        };
        // Some loaders add the base to these entries, and some do not.
        let address = |tag| value(tag).map(|value| if value < base { base + value } else { value });
        let (symbols, names) = (address(elf::DT_SYMTAB)?, address(elf::DT_STRTAB)?);
        let relocations = [(elf::DT_JMPREL, elf::DT_PLTRELSZ), (elf::DT_RELA, elf::DT_RELASZ)]
            .into_iter()
            .filter_map(|(start, len)| Some(table::<Rela64<Endian>>(address(start)?, value(len)?)));
        // The loader makes the whole pages of this segment read-only once it has filled them.
        let page_of = |address: usize| address / page_size() * page_size();
        let protected = segment(libc::PT_GNU_RELRO).unwrap_or(0..0);
        let protected = page_of(protected.start)..page_of(protected.end);
        for relocation in relocations.flatten() {
            let index = relocation.r_sym(Endian, false) as usize;
            let symbol = &*with_exposed_provenance::<Sym64<Endian>>(symbols).add(index);
            let name = names + symbol.st_name.get(Endian) as usize;
            let name = CStr::from_ptr(with_exposed_provenance(name));
            let Some(&(_, function)) = redirections.iter().find(|entry| entry.0 == name) else {
                continue;
            };
            let slot = base + relocation.r_offset.get(Endian) as usize;
            let protect = |protection| {
                let page = with_exposed_provenance_mut(page_of(slot));
                !protected.contains(&slot) || libc::mprotect(page, page_size(), protection) == 0
            };
            if protect(libc::PROT_READ | libc::PROT_WRITE) {
                with_exposed_provenance_mut::<usize>(slot).write_volatile(function);
                protect(libc::PROT_READ);
            }
        }
    }
    Some(())
}

/// # Safety
/// These bytes are an array of `T` that stays mapped.
unsafe fn table<'a, T>(start: usize, bytes: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(with_exposed_provenance(start), bytes / size_of::<T>()) }
}
