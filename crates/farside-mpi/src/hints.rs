//! The info keys of a window.

use crate::abi::Handle;
use crate::failure::{Result, call};
use crate::host::host;
use std::ffi::{CStr, CString};

/// An info key that the standard requires `MPI_Win_get_info` to report.
struct InfoKey {
    name: &'static CStr,
    default: &'static CStr,
    is_valid: fn(&str) -> bool,
}

const fn boolean_key(name: &'static CStr) -> InfoKey {
    InfoKey { name, default: c"false", is_valid: |value| matches!(value, "true" | "false") }
}

const KEYS: [InfoKey; 8] = [
    boolean_key(c"no_locks"),
    InfoKey {
        name: c"accumulate_ordering",
        default: c"rar,raw,war,waw",
        is_valid: |value| {
            let is_order = |order: &str| matches!(order.trim(), "rar" | "raw" | "war" | "waw");
            value == "none" || value.split(',').all(is_order)
        },
    },
    InfoKey {
        name: c"accumulate_ops",
        default: c"same_op_no_op",
        is_valid: |value| matches!(value, "same_op" | "same_op_no_op"),
    },
    InfoKey {
        name: c"mpi_accumulate_granularity",
        default: c"0",
        is_valid: |value| value.parse::<usize>().is_ok(),
    },
    boolean_key(c"same_disp_unit"),
    boolean_key(c"same_size"),
    boolean_key(c"alloc_shared_noncontig"),
    InfoKey {
        name: c"mpi_minimum_memory_alignment",
        default: c"16",
        is_valid: |value| value.parse().is_ok_and(usize::is_power_of_two),
    },
];
/// Indices in `KEYS`. The keys from `NONCONTIG` on describe how the memory was allocated, so they
/// cannot be changed after the window is created.
const NONCONTIG: usize = 6;
const ALIGNMENT: usize = 7;

/// A window's value for each entry of `KEYS`.
#[derive(Clone)]
pub struct Hints([CString; KEYS.len()]);

impl Default for Hints {
    fn default() -> Self {
        Self(KEYS.map(|key| key.default.into()))
    }
}

impl Hints {
    /// Takes over the values in `info`, ignoring invalid ones. The keys about allocation are read
    /// only if the window `is_new`.
    ///
    /// # Safety
    /// `info` is null or live.
    pub unsafe fn with(mut self, info: Handle, is_new: bool) -> Result<Self> {
        if info.is_null(host().mpi.INFO_NULL) {
            return Ok(self);
        }
        let keys = if is_new { &KEYS[..] } else { &KEYS[..NONCONTIG] };
        for (key, value) in keys.iter().zip(&mut self.0) {
            let (mut text, mut is_set) = ([0; 256], 0);
            // SAFETY: the caller's promise, and `text` has room for 255 bytes and a terminator.
            unsafe {
                call!(Info_get(info, key.name.as_ptr(), 255, text.as_mut_ptr(), &mut is_set))
            }?;
            let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
            let text = text.trim().to_ascii_lowercase();
            if is_set != 0 && (key.is_valid)(&text) {
                *value = CString::new(text).unwrap_or_default();
            }
        }
        Ok(self)
    }

    /// Whether a shared window may have gaps between the memory of consecutive ranks.
    pub fn allows_noncontig(&self) -> bool {
        *self.0[NONCONTIG] == *c"true"
    }

    pub fn alignment(&self) -> usize {
        let requested = self.0[ALIGNMENT].to_str().ok().and_then(|text| text.parse().ok());
        requested.unwrap_or(1).max(16)
    }

    /// Creates the info object for `MPI_Win_get_info`. Its extra key `farside_version` tells the
    /// program that Farside manages the window.
    ///
    /// # Safety
    /// `out` is valid for a write of a handle.
    pub unsafe fn export(&self, out: *mut Handle) -> Result<()> {
        let version = CString::new(farside_core::api::VERSION).unwrap_or_default();
        let values =
            KEYS.iter().map(|key| key.name).zip(&self.0).chain([(c"farside_version", &version)]);
        // SAFETY: the caller's promise.
        unsafe {
            call!(Info_create(out))?;
            values.into_iter().try_for_each(|(key, value)| {
                call!(Info_set(host().read(out), key.as_ptr(), value.as_ptr()))
            })
        }
    }
}
