//! The info keys of a window.

use crate::abi::Handle;
use crate::failure::{Result, call};
use crate::host::host;
use std::ffi::{CStr, CString};

/// A key that the standard has a window report.
struct Key {
    name: &'static CStr,
    default: &'static CStr,
    is_valid: fn(&str) -> bool,
}

const fn switch(name: &'static CStr) -> Key {
    Key { name, default: c"false", is_valid: |value| matches!(value, "true" | "false") }
}

const KEYS: [Key; 8] = [
    switch(c"no_locks"),
    Key {
        name: c"accumulate_ordering",
        default: c"rar,raw,war,waw",
        is_valid: |value| {
            let is_order = |order: &str| matches!(order.trim(), "rar" | "raw" | "war" | "waw");
            value == "none" || value.split(',').all(is_order)
        },
    },
    Key {
        name: c"accumulate_ops",
        default: c"same_op_no_op",
        is_valid: |value| matches!(value, "same_op" | "same_op_no_op"),
    },
    Key {
        name: c"mpi_accumulate_granularity",
        default: c"0",
        is_valid: |value| value.parse::<usize>().is_ok(),
    },
    switch(c"same_disp_unit"),
    switch(c"same_size"),
    switch(c"alloc_shared_noncontig"),
    Key {
        name: c"mpi_minimum_memory_alignment",
        default: c"16",
        is_valid: |value| value.parse().is_ok_and(usize::is_power_of_two),
    },
];
/// The keys from this one on say how the memory was allocated, so they cannot be set later.
const SCATTERED: usize = 6;
const ALIGNMENT: usize = 7;

/// A value for each key.
#[derive(Clone)]
pub struct Hints([CString; KEYS.len()]);

impl Default for Hints {
    fn default() -> Self {
        Self(KEYS.map(|key| key.default.into()))
    }
}

impl Hints {
    /// With the valid values that `info` has. Unless the window `is_new`, those about its memory stay.
    ///
    /// # Safety
    /// `info` is null or live.
    pub unsafe fn with(mut self, info: Handle, is_new: bool) -> Result<Self> {
        if info.is_null(host().mpi.INFO_NULL) {
            return Ok(self);
        }
        let keys = if is_new { &KEYS[..] } else { &KEYS[..SCATTERED] };
        for (key, value) in keys.iter().zip(&mut self.0) {
            let (mut text, mut is_set) = ([0; 256], 0);
            // SAFETY: the caller's promise, and there is room for the end of the text.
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

    /// Whether a shared window's ranks may have gaps between them.
    pub fn may_scatter(&self) -> bool {
        *self.0[SCATTERED] == *c"true"
    }

    pub fn alignment(&self) -> usize {
        let asked = self.0[ALIGNMENT].to_str().ok().and_then(|text| text.parse().ok());
        asked.unwrap_or(1).max(16)
    }

    /// Makes an info of the program, which also says whose window this is.
    ///
    /// # Safety
    /// There is room for a handle.
    pub unsafe fn export(&self, place: *mut Handle) -> Result<()> {
        let version = CString::new(farside_core::api::VERSION).unwrap_or_default();
        let values =
            KEYS.iter().map(|key| key.name).zip(&self.0).chain([(c"farside_version", &version)]);
        // SAFETY: the caller's promise.
        unsafe {
            call!(Info_create(place))?;
            values.into_iter().try_for_each(|(key, value)| {
                call!(Info_set(host().read(place), key.as_ptr(), value.as_ptr()))
            })
        }
    }
}
