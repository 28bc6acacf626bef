//! Finding PMPI profilers whose symbols this library hides.
//!
//! A profiler defines `MPI_Put` and calls `PMPI_Put`. If the profiler is in the executable or is
//! preloaded first, the program's call reaches it without help. If it is an ordinary shared library
//! of the program, Farside's `MPI_Put` hides the profiler's, and so must pass the call on. Either
//! way the profiler then calls Farside's `PMPI_Put`, which does the work.

use crate::host::host;
use crate::loader::{Library, file_of, has_dynamic_symbol, loaded_files, own_file};
use farside_core::api::stack::with_enough_stack;
use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

/// The libraries that the loader searches after this one and before the host.
static HIDDEN: LazyLock<Vec<(CString, Library)>> = LazyLock::new(|| {
    let (ours, host) = (own_file(), &host().path);
    let before_host = loaded_files().into_iter().take_while(|path| path != host);
    let between = before_host.skip_while(|path| Some(path) != ours.as_ref()).skip(1);
    between.filter_map(|path| Library::named(&path).map(|library| (path, library))).collect()
});

/// A profiler's definition of one routine, which is looked for at the routine's first call.
pub struct Profiler {
    is_absent: AtomicBool,
    address: OnceLock<Option<usize>>,
}

impl Profiler {
    pub const fn new() -> Self {
        Self { is_absent: AtomicBool::new(false), address: OnceLock::new() }
    }

    /// Whether a search has been made and has found no profiler for this routine.
    #[inline(always)]
    pub fn is_absent(&self) -> bool {
        self.is_absent.load(Relaxed)
    }

    /// The address of a profiler's definition of `name`. The `profiling_names` are the names
    /// through which that definition may call back into this library.
    #[inline]
    pub fn find(&self, name: &str, profiling_names: &[&str]) -> Option<usize> {
        *self.address.get_or_init(|| {
            let c_name = |name: &str| CString::new(name).unwrap_or_default();
            let profiling_names: Vec<_> = profiling_names.iter().copied().map(c_name).collect();
            let address = with_enough_stack(|| search(&c_name(name), &profiling_names));
            self.is_absent.store(address.is_none(), Relaxed);
            address
        })
    }
}

fn search(name: &CStr, profiling_names: &[CString]) -> Option<usize> {
    let definition = |(path, library): &(CString, Library), name: &CStr| {
        library.find(name).filter(|&address| file_of(address).as_ref() == Some(path))
    };
    let (file, address) = HIDDEN.iter().find_map(|file| Some((file, definition(file, name)?)))?;
    // Skip two kinds of library that would take a call on a Farside window straight to the host.
    // One defines the profiling name too, so it is a language binding or wraps the host itself. The
    // other finds the next definition with `dlsym`, which would give it the host's.
    let has_both_names = profiling_names.iter().any(|name| definition(file, name).is_some());
    let calls_back = profiling_names.iter().any(|name| has_dynamic_symbol(address, name))
        || !has_dynamic_symbol(address, c"dlsym");
    (calls_back && !has_both_names).then_some(address)
}
