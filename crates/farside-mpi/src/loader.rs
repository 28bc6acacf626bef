//! The shared libraries that the process has loaded, and their symbols.

use std::ffi::{CStr, CString, c_int, c_void};

/// A shared library that is loaded.
#[derive(Clone, Copy)]
pub struct Library(usize);

impl Library {
    /// The global symbol scope (`RTLD_DEFAULT`).
    pub const GLOBAL: Self = Self(0);

    /// The address of `name` in this library or in one of its dependencies.
    pub fn find(self, name: &CStr) -> Option<usize> {
        // SAFETY: it only looks a name up, in a library that is never closed.
        Some(unsafe { libc::dlsym(self.0 as *mut c_void, name.as_ptr()) } as usize)
            .filter(|&address| address != 0)
    }

    /// The library at `path`, if it is already loaded.
    pub fn named(path: &CStr) -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no constructor runs.
        Some(Self(
            unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) } as usize
        ))
        .filter(|library| library.0 != 0)
    }
}

/// The path of the library that holds `address`.
pub fn file_of(address: usize) -> Option<CString> {
    // SAFETY: all zeros is a valid `Dl_info`, which the call fills in.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as *mut c_void, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| CStr::from_ptr(info.dli_fname).into())
    }
}

/// The path of Farside's library.
pub fn own_file() -> Option<CString> {
    file_of(own_file as *const () as usize)
}

/// The path of each library, in the order of loading, which is also the order of the search for a
/// symbol.
pub fn loaded_files() -> Vec<CString> {
    unsafe extern "C" fn note(
        info: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid `dl_phdr_info` with a name, and `paths` is the vector
        // below.
        unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::new();
    // SAFETY: the callback only adds to the list.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    paths
}

/// The first definition of `name` outside this library. Every loaded library is searched, because
/// Python loads MPI late and outside the global scope.
pub fn find_anywhere(name: &CStr) -> Option<usize> {
    let ours = own_file();
    loaded_files()
        .iter()
        .filter_map(|path| Library::named(path)?.find(name))
        .find(|&address| file_of(address) != ours)
}

/// Whether the library that holds `address` defines or imports a dynamic symbol whose name is
/// `name` or ends in `name`.
pub fn has_dynamic_symbol(address: usize, name: &CStr) -> bool {
    /// The public start of `struct link_map`. An entry of the dynamic section is a tag and a value.
    #[repr(C)]
    struct LinkMap {
        base: usize,
        _name: usize,
        dynamic: *const [usize; 2],
    }
    const RTLD_DL_LINKMAP: c_int = 2;
    const DT_STRTAB: usize = 5;
    const DT_STRSZ: usize = 10;
    let mut map = std::ptr::null_mut();
    let name = name.to_bytes_with_nul();
    // SAFETY: the loader keeps the map, the dynamic section and the string table for as long as the
    // library. A tag of 0 ends the section.
    unsafe {
        libc::dladdr1(address as *mut c_void, &mut std::mem::zeroed(), &mut map, RTLD_DL_LINKMAP);
        let Some(map) = map.cast::<LinkMap>().as_ref() else { return false };
        let value = |tag| {
            let entries = (0..).map(|index| *map.dynamic.add(index));
            entries
                .take_while(|entry| entry[0] != 0)
                .find(|entry| entry[0] == tag)
                .map(|entry| entry[1])
        };
        let (Some(start), Some(len)) = (value(DT_STRTAB), value(DT_STRSZ)) else { return false };
        // The loader relocates this entry only on systems where the dynamic section is writable.
        let start = if start < map.base { start + map.base } else { start };
        std::slice::from_raw_parts(start as *const u8, len)
            .windows(name.len())
            .any(|text| text == name)
    }
}
